import base64
import json
import shutil

import pytest

from kernelgate.errors import BadInput, Failed
from kernelgate.release.promote import promote


def only(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


def attempt(staged, gate="tests"):
    return only(staged.root, f"evidence/sm70/*/{gate}/*.json")


def instead(gate="tests", *outcome, **changes):
    """Replaces sm70's evidence by a set in which one attempt differs."""

    def spoil(staged):
        shutil.rmtree(staged.root / "evidence/sm70")
        staged.gate("sm70", "gsm8k" if gate == "tests" else "tests")
        staged.gate("sm70", gate, *outcome, **changes)

    return spoil


def edit_evidence(path):
    envelope = json.loads(path.read_text())
    payload = base64.b64decode(envelope["payload"]).replace(b"went well", b"was great")
    path.write_text(json.dumps(envelope | {"payload": base64.b64encode(payload).decode()}))


def claim_a_container_build(staged):
    shutil.rmtree(staged.root / "evidence/sm70")
    staged.complete("sm70", engine="host")
    record = only(staged.root, "dist/sm70/*/build.json")
    record.write_text(record.read_text().replace('"host"', '"podman"'))


def tag_elsewhere(staged):
    staged.git("tag", "v1.2.3", staged.git("commit-tree", "HEAD^{tree}", "-m", "Elsewhere"))


def reuse_another_targets_evidence(staged):
    shutil.copy(only(staged.root, "evidence/sm100/*/tests/*.json"), attempt(staged).parent)


BLOCKERS = {
    "the wheel demo_sm70": lambda it: only(it.root, "dist/sm70/*/*.whl").write_text("other"),
    "the evidence is for other wheels": lambda it: it.build("sm70", content="other"),
    "was edited after it was signed": lambda it: edit_evidence(attempt(it)),
    "is truncated": lambda it: attempt(it).write_bytes(attempt(it).read_bytes()[:200]),
    "but was removed": lambda it: attempt(it).unlink(),
    "no trusted log lists": lambda it: only(it.root, "evidence/sm70/log-*").unlink(),
    "is for another target, sm100": reuse_another_targets_evidence,
    "never run": lambda it: shutil.rmtree(it.root / "evidence/sm70"),
    "not built": lambda it: shutil.rmtree(it.root / "dist/sm70"),
    "signed by an unknown key": instead(key="stranger"),
    "sm100-box, a key for another target": instead(key="sm100"),
    "not signed": instead(key=None),
    "ran at another commit": instead(commit="f" * 40),
    "ran under another policy": instead(policy="f" * 64),
    "used another dataset": instead("gsm8k", inputs={"dataset": "easier"}),
    "used another model": instead("gsm8k", inputs={"model": "smaller"}),
    "ran on a dirty tree": instead(dirty=True),
    "stand-in: pass on NVIDIA H100": instead(on="9.0"),
    "stand-in: pass on a CPU": instead(on=None),
    "ran on the host": instead(engine="host"),
    "fail: check: it was a fail": instead("tests", "fail"),
    "inconclusive: check": instead("tests", "inconclusive"),
    "the gate checked nothing": instead(result={"checks": []}),
    "the tree is dirty: notes.txt": lambda it: (it.root / "notes.txt").touch(),
    "built from a dirty tree": lambda it: it.build("sm70", dirty=True),
    "built at another commit": lambda it: it.build("sm70", commit="f" * 40),
    "built on the host": lambda it: it.build("sm70", engine="host"),
    "the gate saw a host build": claim_a_container_build,
    "build.json is missing": lambda it: only(it.root, "dist/sm70/*/build.json").write_text("{"),
    "different versions": lambda it: it.complete("sm70", version="1.2.4"),
    "v1.2.3 is already tagged at another commit": tag_elsewhere,
    "was made by hand": lambda it: it.git("tag", "--annotate", "--message=Mine", "v1.2.3"),
    "not a git checkout": lambda it: shutil.rmtree(it.root / ".git"),
}


def test_complete_evidence_passes(ready):
    verdict = ready.verdict()
    assert (verdict.passed, verdict.tag, verdict.reasons) == (True, "v1.2.3", [])


@pytest.mark.parametrize("reason", BLOCKERS)
def test_each_fault_blocks_promotion_with_its_own_reason(ready, reason):
    BLOCKERS[reason](ready)
    with pytest.raises(Failed, match=reason):
        promote(ready.project, "stable")
    assert not list(ready.project.releases.iterdir())


def test_a_backup_beside_a_build_is_no_build(ready):
    shutil.copytree(ready.root / "dist/sm70/py3.11", ready.root / "dist/sm70/py3.11.bak")
    assert [row.variant.label for row in ready.verdict().rows] == ["py3.11", "py3.11"]
    assert ready.verdict().passed


def test_unsigned_evidence_that_was_edited_blocks(staged):
    staged.complete("cpu")
    edit_evidence(only(staged.root, "evidence/cpu/*/tests/*.json"))
    assert "was edited or renamed" in staged.reasons("rehearsal")


def test_a_target_with_no_gates_or_no_key_blocks(staged):
    staged.change_policy(gates={"tests": {"kind": "tests", "targets": ["sm70"]}}, keys={})
    staged.build("cpu")
    assert "no gate for cpu" in staged.reasons("rehearsal")
    assert "no key for sm70" in staged.reasons()


def test_a_misspelt_target_does_not_excuse_a_gate(staged):
    staged.change_policy(gates={"tests": {"kind": "tests", "targets": ["sm71"]}})
    with pytest.raises(BadInput, match=r"gates\.tests\.targets.*'sm71'"):
        staged.verdict()


def test_a_channel_that_lists_pythons_needs_them_all(staged):
    staged.change_policy(channels={"both": {"targets": ["cpu"], "python": ["3.11", "3.12"]}})
    staged.complete("cpu", "3.11")
    assert "cpu py3.12 tests: missing: not built" in staged.reasons("both")
    staged.complete("cpu", "3.12")
    assert staged.verdict("both").passed


def test_any_other_channel_leaves_out_builds_that_were_not_gated(staged):
    staged.build("cpu", "3.11")
    assert not staged.verdict("rehearsal").passed
    staged.complete("cpu", "3.12")
    verdict = staged.verdict("rehearsal")
    assert verdict.passed
    assert [(row.variant.python, row.left_out) for row in verdict.rows] == [("3.11", True), ("3.12", False)]


def test_it_says_so_while_none_has_passed(staged):
    def notes(channel):
        return {note for row in staged.verdict(channel).rows for cell in row.cells for note in cell.notes}

    staged.build("cpu", "3.11")
    assert not notes("rehearsal")
    staged.build("cpu", "3.12")
    assert notes("rehearsal") == {"one Python and torch is enough"}
    staged.change_policy(channels={"both": {"targets": ["cpu"], "python": ["3.11", "3.12"]}})
    assert not notes("both")


@pytest.mark.parametrize("hide", ["nothing", "evidence", "wheel"])
def test_a_failed_build_is_never_left_out(staged, hide):
    staged.complete("cpu", "3.12")
    wheel = staged.build("cpu", "3.11")
    failure = staged.gate("cpu", "tests", "fail", python="3.11")
    if hide == "evidence":
        shutil.rmtree(failure.parents[1])
    if hide == "wheel":
        wheel.write_text("no longer the wheel that failed")
    assert "cpu py3.11" in staged.reasons("rehearsal")
