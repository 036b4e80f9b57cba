"""The one file lock. It is on a folder, so it leaves no file behind, and the kernel drops it when its holder dies."""

import fcntl
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kernelgate.errors import CannotRun


@contextmanager
def locked(folder: Path, *, wait: bool = True, private: bool = False) -> Iterator[None]:
    """Makes the folder if need be. Without `wait`, one that is held raises BlockingIOError.

    A `private` folder may lie where others can write, so it must be our own, and no link.
    """
    while True:
        with suppress(FileExistsError):
            folder.mkdir(mode=0o700 if private else 0o777, parents=True)
        try:
            if private and folder.lstat().st_uid != os.geteuid():
                raise CannotRun(
                    f"{folder} belongs to another user. Wait for their build, or have it removed."
                )
            descriptor = os.open(folder, os.O_DIRECTORY | (os.O_NOFOLLOW if private else 0))
        except FileNotFoundError:
            if folder.is_symlink():
                raise
            continue
        try:
            _take_turn(descriptor, folder, wait)
            if _is_still_there(descriptor, folder):
                yield
                return
        finally:
            os.close(descriptor)


def _take_turn(descriptor: int, folder: Path, wait: bool) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if not wait:
            raise
        print(f"Waiting for another run to finish with {folder}", file=sys.stderr, flush=True)
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def _is_still_there(descriptor: int, folder: Path) -> bool:
    """The holder that we waited for may have removed it."""
    try:
        return os.path.samestat(os.fstat(descriptor), folder.stat())
    except FileNotFoundError:
        return False
