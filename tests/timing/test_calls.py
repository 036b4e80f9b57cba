from types import SimpleNamespace

import pytest
import torch

from kernelgate.timing import calls, clock
from kernelgate.timing.turns import interleave

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture
def events(monkeypatch):
    """What happened, in order. The clock reads the sum of the numbers among them."""
    seen = []
    monkeypatch.setattr(
        clock, "time", SimpleNamespace(perf_counter=lambda: sum(e for e in seen if e != "scrub"))
    )
    monkeypatch.setattr(calls, "scrub", lambda _: seen.append("scrub"))
    return seen


def test_interleaving_cancels_a_drifting_clock():
    ticks = iter(range(100, 1000))
    assert interleave([lambda: next(ticks)] * 2, range(4)) == [[100, 103, 104, 107], [101, 102, 105, 106]]


@pytest.mark.parametrize(("warm", "seconds", "order"), [(False, 2, ["scrub", 1, 3]), (True, 1, [1, 1, 1, 1])])
def test_a_sample_is_the_mean_call_without_its_preparation(warm, seconds, order, events):
    timer = calls.CallTimer(events.append, [(1,), (3,)], CPU, warm=warm)
    events.clear()
    assert timer() == seconds
    assert events == order


def test_a_race_gives_medians_in_microseconds(events):
    interrupted = iter([1, 2, 900, 2])
    contenders = {
        "steady": (events.append, [(5,)]),
        "once slow": (lambda: events.append(next(interrupted)), [()]),
    }
    assert calls.race(contenders, CPU, rounds=3) == {"steady": 5e6, "once slow": 2e6}


@pytest.mark.parametrize(("mebibytes", "count"), [(0, 32), (100, 5), (1000, 2)])
def test_copies_share_no_memory_and_keep_their_strides(mebibytes, count):
    x = torch.randn(4, 6)[:, 1::2]
    copies = calls.cold_copies((x,), GPU, mebibytes << 20)
    assert len({copy.data_ptr() for (copy,) in copies} - {x.data_ptr()}) == count
    assert all(copy.stride() == x.stride() and torch.equal(copy, x) for (copy,) in copies)
