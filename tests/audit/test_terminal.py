import json
import subprocess
import sys

from kernelgate import progress
from kernelgate.audit import audit


def run(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "kernelgate", "audit", *arguments], capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


def test_the_three_answers_and_the_missing_kernel(compiled):
    status, output = run(compiled / "mixed.so")
    assert status == 0
    assert "V100 (sm_70):   some kernels missing (1 of 2)\n      void ampere<(int)3>(float *)" in output
    assert "H100 (sm_90):   native, with driver 525 or later (built by CUDA 12.9)" in output
    assert "B200 (sm_100):  no" in output


def test_require_makes_it_a_gate(compiled, tmp_path):
    library = compiled / "mixed.so"
    (tmp_path / "kernels.yaml").write_text("kernels: [{match: '*ampere*', only: [9.0]}]")
    assert run(library, "--require", "sm_90")[0] == 0
    assert run(library, "--require", "sm_90", "sm70")[0] == 1
    assert run(library, "--require", "9.0,7.0", "--config", tmp_path / "kernels.yaml")[0] == 0
    assert run(library, "--require", "volta")[0] == 2
    status, output = run(library, "--require", "9.0", "--require", "10.0", "--json")
    assert (status, json.loads(output)["passed"]) == (1, False)


def test_a_wheel_that_was_altered_fails_and_its_names_stay_text(wheel):
    status, output = run(wheel({"[bold]\x1b[2J": b""}, recorded={"other": b""}))
    assert status == 1
    assert "[bold]?[2J is not listed" in output


def test_progress_goes_to_standard_error(compiled, wheel, monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    audit(wheel({"\x1b[2J.so": (compiled / "mixed.so").read_bytes()}))
    out, err = capsys.readouterr()
    assert (out, "\x1b" in err) == ("", False)
    assert ".so': 2 of 2" in err
    assert ".whl: 3 of 3" in err
