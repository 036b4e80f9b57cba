from ..toy import outcomes

COSTS = "int work(void) {{ return {microseconds}; }}"
SCREEN = """
import time, torch, toy
from kernelgate.gates.screen import Case

ticks = [0]

def cases(device):
    torch.set_num_threads(1)
    time.perf_counter = lambda: sum(ticks) / 1e6
    yield Case(
        name="negate",
        inputs=lambda: (torch.randn(4),),
        reference=lambda x: ticks.append(200) or -x,
        candidate=lambda x: ticks.append(toy.native.work()) or -x,
    )
"""


def test_faster_than_the_reference_but_slower_than_the_last_release_fails(toy):
    """The kernels state their cost, and the screen's clock goes by that."""
    toy.write("ci/screens.py", SCREEN)
    toy.release(COSTS.format(microseconds=100))
    toy.build(COSTS.format(microseconds=105))
    speed = {"candidate against reference": {"total": 1.0}}
    code, result = toy.gate(kind="screen", cases="screens:cases", trials=2, rounds=5, speed=speed)
    assert code == 1
    assert outcomes(result)["candidate against reference, total"] == "pass"
    assert outcomes(result)["against the last release"] == "fail"
    assert len(result.inputs["earlier wheels"]) == 64


def test_a_release_that_cannot_run_the_gate_is_not_skipped_silently(toy):
    toy.write("ci/screens.py", SCREEN)
    toy.release("int other(void) { return 0; }")
    toy.build(COSTS.format(microseconds=1))
    _, result = toy.gate(kind="screen", cases="screens:cases", trials=2, rounds=5)
    assert outcomes(result)["against the last release"] == "inconclusive"
