"""Works out the settings of the gates that run a project's tests."""

import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelgate.adopt import obstacles, pytest_options, script_gpus, skips
from kernelgate.adopt.architectures import Gpus
from kernelgate.adopt.suite import USUAL_NAMES, Suite

USES_CUDA = re.compile(r"""\.cuda\(|((?<![=!])=\s*|\.to\(|_device\()(torch\.device\()?["']cuda""")
ASKS_FOR_CUDA = re.compile(r"is_available|device_count|skip|(?i:has_cuda)")
NAMED_IN_A_NOTE = 5


@dataclass(frozen=True)
class Selection:
    """What a tests gate is given, on one kind of device."""

    args: list[str]
    may_skip: list[str]

    def settings(self, kind: str) -> dict[str, list[str]]:
        return {"args": self.args, "may_skip": self.may_skip} if kind == "tests" else {"args": self.args}


@dataclass(frozen=True)
class TestsGate:
    paths: list[str]
    on_gpu: Selection
    on_cpu: Selection | None  # None if every test needs a GPU
    in_wheel: bool  # some are modules of the package, so pytest imports the wheel's copies


@dataclass(frozen=True)
class Script:
    path: str
    targets: list[str]  # empty if it is for every target that has a GPU


@dataclass(frozen=True)
class Tests:
    pytest: TestsGate | None
    scripts: dict[str, Script]  # by the name of its command gate
    notes: list[str]

    @classmethod
    def of(
        cls, suite: Suite, missing: Collection[str], plugins: Mapping[str, Sequence[str]], gpus: Gpus | None
    ) -> "Tests":
        """`missing` are the modules and the plugins that the gate's environment will lack.

        `plugins` has the names for -p of each distribution that the suite uses.
        """
        reasons = {file: why for file in suite.files if (why := obstacles.find(suite, file, missing))}
        scripts = {}
        for file in (it for it in suite.files if it not in reasons and suite.is_script(it)):
            if script := _script(suite, file, gpus):
                scripts[file] = script
            else:
                reasons[file] = "are scripts for only some GPUs, and need a target for those alone"
        files = [file for file in suite.files if file not in reasons and file not in scripts]
        notes = [
            f"The gates leave out {len(alike)} of {len(suite.files)} test files, which {why}: {_names(alike)}."
            for why in dict.fromkeys(reasons.values())
            if (alike := [file for file in reasons if reasons[file] == why])
        ]
        if suite.unreached:
            notes.append(f"The gates leave out {_names(suite.unreached)}, as your usual run of pytest does.")
        if lacking := sorted({it for file in files for it in suite.libraries(file) if it in missing}):
            notes.append(
                f"The tests run without {', '.join(lacking)} (not declared, or with no wheel), so some may check less."
            )
        if suite.programs:
            notes.append(
                f"No gate runs {_names(suite.programs)}, with no test function. "
                "Add a `command` gate for any that fails on a wrong result."
            )
        if not files and not scripts:
            notes.append("No tests were found that can run, so the gates only import the wheel.")
        left_out = [*suite.ignored, *sorted(reasons), *scripts]
        arguments = [
            *_arguments(suite, files, {name: it for name, it in plugins.items() if name not in missing})
        ]
        gate = _gate(suite, files, left_out, arguments, missing) if files else None
        return cls(gate, {_gate_name(file, [*scripts]): it for file, it in scripts.items()}, notes)


def _names(files: Sequence[Path]) -> str:
    named = ", ".join(it.name for it in files[:NAMED_IN_A_NOTE])
    return f"{named} and more" if len(files) > NAMED_IN_A_NOTE else named


def _script(suite: Suite, file: Path, gpus: Gpus | None) -> Script | None:
    """None if it would fail on a GPU of each target, since a gate runs on all of its target's."""
    every = gpus.code.chips if gpus else ()
    own = script_gpus.among(every, file.name, suite.parse(file))
    if len(own) == len(every):
        return Script(suite.name(file), [])
    return Script(suite.name(file), [f"sm{it.number}" for it in own]) if own and gpus and gpus.apart else None


def _gate(
    suite: Suite, files: list[Path], left_out: list[Path], arguments: list[str], missing: Collection[str]
) -> TestsGate:
    found = [(file, it) for file in files for it in suite.skips_of(file, missing)]
    for_gpu = [it for it in files if _needs_a_gpu(suite, it)]
    usual = suite.settings.get("addopts", [])
    anywhere = pytest_options.without_reports(usual)

    def selection(
        options: list[str], ignored: list[Path], skipped: list[tuple[Path, skips.Skip]]
    ) -> Selection:
        ids = [*map(suite.name, ignored), *(suite.name(file) + it.test for file, it in skipped)]
        widest = [it for it in ids if not any(it.startswith(f"{other}::") for other in ids)]
        return Selection(
            [
                *(["-o", f"addopts={shlex.join(options)}"] if options != usual else []),
                *arguments,
                *(f"--ignore={suite.name(it)}" for it in ignored),
            ],
            [*(f"mark:{it}" for it in pytest_options.deselected_marks(options)), *dict.fromkeys(widest)],
        )

    return TestsGate(
        paths=list(map(suite.name, suite.paths)),
        on_gpu=selection(
            pytest_options.with_gpu_tests(anywhere), left_out, [(file, it) for file, it in found if it.on_gpu]
        ),
        on_cpu=selection(anywhere, [*left_out, *for_gpu], found) if len(for_gpu) < len(files) else None,
        in_wheel=any(map(suite.is_module_of_package, files)),
    )


def _needs_a_gpu(suite: Suite, file: Path) -> bool:
    """A file that does not name the CPU is like the test files that it imports."""
    if any(map(file.is_relative_to, suite.only_on_gpu)):
        return True
    imported = set() if "cpu" in suite.text(file) else suite.home.reached_from(file) & {*suite.files}
    text = "\n".join(map(suite.text, {file, *imported}))
    return bool(USES_CUDA.search(text)) and not ASKS_FOR_CUDA.search(text)


def _arguments(suite: Suite, files: list[Path], plugins: Mapping[str, Sequence[str]]) -> Iterator[str]:
    addopts = " ".join(suite.settings.get("addopts", ()))
    for name, entries in plugins.items():
        for entry in entries:
            if not re.search(rf"-p ?({re.escape(entry)}|{name.replace('-', '_')})\b", addopts):
                yield from ("-p", entry)
    if suite.unusual_names:
        yield from ("-o", f"python_files={' '.join([*USUAL_NAMES, *suite.unusual_names])}")
    if mode := suite.import_mode(files):
        yield f"--import-mode={mode}"
    if suite.home.folder != suite.root:
        yield "--rootdir=."  # so that ids start where the policy's paths do


def _gate_name(script: Path, scripts: Sequence[Path]) -> str:
    def plain(file: Path) -> str:
        return "-".join(["test", *(it for it in re.findall(r"[a-z0-9]+", file.stem.lower()) if it != "test")])

    alike = [it for it in scripts if plain(it) == plain(script)]
    return plain(script) if len(alike) == 1 else f"{plain(script)}-{alike.index(script) + 1}"
