import pytest

from kernelgate.errors import CannotRun
from kernelgate.evidence.records import Result
from kernelgate.gates.measure.checks import require
from kernelgate.gates.measure.conditions import conditions, describe_machine, with_conditions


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


def test_a_mig_slice_is_refused_where_the_gate_runs(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "NVIDIA H100 80GB HBM3 MIG 1g.10gb")
    with pytest.raises(CannotRun, match="NVIDIA H100 80GB HBM3 is split by MIG"):
        describe_machine("cuda", "host")
