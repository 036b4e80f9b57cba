"""GitHub workflows, generated from the matrix's targets and the policy's channels."""

import json
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from kernelgate.config.policy import STABLE
from kernelgate.project import Project

HOSTED = "ubuntu-24.04"
DEPENDENCIES = "ci/dependencies.txt"
OUTPUTS = {
    ".github/workflows/pull-request.yml": "pull-request.yml.j2",
    ".github/workflows/release.yml": "release.yml.j2",
    ".github/actionlint.yaml": "actionlint.yaml.j2",
    DEPENDENCIES: "dependencies.txt",
}


def runner_labels(project: Project, target: str) -> list[str]:
    device = project.matrix.device(target)
    return list(device.runner or (["self-hosted", device.name] if device.is_gpu else [HOSTED]))


def generate(project: Project) -> dict[str, str]:
    """Path in the project -> text."""
    targets, channels = project.matrix.targets, project.policy.channels
    runners = {target: runner_labels(project, target) for target in targets}
    context = {
        "hosted": HOSTED,
        "targets": list(targets),
        "pythons": list(project.matrix.python),
        "cpu_targets": [name for name in targets if not project.matrix.device(name).is_gpu],
        "channels": {name: list(channel.targets) for name, channel in channels.items()},
        "nightly_channel": STABLE if STABLE in channels else next(iter(channels)),
        "runners": runners,
        "labels": sorted(
            {label for labels in runners.values() for label in labels} - {HOSTED, "self-hosted"}
        ),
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
    templates.filters |= {"json": json.dumps, "lookup": _lookup}
    return {path: templates.get_template(name).render(context) for path, name in OUTPUTS.items()}


def outdated(project: Project) -> dict[str, str]:
    return {
        path: text
        for path, text in generate(project).items()
        if not (project.root / path).is_file() or (project.root / path).read_text("utf-8-sig") != text
    }


def _lookup(table: dict[str, Any], key: str) -> str:
    """A GitHub expression, for a folded YAML scalar, that picks an entry of the table."""
    literal = json.dumps(table).replace("'", "''")
    return "${{ " + f"fromJSON('{literal}')[{key}]" + " }}"
