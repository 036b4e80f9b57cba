"""The check that the scripts for a server's answers share."""

from collections import Counter

import pytest

from benchmarks.answers import ROUTES, took


@pytest.mark.parametrize(
    ("routes", "missing"),
    [
        ({"plain": 4, "experts": 2}, []),
        ({"plain": 4, "torch": 2}, ["experts"]),
        (Counter(plain=0, experts=2), ["plain"]),
        ({}, ["plain", "experts"]),
    ],
)
def test_answers_fail_unless_each_of_our_kernels_ran(routes, missing, capsys):
    assert took(ROUTES["experts"], routes) == (not missing)
    said = [line.split(".")[0] for line in capsys.readouterr().out.splitlines()]
    assert said == [f"FAIL: no call took the route {route}" for route in missing]
