import gc
import math

import pytest
import torch

from kernelgate.config.gates import HuntGate
from kernelgate.config.gates.base import PROBES
from kernelgate.evidence.records import Check
from kernelgate.gates.kinds.hunt import gate
from kernelgate.gates.kinds.hunt.confirmation import Suspect, confirm
from kernelgate.gates.kinds.hunt.plan import Plan
from kernelgate.gates.kinds.hunt.recording import Recording
from kernelgate.gates.kinds.hunt.report import Report
from kernelgate.gates.kinds.hunt.suite import Recorded
from kernelgate.gates.kinds.hunt.supervisor import Supervisor
from kernelgate.gates.probes import gradients, table
from kernelgate.gates.probes.backward import with_backward
from kernelgate.gates.probes.findings import Fault, Outcome, Step, Trial
from kernelgate.gates.probes.standalone import survives
from kernelgate.gates.probes.state import earlier_values_matter
from kernelgate.report.pages import render
from tests.gates import toy as toy_module
from tests.gates.toy import job_for, outcomes
from tests.verdict.workshop import Workshop

KERNELS = """
def scan(x):
    return x.as_strided(x.shape, (1,)).cumsum(0)

def raw_scan(x):
    return scan(x)

def other(x):
    return scan(x)
"""
TEST = "import torch, toy\ndef test(): [f(torch.randn(8)) for f in (toy.scan, toy.raw_scan, toy.other)]\n"


def test_a_finding_fails_the_gate_unless_it_is_allowed(toy, monkeypatch):
    monkeypatch.setattr(toy_module, "PACKAGE", toy_module.PACKAGE + KERNELS)
    toy.build()
    toy.write("tests/test_toy.py", TEST)
    allow = {"toy.raw_*": {"layout": "it takes a raw buffer", "size": "no longer so"}}
    code, result = toy.gate(kind="hunt", allow=allow, only=["*scan"], budget_seconds=3000)
    assert code == 1
    assert outcomes(result) == {
        "toy.scan: layout": "fail",
        "ran on the wheels": "pass",
        "probed": "pass",
        "toy.raw_scan": "pass",
        "toy.scan": "pass",
    }
    assert result.summary == "1 finding and 1 allowed; probed 2 of 2 functions, with 2 of 2 calls"
    assert result.notes[:2] == (
        "allowed, toy.raw_scan: layout: it takes a raw buffer",
        "nothing was found that needs `allow` for toy.raw_*: size",
    )
    assert "from toy import scan" in result.details["scripts"]["toy_scan_layout.py"]


def test_a_hunt_that_probed_nothing_is_inconclusive(tmp_path, monkeypatch):
    """In a fresh process, as after CUDA has started."""
    job = job_for(settings := HuntGate(kind="hunt"), tmp_path)
    (job.site / "plain").mkdir(parents=True)
    (job.site / "plain/__init__.py").write_text("def double(x): return 2 * x")
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_plain.py").write_text("import plain\ndef test(): assert plain.double(2) == 4")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(job.site)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: True)
    result = gate.run(job, settings)
    assert outcomes(result) == {"ran on the wheels": "pass", "probed": "inconclusive"}
    assert "no test passed a tensor to a public function of plain" in result.reason


def test_a_function_that_had_no_turn_is_listed(tmp_path):
    plan = Plan(("toy",), print, tmp_path, HuntGate(kind="hunt"))
    result = Report(plan, Recorded(calls={"toy.scan": [None]})).result()
    assert result.outcome == "inconclusive"
    assert "toy.scan (the time ran out before its turn)" in result.reason


@pytest.mark.parametrize(
    ("settings", "recorded", "words"),
    [
        ({}, Recorded(imported=False), "no test imported toy"),
        ({"only": ["scan"]}, Recorded(passed_over={"toy.scan"}), "that the tests call: toy.scan"),
        ({"only": ["toy.*", "scan"]}, Recorded(calls={"toy.scan": [None]}), "`only` names scan, which"),
        (
            {"allow": {"scan": {"size": "why"}}},
            Recorded(calls={"toy.scan": [None]}),
            "`allow` names scan, which",
        ),
    ],
)
def test_a_wrong_name_is_pointed_out(settings, recorded, words, tmp_path):
    result = Report(Plan(("toy",), print, tmp_path, HuntGate(kind="hunt", **settings)), recorded).result()
    assert words in " ".join([result.reason, *result.notes])


def test_a_probe_is_cut_short_until_it_has_run_to_its_end_on_some_call(tmp_path):
    report = Report(Plan(("toy",), print, tmp_path, HuntGate(kind="hunt")), Recorded(calls={"f": [None]}))
    report.add("f", Outcome("size", trials=2, cut_short="its time ran out"))
    report.add_part("f", Outcome("size", trials=1))
    assert report.result().notes == ("the budget cut short f: size",)
    report.add("f", Outcome("size", trials=9))
    report.add("f", Outcome("size", trials=1, cut_short="its time ran out"))
    assert (report.result().notes, report.trials("f")) == ((), {"size": 13})


def test_a_fault_whose_script_cannot_be_written_is_no_pass(tmp_path):
    """Its experiment is native code, which has no source to copy."""
    torch.save({"x": torch.randn(4)}, file := tmp_path / "call.pt")
    recording = Recording("f", "torch", "def call(t): return t['x'] + 1", file)
    report = Report(
        Plan(("toy",), print, tmp_path, HuntGate(kind="hunt")), Recorded(calls={"f": [recording]})
    )

    def probe(subject):
        subject.check("At first", survives, axes=[], sizes=[])
        raise Fault(subject.trial("Later", max), "it is wrong")

    Supervisor(report, math.inf, print).probe(recording, {"layout": probe}, math.inf)
    gc.unfreeze()
    assert report.result().outcome == "inconclusive"
    assert "Later, it is wrong. Its script could not be written" in report.result().reason


SLOW_DOUBLE = """
import time

class Double(torch.autograd.Function):
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    @staticmethod
    def forward(ctx, x):
        time.sleep({seconds} if 0.001 < abs(x[0] - 2) < 0.5 else 0)  # only where a slope is measured
        return 2 * x

def call(t): return Double.apply(t["x"])
"""


@pytest.mark.parametrize(("seconds", "hangs"), [(999, True), (0.05, False)])
def test_one_call_can_hang_a_trial_and_many_slow_ones_cannot(seconds, hangs, tmp_path, monkeypatch):
    monkeypatch.setattr("kernelgate.gates.kinds.hunt.supervisor.TRIAL_SECONDS", 0.6)
    monkeypatch.setattr("kernelgate.gates.probes.watching.SECONDS_BETWEEN_SIGNS", 0)
    monkeypatch.setattr("kernelgate.gates.probes.subject.SLOW", 0)
    monkeypatch.setattr(gradients, "at_odd_sizes", lambda subject: None)
    torch.save({"x": torch.arange(2.0, 6.0)}, file := tmp_path / "call.pt")
    recording = Recording("f", "torch", SLOW_DOUBLE.format(seconds=seconds), file, trained=("x",))
    plan = Plan(("toy",), print, tmp_path, HuntGate(kind="hunt"))
    report = Report(plan, Recorded(calls={"f": [recording]}, loaded_driver=False))
    Supervisor(report, math.inf, print).probe(recording, {"gradients": gradients.probe}, math.inf)
    gc.unfreeze()
    assert ["small changes of x, it does not return" in it.sentence for it in report.findings] == [
        True
    ] * hangs
    assert report.trials("f") and not report.left_out("f")


def test_a_fault_is_confirmed_although_made_up_inputs_are_refused(tmp_path):
    torch.save({"x": torch.arange(16.0)}, file := tmp_path / "call.pt")
    source = "def call(t):\n    assert not t['x'].frac().any()\n    return 2 * t['x']"
    settings = {"trained": ["x"], "in_place": [], "through": ["the result"]}
    wrong = {
        "want": {"the gradient of x": [9.0] * 16},
        "tolerance": {"the gradient of x": (0, 0)},
        "other": [],
        "factor": 1,
    }
    trial = Trial("Here", (Step(with_backward, settings),), Step(earlier_values_matter, wrong))
    script = confirm(Suspect(Recording("f", "torch", source, file), "state", trial, "It differs."), math.inf)
    assert "14.0, 15.0]" in script


def test_an_allowance_needs_a_real_probe_and_a_reason():
    assert {*table.PROBES, *table.GPU_PROBES} == set(PROBES)
    with pytest.raises(ValueError, match="Did you mean 'layout'"):
        HuntGate(kind="hunt", allow={"toy.scan": {"layouts": "by design"}})
    with pytest.raises(ValueError, match="allow"):
        HuntGate(kind="hunt", allow={"toy.scan": {"layout": " "}})


def test_only_an_allowance_for_every_finding_lets_a_later_pass_count(tmp_path, monkeypatch):
    shop = Workshop(tmp_path / "project", tmp_path / "key", monkeypatch)
    shop.start_project()
    found = [
        Check(name=f"toy.double: {it}", outcome="fail", reason="it differs") for it in ("layout", "size")
    ]

    def child(*arguments):
        machine, result = shop._child(*arguments)
        details = {"scripts": {"toy_double_layout.py": "if a <b: pass"}}
        return machine, result.model_copy(update={"checks": (*result.checks, *found), "details": details})

    def passes(*allowed):
        gates = {"hunt": {"kind": "hunt", "allow": {"toy.*": dict.fromkeys(allowed, "by design")}}}
        shop.configure("ci/policy.yaml", lambda policy: policy.update(gates=gates))
        shop.commit()
        shop.build()
        shop.gate()
        return shop.verdict().passed

    monkeypatch.setattr("kernelgate.gates.runner.prepared.run_child", child)
    assert not passes()
    assert "<pre>if a &lt;b: pass</pre>" in render(shop.verdict(), "report.html")
    found.clear()
    assert not passes("layout")
    assert passes("layout", "size")
    assert shop.kernelgate("promote stable")[0] == 0
    reports = [(shop.root / "releases/v1.0" / name).read_text() for name in ("report.md", "report.html")]
    assert all("cpu hunt, toy.*: size (by design)" in it for it in (*reports, shop.git("tag", "-n99")))
    assert "1 failed and allowed" in reports[0]
