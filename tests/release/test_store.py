import base64
import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from google.protobuf import json_format
from in_toto_attestation.v1 import statement, statement_pb2

from kernelgate.evidence import store
from kernelgate.evidence.envelope import PAYLOAD_TYPE
from kernelgate.evidence.records import Timing


def cells(staged, channel="stable"):
    return staged.verdict(channel).rows[0].cells


def test_evidence_is_an_in_toto_statement_in_a_dsse_envelope(staged):
    """Checked with in-toto's own bindings, and with the signature's input spelt out as DSSE defines it."""
    wheel = staged.build("sm70")
    envelope = json.loads(staged.gate("sm70", "tests").read_text())
    payload = base64.b64decode(envelope["payload"])
    public = Ed25519PublicKey.from_public_bytes(bytes.fromhex(staged.settings["keys"]["sm70-box"]["public"]))
    signed = b"DSSEv1 28 application/vnd.in-toto+json %d %b" % (len(payload), payload)
    public.verify(base64.b64decode(envelope["signatures"][0]["sig"]), signed)

    parsed = statement.Statement.copy_from_pb(json_format.Parse(payload, statement_pb2.Statement()))
    parsed.validate()
    assert [subject.name for subject in parsed.pb.subject] == [wheel.name]


def test_attempts_saved_at_once_are_all_kept_and_logged(staged):
    staged.build("cpu")
    attempts = [staged.evidence("cpu", "tests") for _ in range(12)]
    with ThreadPoolExecutor(6) as pool:
        paths = list(pool.map(lambda evidence: store.save(staged.project, evidence), attempts))
    assert len(cells(staged, "rehearsal")[0].attempts) == 12
    for path in paths:
        path.unlink()
    assert len(store.attempts.read_evidence(paths[0].parents[2], [paths[0].parents[1].name]).damaged) == 12


def test_evidence_from_two_machines_merges_by_copying(staged, tmp_path):
    staged.build("sm70")
    staged.gate("sm70", "tests")
    elsewhere = staged.project.evidence.rename(tmp_path / "elsewhere")
    staged.gate("sm70", "gsm8k")
    shutil.copytree(elsewhere, staged.project.evidence, dirs_exist_ok=True)
    assert [cell.state for cell in cells(staged)] == ["pass", "pass"]


def test_an_unsigned_run_leaves_the_runners_log_alone(ready):
    ready.gate("sm70", "tests", key=None, on="9.0")
    assert ready.verdict().passed


def test_the_archive_brings_a_failure_back_into_a_fresh_workspace(staged, tmp_path, monkeypatch):
    monkeypatch.setenv(store.ARCHIVE_VARIABLE, str(tmp_path / "archive"))
    staged.build("sm70")
    staged.gate("sm70", "tests", "fail")
    shutil.rmtree(staged.project.evidence)
    staged.gate("sm70", "tests")
    assert cells(staged)[0].state == "fail"


def test_an_unbounded_interval_is_read_back(staged):
    staged.build("cpu")
    timing = Timing(name="t", control_us=1, candidate_us=1, ratio=math.nan, low=0, high=math.inf)
    staged.gate("cpu", "tests", result={"timings": [timing]})
    (read,) = cells(staged, "rehearsal")[0].shown.evidence.result.timings
    assert math.isnan(read.ratio) and read.high == math.inf


def test_an_envelope_saved_again_by_an_editor_reads_the_same(ready):
    for path in ready.project.evidence.rglob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2)
        path.write_text(text + "\n\n", encoding="utf-8-sig", newline="\r\n")
    assert ready.verdict().passed


@pytest.mark.parametrize(
    "content",
    [
        "",
        "null",
        "[" * 100_000,
        '{"payload": 1, "payloadType": 2, "signatures": 3}',
        *(
            json.dumps(
                {"payload": "", "payloadType": PAYLOAD_TYPE, "signatures": [{"keyid": key, "sig": ""}]}
            )
            for key in ([], 1, "z")
        ),
    ],
    ids=range(7),
)
def test_junk_among_the_evidence_blocks_without_a_crash(ready, content):
    next(ready.project.evidence.glob("sm70/*/tests")).joinpath("junk.json").write_text(content)
    assert "sm70 py3.11 tests: damaged" in ready.reasons()
