"""GitHub workflows, generated from the matrix's targets and the policy's channels."""

import json
import re
from dataclasses import asdict
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from kernelgate.automation.jobs import HOSTED, Builds, GateJob, gate_jobs
from kernelgate.config.policy import STABLE
from kernelgate.project import Project

DEPENDENCIES = "ci/dependencies.txt"
PAGES_BRANCH = "wheel-index"
OUTPUTS = {
    ".github/workflows/pull-request.yml": "pull-request.yml.j2",
    ".github/workflows/release.yml": "release.yml.j2",
    ".github/actionlint.yaml": "actionlint.yaml.j2",
    DEPENDENCIES: "dependencies.txt",
}


def generate(project: Project) -> dict[str, str]:
    """Path in the project -> text."""
    matrix, channels = project.matrix, project.policy.channels
    targets = list(matrix.targets)
    cpu_targets = [name for name in targets if not matrix.device(name).is_gpu]
    gates = {name: [_fields(job) for job in gate_jobs(project, name)] for name in channels}
    labels = {label for jobs in gates.values() for job in jobs for label in job["runner"]}
    context = {
        "hosted": HOSTED,
        "targets": targets,
        "builds": Builds.of(matrix, targets),
        "cpu_targets": cpu_targets,
        "cpu_builds": Builds.of(matrix, cpu_targets),
        "has_torch": bool(matrix.torch),
        "channels": {name: list(dict.fromkeys(channel.targets)) for name, channel in channels.items()},
        "nightly_channel": STABLE if STABLE in channels else next(iter(channels)),
        "gates": gates,
        "has_places": any("environment" in job for jobs in gates.values() for job in jobs),
        "labels": sorted(labels - {HOSTED, "self-hosted"}),
        "pypi_channel": STABLE if project.policy.pypi is not None and STABLE in channels else None,
        "pages_channels": [name for name, channel in channels.items() if channel.pages],
        "pages_branch": PAGES_BRANCH,
    }
    # Other delimiters than Jinja's own, which are GitHub's too.
    templates = Environment(
        loader=PackageLoader("kernelgate.automation"),
        variable_start_string="<<",
        variable_end_string=">>",
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"json": json.dumps, "entry": _entry, "lookup": _lookup}
    return {path: templates.get_template(name).render(context) for path, name in OUTPUTS.items()}


def _fields(job: GateJob) -> dict[str, Any]:
    return {name: value for name, value in asdict(job).items() if value or name != "environment"}


def outdated(project: Project) -> dict[str, str]:
    return {
        path: text
        for path, text in generate(project).items()
        if not (project.root / path).is_file() or (project.root / path).read_text("utf-8-sig") != text
    }


def _entry(table: dict[str, Any], key: str) -> str:
    """A GitHub expression, for a folded YAML scalar, that picks an entry of the table. A job gets a line."""
    literal = re.sub(r' ?(\{"name")', r"\n\1", json.dumps(table))
    return "fromJSON('" + literal.replace("'", "''") + f"')[{key}]"


def _lookup(table: dict[str, Any], key: str) -> str:
    return "${{ " + _entry(table, key) + " }}"
