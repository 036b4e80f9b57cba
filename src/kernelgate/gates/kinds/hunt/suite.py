"""Runs the project's tests in a child, and records their calls. After a crash, it goes on with the next test."""

import os
import sys
from collections import defaultdict
from collections.abc import Collection, Generator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from kernelgate.errors import BadInput
from kernelgate.evidence.records import Check
from kernelgate.gates.child import provenance
from kernelgate.gates.child.checks import describe_exit, precondition
from kernelgate.gates.kinds.hunt.plan import Plan
from kernelgate.gates.kinds.hunt.preloading import lazy_modules
from kernelgate.gates.kinds.hunt.recording import NotRecorded, Recorder, Recording, in_order
from kernelgate.gates.probes.gpu.health import is_spoilt
from kernelgate.gates.probes.processes import Child, Send

MOST_CRASHES = 10
SHARE_FOR_RECORDING = 0.2  # of the budget, after which only each function's first call is saved


@dataclass
class Recorded:
    calls: dict[str, list[Recording]] = field(default_factory=partial(defaultdict, list))
    not_recorded: dict[str, str] = field(default_factory=dict)
    failed: list[str] = field(default_factory=list)  # tests
    checks: list[Check] = field(default_factory=list)
    seconds: float = 0  # that recording added
    variables: dict[str, str] = field(default_factory=dict)  # that were set when the package was imported
    modules: list[str] = field(default_factory=list)  # that torch and Triton loaded for the tests
    loaded_driver: bool = True  # a GPU's
    imported: bool = True  # any of the packages
    passed_over: set[str] = field(default_factory=set)  # called functions that `only` leaves out


@dataclass(frozen=True)
class _Started:
    test: str


def record(plan: Plan) -> Recorded:
    recorded, started = Recorded(), list[str]()
    for _ in range(MOST_CRASHES):
        before = len(started)
        with Child(partial(_run_tests, plan, set(started)), quiet=False) as child:
            for message in child:
                if isinstance(message, Recording):
                    recorded.calls[message.function].append(message)
                elif isinstance(message, NotRecorded):
                    recorded.not_recorded.setdefault(message.function, message.reason)
                elif isinstance(message, _Started):
                    started.append(message.test)
                else:
                    recorded = _joined(recorded, message)
        if child.finished:
            break
        where = started[-1] if len(started) > before else "collecting the tests"
        reason = f"{describe_exit('pytest', child.exit_code)}, so calls may be missing. Mend that first"
        recorded.checks.append(precondition(where, False, reason))
        if len(started) == before:
            break
    for calls in recorded.calls.values():
        calls[:] = in_order(calls)
    return recorded


def _joined(so_far: Recorded, ending: Recorded) -> Recorded:
    """Calls are sent as they are made, so that they outlive a crash. The rest comes at the end."""
    checks = so_far.checks + ending.checks
    return replace(ending, calls=so_far.calls, not_recorded=so_far.not_recorded, checks=checks)


def _run_tests(plan: Plan, left_out: Collection[str], send: Send) -> None:
    seconds = SHARE_FOR_RECORDING * plan.settings.budget_seconds
    recorder = Recorder(plan.packages, plan.settings.only, plan.work, seconds, send)
    recorder.wrapping.start()
    plugin = _Plugin(recorder, left_out, send)
    status, recorded = plan.run_pytest([plugin]), plugin.recorded
    if status == pytest.ExitCode.USAGE_ERROR:
        raise BadInput("pytest could not start: see above, and check its arguments and any conftest.py.")
    if status in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR):
        reason = "it stopped early, so calls may be missing: see above"
        recorded.checks.append(precondition("pytest", False, reason))
    if plan.release:
        recorded.checks.append(_ran_on_the_wheels(plan.release.site))
    recorded.loaded_driver = any(path.name.startswith("libcuda.so") for path in provenance.mapped_files())
    recorded.seconds, recorded.modules = recorder.seconds, lazy_modules()
    recorded.imported = any(package in sys.modules for package in plan.packages)
    recorded.passed_over = recorder.passed_over
    send(recorded)


def _ran_on_the_wheels(site: Path) -> Check:
    if foreign := provenance.foreign_modules(site):
        return precondition(provenance.NAME, False, f"{foreign[0]} was loaded in place of the wheels' copy")
    return provenance.wheels_were_used(site)


class _Plugin:
    def __init__(self, recorder: Recorder, left_out: Collection[str], send: Send) -> None:
        self.recorder, self.left_out, self.send = recorder, left_out, send
        self.recorded = Recorded()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        """Every test must run, and in this process."""
        vars(config.option).update(numprocesses=0, dist="no", maxfail=0, continue_on_collection_errors=True)
        return (yield)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid not in self.left_out]
        self.recorded.variables = self.recorder.variables()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            reason = "pytest could not collect it, so its calls are missing: see above"
            self.recorded.checks.append(precondition(report.nodeid or "pytest", False, reason))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.recorder.test = nodeid
        self.send(_Started(nodeid))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and report.nodeid not in self.recorded.failed:
            self.recorded.failed.append(report.nodeid)
            if is_spoilt():  # as good as a crash, since every later test would fail
                print(f"\n{report.nodeid} left the GPU unusable:\n{report.longreprtext[-2000:]}", flush=True)
                os._exit(1)
