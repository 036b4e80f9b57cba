"""One hunt in a small package, as a user runs it, and what it shows."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from kernelgate.cli import app
from kernelgate.errors import BadInput

PACKAGE = """
import ctypes, os, pathlib, torch

def crashes_on_one_row(x):
    if len(x) == 1:
        ctypes.string_at(0)
    return flat(x)

def flat(x):
    return 2 * x.as_strided((x.numel(),), (1,)).view(x.shape)

def checked(x):
    return flat(x.contiguous()).cumsum(0)

def lookup(table, index):
    if index.numel() and index.max() >= len(table):
        os.abort()
    return table[index].cumsum(0).cumsum(1)

def slips_once(x):
    mark = pathlib.Path("slipped")
    if x.storage_offset() and not mark.exists():
        mark.touch()
        return x
    return x.cumsum(0)

_by_shape, _by_process = {}, {}

def caches_by_shape(x, eps):
    return eps + x.cumsum(0) / _by_shape.setdefault(x.shape, x[0].item())

def caches_without_its_base(x, base):
    return x.cumsum(0) * _by_shape.setdefault(len(x), base ** -torch.arange(len(x)))

def caches_without_its_default(x, /, eps=0.5, *, base=2.0):
    return x.cumsum(0) * _by_shape.setdefault(-len(x), base ** -torch.arange(len(x))) + eps

def draws_once(x):
    return x.cumsum(0) * _by_process.setdefault("scale", 1 + int.from_bytes(os.urandom(2)))

def samples(x, generator, then):
    return then(x + torch.rand(x.shape, generator=generator))

def save(x, path):
    path.write_text(path.read_text() + "once")

def _private(x):
    return flat(x)

class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, rows: rows.cumsum(0))
    backward = staticmethod(lambda ctx, gradient: gradient)

def _differentiable():
    class Scan(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.cumsum(0))
        backward = staticmethod(lambda ctx, gradient: gradient.flip(0).cumsum(0).flip(0))
    return Scan.apply

scan = _differentiable()

@torch.library.custom_op("hunted::total", mutates_args=())
def total(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(0)

def _make():
    class Running(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))
            self.activation = lambda x: x.cumsum(0)

        def forward(self, x):
            return self.activation(x) + self.total.add_(1)
    return Running()

running = _make()

class Descent(torch.optim.Optimizer):
    tuned = []

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.rate = 0.5

    @torch.no_grad()
    def step(self):
        for _ in range(1 if self.tuned else 3):
            for p in self.param_groups[0]["params"]:
                p -= self.rate * p.grad
        self.tuned[:] = [True]

torch.library.define("hunted::scan", "(Tensor x) -> Tensor")
torch.library.impl("hunted::scan", "cpu", lambda x: x.as_strided(x.shape, (1,)).cumsum(0))
"""
TESTS = """
import os, pytest, torch, hunted
from hunted import checked

torch.manual_seed(0)

def test_functions(tmp_path):
    hunted.crashes_on_one_row(torch.randn(4, 6))
    checked(torch.randn(8))
    hunted.lookup(torch.randn(4, 4), torch.tensor([3, 1, 0, 2]))
    hunted.slips_once(torch.randn(8))
    hunted.caches_by_shape(torch.randn(8), 0.1)
    hunted.caches_without_its_base(torch.randn(8), 2.0)
    hunted.caches_without_its_default(torch.randn(8), 0.1)
    hunted.draws_once(torch.randn(8))
    hunted.samples(torch.randn(8), torch.Generator(), lambda x: 2 * x)
    hunted._private(torch.randn(8))
    (file := tmp_path / "saved").write_text("")
    hunted.save(torch.randn(8), file)
    with pytest.raises(IndexError):
        hunted.checked(torch.randn(())[0])

def test_dies():
    os.abort()

def test_objects(monkeypatch):
    monkeypatch.setenv("HUNTED_BACKEND", "fast")
    monkeypatch.setenv("HUNTED_TOKEN", "a-secret")
    hunted.Double.apply(torch.randn(8, requires_grad=True))
    hunted.running(torch.randn(8))
    hunted.scan(torch.randn(8))
    hunted.total(torch.randn(8))
    torch.ops.hunted.scan(torch.randn(8))
    weight = torch.nn.Parameter(torch.randn(8))
    weight.grad = torch.randn(8)
    hunted.Descent([weight]).step()

def test_fails():
    assert not "this one"
"""
# The sizes that take long are tried in the probes' own tests.
MAIN = """
from kernelgate.cli import main
from kernelgate.gates.probes import reductions, size, table
size.LONG, size.EDGES, reductions.LONGEST = (), (), 0
table.COSTLY_PROBES["size"] = lambda subject: None
del table.PROBES["registration"]
main()
"""


@pytest.fixture(scope="module")
def hunted(tmp_path_factory):
    root = tmp_path_factory.mktemp("hunted")
    files = {
        "site/hunted/__init__.py": PACKAGE,
        "project/test_hunted.py": TESTS,
        "project/hunted/__init__.py": "raise ImportError('the checkout has no compiled code')",
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    variables = {
        "PYTHONPATH": str(root / "site"),
        "OMP_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }

    def python(*arguments):
        command, env = [sys.executable, "-P", *arguments], os.environ | variables
        return subprocess.run(command, cwd=root / "project", env=env, capture_output=True, text=True)

    options = ["--budget-seconds=3000", "--output=my findings"]
    done = python("-c", MAIN, "hunt", "hunted", *options, "--", "-x", "test_hunted.py")
    print(done.stdout, done.stderr)
    findings = dict(re.findall(r"^(\S+: \w+)\n  (.+)\n  python 'my findings/", done.stdout, re.MULTILINE))
    return SimpleNamespace(done=done, said=done.stdout, findings=findings, python=python, root=root)


def test_it_finds_each_fault_and_nothing_else(hunted):
    assert hunted.done.returncode == 1
    assert sorted(hunted.findings) == [
        "hunted.Descent.step: state",
        "hunted.Double.apply: gradients",
        "hunted.caches_by_shape: state",
        "hunted.caches_without_its_base: state",
        "hunted.caches_without_its_default: state",
        "hunted.crashes_on_one_row: layout",
        "hunted.crashes_on_one_row: size",
        "torch.ops.hunted.scan: layout",
    ]
    assert hunted.findings["hunted.crashes_on_one_row: size"] == (
        "With dimension 0 of x at 1, the process was ended by signal 11 (Segmentation fault)."
    )
    assert hunted.findings["hunted.Double.apply: gradients"].startswith("For small changes of rows,")


def test_it_lists_what_ran_and_what_could_not(hunted):
    for function in (
        "hunted.checked",
        "hunted.draws_once",
        "hunted.lookup",
        "hunted.running",
        "hunted.samples",
        "hunted.scan",
        "torch.ops.hunted.total",
    ):
        assert re.search(rf"^{function}\n  trials: state \d+, layout \d+, memory \d+", hunted.said, re.M)
    assert "copies of its objects" not in hunted.said
    assert "hunted.save\n  not probed: it takes a path" in hunted.said
    assert "hunted.flat" not in hunted.said and "_private" not in hunted.said
    assert "one trial failed, but not again in a fresh process (With x starting one element" in hunted.said


def test_it_goes_on_after_a_test_crashes_or_fails(hunted):
    assert "inconclusive: test_hunted.py::test_dies: pytest was ended by signal 6" in hunted.said
    assert "failed while their calls were recorded: test_hunted.py::test_fails" in hunted.said


def test_a_script_needs_no_kernelgate_and_passes_once_the_fault_is_mended(hunted):
    script = hunted.root / "project/my findings/hunted_Descent_step_state.py"
    text = script.read_text()
    assert "kernelgate" not in text and "a-secret" not in text and "'HUNTED_BACKEND': 'fast'" in text
    twice = (
        "import runpy, sys\nfor _ in range(2):\n    try: runpy.run_path(sys.argv[1], run_name='__main__')\n"
    )
    twice += "    except SystemExit as end: print(end.code)"
    first, second = hunted.python("-c", twice, script).stdout.splitlines()  # only a first call is wrong
    assert "of 8 values of self.param_groups[0]['params'][0] differ" in first
    assert second == "None"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["no-such-extension"], "is not installed"),
        (["torch", "--budget-seconds=0"], "above 0"),
        (["torch", f"--output={__file__}/findings", "--", "--no-such-option"], "Cannot write to"),
    ],
)
def test_bad_arguments_are_named(arguments, words):
    error = CliRunner().invoke(app, ["hunt", *arguments]).exception
    assert isinstance(error, BadInput) and words in str(error)
