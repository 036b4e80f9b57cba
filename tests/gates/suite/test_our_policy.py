import runpy

import pytest
import torch

from kernelgate.project import Project
from tests.extensions import ROOT


@pytest.mark.parametrize(
    ("target", "chip"),
    [
        ("cpu", None),
        ("sm70", (7, 0)),
        ("sm70", (9, 0)),
        ("sm90", (9, 0)),
        ("sm100", (10, 0)),
        ("sm100", (10, 3)),
    ],
)
def test_it_allows_exactly_what_our_conftest_leaves_out(monkeypatch, target, chip):
    monkeypatch.setenv("KERNELGATE_TEST_DEVICE", "cuda" if chip else "cpu")
    monkeypatch.setenv("KERNELGATE_TEST_TARGET", target)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: chip)
    applies = runpy.run_path(str(ROOT / "tests/ops/conftest.py"))["APPLIES"]
    allowed = Project(ROOT).policy.gates_for(target)["tests"].may_skip
    assert set(allowed) == {f"mark:on({kind})" for kind in applies if not applies[kind]}
