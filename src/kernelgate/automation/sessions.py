"""nox sessions for any project: build-TARGET and gate-TARGET for each target, and promote.

None of them ever skips, because nox counts a skipped session as a success.
"""

import sys
from collections.abc import Callable, Iterable

import nox

from kernelgate.errors import KernelgateError
from kernelgate.project import Project


def kernelgate(session: nox.Session, *arguments: str, success_codes: Iterable[int] = (0,)) -> None:
    session.run(sys.executable, "-m", "kernelgate", *arguments, success_codes=success_codes)


def add(name: str, description: str, work: Callable[[nox.Session], None]) -> None:
    def session(session: nox.Session) -> None:
        work(session)

    session.__doc__ = description
    nox.session(name=name, python=False, default=False)(session)


def register() -> Project:
    """Call this in a noxfile. Arguments after `--` go to the kernelgate command."""
    try:
        project = Project.find()
        targets = project.matrix.targets
    except KernelgateError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    for target in targets:
        _add_command(f"build-{target}", f"Build the {target} wheels.", "build", target)
        _add_command(f"gate-{target}", f"Run the gates on the {target} wheels.", "gate", target)
    _add_command("promote", "Tag a release on its evidence: nox -s promote -- CHANNEL", "promote")
    return project


def _add_command(name: str, description: str, *arguments: str) -> None:
    add(name, description, lambda session: kernelgate(session, *arguments, *session.posargs))
