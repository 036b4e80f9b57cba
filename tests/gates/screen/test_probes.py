"""The hunt's probes on a screen's candidates. Their own faults and right kernels are in ../probes."""

import os
import signal
import sys
import types

import pytest
import torch

from kernelgate.gates.kinds.screen import gate, probing
from kernelgate.gates.probes import table
from kernelgate.gates.probes.gpu import streams
from kernelgate.gates.screen import Case, Size

from ..toy import job_for, outcomes
from .test_memory import beside

TITLE = "candidate against reference, a"
OUT = torch.zeros(4, 8)


@pytest.fixture
def screen(tmp_path, monkeypatch):
    def run(candidate, probes, allow=None, seconds=600, **case):
        monkeypatch.setattr(table, "PROBES", {name: table.PROBES[name] for name in probes})
        monkeypatch.setattr(probing, "COSTLY_PROBES", {})
        case = {"inputs": lambda: (torch.randn(4, 8),), "reference": lambda x: x * 2} | case
        cases = [Case(name="a", candidate=candidate, timed=False, **case)]
        monkeypatch.setitem(sys.modules, "screens", types.SimpleNamespace(cases=lambda device: cases))
        settings = {"cases": "screens:cases", "trials": 2, "probe_seconds": seconds, "allow": allow or {}}
        job = job_for({"kind": "screen", **settings}, tmp_path)
        with torch.no_grad():
            return gate.run(job, job.gate)

    return run


def ignores_strides(x):
    return 2 * x.as_strided(x.shape, (x.shape[1], 1))


def crashes_on_strides(x):
    return x + x if x.is_contiguous() else os.kill(os.getpid(), signal.SIGSEGV)


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x + x)
    backward = staticmethod(lambda ctx, gradient: gradient)


def drops_a_tail(x):
    return (x + x) * (torch.arange(x.shape[1]) < x.shape[1] // 8 * 8)


@pytest.mark.parametrize(
    ("kernel", "probe", "reason"),
    [
        (ignores_strides, "layout", "With argument 0 a slice of a wider tensor"),
        (crashes_on_strides, "layout", "Segmentation fault"),
        (Double.apply, "gradients", "the backward pass predicts"),
        (drops_a_tail, "size", "dimension 1 of argument 0 at 9"),
    ],
)
def test_a_fault_that_the_cases_inputs_never_show(screen, kernel, probe, reason):
    result = screen(kernel, [probe])
    assert outcomes(result) == {TITLE: "pass", f"{TITLE}: {probe}": "fail"}
    assert reason in result.reason


def test_what_is_by_design_is_allowed_with_its_reason(screen):
    result = screen(ignores_strides, ["layout"], allow={"*, a": {"layout": "its caller checks"}})
    assert (result.outcome, result.notes) == ("pass", (f"{TITLE}: layout is allowed: its caller checks",))
    with pytest.raises(ValueError, match="Did you mean 'layout'"):
        screen(ignores_strides, ["layout"], allow={"*": {"layot": "its caller checks"}})


def test_a_case_with_sizes_is_probed_at_no_others(screen):
    sized = {"inputs": lambda n: (torch.randn(4, n),), "sizes": {"n": Size(8, multiple_of=8, most=16)}}
    assert outcomes(screen(drops_a_tail, ["size", "memory"], **sized))["probes"] == "pass"


@pytest.mark.parametrize(
    "kernel", [lambda x: torch.add(x, x, out=OUT), lambda x: 2 * beside(x, 0, 32).view(4, 8)]
)
def test_the_screens_own_buffers_and_pointers_are_not_the_kernels_fault(screen, kernel):
    assert outcomes(screen(kernel, ["state", "layout"])) == {TITLE: "pass", "probes": "pass"}


def test_a_pointer_that_a_librarys_generated_code_takes_is_not_the_screens(screen):
    library = {}
    source = "def launch(x): return eval('x.data_ptr()')"
    exec(compile(source, "/site-packages/triton/jit.py", "exec"), library)
    result = screen(lambda x: (library["launch"](x), ignores_strides(x))[1], ["layout"])
    assert outcomes(result)[f"{TITLE}: layout"] == "fail"


def finds_nothing(call, inputs, **settings):
    return None


@pytest.mark.parametrize(
    ("probe", "kernel", "capturable", "trials"),
    [
        ("streams", lambda x: x + x, True, 2),
        ("streams", lambda x: torch.add(x, x, out=OUT), True, 1),
        ("graph", lambda x: x + x, True, 1),
        ("graph", lambda x: x + x, False, 0),
    ],
)
def test_a_gpus_probes_spare_what_the_case_rules_out(screen, monkeypatch, probe, kernel, capturable, trials):
    """Only the choice of experiments is tested, since each needs a GPU."""
    monkeypatch.setitem(table.PROBES, "streams", streams.probe)
    monkeypatch.setitem(table.PROBES, "graph", lambda subject: subject.check("In a graph", finds_nothing))
    for experiment in ("side_stream_matters", "other_stream_matters"):
        monkeypatch.setattr(streams, experiment, finds_nothing)
    assert screen(kernel, [probe], capturable=capturable).details["probes"][TITLE]["trials"] == trials


def test_a_crash_on_inputs_that_may_be_invalid_is_no_fault(screen):
    def kernel(x):
        return x + x if x.shape[1] == 8 else os.kill(os.getpid(), signal.SIGSEGV)

    assert outcomes(screen(kernel, ["memory"])) == {TITLE: "pass", "probes": "pass"}


def test_a_process_that_lost_its_gpu_leaves_the_other_probes_to_a_new_one(screen, monkeypatch):
    lost = []

    def kernel(x):
        assert not lost
        return x + x

    monkeypatch.setitem(table.PROBES, "streams", lost.append)
    for module in (table, probing):
        monkeypatch.setattr(module, "is_spoilt", lambda: bool(lost))
    assert screen(kernel, ["streams", "layout"]).details["probes"][TITLE]["trials"] > 0


def test_a_case_that_was_not_probed_is_named(screen):
    result = screen(ignores_strides, ["layout"], seconds=1e-9)
    assert outcomes(result) == {TITLE: "pass"}
    assert result.notes == (f"1 of 1 cases were not probed, such as {TITLE!r}: `probe_seconds` ran out",)


SCREEN = """
import torch
from kernelgate.gates.screen import Case
def cases(device):
    kernel = lambda x: x + x if x.is_contiguous() else x
    yield Case(name="a", inputs=lambda: (torch.randn(4, 8),), reference=lambda x: 2 * x, candidate=kernel)
"""


def test_a_fresh_process_makes_the_cases_again_as_it_must_on_a_gpu(tmp_path, monkeypatch):
    (tmp_path / "fresh_screens.py").write_text(SCREEN)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(probing, "CONFIRMATIONS", 0)
    job = job_for({"kind": "screen", "cases": "fresh_screens:cases", "probe_seconds": 600}, tmp_path)
    job.site.mkdir(parents=True)
    run = probing._Probing(gate._load_cases(job, job.gate), job, job.gate)
    run.source, run.tasks = probing._Source(job, job.gate, None), [probing._Task(TITLE, ["layout"])]
    run._run_child()
    assert [(check.name, check.outcome) for check in run.checks] == [(f"{TITLE}: layout", "fail")]
