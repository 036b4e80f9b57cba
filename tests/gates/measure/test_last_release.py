"""The kernels state their cost, and the screen's clock goes by that."""

import pytest

from ..toy import outcomes

COSTS = "int work(void) {{ return {microseconds}; }}"
SCREEN = """
import time, torch, toy
from kernelgate.gates.measure import conditions
from kernelgate.gates.screen import Case
from kernelgate.timing import clock

ticks = [0]

def cases(device):
    torch.set_num_threads(1)
    time.perf_counter = lambda: sum(ticks) / 1e6
    conditions.MAX_QUEUED = float("inf")  # a busy machine cannot disturb that clock
    clock._cache_bytes = lambda device: 64  # nor can a warm cache
    yield Case(
        name="negate",
        inputs=lambda: (torch.randn(4),),
        reference=lambda x: ticks.append(200) or -x,
        candidate=lambda x: ticks.append(toy.native.work()) or -x,
    )
"""


def test_a_release_that_cannot_run_the_gate_is_not_skipped_silently(toy):
    toy.write("ci/screens.py", SCREEN)
    toy.release("int other(void) { return 0; }")
    toy.build(COSTS.format(microseconds=1))
    _, result = toy.gate(kind="screen", cases="screens:cases", trials=2, rounds=5)
    assert outcomes(result)["against the last release"] == "inconclusive"


OLD_CASE = (
    'Case(name="old", inputs=lambda: (torch.randn(4),), '
    "reference=call(lambda: 200), candidate=call(toy.native.work))"
)
NEW_CASE = OLD_CASE.replace('"old"', '"new"').replace("work", "more")
NEW_OP = "int work(void) { return 105; } int more(void) { return 1; }"


def screens(*cases, top="", options=""):
    head = SCREEN.partition("    yield")[0].replace("cases(device)", f"cases(device{options})")
    call = "\ndef call(op):\n    return lambda x: ticks.append(op()) or -x\n"
    return head + "".join(f"    yield {case}\n" for case in cases) + call + top


@pytest.mark.parametrize(
    ("today", "options", "tagged"),
    [
        (screens(OLD_CASE, NEW_CASE.replace("toy.native.more", "lambda: toy.native.more()")), {}, False),
        (screens(NEW_CASE, OLD_CASE, top="toy.native.more\n", options=", wide"), {"wide": 1}, True),
    ],
    ids=["raises when called, without git", "raises on import, and has a new option"],
)
def test_a_new_case_is_listed_and_another_fails_for_being_slower_than_the_release(
    toy, today, options, tagged
):
    settings = {"kind": "screen", "cases": "screens:cases", "trials": 2, "rounds": 5}
    toy.write("ci/screens.py", screens(OLD_CASE))
    toy.set_gates(renamed=settings)
    toy.release(COSTS.format(microseconds=100), tagged=tagged)
    toy.write("ci/screens.py", today)
    toy.build(NEW_OP)
    code, result = toy.gate(
        **settings, options=options, speed={"candidate against reference": {"total": 1.0}}
    )
    assert code == 1
    assert outcomes(result)["candidate against reference, total"] == "pass"
    assert outcomes(result)["against the last release"] == "fail"
    assert len(result.inputs["earlier wheels"]) == 64
    assert list(result.details["last_release"]) == ["candidate against reference, old"]
    assert "new since the last release, so not compared: 'candidate against reference, new'" in result.notes


def test_a_gate_that_the_release_lacked_has_only_new_cases(toy):
    toy.set_gates(smoke={"kind": "command", "command": ["true"]})
    toy.release(COSTS.format(microseconds=100), tagged=True)
    toy.write("ci/screens.py", screens(NEW_CASE))
    toy.build(NEW_OP)
    code, result = toy.gate(kind="screen", cases="screens:cases", trials=2, rounds=5)
    assert (code, result.details["new_cases"]) == (0, ["candidate against reference, new"])
