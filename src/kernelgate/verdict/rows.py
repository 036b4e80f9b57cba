"""A target's rows: which of its builds a channel needs, whether each counts, and which are left out. Pure."""

from dataclasses import replace

from kernelgate.config.variants import Variant
from kernelgate.sandbox.engines import ENGINES
from kernelgate.verdict import prebuilt
from kernelgate.verdict.candidate import Built
from kernelgate.verdict.cells import Cell, Judge
from kernelgate.verdict.decision import Row
from kernelgate.verdict.tags import wheel_version
from kernelgate.verdict.target import ChannelTarget

ONE_IS_ENOUGH = "one Python and torch is enough"


def rows_of(target: ChannelTarget) -> list[Row]:
    """A variant is released on all of its devices, or left out as a whole."""
    required, needed = _required(target), _needed_platforms(target)
    variants = list(dict.fromkeys([*required, *target.state.builds]))
    for variant in target.state.declared:  # a platform that is needed and not built gets a row that says so
        if variant.platform in needed and all(it.platform != variant.platform for it in variants):
            variants.append(variant)
    shown: list[Variant | None] = [*variants] or [None]
    groups = {it: [_row(judge, it) for judge in target.judges_of(it)] for it in shown}
    passed = [it for it in variants if all(row.passed for row in groups[it])]

    def is_left_out(variant: Variant | None) -> bool:
        states = {cell.state for row in groups[variant] for cell in row.cells}
        if (
            not variant
            or {"fail", "damaged"} & states
            or _tampering(variant, target.state.builds.get(variant))
        ):
            return False
        if required or target.prebuilt:
            return variant not in required
        # Whatever passed is released. But only a build of its own can stand for a platform that is needed.
        replacements = [
            it for it in passed if variant.platform not in needed or it.platform == variant.platform
        ]
        return variant not in passed and bool(replacements)

    on_one_platform = len({it.platform for it in variants}) == 1
    if len(variants) > 1 and on_one_platform and not (passed or required or target.prebuilt):
        groups = {it: list(map(_as_one_of_several, rows)) for it, rows in groups.items()}
    return [replace(row, left_out=is_left_out(it)) for it, rows in groups.items() for row in rows]


def _as_one_of_several(row: Row) -> Row:
    """Until one variant has passed, each shows as missing, though the others will then be left out."""
    cells = (
        replace(it, notes=(*it.notes, ONE_IS_ENOUGH)) if it.state == "missing" else it for it in row.cells
    )
    return replace(row, cells=tuple(cells))


def _required(target: ChannelTarget) -> list[Variant]:
    """Empty if the channel releases whatever passed."""
    channel, state = target.channel, target.state
    if target.prebuilt:
        return prebuilt.admitted(target)
    if not (channel.python or channel.torch):
        return []
    wanted = [it for it in state.declared if not channel.torch or it.torch in channel.torch]
    unknown = [Variant(target.name, python) for python in channel.python if python not in state.pythons]
    return [it for it in wanted if not channel.python or it.python in channel.python] + unknown


def _needed_platforms(target: ChannelTarget) -> set[str]:
    """Those that the channel lists. If it only audits a platform, the others too, or it could release no run at all."""
    gated = {it.device.platform for it in target.judges if not it.audit_only}
    only_audited = {it.device.platform for it in target.judges} - gated
    return set(target.channel.platforms) | (gated if only_audited else set())


def _row(judge: Judge, variant: Variant | None) -> Row:
    built = judge.state.builds.get(variant) if variant else None
    cells = judge.cells(variant)
    if problem := _tampering(variant, built) or _unfitness(judge, built):
        problem += f". Run `{judge.build_command}`"
        cells = tuple(_after_building(cell, judge.build_command) for cell in cells)
    elif judge.prebuilt and not (built or cells):
        problem = f"not taken. Run `{judge.build_command}`"
    has_only_audits = bool(judge.gates) and not (judge.runs_code or judge.prebuilt)
    return Row(
        target=judge.target,
        variant=variant,
        built=built,
        cells=cells,
        problem=problem,
        waived=judge.waived(variant),
        device=judge.device,
        audit_only=(judge.audit_only or has_only_audits) and not (variant and variant.tags),
        prebuilt=judge.prebuilt,
        ungated=prebuilt.why_ungated(judge, variant),
    )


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
        if not wheel_version(name):
            return f"{name} is not a valid name for a wheel"
    if changed := sorted(built.record.sdists.items() - built.sdists.items()):
        return f"the sdist {changed[0][0]} was changed or removed after the build"
    return None if built.wheels else "the build holds no wheel"


def _unfitness(judge: Judge, built: Built | None) -> str | None:
    if built is None or built.record is None:
        return None
    if judge.commit and built.record.commit != judge.commit:
        return f"built at another commit, {built.record.commit[:10]}"
    if built.record.dirty:
        return "built from a dirty tree"
    if bool(built.record.prebuilt) != judge.prebuilt:
        return f"built {'elsewhere' if built.record.prebuilt else 'here'}, which is not what the matrix says"
    if judge.prebuilt:
        return None
    if judge.channel_settings.container_build and not ENGINES[built.record.engine].contained:
        return f"built on the host, and {judge.channel} needs a container build"
    if judge.channel_settings.verified_build and not built.record.verified:
        return f"built without --verify, and {judge.channel} needs a build that was compared with a second"
    return None
