"""The noxfile and the workflows that `kernelgate init` gives a project."""

import json
import re
from importlib.metadata import distribution

from kernelgate.automation import workflows
from kernelgate.errors import Failed
from kernelgate.project import Project

NOXFILE = "from kernelgate.automation import sessions\n\nsessions.register()\n"
REQUIREMENTS_FILE = "ci/requirements.txt"
REQUIREMENTS = """\
# What the workflows install. Runners must be able to reach it, so replace a path on this machine with
# a git URL (git+https://HOST/kernelgate@COMMIT), or with a wheel in this repository.
# It is installed without its dependencies, which are pinned in dependencies.txt.
{}
"""
EXACT = re.compile(
    r"""
    ^[\w.,\[\] -]+ ===? \s* [\w.+!-]+ (\s|;|$)   # one version
    | @[0-9a-f]{40}\b | sha256[=:][0-9a-f]{64}\b  # one commit, or one file
    | ^(-e\s+)? (\.|[\w.-]+/|[\w.+-]+\.whl$)      # a path in the repository
    | ^([\w.-]+\s*@\s*)? (file:|/)                # or on the machine
    | ^--                                         # an option
    """,
    re.VERBOSE | re.IGNORECASE,
)


def files(project: Project) -> dict[str, str]:
    """Path in the project -> text."""
    ours = {"noxfile.py": NOXFILE, REQUIREMENTS_FILE: REQUIREMENTS.format(_own_requirement())}
    return ours | workflows.generate(project)


def require_exact_pins(project: Project) -> None:
    path = project.root / REQUIREMENTS_FILE
    text = path.read_text("utf-8-sig", errors="replace") if path.is_file() else ""
    for line in re.sub(r"(?m)(^|\s)#.*", "", text).replace("\\\n", " ").splitlines():
        if (wanted := line.strip()) and not EXACT.search(wanted):
            raise Failed(
                f"{REQUIREMENTS_FILE} has {wanted!r}, which can change without a commit, and would run beside the "
                "signing key. Give one version (NAME==1.2.3), or a whole commit id (git+URL@COMMIT)."
            )


def _own_requirement() -> str:
    """Where this copy came from. The bare name is used only if an index supplied it."""
    installed = distribution("kernelgate")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    if digest := origin.get("archive_info", {}).get("hashes", {}).get("sha256"):
        return f"kernelgate @ {origin['url']}#sha256={digest}"
    return f"kernelgate @ {origin['url']}" if origin else f"kernelgate=={installed.version}"
