import os
import signal
import time

import pytest

from kernelgate.gates.probes.processes import Child, ChildError


def ending(work, **limits):
    with Child(lambda send: (send("started"), work())) as child:
        for _ in child:
            vars(child).update(limits)
    return [name for name in ("finished", "crashed", "late", "hung") if getattr(child, name)]


def test_a_crash_a_kill_a_hang_and_the_deadline_are_told_apart():
    assert ending(lambda: None) == ["finished"]
    assert ending(os.abort) == ending(lambda: os._exit(0)) == ["crashed"]
    assert ending(lambda: os.kill(os.getpid(), signal.SIGKILL)) == []
    assert ending(signal.pause, timeout=0) == ["late", "hung"]
    assert ending(signal.pause, deadline=time.monotonic()) == ["late"]


def test_the_parent_may_show_progress_while_the_child_is_silent():
    with Child(lambda send: signal.pause()) as child:
        child.while_waiting = child.process.kill
        assert list(child) == []
    assert child.exit_code == -signal.SIGKILL


def test_an_error_is_raised_in_the_parent():
    with pytest.raises(ChildError, match="ZeroDivisionError"):
        ending(lambda: 1 / 0)
