"""Sets up .venv and runs a nox session in it: `python3 dev.py rehearse`, `python3 dev.py tests`.

This needs only the standard library. With no argument it lists the sessions.
"""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin" / "python")

# Building and gating use locked environments of their own, so they are spared the download of torch.
PIPELINE_SESSIONS = ("rehearse", "build-", "gate-", "promote")
REQUIREMENTS = {
    "pipeline": ["--editable", ".", "nox"],
    "dev": ["--editable", ".[dev]", "torch==2.13.0", "transformers==5.17.0"],  # as in the cpu gate's lock
}


def run(command: "list[str]", fix: str) -> None:
    if subprocess.run(command, cwd=ROOT, check=False).returncode:
        print(f"error: `{' '.join(command)}` failed. {fix}", file=sys.stderr)
        sys.exit(3)


def install(kind: str) -> None:
    """Does nothing while pyproject.toml is as it was at the last install."""
    wanted = (ROOT / "pyproject.toml").read_bytes() + repr((ROOT, REQUIREMENTS[kind])).encode()
    stamp = VENV / f"installed-{kind}-{hashlib.sha256(wanted).hexdigest()[:16]}"
    if stamp.exists():
        return
    print(f"Installing kernelgate and its {kind} dependencies in {VENV}", flush=True)
    if not (VENV / "bin" / "pip").exists():
        run([sys.executable, "-m", "venv", str(VENV)], "On Debian and Ubuntu, install python3-venv.")
    pip = [PYTHON, "-m", "pip", "install", "-qq"]
    run([*pip, *REQUIREMENTS[kind]], "Check the network, or remove .venv, and run this again.")
    stamp.touch()


def main() -> None:
    arguments = sys.argv[1:]
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"error: this is Python {sys.version.split()[0]}. Run dev.py with Python 3.11 or later.")
    end = arguments.index("--") if "--" in arguments else len(arguments)
    sessions = [argument for argument in arguments[:end] if not argument.startswith("-")]
    install("pipeline" if all(name.startswith(PIPELINE_SESSIONS) for name in sessions) else "dev")
    os.chdir(ROOT)
    os.environ["PATH"] = f"{VENV / 'bin'}{os.pathsep}{os.environ['PATH']}"
    os.execv(PYTHON, [PYTHON, "-m", "nox", *(["--sessions", *arguments] if sessions else ["--list"])])


if __name__ == "__main__":
    main()
