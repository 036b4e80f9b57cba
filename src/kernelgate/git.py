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
    command = ["git", "-C", str(root), *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if done.returncode:
        raise CannotRun(f"`git {arguments[0]}` failed in {root}: {done.stderr.strip()}")
    return done.stdout


def checkout(root: Path) -> Checkout | None:
    """The state of the repository at `root`, or None where the project was copied without one."""
    if not (root / ".git").exists():
        return None
    status = git(root, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=normal")
    changes = tuple(entry[3:] for entry in status.split("\0") if entry)
    return Checkout(git(root, "rev-parse", "HEAD").strip(), changes)
