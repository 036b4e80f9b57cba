from pathlib import Path

import pytest

from drill.faults import edited, faults_for
from kernelgate.project import Project

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("target", Project(ROOT).matrix.targets)
def test_every_fault_still_applies_and_names_a_real_gate(target):
    faults, gates = faults_for(target), Project(ROOT).policy.gates_for(target)
    assert len(faults) >= 20
    for fault in faults.values():
        assert fault.reason or fault.expected == "fail"  # or a gate that lacks its data would count
        assert fault.server or fault.shorter.keys() <= dict(gates[fault.gate]).keys()
        for path, text in edited(ROOT, fault.edits(target)).items():
            assert text != (ROOT / path).read_text()
            if path.endswith(".py"):
                compile(text, path, "exec")


def test_the_drill_is_in_no_packages_sources():
    sources = [source for package in Project(ROOT).matrix.packages for source in package.sources]
    assert sources
    assert not any((ROOT / "drill").is_relative_to(ROOT / source) for source in sources)
