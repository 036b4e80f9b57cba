"""Questions for git."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from kernelgate.errors import CannotRun


@dataclass(frozen=True)
class Checkout:
    commit: str
    changes: tuple[str, ...]  # paths that differ from the commit, untracked ones included


def git(root: Path, *arguments: str, stdin: str | None = None) -> str:
    # Without optional locks, a killed `git status` leaves no index.lock behind.
    command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, errors="replace", check=False)
    except FileNotFoundError:
        raise CannotRun("git is not installed. Install it, and put it on PATH.") from None
    if done.returncode:
        raise CannotRun(f"`git {' '.join(arguments)}` failed in {root}: {done.stderr.strip()}")
    return done.stdout


def checkout(root: Path) -> Checkout | None:
    """The state of the repository at `root`, or None where the project was copied without one."""
    if not (root / ".git").exists():
        return None
    status = git(root, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=normal")
    changes = tuple(entry[3:] for entry in status.split("\0") if entry)
    return Checkout(git(root, "rev-parse", "HEAD").strip(), changes)
