"""Removing or corrupting evidence never turns "blocked" into "pass"."""

import json
import shutil
import tempfile
from pathlib import Path

from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from kernelgate.evidence.attempts import LOGS

PYTHONS = ("3.11", "3.12")
SETTINGS = settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

# Every cell passes somewhere in the history, so a blocked verdict hangs on the few other attempts.
passes = [{"gate": gate, "python": python} for gate in ("tests", "gsm8k") for python in PYTHONS]
trouble = st.fixed_dictionaries(
    {
        "gate": st.sampled_from(["tests", "gsm8k"]),
        "python": st.sampled_from(PYTHONS),
        "outcome": st.sampled_from(["fail", "fail", "inconclusive"]),
        "speed": st.booleans(),
    }
)
histories = st.lists(trouble, min_size=1, max_size=2).flatmap(lambda extra: st.permutations(passes + extra))


def remove_folder(path, _):
    shutil.rmtree(path.parent if not path.match(LOGS) else next(path.parent.glob("py*"), path.parent))


def flip_bit(path, number):
    data = bytearray(path.read_bytes() or b" ")
    data[number // 8 % len(data)] ^= 1 << number % 8
    path.write_bytes(data)


def strip_signatures(path, _):
    head, found, _ = path.read_bytes().partition(b', "signatures"')
    path.write_bytes(head + b', "signatures": []}' if found else json.dumps([]).encode())


HARMS = [
    lambda path, _: path.unlink(),
    lambda path, number: path.write_bytes(path.read_bytes()[: number % (path.stat().st_size + 1)]),
    lambda path, _: path.rename(path.with_suffix(".bak")),
    lambda path, _: path.rename(path.parents[1] / path.name),
    remove_folder,
    flip_bit,
    strip_signatures,
]
harm = st.tuples(st.sampled_from(HARMS), st.integers(0, 10**6))


def test_harm_never_unblocks(staged):
    channels = {"signed": {"targets": ["sm70"], "signed": True}, "plain": {"targets": ["sm70"]}}
    staged.change_policy(channels=channels)
    for python in PYTHONS:
        staged.build("sm70", python)
    evidence = staged.project.evidence

    def passing():
        return [channel for channel in channels if staged.verdict(channel).passed]

    @SETTINGS
    @given(histories, st.data())
    def check(history, data):
        shutil.rmtree(evidence, ignore_errors=True)
        saved = [(staged.gate("sm70", **attempt), attempt) for attempt in history]
        assume(not passing())
        blockers = [path for path, attempt in saved if "outcome" in attempt]
        everything = sorted(evidence.rglob("*.json"))
        with tempfile.TemporaryDirectory() as scratch:
            whole = shutil.copytree(evidence, Path(scratch, "whole"))
            # Harm aimed at what blocks, then at that and the log, then anywhere.
            for victims in (blockers, blockers + list(evidence.glob(f"*/{LOGS}")), None):
                for path in victims or data.draw(st.lists(st.sampled_from(everything), min_size=1)):
                    action, number = data.draw(harm)
                    if path.exists():
                        action(path, number)
                assert not passing()
                shutil.rmtree(evidence)
                shutil.copytree(whole, evidence)

    check()
