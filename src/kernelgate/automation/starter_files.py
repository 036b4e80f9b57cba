"""The noxfile and the workflows that `kernelgate init` gives a project."""

import json
from importlib.metadata import distribution

from kernelgate.automation import workflows
from kernelgate.project import Project

NOXFILE = "from kernelgate.automation import sessions\n\nsessions.register()\n"
REQUIREMENTS = """\
# What the workflows install. Runners must be able to reach it, so replace a path on this machine with
# a git URL (git+https://HOST/kernelgate@COMMIT), or with a wheel in this repository.
# It is installed without its dependencies, which are pinned in dependencies.txt.
{}
"""


def files(project: Project) -> dict[str, str]:
    """Path in the project -> text."""
    ours = {"noxfile.py": NOXFILE, "ci/requirements.txt": REQUIREMENTS.format(_own_requirement())}
    return ours | workflows.generate(project)


def _own_requirement() -> str:
    """Where this copy came from. The bare name is used only if an index supplied it."""
    installed = distribution("kernelgate")
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    return f"kernelgate @ {origin['url']}" if origin else f"kernelgate=={installed.version}"
