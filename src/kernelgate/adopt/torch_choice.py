"""Chooses the builds of torch and the Pythons that a new matrix lists, such that its environments can be locked.

They are the newest two releases that fit, and the Pythons that those support. Offline, it is one of each.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import compress, islice

from packaging.specifiers import SpecifierSet

from kernelgate.adopt import known_torches
from kernelgate.adopt.served_gpus import served_by
from kernelgate.config.platforms import BUILDER
from kernelgate.config.torch_builds import TorchBuild
from kernelgate.errors import BadInput, CannotRun
from kernelgate.sandbox import conda, pip, releases
from kernelgate.sandbox.locks import GATE_TOOLS
from kernelgate.sandbox.messages import say
from kernelgate.sandbox.releases import TorchRelease

OLDEST_TORCH = ">=2.1"  # earlier ones are for CUDA 11
TORCHES_TO_TRY = 10
RUNNING = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Wanted:
    torch: SpecifierSet
    python: SpecifierSet
    # Other requirements: of the build, of the package, and those that only some tests need.
    build: Sequence[str] = ()
    run: Sequence[str] = ()
    tests: Sequence[str] = ()
    other_platforms: Sequence[str] = ()


@dataclass(frozen=True)
class TorchChoice:
    torch: TorchBuild
    pythons: list[str]
    untried_pythons: list[str] = field(default_factory=list)  # that the torch and the project allow
    unlockable: list[str] = field(default_factory=list)  # among the requirements
    notes: list[str] = field(default_factory=list)
    # For a platform, the Pythons that cannot be locked there.
    not_on: dict[str, list[str]] = field(default_factory=dict)
    earlier: TorchBuild | None = None  # the release before `torch`, if the same targets suit it
    not_with_earlier: list[str] = field(default_factory=list)  # among `pythons`
    offline: bool = False

    @property
    def unserved_platforms(self) -> list[str]:
        return [platform for platform, pythons in self.not_on.items() if pythons == self.pythons]


def allows_python(required: SpecifierSet, python: str) -> bool:
    return f"{python}.99" in required  # environments get the last patch


def choose(wanted: Wanted) -> TorchChoice:
    label = next((it.version.partition("+")[2] for it in wanted.torch if "+" in it.version), None)
    allowed = SpecifierSet(",".join([OLDEST_TORCH, *(str(it).partition("+")[0] for it in wanted.torch)]))
    say("Asking the index for the current releases of torch")
    try:
        with conda.one_listing():
            choice = _from_the_index(allowed, wanted)
    except CannotRun:
        choice = _from_the_table(allowed, wanted.python)
    if choice is None:
        raise BadInput(
            f"The extension needs torch{wanted.torch} and Python{wanted.python}, and no such wheel was found, "
            "from torch 2.1 and Python 3.11 on. Allow other versions."
        )
    if label is None:
        return choice
    try:
        torch = TorchBuild.parse(f"{choice.torch.version}+{label}")
    except ValueError as error:
        raise BadInput(f"The extension needs torch{wanted.torch}. {error}") from None
    return replace(choice, torch=torch, earlier=None, not_with_earlier=[])


class _Environments:
    """Whether the build's and the gates' requirements resolve. What has no wheel is moved to `unlockable`."""

    def __init__(self, wanted: Wanted) -> None:
        self.build, self.gate, self.unlockable = wanted.build, [*GATE_TOOLS.pip], list[str]()
        self._resolves = cache(_resolves)

    def add_for_running(self, requirements: Sequence[str], pythons: Sequence[str]) -> None:
        """A conflict among them is left for `lock` to name."""
        together = any(self.resolve(requirements, python) for python in pythons)
        for it in requirements:
            has_wheel = together or any(self.resolve([it], python) for python in pythons)
            (self.gate if has_wheel else self.unlockable).append(it)

    def add_for_tests(self, requirements: Sequence[str], release: TorchRelease, python: str) -> None:
        together = self.resolve([*self.gate, *requirements, _pin(release)], python)
        for it in requirements:
            fits = together or self.resolve([*self.gate, it, _pin(release)], python)
            (self.gate if fits else self.unlockable).append(it)

    def resolve(self, requirements: Iterable[str], python: str, platform: str = BUILDER.name) -> bool:
        return self._resolves(tuple(requirements), python, platform)

    def gate_fits(self, release: TorchRelease, python: str, platform: str = BUILDER.name) -> bool:
        return self.resolve([*self.gate, _pin(release)], python, platform)

    def fit(self, release: TorchRelease, python: str) -> bool:
        return self.gate_fits(release, python) and self.resolve([*self.build, _pin(release)], python)


def _from_the_index(allowed: SpecifierSet, wanted: Wanted) -> TorchChoice | None:
    every, environments = releases.pythons(), _Environments(wanted)
    releases.latest_torch(every)  # which fails if the index does not answer
    pythons = _by_preference([python for python in every if allows_python(wanted.python, python)])
    environments.add_for_running(wanted.run, pythons)

    passed_over, newest_down = [], islice(releases.torches(allowed, pythons), TORCHES_TO_TRY)
    for release in newest_down:
        if first := next((it for it in release.pythons if environments.fit(release, it)), None):
            break
        passed_over.append(release)
    else:
        if not passed_over:
            return None
        newest, note = passed_over[0], "The requirements fit no torch. `kernelgate lock` says what conflicts."
        return TorchChoice(
            releases.build_of(newest), [newest.pythons[0]], [], environments.unlockable, [note]
        )

    environments.add_for_tests(wanted.tests, release, first)
    choice = _with_pythons(environments, release, next(newest_down, None), wanted.other_platforms)
    if passed_over:
        versions = ", ".join(str(it.version) for it in passed_over)
        choice.notes.append(f"torch {versions} cannot be installed beside what the package requires.")
    return choice


def _with_pythons(
    environments: _Environments, release: TorchRelease, before: TorchRelease | None, platforms: Sequence[str]
) -> TorchChoice:
    torch, pythons = releases.build_of(release), _where(partial(environments.fit, release), release.pythons)
    notes = [
        f"Python {it} is left out, because a package that it needs has no wheel for it."
        for it in sorted({*release.pythons} - {*pythons})
    ]
    served, earlier = {release: pythons}, releases.build_of(before) if before else None
    if before and earlier and not _serve_alike(torch, earlier):
        notes.append(f"torch {before.version} is left out, because it is for other GPUs or another CUDA.")
    elif before:
        served[before] = _where(partial(environments.fit, before), {*pythons} & {*before.pythons})
    with_earlier = served.get(before, []) if before else []

    def locks_on(platform: str, python: str) -> bool:
        return all(
            environments.gate_fits(it, python, platform) for it, own in served.items() if python in own
        )

    not_on = {}
    for platform in platforms:
        locked = _where(partial(locks_on, platform), [it for it in pythons if _has_python(it, platform)])
        if lacking := [it for it in pythons if it not in locked]:
            not_on[platform] = lacking
            notes.append(
                f"{platform} goes without Python {' and '.join(lacking)}, for which it lacks a package that is needed."
            )
    choice = TorchChoice(torch, pythons, [], environments.unlockable, notes, not_on)
    lacking = [it for it in pythons if it not in with_earlier]
    return replace(choice, earlier=earlier, not_with_earlier=lacking) if with_earlier else choice


def _from_the_table(allowed: SpecifierSet, required_python: SpecifierSet) -> TorchChoice | None:
    for torch, supported in known_torches.within(allowed):
        if pythons := [it for it in supported if allows_python(required_python, it)]:
            first, *others = _by_preference(pythons)  # whether the newest can be locked is not known
            return TorchChoice(torch, [first], others, notes=[known_torches.note()], offline=True)
    return None


def _where(holds: Callable[[str], bool], pythons: Iterable[str]) -> list[str]:
    """They are asked about at once, since each answer waits for the index."""
    ordered = sorted(pythons)
    with ThreadPoolExecutor() as pool:
        return list(compress(ordered, pool.map(holds, ordered)))


def _pin(release: TorchRelease) -> str:
    return f"torch=={release.version}"


def _resolves(requirements: tuple[str, ...], python: str, platform: str) -> bool:
    pins_torch = any(it.startswith("torch==") for it in requirements)
    try:
        pip.resolve(requirements, python, supplied=[] if pins_torch else ["torch"], platform=platform)
    except BadInput:
        return False
    return True


def _has_python(python: str, platform: str) -> bool:
    try:
        conda.solve([f"python {python}.* *_cp*"], platform=platform)
    except BadInput:
        return False
    return True


def _serve_alike(one: TorchBuild, other: TorchBuild) -> bool:
    """The targets and the run-time compilers are worked out for one torch."""
    return (one.cuda or ())[:1] == (other.cuda or ())[:1] and served_by(one) == served_by(other)


def _by_preference(pythons: Sequence[str]) -> list[str]:
    return sorted(pythons, key=lambda python: (python != RUNNING, python))
