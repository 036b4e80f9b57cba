"""Work in a process of its own, which may crash or hang."""

import ctypes
import faulthandler
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import inf
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

from kernelgate.errors import KernelgateError
from kernelgate.gates.probes.clock import unloaded_time

Send = Callable[[Any], None]
_PR_SET_PDEATHSIG = 1


class Child:
    """Runs `work(send)`. A fork spares it importing torch, and is safe while this process has not touched CUDA."""

    def __init__(self, work: Callable[[Send], None], *, quiet: bool = True, fresh: bool = False) -> None:
        context: Any = multiprocessing.get_context("spawn" if fresh else "fork")
        self.connection, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_main, args=(work, theirs, quiet))
        self.process.start()
        theirs.close()
        self.deadline = inf
        self.timeout = inf  # seconds between two messages, without those that it waits for a core
        self.while_waiting: Callable[[], None] = lambda: None
        self.finished = self.late = self.hung = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()

    def __iter__(self) -> Iterator[Any]:
        """What it sends, until it ends or `deadline` passes. An error that it raises is raised here."""
        last_message = unloaded_time(self.process.pid)
        while True:
            alive = self.process.exitcode is None  # asked first, so that its last message is not lost
            if not self.connection.poll(0.2):
                if not alive or self._is_overdue(last_message):
                    return
                self.while_waiting()
                continue
            try:
                message = self.connection.recv()
            except (EOFError, OSError):
                self.process.join(60)  # a large process may take long to free its memory
                return
            if isinstance(message, _Ending):
                self.finished = True
                if message.error:
                    raise message.error
                return
            yield message
            last_message = unloaded_time(self.process.pid)

    def _is_overdue(self, last_message: float) -> bool:
        self.hung = unloaded_time(self.process.pid) - last_message > self.timeout
        self.late = self.hung or time.monotonic() > self.deadline
        return self.late

    @property
    def exit_code(self) -> int:
        return int(self.process.exitcode or 0)

    @property
    def crashed(self) -> bool:
        """A kill is not a crash: it may be for want of memory."""
        return not (self.finished or self.late) and self.exit_code not in (-signal.SIGKILL, -signal.SIGTERM)


class ChildError(Exception):
    """An error in the child, as text."""


class _Ending:
    def __init__(self, error: Exception | None = None) -> None:
        self.error = error


def _main(work: Callable[[Send], None], connection: Connection, quiet: bool) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError):  # so that, if a large trial exhausts the memory, nothing else is killed
        Path("/proc/self/oom_score_adj").write_text("1000")
    if quiet:
        faulthandler.disable()
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    lock = threading.Lock()  # a test may call from several threads

    def send(message: Any) -> None:
        with lock:
            connection.send(message)

    try:
        work(send)
        ending = _Ending()
    except KernelgateError as error:
        ending = _Ending(error)
    except Exception as error:
        ending = _Ending(ChildError(f"{type(error).__name__}: {error}".partition("\n")[0]))
    sys.stdout.flush()
    send(ending)
