"""What a project's own workflows, and the scripts that they run, say about what it ships."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from typing import Any, Literal

import yaml

from kernelgate.config.build_files import flatten, read_text, without_comments
from kernelgate.config.platforms import BUILDER, PLATFORMS, Platform

WORKFLOWS = (".github/workflows/*.y*ml", ".gitlab-ci.yml", ".circleci/config.yml", ".buildkite/*.y*ml")
SHIPS = re.compile(
    r"bdist_wheel|\bsdist\b|-m build\b|pip wheel|cibuildwheel|\b(uv|run|poetry) build\b|twine upload"
)
# A script, an action or another workflow. A part of its path may be an expression.
REFERENCE = re.compile(r"(?:[\w./-]|\$\{\{.*?\}\}|\$\{\w+\})+\.(?:sh|bash|ya?ml)\b|(?<=uses: )\./[\w./-]+")
ASSIGNMENT = re.compile(r"""\b([A-Z][A-Z0-9_]+)(?:=|: +)["']?(\w+)["']?(?=\s|$)""")
UPLOADS = re.compile(r"twine upload|pypi-publish|\b(uv|poetry|hatch) publish")
# To a release on GitHub, or to a bucket.
STORES = re.compile(
    r"gh release (create|upload)|gh-release|release-a(ction|sset)|\b(s3|gsutil) (sync|cp) \S+ \w+://"
)
WITHOUT_KERNELS = re.compile(r"setup\.py sdist(?!.*bdist_wheel)|--sdist(?!.*--wheel)|(NO|SKIP)_CUDA\w*=")
MAX_ENTRIES = 10_000

Job = dict[str, Any]


@dataclass(frozen=True)
class OwnWorkflows:
    root: Path

    @cached_property
    def _each(self) -> dict[Path, str]:
        files = (file for pattern in WORKFLOWS for file in sorted(self.root.glob(pattern)))
        return {it: self._with_scripts(it, set()) for it in files if "kernelgate" not in read_text(it)}

    @cached_property
    def _cibuildwheel(self) -> str:
        pyproject = without_comments(read_text(self.root / "pyproject.toml"))
        return "\n".join(
            re.findall(r"(?ms)^\[+tool\.cibuildwheel(?!\.macos|\.windows).*?(?=^\[|\Z)", pyproject)
        )

    @property
    def text(self) -> str:
        return "\n".join(self._each.values())

    @cached_property
    def release(self) -> str:
        """The text of those that build or upload distributions, and cibuildwheel's settings."""
        return "\n".join([*filter(SHIPS.search, self._each.values()), self._cibuildwheel])

    @property
    def assignments(self) -> list[tuple[str, str]]:
        """The variables that a release sets to a plain word, with that word."""
        return list(dict.fromkeys(ASSIGNMENT.findall(self.release)))

    @cached_property
    def _jobs(self) -> list[Job]:
        """Of the GitHub workflows that ship something."""
        return [job for file, text in self._each.items() if SHIPS.search(text) for job in _read_jobs(file)]

    @property
    def other_systems(self) -> list[str]:
        """Those that it ships wheels for, and that kernelgate cannot build for."""
        entries = " ".join(entry for job in self._jobs if _builds(job) for entry in _entries(job))
        return [name for name in ("Windows", "macOS", "ROCm") if name.lower() in entries.lower()]

    @property
    def on_pypi(self) -> Literal["sdist", "wheels"] | None:
        """What it uploads there. A wheel that is built with the kernels turned off counts for none."""
        uploads = [text for job in self._jobs if UPLOADS.search(text := " ".join(flatten(job)))]
        if not uploads:
            return None
        return (
            "sdist"
            if all(WITHOUT_KERNELS.search(it) and "download-artifact" not in it for it in uploads)
            else "wheels"
        )

    @cached_property
    def publishing(self) -> dict[str, str]:
        """The name and the text of each that sends distributions to users."""
        return {
            file.name: text
            for file, text in self._each.items()
            if UPLOADS.search(text) or (SHIPS.search(text) and STORES.search(text))
        }

    @property
    def published_assignments(self) -> set[tuple[str, str]]:
        """Without those of a workflow that only builds a wheel to test it."""
        return {*ASSIGNMENT.findall("\n".join([*self.publishing.values(), self._cibuildwheel]))}

    def other_platforms(self, gpu: bool) -> list[str]:
        """Those of Linux, beside x86-64, that it ships GPU wheels for, or CPU wheels."""
        entries = [entry for job in self._jobs if _builds(job) for entry in _entries(job)]
        entries.append(" ".join(re.findall(r"(?m)^\s*(?:archs|build)\s*=.*", self._cibuildwheel)))
        fitting = [it for it in entries if not (gpu and re.search(r"(?i)\bcpu\b", it))]
        on_linux = " ".join(it for it in fitting if not re.search(r"(?i)macos|windows|darwin", it))
        others = (it for it in PLATFORMS.values() if it is not BUILDER)
        return [it.name for it in others if re.search(_spellings(it), on_linux, re.IGNORECASE)]

    def _with_scripts(self, file: Path, visited: set[Path]) -> str:
        visited.add(file)
        parts = [text := without_comments(read_text(file))]
        for reference in dict.fromkeys(REFERENCE.findall(text)):
            pattern = (
                re.sub(r"(\$\{\{.*?\}\}|\$\{\w+\})+", "*", reference).removeprefix("*/").removeprefix("./")
            )
            if not pattern or pattern.startswith("/") or ".." in pattern:
                continue
            for found in sorted({*self.root.glob(pattern), *self.root.glob(f"{pattern}/action.y*ml")}):
                if found not in visited:
                    parts.append(self._with_scripts(found, visited))
        return "\n".join(parts)


def _read_jobs(workflow: Path) -> list[Job]:
    try:
        document = yaml.load(read_text(workflow), yaml.BaseLoader)
    except yaml.YAMLError:
        return []
    return list(map(_table, _table(_table(document).get("jobs")).values()))


def _builds(job: Job) -> bool:
    """Itself, or for all that one can tell through another file."""
    steps = "\n".join(flatten(job.get("steps")))
    return "uses" in job or bool(
        SHIPS.search(steps) or REFERENCE.search(steps) or re.search(r"(?m)^\./", steps)
    )


def _entries(job: Job) -> Iterator[str]:
    """For each entry of the job's matrix, its runner and its values, as one line."""
    matrix = dict(_table(_table(job.get("strategy")).get("matrix")))
    include, exclude = ([*map(_table, matrix.pop(key, ()))] for key in ("include", "exclude"))
    axes = {key: values for key, values in matrix.items() if isinstance(values, list)}
    entries = (dict(zip(axes, it, strict=True)) for it in islice(product(*axes.values()), MAX_ENTRIES))
    kept = [it for it in entries if not any(out and out.items() <= it.items() for out in exclude)]
    archs = [it for key, it in _variables(job).items() if key in ("CIBW_ARCHS", "CIBW_ARCHS_LINUX")]
    for entry in (*kept, *include):
        yield " ".join(flatten([job.get("runs-on"), job.get("with"), entry, archs]))


def _variables(job: Job) -> dict[str, Any]:
    parts = [job, *map(_table, job.get("steps", ()))]
    return {key: value for part in parts for key, value in _table(part.get("env")).items()}


def _table(value: Any) -> dict[str, Any]:
    """An expression may stand where a table is expected."""
    return value if isinstance(value, dict) else {}


def _spellings(platform: Platform) -> str:
    """Its names, and the end of the name of GitHub's runner for it."""
    return "|".join([platform.name, *platform.aliases, rf"-{platform.hosted_runner.rpartition('-')[2]}\b"])
