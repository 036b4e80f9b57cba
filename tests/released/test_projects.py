"""A release's config, locks, evidence and release folders open today."""

import json
import runpy
import subprocess
import sys
from types import ModuleType

import pytest

from kernelgate.config.policy import digest_of
from kernelgate.config.variants import LockId, Variant
from kernelgate.git import git
from kernelgate.project import Project
from kernelgate.release.previous import earlier_release
from kernelgate.sandbox.locks import checked_gate_lock, current_lock
from tests.extensions import Extension
from tests.released.compare import includes


def test_a_project_as_init_wrote_it(unpack, monkeypatch):
    monkeypatch.setitem(sys.modules, "scale_add", ModuleType("scale_add"))  # it is not built
    root = unpack("adopted.tar.xz")
    project = Project(root)
    assert all(project.policy.gates_for(target) for target in project.matrix.targets)
    assert callable(runpy.run_path(str(root / "ci/screens.py"))["cases"])
    sessions = subprocess.check_output([sys.executable, "-m", "nox", "--list"], cwd=root, text=True)
    for name in ("promote", *(f"{verb}-{it}" for verb in ("build", "gate") for it in project.matrix.targets)):
        assert name in sessions


def test_policies_keep_their_digests(stored, unpack):
    """Evidence names them, so a new digest would make all of it stale."""
    policy = Project(unpack("config.tar.xz")).policy
    then = json.loads((stored / "digests.json").read_text())
    assert policy.digest == then["policy"]
    for target, digests in then["gates"].items():
        assert {name: digest_of(gate) for name, gate in policy.gates_for(target).items()} == digests


def test_locks_still_match_their_matrix(unpack):
    project = Project(unpack("config.tar.xz"))
    for python in project.matrix.python:
        assert current_lock(project, LockId("build", python)).conda
        assert "sm_70" in checked_gate_lock(project, Variant("sm70", python)).torch_architectures
        assert checked_gate_lock(project, Variant("cpu", python)).conda


@pytest.fixture
def tagged(stored, unpack, tmp_path):
    """A clone at a signed release's tag, with its dist/, evidence/ and releases/."""
    git(tmp_path, "clone", "--quiet", str(stored / "tiny.bundle"), "project")
    return Extension(unpack("tiny-outputs.tar.xz"))


def test_evidence_gives_the_status_that_it_gave(stored, tagged):
    then = json.loads((stored / "tiny-status.json").read_text())
    now = json.loads(tagged.run("status", "--json"))
    assert then["passed"] and includes(now, then), now
    assert "Already tagged v1.0" in tagged.run("promote", "stable")


def test_a_signed_release_verifies_until_it_is_touched(tagged):
    said = tagged.run("verify", "releases/v1.0")
    assert "signatures: checked" in said and "tag: made for these very files" in said
    assert earlier_release(tagged.project, "cpu", "1.1")[0] == "v1.0"
    next((tagged.root / "releases/v1.0").rglob("*.whl")).write_bytes(b"other")
    assert "does not verify" in tagged.run("verify", "releases/v1.0", expect=1)
