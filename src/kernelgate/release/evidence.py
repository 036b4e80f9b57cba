"""What one run of one gate saw."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, JsonValue

Outcome = Literal["pass", "fail", "inconclusive"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Check(Record):
    """One claim that a gate tested. It is a test case in JUnit XML."""

    name: str
    outcome: Outcome
    reason: str
    speed: bool = False  # False: a correctness check, whose failure no later pass erases


class Timing(Record):
    """A paired comparison. `ratio` is control time over candidate time, so above 1 is faster."""

    name: str
    control_us: float
    candidate_us: float
    ratio: float
    low: float
    high: float
    floor: float | None = None


class Answer(Record):
    """One question, as both arms answered it. The texts are model output: never markup."""

    index: int
    gold: str
    control_text: str
    candidate_text: str
    control: str | None
    candidate: str | None
    control_right: bool
    candidate_right: bool


class Result(Record):
    summary: str  # one line, for the status table
    checks: tuple[Check, ...]
    inputs: dict[str, str] = {}  # what was really used; held against the gate's pins()
    timings: tuple[Timing, ...] = ()
    answers: tuple[Answer, ...] = ()
    details: dict[str, JsonValue] = {}

    @property
    def outcome(self) -> Outcome:
        """A gate that checked nothing has not passed."""
        outcomes = {check.outcome for check in self.checks}
        if "fail" in outcomes:
            return "fail"
        return "pass" if outcomes == {"pass"} else "inconclusive"


class Machine(Record):
    device: str  # the card's or the processor's name
    capability: str | None  # None is the CPU; any but the target's makes the run a stand-in
    engine: Literal["docker", "podman", "host"]
    software: dict[str, str] = {}  # driver, torch, transformers


class Evidence(Record):
    format: Literal[1] = 1
    gate: str
    target: str
    python: str
    wheels: dict[str, str]  # file name -> sha256: the statement's subjects
    commit: str
    dirty: bool
    policy: str  # Policy.digest
    machine: Machine
    started: datetime
    finished: datetime
    result: Result
