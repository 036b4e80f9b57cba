import itertools
import sys
import time
import types

import pytest
import torch

from kernelgate.errors import BadInput
from kernelgate.gates.kinds.screen import gate
from kernelgate.gates.kinds.screen.results import check_results
from kernelgate.gates.screen import Case

from ..toy import job_for, outcomes


@pytest.fixture
def screen(tmp_path, monkeypatch, clock):
    """Screens `x * 2` against a candidate."""

    def run(candidate, settings=(), **case):
        case = {"name": "double", "inputs": lambda: (torch.randn(3, 5),), "reference": lambda x: x * 2} | case
        case.setdefault("timed", False)
        module = types.SimpleNamespace(
            cases=lambda device: [Case(candidate=candidate, **case)] if candidate else []
        )
        monkeypatch.setitem(sys.modules, "screens", module)
        job = job_for(
            {
                "kind": "screen",
                "cases": "screens:cases",
                "trials": 8,
                "rounds": 8,
                "probe_seconds": 0,
                **dict(settings),
            },
            tmp_path,
        )
        return gate.run(job, job.gate)

    return run


def one_bit_off(x):
    y = x * 2
    y.view(torch.int32)[1, 2] ^= 1
    return y


def test_equal_results_pass(screen):
    result = screen(lambda x: x + x)
    assert (result.outcome, result.summary) == ("pass", "candidate against reference: 8 of 8 bitwise")


def test_a_claim_is_bitwise_only_if_all_its_cases_are(tmp_path):
    cases = [
        Case(
            name=name,
            inputs=lambda: (torch.randn(8),),
            reference=torch.neg,
            candidate=lambda x: -x,
            tolerance=it,
        )
        for name, it in (("exact", None), ("close", 1e-6))
    ]
    assert (
        "4 of 4 within tolerance" in check_results(cases, 2, torch.device("cpu"), tmp_path / "site").summary
    )


def test_one_bit_fails_with_the_count_the_place_and_both_values(screen):
    result = screen(one_bit_off)
    assert result.incorrect
    assert "1 of 15 values differ, first at [1, 2]: " in result.reason
    assert screen(one_bit_off, tolerance=1e-6).outcome == "pass"


@pytest.mark.parametrize(
    ("candidate", "tolerance", "reason"),
    [
        (lambda x: x * 2.01, 1e-3, "differ"),
        (lambda x: (x * 2).double(), None, "torch.float64"),
        (lambda x: (x * 2)[:1], 1.0, "shapes"),
        (lambda x: x / 0, 1.0, "differ"),
        (lambda x: x * torch.nan, lambda expected, x: expected.abs() * 1e9, "NaN"),
        (lambda x: x * 2 + torch.rand(()) * 1e-4, 1e-2, "change between two runs"),
    ],
)
def test_wrong_results_fail(screen, candidate, tolerance, reason):
    result = screen(candidate, tolerance=tolerance)
    assert result.outcome == "fail"
    assert reason in result.reason


def test_an_output_that_is_left_as_it_was_is_seen(screen):
    buffer, calls = torch.zeros(3, 5), itertools.count()
    result = screen(lambda x: torch.mul(x, 2, out=buffer) if next(calls) == 0 else buffer)
    assert "never written" in result.reason


def test_a_stale_input_fails(screen):
    seen = []
    assert screen(lambda x: seen.append(x.clone()) or seen[0] * 2).outcome == "fail"


def test_in_place_functions_and_several_outputs(screen):
    result = screen(lambda x: (x.mul_(2), x.argmax(1)), reference=lambda x: (x.add_(x), x.argmax(1)))
    assert result.outcome == "pass"


def test_a_screen_that_could_not_have_failed_is_inconclusive(screen):
    assert screen(lambda x: x * 2, inputs=lambda: (torch.zeros(3),)).outcome == "inconclusive"
    assert screen(None).outcome == "inconclusive"


def sleeping(seconds):
    return lambda x: time.sleep(seconds) or x * 2


def test_a_slow_candidate_fails_on_speed_alone(screen):
    limits = {"speed": {"candidate against reference": {"each": 0.9}}}
    result = screen(sleeping(0.02), limits, timed=True, calls=43)
    assert (result.outcome, result.incorrect) == ("fail", False)
    assert result.details["ms a token"]["candidate against reference"]["candidate"] == pytest.approx(
        43 * 20, rel=1e-3
    )


def test_a_reference_that_does_extra_work_hits_the_ceiling(screen):
    limits = {"speed": {"candidate against reference": {"ceiling": 1.5}}}
    result = screen(lambda x: x * 2, limits, reference=sleeping(0.02), timed=True)
    assert outcomes(result)["candidate against reference: ceiling"] == "fail"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"speed": {"candidate vs reference": {"each": 1}}}, "the timed claims are"),
        ({"cases": "screens:caess"}, "neither in the wheels nor in ci/"),
        ({"cases": "scrrens:cases"}, "neither in the wheels nor in ci/"),
        ({"options": {"size": 3}}, "size"),
    ],
)
def test_a_slip_in_the_policy_is_bad_input(screen, settings, message):
    with pytest.raises(BadInput, match=message):
        screen(lambda x: x * 2, settings, timed=True)


@pytest.mark.parametrize(("limits", "outcome"), [({}, "pass"), ({"total": 0.01}, "inconclusive")])
def test_a_busy_machine_blocks_only_a_screen_whose_speed_is_judged(screen, monkeypatch, limits, outcome):
    states = iter([{}, {"seconds running": 1, "seconds queued": 9}])
    monkeypatch.setattr(gate, "conditions", lambda device: next(states))
    settings = {"speed": {"candidate against reference": limits}}
    result = screen(sleeping(0.01), settings, reference=sleeping(0.01), timed=True)
    assert result.outcome == outcome
    assert "queued for a core" in "".join([result.reason, *result.notes])


def test_a_backward_pass_is_timed(screen):
    def backward(x):
        time.sleep(0.01)
        return torch.autograd.grad(x.requires_grad_().square().sum(), x)[0]

    with torch.no_grad():
        result = screen(backward, reference=sleeping(0.02), timed=True)
    assert (result.outcome, result.timings[0].ratio) == ("pass", pytest.approx(2, rel=1e-3))
