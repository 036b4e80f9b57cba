"""Runs inside a locked environment: starts the job read from stdin, and kills it when stdin closes."""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import NoReturn

PR_SET_CHILD_SUBREAPER = 36


def children() -> list[int]:
    found = []
    for stat in [process / "stat" for process in Path("/proc").glob("[0-9]*")]:
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def finish(status: int, ended: Path) -> NoReturn:
    """Orphans become our children, so this reaches every descendant, in whichever group or session."""
    while left := children():
        for pid in left:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    with contextlib.suppress(OSError):
        os.close(os.open(ended, os.O_CREAT | os.O_EXCL))
    os._exit(status)


def watch_lifeline(job: "subprocess.Popen[bytes]") -> None:
    sys.stdin.buffer.read()
    job.kill()


def main() -> None:
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        sys.exit(1)
    job = json.loads(line)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.nice(max(0, job["nice"] - os.nice(0)))
    try:
        process = subprocess.Popen(
            job["command"], env=job["variables"], cwd=job["cwd"], umask=job["umask"], stdin=subprocess.DEVNULL
        )
    except OSError as error:
        print(f"Cannot start {job['command'][0]} in the locked environment: {error}", file=sys.stderr)
        sys.exit(127)
    threading.Thread(target=watch_lifeline, args=[process], daemon=True).start()
    status = process.wait()
    finish(status if status >= 0 else 128 - status, Path(job["ended"]))


if __name__ == "__main__":
    main()
