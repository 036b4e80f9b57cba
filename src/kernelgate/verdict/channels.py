"""Whether a channel may be released: a pure function of the policy, the digests and the evidence."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from kernelgate.config.policy import Policy
from kernelgate.config.variants import Variant
from kernelgate.sandbox.engines import ENGINES
from kernelgate.verdict.candidate import Built, ReleaseCandidate
from kernelgate.verdict.cells import Cell, Judge, Waived
from kernelgate.verdict.tags import same_release, tag_name


@dataclass(frozen=True)
class Row:
    """One build of one target."""

    target: str
    variant: Variant | None  # None stands for a target with no build at all
    built: Built | None
    cells: tuple[Cell, ...]
    problem: str | None  # with the build itself
    left_out: bool = False
    waived: tuple[Waived, ...] = ()

    @property
    def name(self) -> str:
        return str(self.variant or self.target)

    @property
    def passed(self) -> bool:
        return self.problem is None and {cell.state for cell in self.cells} == {"pass"}


@dataclass(frozen=True)
class Verdict:
    channel: str
    commit: str | None
    policy: str  # its digest
    signed: bool
    version: str | None
    rows: tuple[Row, ...]
    blockers: tuple[str, ...]  # those that belong to no row

    @property
    def released(self) -> tuple[Row, ...]:
        return tuple(row for row in self.rows if not row.left_out)

    @property
    def passed(self) -> bool:
        return not self.blockers and all(row.passed for row in self.released)

    @property
    def waived(self) -> list[tuple[str, Waived]]:
        """Each with its target, and once, however many of the target's builds it would have blocked."""
        return list(dict.fromkeys((row.target, it) for row in self.released for it in row.waived))

    @property
    def tag(self) -> str | None:
        return tag_name(self.channel, self.version) if self.version else None

    @property
    def reasons(self) -> list[str]:
        """Everything that blocks, one line each."""
        lines = list(self.blockers)
        for row in self.released:
            lines += [f"{row.name}: {row.problem}"] if row.problem else []
            lines += [
                f"{row.name} {it.gate}: {it.state}: {it.reason}" for it in row.cells if it.state != "pass"
            ]
        return lines


def decide(policy: Policy, channel: str, candidate: ReleaseCandidate) -> Verdict:
    commit = candidate.checkout.commit if candidate.checkout else None
    judges = [
        _judge(policy, channel, it, candidate) for it in dict.fromkeys(policy.channels[channel].targets)
    ]
    rows = [row for judge in judges for row in _rows(judge)]
    wheels = (name for row in rows if row.built and not row.problem for name in row.built.wheels)
    spellings = sorted({version for name in wheels if (version := _version(name))})
    versions = list({Version(it): it for it in spellings}.values())  # 1.0 and 1.0.0 are one
    version = versions[0] if len(versions) == 1 else None

    blockers = list(_tree_blockers(candidate))
    if len(versions) > 1:
        blockers.append(f"the wheels have different versions, {' and '.join(versions)}. Build them all again")
    if version:
        for name in same_release(candidate.tags, channel, version):
            blockers += _tag_blockers(name, candidate)
        uncompared = (gate for judge in judges if not judge.earlier for gate in judge.gates.values())
        if candidate.history.gap and any(gate.needs.last_release for gate in uncompared):
            blockers.append(candidate.history.gap)
    signed = policy.needs_signatures(channel)
    for target in policy.channels[channel].targets:
        if not policy.gates_for(target):
            blockers.append(f"the policy has no gate for {target}. Add one")
        if signed and not any(
            key.vouches_for(candidate.targets[target].device) for key in policy.keys.values()
        ):
            blockers.append(f"the policy has no key for {target}. Run `kernelgate keygen` on its runner")
    return Verdict(channel, commit, policy.digest, signed, version, tuple(rows), tuple(blockers))


def _judge(policy: Policy, channel: str, target: str, candidate: ReleaseCandidate) -> Judge:
    state = candidate.targets[target]
    commit = candidate.checkout.commit if candidate.checkout else None
    builds = [built for built in state.builds.values() if built.record and built.record.commit == commit]
    version = next(filter(None, (_version(name) for built in builds for name in built.wheels)), None)
    earlier = candidate.history.last_before(version, target) if version else None
    return Judge(policy, policy.digest, channel, commit, target, state, earlier, policy.gates_for(target))


def _rows(judge: Judge) -> list[Row]:
    required = [Variant(judge.target, python) for python in judge.policy.channels[judge.channel].python]
    rows = []
    for variant in dict.fromkeys([*required, *judge.state.builds]) or (None,):
        built = judge.state.builds.get(variant) if variant else None
        cells = judge.cells(variant)
        if problem := _tampering(variant, built) or _unfitness(judge, built):
            problem += f". Run `{judge.build_command}`"
            cells = tuple(_after_building(cell, judge.build_command) for cell in cells)
        rows.append(Row(judge.target, variant, built, cells, problem, waived=judge.waived(variant)))

    def may_be_left_out(row: Row) -> bool:
        if _tampering(row.variant, row.built) or {"fail", "damaged"} & {c.state for c in row.cells}:
            return False
        return row.variant not in required if required else not row.passed and any(r.passed for r in rows)

    return [replace(row, left_out=may_be_left_out(row)) for row in rows]


def _after_building(cell: Cell, command: str) -> Cell:
    """Gating a build that cannot count would be in vain."""
    if cell.fix is None or cell.fix.startswith(command):
        return cell
    return replace(cell, fix=f"{command} && {cell.fix}")


def _tampering(variant: Variant | None, built: Built | None) -> str | None:
    """Such a build blocks even if it is not needed, since the damage hides what its gates found."""
    if built is None:
        return None
    if built.record is None:
        return "build.json is missing or unreadable"
    if built.record.variant != variant:
        return f"build.json is for {built.record.variant}"
    for name in sorted(built.record.wheels.keys() | built.wheels.keys()):
        if built.record.wheels.get(name) != built.wheels.get(name):
            return f"the wheel {name} was changed, added or removed after the build"
        if not _version(name):
            return f"{name} is not a valid name for a wheel"
    return None if built.wheels else "the build holds no wheel"


def _unfitness(judge: Judge, built: Built | None) -> str | None:
    if built is None or built.record is None:
        return None
    if judge.commit and built.record.commit != judge.commit:
        return f"built at another commit, {built.record.commit[:10]}"
    if built.record.dirty:
        return "built from a dirty tree"
    if judge.policy.channels[judge.channel].container_build and not ENGINES[built.record.engine].contained:
        return f"built on the host, and {judge.channel} needs a container build"
    if judge.policy.channels[judge.channel].verified_build and not built.record.verified:
        return f"built without --verify, and {judge.channel} needs a build that was compared with a second"
    return None


def _version(wheel: str) -> str | None:
    """From the file's name, which the evidence binds."""
    try:
        return parse_wheel_filename(wheel)[1].public
    except InvalidWheelFilename:
        return None


def _tree_blockers(candidate: ReleaseCandidate) -> Iterator[str]:
    if candidate.checkout is None:
        yield "this is not a git checkout. Copy evidence/ back to one, and promote there"
    elif changes := candidate.checkout.changes:
        more = f" and {len(changes) - 3} more" if len(changes) > 3 else ""
        yield f"the tree is dirty: {', '.join(changes[:3])}{more}. Commit or remove the changes"


def _tag_blockers(name: str, candidate: ReleaseCandidate) -> Iterator[str]:
    tag = candidate.tags[name]
    if candidate.checkout and tag.commit != candidate.checkout.commit:
        yield f"{name} is already tagged at another commit, {tag.commit[:10]}. Raise the version"
    elif not tag.seal:
        yield f"the tag {name} was made by hand, with no evidence. Delete it, or raise the version"
