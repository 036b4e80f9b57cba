import pytest

from kernelgate.evidence.records import Result
from kernelgate.gates.measure.checks import require
from kernelgate.gates.measure.conditions import conditions, with_conditions


@pytest.mark.parametrize(
    ("threads", "queued", "speed", "outcome"),
    [(2, 0.1, True, "fail"), (2, 5, True, "inconclusive"), (1, 5, True, "fail"), (2, 5, False, "fail")],
)
def test_a_busy_cpu_voids_only_the_timings_of_several_threads(threads, queued, speed, outcome):
    before = conditions("cpu")
    spent = {"seconds running": 10, "seconds queued": queued}
    after = {key: before[key] + seconds for key, seconds in spent.items()} | {"threads": threads}
    result = Result(summary="", checks=(require("it", False, "", speed=speed),))
    assert with_conditions(result, before, after).outcome == outcome
