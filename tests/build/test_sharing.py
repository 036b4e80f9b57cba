"""Labels, sdists and shared wheels, with a C library that is quick to compile and links no torch."""

import subprocess
import tarfile
from zipfile import ZipFile

import pytest
import yaml

from kernelgate.build.needs import read_needs
from kernelgate.build.record import read_build
from kernelgate.build.sharing import build_variants
from kernelgate.errors import BadInput
from kernelgate.sandbox.engines import HOST
from kernelgate.sandbox.locks import read_lock, request
from tests.extensions import PYTHON, Extension

TORCHES = ["2.10.0+cpu", "2.11.0+cpu"]
SCRIPT = 'gcc -shared -fPIC op.c -o "$OUT/libtiny.so"'


def extension_with(root, abi, policy=None, **matrix):
    """Each lock is our own toolchain's, as if it had been solved for that variant."""
    tag = f"cp{PYTHON.replace('.', '')}-{abi}-linux_x86_64"
    settings = {"targets": {"cpu": {}}, "torch": TORCHES} | matrix
    extension = Extension.scripted(root, SCRIPT, package={"env": {"TAG": tag}}, **settings)
    project, ours = extension.project, read_lock(root / f"ci/locks/build-py{PYTHON}.json")
    for which in map(project.matrix.build_lock, project.variants("cpu")):
        lock = ours.model_copy(update={"requested": request(project, which)})
        extension.write({which.path: lock.text()})
    extension.commit({"op.c": "int op(void) { return 1; }", "ci/policy.yaml": yaml.safe_dump(policy or {})})
    return extension.project


def built(project, **options):
    return list(build_variants(project, project.variants("cpu"), HOST, **options))


def test_an_abi3_wheel_without_libtorch_is_compiled_once_for_every_python_and_torch(tmp_path, capfd):
    project = extension_with(tmp_path, "abi3", python=["3.19", PYTHON], torch=TORCHES[::-1])
    records = built(project, verify=True)

    assert "".join(capfd.readouterr()).count("Building . for") == 1
    assert [read_build(project.dist / it.variant.folder) for it in records] == records
    assert sorted(it.variant for it in records) == sorted(project.variants("cpu"))
    assert {(it.maker.python, it.maker.torch) for it in records} == {(PYTHON, TORCHES[0])}
    ((name, _),) = {item for record in records for item in record.wheels.items()}
    assert name.startswith("tiny-1.0+cpu-")
    assert name.endswith("-abi3-manylinux_2_28_x86_64.whl")
    with tarfile.open(project.dist / records[0].variant.folder / "tiny-1.0.tar.gz") as sdist:
        assert {"tiny-1.0/op.c", "tiny-1.0/PKG-INFO"} <= set(sdist.getnames())
        assert b"Version: 1.0\n" in sdist.extractfile("tiny-1.0/PKG-INFO").read()


def test_the_variant_for_pypi_has_no_label(tmp_path):
    policy = {"pypi": {"target": "cpu", "torch": TORCHES[1]}}
    records = built(extension_with(tmp_path, "abi3", policy=policy))
    (name,) = records[1].wheels
    assert name.startswith("tiny-1.0-cp")


def test_a_false_claim_of_one_build_is_refused(tmp_path):
    abi = f"cp{PYTHON.replace('.', '')}"
    with pytest.raises(BadInput, match="not an abi3 wheel"):
        built(extension_with(tmp_path, abi, one_build_for=["python"]))


@pytest.mark.parametrize(
    ("symbol", "needed"),
    [("puts", "none"), ("aoti_torch_get_dim", "stable"), ("_ZN3c105Error4whatEv", "exact")],
)
def test_the_symbols_say_how_far_a_wheel_depends_on_torch(tmp_path, symbol, needed):
    source = f"void {symbol}(); void op(void) {{ {symbol}(); }}"
    command = ["gcc", "-w", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "op.so"]
    subprocess.run(command, input=source, text=True, check=True)
    with ZipFile(tmp_path / "a.whl", "w") as wheel:
        wheel.write(tmp_path / "op.so", "a/op.so")
    assert read_needs(tmp_path / "a.whl").torch == needed
