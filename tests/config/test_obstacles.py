"""A mistake in the policy must show before a build, and not after it."""

import pytest
import yaml

from kernelgate.project import Project
from tests.extensions import ROOT, Extension

SCREEN = {"kind": "screen", "cases": "screens:cases"}


def obstacles(root, gate, files=()):
    extension = Extension.scripted(root)
    policy = {"version": 1, "gates": {"checked": gate}, "channels": {"stable": {"targets": ["cpu"]}}}
    extension.write({"ci/policy.yaml": yaml.safe_dump(policy), **dict.fromkeys(files, "")})
    return extension.project.policy_obstacles()


@pytest.mark.parametrize(
    ("gate", "problem", "mending"),
    [
        ({"kind": "tests", "paths": ["checks"]}, "has no checks", "checks/test_it.py"),
        ({"kind": "command", "command": ["true"], "reads": ["docs/a.md"]}, "has no docs/a.md", "docs/a.md"),
        (SCREEN, "Write ci/screens.py", "ci/screens.py"),
        (SCREEN | {"cases": "tiny.screens:cases"}, "tiny.screens:cases", "src/tiny/screens.py"),
        ({"kind": "sanitizer", "cases": ["screens:cases"]}, "Write ci/screens.py", "ci/screens/__init__.py"),
    ],
)
def test_what_a_gate_names_must_be_in_the_project(gate, problem, mending, tmp_path):
    (found,) = obstacles(tmp_path / "before", gate)
    assert problem in found
    assert obstacles(tmp_path / "after", gate, [mending]) == []


def test_our_own_policy_has_none():
    assert Project(ROOT).policy_obstacles() == []
