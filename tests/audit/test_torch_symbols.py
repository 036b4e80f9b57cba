"""`against`, with small stand-ins for two versions of torch, and with the installed one."""

import shutil
import subprocess
import sys
from importlib.metadata import version as installed_version
from importlib.util import find_spec
from pathlib import Path

import pytest

from kernelgate.audit import audit
from kernelgate.build.wheel import own_torch
from kernelgate.errors import BadInput
from kernelgate.gates.kinds import audit as audit_gate
from kernelgate.sandbox.images import host_name
from kernelgate.sandbox.locks import current_lock
from tests.extensions import toolchain
from tests.release.published import PYTHON, serving, write_torch_locks, write_wheel

METADATA = {"demo-1.0.dist-info/METADATA": b"Name: demo\n"}
SCRIPT = """
library() {
  mkdir -p "$(dirname "$1")"
  g++ -shared -fPIC -xc++ - -xnone -Wl,--no-as-needed,-soname,"${1##*/}" -o "$@"
}
for version in old new; do
  lib=$version/torch/lib
  library $lib/libc10.so <<<"namespace c10 { void check($([ $version = old ] && echo int || echo long)) {} }"
  library $lib/libtorch_cpu.so $lib/libc10.so <<<'extern "C" void aoti_torch_add() {}'
  library $lib/libtorch_python.so <<<'namespace torch { void wrap() {} }'
  echo "__version__ = '$version'" >$version/torch/version.py
done
library old/torch/lib/libtorch_cuda.so <<<''
library libhelper.so <<<'void helper() {}'
T=old/torch/lib/libtorch_cpu.so
library module.so $T libhelper.so <<<'#include <iostream>
namespace c10 { void check(int); } void helper(); extern "C" { void aoti_torch_add(); void PyErr_Clear(); }
void f() { c10::check(1); helper(); aoti_torch_add(); PyErr_Clear(); std::cout << 1; }'
library unlinked.so $T <<<'namespace torch { void wrap(); } void f() { torch::wrap(); }'
library forgetful.so $T <<<'void forgotten(); void f() { forgotten(); }'
library cuda.so old/torch/lib/libtorch_cuda.so <<<''
library real.so <<<'namespace c10 { int GetCurrentNUMANode(); int Gone(); }
int f() { return c10::GetCurrentNUMANode() + c10::Gone(); }'
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torches")
    assert toolchain().run(["bash", "-ec", SCRIPT], cwd=folder) == 0
    return folder


def finding(path, torch):
    (found,) = [it for it in audit(path, against=torch).findings if it.check == "against"]
    return found


@pytest.mark.parametrize(("version", "missing"), [("old", ()), ("new", ("c10::check(int)",))])
def test_it_agrees_with_the_dynamic_linker(built, wheel, version, missing):
    extension = wheel({name: (built / name).read_bytes() for name in ("module.so", "libhelper.so")})
    files = {f"torch/lib/{it.name}": it.read_bytes() for it in (built / version).glob("torch/lib/*")}
    for torch in (wheel(files, "torch-2.0-py3-none-any.whl"), built / version, built / version / "torch"):
        report = audit(extension, against=torch)
        assert report.libraries[1].missing_from_torch == missing
        assert finding(extension, torch).level == ("error" if missing else "ok")
    load = [sys.executable, "-c", "import ctypes; ctypes.CDLL('module.so')"]
    search = {"LD_LIBRARY_PATH": f"{built}:{built / version}/torch/lib"}
    assert (b"undefined symbol" in subprocess.run(load, env=search, capture_output=True).stderr) == bool(
        missing
    )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("unlinked.so", "torch::wrap()"),
        ("forgetful.so", "forgotten()"),
        ("cuda.so", "links libtorch_cuda.so, which torch new does not have"),
    ],
)
def test_other_ways_to_fail_at_import(built, name, message):
    found = finding(built / name, built / "new")
    assert (found.level, message in found.message) == ("error", True)


def test_symbols_of_other_libraries_are_not_asked_of_torch(built):
    assert finding(built / "module.so", built / "old").message == "torch old has all 2 symbols that it needs"
    assert finding(built / "libhelper.so", built / "old").message == "it uses none of torch's symbols"


def test_the_installed_torch(built):
    found = finding(built / "real.so", Path(find_spec("torch").origin).parents[1])
    assert f"1 symbols that torch {installed_version('torch')}" in found.message
    assert " lacks: c10::Gone()\n" in found.message


def test_symbols_that_cannot_be_read_do_not_pass(built, compiled):
    assert finding(compiled / "static.a", built / "old").level == "error"


def test_what_is_not_a_torch_is_refused(built, wheel):
    for other in (built, built / "absent.whl", built / "module.so", wheel({"a": b""})):
        with pytest.raises(BadInput):
            audit(built / "module.so", against=other)


def test_a_missing_symbol_fails_the_command(built):
    command = [sys.executable, "-m", "kernelgate", "audit", built / "module.so", "--against"]
    assert subprocess.run([*command, built / "old"], capture_output=True).returncode == 0
    done = subprocess.run([*command, built / "new"], capture_output=True, text=True)
    assert (done.returncode, "c10::check(int)" in done.stdout) == (1, True)


def audits(staged, torches, wheel_folder):
    """What the audit gate says about the torch of each variant. `torches` maps a build to its wheel."""
    matrix = f"version: 1\npython: [{PYTHON}]\ntorch: [{', '.join(torches)}]\ntargets: {{cpu: {{}}}}\n"
    (staged.root / "ci/matrix.yaml").write_text(matrix)
    for variant in staged.project.matrix.variants("cpu"):
        write_torch_locks(staged.project, variant, torches[variant.torch])
        result = audit_gate.run(staged.project, variant, wheel_folder)
        yield from ((check.outcome, check.reason) for check in result.checks if check.name == "against")


def test_each_variant_is_audited_against_its_own_locked_torch(built, staged, wheel, tmp_path, monkeypatch):
    torches = {}
    for build, version in {"2.0.0+cpu": "old", "2.1.0+cpu": "new"}.items():
        files = {
            str(it.relative_to(built / version)): it.read_bytes() for it in (built / version).rglob("*.*")
        }
        torches[build] = write_wheel(tmp_path / "index/cpu/torch", "torch", build, more=files)
    extension = wheel(
        {name: (built / name).read_bytes() for name in ("module.so", "libhelper.so")} | METADATA
    )
    with serving(tmp_path / "index") as url:
        for variable in ("KERNELGATE_TORCH_INDEX", "UV_DEFAULT_INDEX"):
            monkeypatch.setenv(variable, url)
        old, new = audits(staged, torches, extension.parent)
    assert old == ("pass", "torch old has all 2 symbols that it needs")
    assert (new[0], "torch new lacks: c10::check(int)" in new[1]) == ("fail", True)


def test_the_torch_of_the_gates_environment_serves(built, staged, wheel, tmp_path, monkeypatch):
    matrix = f"version: 1\npython: [{PYTHON}]\ntorch: [2.0.0+cpu]\ntargets: {{cpu: {{}}}}\n"
    (staged.root / "ci/matrix.yaml").write_text(matrix)
    (variant,) = (project := staged.project).matrix.variants("cpu")
    write_torch_locks(project, variant, write_wheel(tmp_path / "never served", "torch", "2.0.0+cpu"))
    monkeypatch.setattr(own_torch, "cache_dir", lambda: tmp_path)
    prefix = tmp_path / host_name(current_lock(project, project.matrix.gate_lock(variant)))
    torch = shutil.copytree(built / "old/torch", prefix / f"lib/python{PYTHON}/site-packages/torch")
    (torch / "version.py").write_text("__version__ = '2.0.0+cpu'")
    extension = wheel(
        {name: (built / name).read_bytes() for name in ("module.so", "libhelper.so")} | METADATA
    )
    findings = {it.name: it.reason for it in audit_gate.run(project, variant, extension.parent).checks}
    assert findings["against"] == "torch 2.0.0+cpu has all 2 symbols that it needs"


def test_a_machine_that_has_the_variants_torch_downloads_none(built, staged, wheel, tmp_path):
    import torch

    never_served = write_wheel(tmp_path / "elsewhere", "torch", torch.__version__)
    extension = wheel({"real.so": (built / "real.so").read_bytes()} | METADATA)
    ((outcome, reason),) = audits(staged, {torch.__version__: never_served}, extension.parent)
    assert (outcome, " lacks: c10::Gone()" in reason) == ("fail", True)
