"""`kernelgate hunt`, which needs no matrix or policy."""

import shlex
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

from kernelgate.config.gates import HuntGate
from kernelgate.errors import BadInput, CannotRun
from kernelgate.evidence.records import Outcome
from kernelgate.gates.kinds.hunt.plan import Plan
from kernelgate.gates.kinds.hunt.report import Finding, Report
from kernelgate.gates.kinds.hunt.search import hunt
from kernelgate.gates.probes.processes import ChildError
from kernelgate.text import visible


def hunt_installed(name: str, pytest_arguments: Sequence[str], seconds: float, output: Path) -> Outcome:
    packages, settings = _packages(name), HuntGate(kind="hunt", budget_seconds=seconds)
    _require_writable(output)

    def keep(finding: Finding) -> None:
        output.mkdir(parents=True, exist_ok=True)
        (output / finding.file_name).write_text(finding.script, encoding="utf-8")
        print(f"  found: {finding.name}", file=sys.stderr, flush=True)

    with tempfile.TemporaryDirectory(prefix="kernelgate-hunt-") as work:
        try:
            report = hunt(Plan(packages, partial(_run_pytest, pytest_arguments), Path(work), settings), keep)
        except ChildError as error:
            raise CannotRun(f"The hunt stopped with {error}") from None
    print(visible("\n".join(_lines(report, output))))
    return report.result().outcome


def _require_writable(output: Path) -> None:
    """Now, and not at the first finding, minutes later."""
    nearest = next(it for it in (output, *output.absolute().parents) if it.exists())
    try:
        tempfile.TemporaryDirectory(dir=nearest).cleanup()
    except OSError as error:
        raise BadInput(
            f"Cannot write to {output} ({error.strerror}). Name another folder with --output."
        ) from None


def _packages(name: str) -> tuple[str, ...]:
    """`name` is a module's, or that of a distribution."""
    parts = name.split(".")
    if all(map(str.isidentifier, parts)) and find_spec(parts[0]):
        return (name,)
    found = []
    for package, distributions in metadata.packages_distributions().items():
        if package.isidentifier() and canonicalize_name(name) in map(canonicalize_name, distributions):
            found.append(package)
    if found:
        return tuple(sorted(found))
    raise BadInput(
        f"{name} is not installed for {sys.executable}. Install it and kernelgate in one environment."
    )


def _run_pytest(arguments: Sequence[str], plugins: Sequence[object]) -> int:
    sys.path.append(str(Path.cwd()))  # as under `python -m pytest`, but behind what is installed
    return pytest.main(["-q", "--tb=line", "-p", "no:cacheprovider", *arguments], plugins=[*plugins])


def _lines(report: Report, output: Path) -> list[str]:
    result, lines = report.result(), [""]
    for function in report.functions():
        lines += [function, *(f"  {line}" for line in report.lines_about(function))]
    for finding in report.findings:
        command = shlex.join(["python", str(output / finding.file_name)])
        lines += ["", finding.name, f"  {finding.sentence}", f"  {command}"]
    lines += ["", *(f"note: {note}" for note in result.notes)]
    lines += [f"inconclusive: {it.name}: {it.reason}" for it in result.checks if it.outcome == "inconclusive"]
    return [*lines, f"{result.outcome}: {result.summary}"]
