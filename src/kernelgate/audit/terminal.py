"""An audit report for the terminal."""

import re
from collections import defaultdict
from collections.abc import Iterator

from kernelgate.audit.audit_report import AuditedKernel, AuditReport, Library, some
from kernelgate.audit.findings import describe, machine_code_needs
from kernelgate.audit.survey import GPUS

MOST_ROWS = 12
MOST_MISSING = 5


def render(report: AuditReport) -> str:
    lines = [report.file]
    for library in report.libraries:
        lines += ["", *_library(library)]
    if not any(library.kernels for library in report.libraries):
        unread = any(library.unread for library in report.libraries)
        lines += [
            "",
            "The audit cannot tell whether there are CUDA kernels." if unread else "No CUDA kernels.",
        ]
    lines.append("")
    for finding in report.findings:
        message = finding.message.replace("\n", "\n" + " " * 9)
        lines.append(f"{finding.level:8} {finding.check}: {message}")
    # Names come from the wheel, and must not be able to steer the terminal.
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", "\n".join(lines))


def _library(library: Library) -> Iterator[str]:
    count = len(library.kernels)
    kernels = f"{count or 'no'} CUDA kernel{'' if count == 1 else 's'}"
    yield f"{library.path}: {'not read in full' if library.unread and not count else kernels}"
    if library.unread:
        yield f"  {library.unread}"
    needs = [f"{family} {number}" for family, number in sorted(library.needs.items())]
    if needs := needs + [f"the {abi} C++ ABI" for abi in [library.cxx_abi] if abi]:
        yield f"  needs {', '.join(needs)}"
    if library.kernels:
        yield from _table(library)
    for gpu, support in library.gpus.items():
        name = f"{GPUS[gpu]} ({gpu})" if gpu in GPUS else gpu
        yield f"  {name + ':':15} {describe(support, count)}"
        if support.answer == "partial":
            yield from (f"      {some([kernel])}" for kernel in support.missing[:MOST_MISSING])
            if len(support.missing) > MOST_MISSING:
                yield f"      and {len(support.missing) - MOST_MISSING} more, which --json lists"
        if support.answer != "native" and support.cuda:
            yield f"      The rest are native{machine_code_needs([support])}."


def _table(library: Library) -> Iterator[str]:
    """In a large library, kernels with the same code share a row."""
    rows: dict[object, list[AuditedKernel]] = defaultdict(list)
    for index, kernel in enumerate(library.kernels):
        rows[index if len(library.kernels) <= MOST_ROWS else (kernel.code, kernel.empty)].append(kernel)
    widths = {label: max(len(label), len("empty")) for label in library.architectures}
    yield "  " + " ".join(label.ljust(width) for label, width in widths.items())
    for first, *others in sorted(rows.values(), key=len, reverse=True):
        cells = [
            ("empty" if label in first.empty else "yes" if label in first.code else "-").ljust(width)
            for label, width in widths.items()
        ]
        name = first.name if len(first.name) <= 70 else first.name[:67] + "..."
        yield f"  {' '.join(cells)} {name}" + (f" and {len(others)} more" if others else "")
