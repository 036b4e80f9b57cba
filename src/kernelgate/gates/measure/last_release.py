"""Speed against the last release.

Two versions of one package cannot share a process. So the old wheels run in a second one, which takes a
sample whenever it is asked, and the two take turns. Today's harness runs in both, so they are timed alike,
and the old release never has to understand a setting or a message that came after it.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path

import torch

import kernelgate
from kernelgate.evidence.records import Result, Timing
from kernelgate.gates.measure.checks import at_least, precondition, with_checks
from kernelgate.gates.measure.job import Job
from kernelgate.gates.measure.kinds import module_of
from kernelgate.gates.measure.provenance import hide_rival_plugins, wheels_were_used
from kernelgate.gates.measure.statistics import Schedule, paired_ratio, total_ratio
from kernelgate.timing.turns import Timer, interleave

NAME = "against the last release"
# The parts of this package that are under test when kernelgate gates its own wheels. The rest is the harness.
UNDER_TEST = ("extension", "ops")
Timers = Mapping[str, Callable[[], Timer]]  # by name, each made when it is needed


def compare(job: Job, result: Result, floor: float | None, timers: Timers, schedule: Schedule) -> Result:
    """`result`, with a check that the candidate is no slower than the earlier wheels, if there are any."""
    if job.earlier_site is None or floor is None:
        return result
    timings = []
    with (
        suppress(BrokenPipeError, json.JSONDecodeError),
        _earlier_process(job, job.earlier_site) as (names, ask),
    ):
        if shared := {name: timer for name, timer in timers.items() if name in names}:
            timings = _until_decided(ask, shared, floor, schedule)
    if not timings:
        reason = "its wheels could not run this gate. To release without that, set `release_floor: null`"
        return with_checks(result, precondition(NAME, False, reason))
    total = _total(timings).model_copy(update={"floor": floor})
    result = result.model_copy(update={"timings": (*result.timings, total)})
    return with_checks(result, at_least(total, floor), last_release={t.name: t.ratio for t in timings})


def _until_decided(
    ask: Callable[[str], float], timers: Timers, floor: float, schedule: Schedule
) -> list[Timing]:
    old: dict[str, list[float]] = {name: [] for name in timers}
    new: dict[str, list[float]] = {name: [] for name in timers}
    for rounds in schedule.batches:
        for name, make_timer in timers.items():
            pair = [partial(_second_sample, timer) for timer in (partial(ask, name), make_timer())]
            for samples, more in zip((old, new), interleave(pair, rounds), strict=True):
                samples[name] += more
        timings = [paired_ratio(name, old[name], new[name], alpha=schedule.alpha) for name in timers]
        if at_least(_total(timings), floor).outcome != "inconclusive":
            break
    return timings


def _total(timings: list[Timing]) -> Timing:
    return total_ratio(NAME, timings, [1] * len(timings))


def _second_sample(timer: Timer) -> float:
    """A first one may follow a switch between the processes, and so find the device and the host cold."""
    timer()
    return timer()


@contextmanager
def _earlier_process(job: Job, site: Path) -> Iterator[tuple[list[str], Callable[[str], float]]]:
    path = os.environ["PYTHONPATH"].replace(str(job.site), str(site))
    old_job = job.model_copy(update={"site": site, "earlier_site": None})
    command = [
        sys.executable,
        "-m",
        "kernelgate.gates.measure.last_release",
        old_job.model_dump_json(exclude_unset=True),
    ]
    with (
        _harness_for(site) as harness,
        subprocess.Popen(
            command,
            env=os.environ | {"PYTHONPATH": f"{harness}{os.pathsep}{path}"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        requests, replies = process.stdin, process.stdout
        assert requests and replies

        def ask(name: str) -> float:
            print(json.dumps(name), file=requests, flush=True)
            return float(json.loads(replies.readline()))

        yield json.loads(replies.readline()), ask


@contextmanager
def _harness_for(site: Path) -> Iterator[Path]:
    """A folder for the front of Python's path, with a kernelgate that has the running harness.

    If the wheels in `site` are kernelgate's own, they hold an old harness too. Only their kernels are taken.
    """
    parts = {part.name: part for part in Path(kernelgate.__file__).parent.iterdir()}
    if (released := site / "kernelgate").is_dir():
        parts |= {name: released / name for name in UNDER_TEST}
    with tempfile.TemporaryDirectory() as folder:
        (package := Path(folder, "kernelgate")).mkdir()
        for name, part in parts.items():
            (package / name).symlink_to(part)
        yield Path(folder)


def _serve(job: Job) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever the wheels print stays out of the replies
    hide_rival_plugins(job.site)
    torch.set_grad_enabled(False)
    timers: Timers = module_of(job.gate).candidate_timers(job, job.gate)
    timer = lru_cache(maxsize=1)(lambda name: timers[name]())
    print(json.dumps(list(timers)), file=replies)
    for number, line in enumerate(sys.stdin):
        seconds = timer(json.loads(line))()
        # Wheels that fell back on slower code than their own would flatter the candidate.
        if number == 0 and (check := wheels_were_used(job.site)).outcome != "pass":
            sys.exit(f"The last release: {check.reason}")
        print(json.dumps(seconds), file=replies)


if __name__ == "__main__":
    _serve(Job.model_validate_json(sys.argv[1]))
