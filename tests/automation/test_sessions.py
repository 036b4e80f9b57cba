import subprocess
import sys

import pytest

from kernelgate.automation import starter_files


@pytest.fixture
def nox(staged):
    """Runs the noxfile that `kernelgate init` writes."""
    (staged.root / "noxfile.py").write_text(starter_files.files(staged.project)["noxfile.py"])
    (staged.root / ".git/info/exclude").write_text("__pycache__/\n")
    staged.commit()
    return lambda *arguments: subprocess.run(
        [sys.executable, "-m", "nox", *arguments], cwd=staged.root, capture_output=True, text=True
    )


def test_each_target_has_its_sessions(nox):
    listed = [line.split()[1] for line in nox("--list").stdout.splitlines() if " -> " in line]
    assert listed == [f"{verb}-{it}" for it in ("sm70", "sm100", "cpu") for verb in ("build", "gate")] + [
        "promote"
    ]


def test_a_gate_that_cannot_run_fails_its_session(nox):
    done = nox("--session", "gate-sm70")
    assert (done.returncode, "kernelgate build sm70" in done.stdout) == (1, True)


def test_promote_takes_its_channel(staged, nox):
    staged.complete("cpu")
    assert nox("--session", "promote", "--", "rehearsal").returncode == 0
    assert staged.tags() == ["rehearsal-v1.2.3"]
