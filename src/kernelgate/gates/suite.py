"""The tests gate: pytest, in this process, so that the origin of what it imports can be checked."""

from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from kernelgate.config.gates import PytestGate
from kernelgate.errors import BadInput
from kernelgate.evidence.records import Check, Result
from kernelgate.gates.measure.checks import precondition
from kernelgate.gates.measure.job import Job
from kernelgate.gates.measure.trouble import blame

REASON_LENGTH = 500


class _Recorder:
    """A pytest plugin that keeps each test's worst outcome, and judges a failure as soon as it is reported."""

    def __init__(self, site: Path) -> None:
        self.site = site
        self.outcomes: dict[str, tuple[str, str]] = {}  # test id -> outcome, reason
        self.failures: dict[str, Check] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.outcomes |= {item.nodeid: ("not run", "pytest stopped before it") for item in session.items}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        undecided = self.outcomes.get(report.nodeid, ("not run",))[0] == "not run"
        if report.failed or (undecided and (report.skipped or report.when == "call")):
            self._record(report)

    def _record(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if isinstance(report.longrepr, tuple):
            reason = report.longrepr[2]
        elif crash := getattr(report.longrepr, "reprcrash", None):
            reason = crash.message
        elif missing_fixture := getattr(report.longrepr, "errorstring", None):
            reason = missing_fixture.partition("\n")[0]
        else:
            reason = report.longreprtext.rpartition("\n")[2]
        self.outcomes[report.nodeid] = (report.outcome, reason[:REASON_LENGTH])
        earlier = self.failures.get(report.nodeid)
        if report.failed and not (earlier and earlier.outcome == "fail"):
            self.failures[report.nodeid] = blame(
                report.nodeid, f"failed: {reason[:REASON_LENGTH]}", reason, self.site
            )


def run(job: Job, gate: PytestGate) -> Result:
    if missing := [path for path in gate.paths if not (job.root / path.partition("::")[0]).exists()]:
        raise BadInput(
            f"The gate's tests are not at {missing[0]}. Copy them here, or correct `paths` in the policy."
        )
    recorder = _Recorder(job.site)
    # The last two keep pytest from putting the checkout ahead of the wheels.
    fixed = [
        "-q",
        "-p",
        "no:cacheprovider",
        f"--basetemp={job.work / 'pytest'}",
        "--import-mode=append",
        "-o",
        "pythonpath=",
    ]
    status = pytest.main([*fixed, *gate.args, *gate.paths], plugins=[recorder])
    if status == pytest.ExitCode.USAGE_ERROR and not recorder.outcomes:
        raise BadInput("pytest could not start: see above, and check the gate's `args` and any conftest.py.")
    counts = Counter(outcome for outcome, _ in recorder.outcomes.values())
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "no tests"
    checks = [
        recorder.failures.get(test) or _check(gate, test, *seen) for test, seen in recorder.outcomes.items()
    ]
    checks.append(precondition("pytest", status == pytest.ExitCode.OK and counts["passed"] > 0, summary))
    return Result(summary=summary, checks=tuple(checks))


def _check(gate: PytestGate, test: str, outcome: str, reason: str) -> Check:
    excused = outcome == "skipped" and any(fnmatchcase(test, pattern) for pattern in gate.may_skip)
    return precondition(test, outcome == "passed" or excused, f"{outcome}: {reason}" if reason else outcome)
