"""A fault is told at once, so that it outlives a later trial that never returns."""

import pytest
import torch

from kernelgate.gates.child import checks
from kernelgate.gates.kinds.screen.results import check_results
from kernelgate.gates.screen import Case, Size


@pytest.fixture
def told(monkeypatch):
    found = []
    monkeypatch.setattr(checks, "on_wrong_result", [found.append])
    return found


def test_it_is_told_before_the_next_input_is_made(judge, told):
    def inputs():
        if told:
            raise KeyboardInterrupt
        return (torch.randn(3, 5),)

    with pytest.raises(KeyboardInterrupt):
        judge(lambda x: x * 3, inputs=inputs)
    (check,) = told
    assert check.reason.startswith("input 0: ")


def test_it_has_the_name_of_the_final_check_and_so_is_listed_once(judge, told):
    result = judge(
        lambda x: x * 3 if len(x) == 1 else x * 2, inputs=lambda n: (torch.randn(n),), sizes={"n": Size(8)}
    )
    assert {check.name for check in told} == {"candidate against reference, a: sizes"}
    assert [check.name for check in result.checks if check.outcome == "fail"] == [told[0].name]


def test_one_that_a_changing_weight_explains_is_not_told(judge, told):
    def accumulate(x, total):
        return total.add_(x) * 2

    result = judge(lambda x, total: accumulate(x, total), reference=accumulate, weights=(torch.ones(3, 5),))
    assert (result.outcome, told) == ("pass", [])


def test_the_cases_after_one_that_is_wrong_at_once_are_still_judged(device, tmp_path):
    def case(name, factor):
        return Case(
            name=name,
            inputs=lambda: (torch.randn(3),),
            reference=lambda x: x * 2,
            candidate=lambda x: x * factor,
        )

    with torch.no_grad():
        result = check_results([case("a", 3), case("b", 4)], 2, device, tmp_path)
    failed = {check.name for check in result.checks if check.outcome == "fail"}
    assert failed == {"candidate against reference, a", "candidate against reference, b"}
