"""Nothing is reported until its script has shown it again, twice, in processes that did nothing else."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, Literal

from kernelgate.gates.kinds.hunt.recording import Recording
from kernelgate.gates.kinds.hunt.scripts import script
from kernelgate.gates.probes.findings import Outcome, Step, Trial
from kernelgate.gates.probes.processes import Child, ChildError, Send
from kernelgate.gates.probes.watching import watched

Ending = Literal["fault", "crash", "hang", "nothing"]


@dataclass(frozen=True)
class Suspect:
    """A fault that has been seen once."""

    recording: Recording
    probe: str
    trial: Trial
    sentence: str
    timeout: float = inf  # if it hung: the seconds that it was given


class CannotConfirm(Exception):
    """The fault may well be real. The message says what stood in the way."""


def confirm(suspect: Suspect, deadline: float) -> str | None:
    """The shortest script that shows it, if it is real."""
    try:
        with Child(partial(_write_scripts, suspect)) as child:
            scripts: list[str] = list(child)
    except ChildError as error:
        raise CannotConfirm(f"Its script could not be written ({error})") from None
    if not child.finished:
        raise CannotConfirm("The process that wrote its script was ended")
    exact, run = scripts[0], partial(_run, suspect, deadline)
    ending = run(exact)
    if ending == "nothing":  # a race does not show each time
        ending = run(exact)
    if ending == "nothing":
        return None
    # Made-up inputs count only after the real ones, as they may be invalid.
    for short in scripts[1:]:
        with suppress(CannotConfirm):
            if run(short) == ending:
                return short
    return exact if any(run(exact) == ending for _ in range(2)) else None


def _write_scripts(suspect: Suspect, send: Send) -> None:
    send(script(suspect.recording, suspect.trial, suspect.sentence, made_up=False))
    if not suspect.trial.control:
        send(script(suspect.recording, suspect.trial, suspect.sentence, made_up=True))


def _run(suspect: Suspect, deadline: float, text: str) -> Ending:
    with Child(partial(_execute, text, suspect.timeout < inf)) as child:
        child.deadline, child.timeout = deadline, suspect.timeout
        try:
            found = any(list(child))
        except ChildError as error:
            raise CannotConfirm(f"Its script stopped with {error}") from None
    if found:
        return "fault"
    if child.hung:
        return "hang"
    if child.late:
        raise CannotConfirm("No time was left to confirm that, so raise the budget")
    return "crash" if child.crashed else "nothing"


def _execute(text: str, may_hang: bool, send: Send) -> None:
    names: dict[str, Any] = {"__name__": "script"}
    exec(text, names)
    call = watched(names["call"], partial(send, None)) if may_hang else names["call"]
    send(names["main"](call))


def try_deferred(recording: Recording, probe: str, trial: Trial, deadline: float) -> Outcome:
    """Its inputs may be invalid, so a crash is no fault."""

    def answers(step: Step) -> list[str | None]:
        """One, if the experiment ran to its end."""
        with Child(partial(_try_first, recording, trial, step)) as child, suppress(ChildError):
            child.deadline = deadline
            return list(child)
        return []

    if not (found := answers(trial.experiment)):
        return Outcome(probe, skipped=["a first call with other values was refused, or did not end"])
    if not found[0]:
        return Outcome(probe, trials=1)
    if trial.control and answers(trial.control) != [None]:
        return Outcome(probe, skipped=["its results differ between processes, so those were not compared"])
    return Outcome(probe, trials=1, fault=trial.sentence(found[0]), trial=trial)


def _try_first(recording: Recording, trial: Trial, step: Step, send: Send) -> None:
    call = recording.load()
    send(step.function(*trial.apply_changes(call.function, call.tensors), **step.settings))
