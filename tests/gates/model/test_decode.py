import pytest

from kernelgate.gates.model import decode

from ..toy import job_for, outcomes
from . import doubles


@pytest.fixture
def run(tmp_path, clock):
    doubles.tiny_model("llama").save_pretrained(tmp_path / "model")

    def run(**options):
        gate = {"kind": "decode", "model": {"folder": "model"}, "dtype": "float32", "routes": ["kernel"]}
        gate |= {"arms": f"{doubles.__name__}:arms", "options": options, "prompt_tokens": 8, "new_tokens": 9}
        job = job_for(gate, tmp_path, model=tmp_path / "model")
        return decode.run(job, job.gate)

    return run


def test_a_faster_candidate_passes_and_only_its_decode_steps_count(run):
    result = run(control_sleep=0.05)
    assert result.outcome == "pass"
    assert result.details["routes"] == {"control": {}, "candidate": {"kernel": 3 * 8}}
    assert result.details["rates"]["control"] == pytest.approx([20] * 3, rel=1e-3)  # so without prefill


def test_a_slower_candidate_fails(run):
    assert outcomes(run(sleep=0.05))["candidate against control"] == "fail"


def test_speed_does_not_excuse_a_fallback_or_nans(run):
    seen = outcomes(run(route="torch", decode_gain="nan"))
    assert (seen["kernel ran"], seen["finite"]) == ("fail", "fail")
