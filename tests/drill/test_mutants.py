import zipfile
from pathlib import Path

import pytest

from drill.faults import OPS, Fault
from drill.mutants import make_mutant
from kernelgate.errors import KernelgateError

ROOT = Path(__file__).parents[2]
FAULT = Fault(what="no bias", op="return right(x, w)")


def write_zip(path, members):
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def test_a_mutant_differs_only_in_the_faults_files(tmp_path):
    members = {OPS.removeprefix("src/"): "good", "plugin/native.so": "good", "other.py": "good"}
    write_zip(tmp_path / "good/a.whl", members)
    archive = write_zip(tmp_path / "fault.zip", {"plugin/native.so": "faulty"})
    make_mutant(ROOT, "cpu", FAULT, archive, tmp_path / "good", tmp_path)
    with zipfile.ZipFile(tmp_path / "a.whl") as wheel:
        ops, native, other = map(wheel.read, members)
    assert (ops.endswith(b"    return right(x, w)"), native, other) == (True, b"faulty", b"good")


def test_a_fault_that_reaches_no_wheel_is_refused(tmp_path):
    write_zip(tmp_path / "good/a.whl", {"other.py": "good"})
    with pytest.raises(KernelgateError, match="planting a fault"):
        make_mutant(ROOT, "cpu", FAULT, None, tmp_path / "good", tmp_path)
