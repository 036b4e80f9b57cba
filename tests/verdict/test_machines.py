"""What a runner's clock, torch and Python may and may not decide."""

import shutil
from datetime import UTC, datetime, timedelta

import pytest
import yaml

from kernelgate.evidence.records import Machine
from kernelgate.project import Project
from kernelgate.release.promote import promote
from tests.staged import REPOSITORY

SLOW = {"outcome": "fail", "speed": True}


def first_cell(staged):
    return staged.verdict("rehearsal").rows[0].cells[0]


def host(capability=None, **software):
    software = {name.replace("_", " "): version for name, version in software.items()}
    return Machine(device="a host", capability=capability, engine="host", software=software)


@pytest.mark.parametrize(("first", "second", "state"), [({}, SLOW, "fail"), (SLOW, {}, "pass")])
def test_a_clock_that_ran_ahead_does_not_make_an_attempt_the_later(staged, first, second, state):
    staged.build("cpu")
    staged.gate("cpu", "tests", finished=datetime.now(UTC) + timedelta(hours=1), **first)
    staged.gate("cpu", "tests", finished=datetime.now(UTC), **second)
    assert first_cell(staged).state == state


def test_a_pass_ends_only_a_slow_run_that_its_machine_knew_of(staged, tmp_path):
    staged.build("cpu")
    staged.gate("cpu", "tests", **SLOW)
    elsewhere = staged.project.evidence.rename(tmp_path / "elsewhere")
    staged.gate("cpu", "tests")
    shutil.copytree(elsewhere, staged.project.evidence, dirs_exist_ok=True)
    assert first_cell(staged).state == "fail"
    staged.gate("cpu", "tests")
    assert first_cell(staged).state == "pass"


@pytest.mark.parametrize("outcome", ["pass", "fail"])
@pytest.mark.parametrize(
    ("software", "objection"),
    [
        ({"python": "3.11.9", "torch": "2.10.0"}, None),
        ({"python": "3.11.9", "torch": "2.10.0", "torch_build": "2.10.0+cu128"}, None),
        ({"python": "3.12.1", "torch": "2.10.0"}, "under Python 3.12.1"),
        ({"python": "3.11.9", "torch": "2.11.0"}, "under torch 2.11.0,"),
        ({"python": "3.11.9", "torch": "2.10.0", "torch_build": "2.10.0+cu130"}, "under torch 2.10.0+cu130"),
        ({"python": "3.11.9"}, "under no torch"),
    ],
)
def test_a_run_under_other_software_neither_passes_nor_fails(staged, software, objection, outcome):
    staged.build("cpu")
    staged.gate("cpu", "tests", outcome, machine=host(**software), wanted_torch="2.10.0+cu128")
    cell = first_cell(staged)
    assert cell.state == ("inconclusive" if objection else outcome)
    assert (objection or "") in cell.reason


def test_wheels_that_link_no_torch_reach_our_hopper_tag_under_any(staged):
    ours = yaml.safe_load((REPOSITORY / "ci/policy.yaml").read_text())["channels"]["hopper"]
    (staged.root / "ci/matrix.yaml").write_text("version: 1\npython: [3.11, 3.12]\ntargets: {sm90: {}}\n")
    staged.change_policy(channels={"hopper": ours}, keys={})
    staged.build("sm90", "3.12")
    machine = host("9.0", python="3.12.3", torch="2.11.0", torch_build="2.11.0+cu130")
    for gate in staged.project.policy.gates:
        staged.gate("sm90", gate, python="3.12", machine=machine)
    promote(staged.project, "hopper")
    assert staged.tags() == ["hopper-v1.2.3"]


def test_a_channel_can_require_that_the_gate_saw_a_verified_build(staged):
    staged.change_policy(channels={"rehearsal": {"targets": ["cpu"], "verified_build": True}})
    staged.complete("cpu")
    assert "Run `kernelgate build cpu --verify`" in staged.reasons("rehearsal")
    staged.build("cpu", verified=True)
    assert "the gate saw a build without --verify" in staged.reasons("rehearsal")
    staged.complete("cpu", verified=True)
    assert staged.verdict("rehearsal").passed


def test_our_stable_channel_does():
    assert Project(REPOSITORY).policy.channels["stable"].verified_build
