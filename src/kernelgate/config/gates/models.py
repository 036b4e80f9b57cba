"""The settings of the gates that run a model: `gsm8k` and `decode`."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from kernelgate.config.gates.base import Limit, ProcessGate
from kernelgate.config.inputs import GSM8K_COMMIT, Endpoints, Function, Model, Options
from kernelgate.config.needs import Needs
from kernelgate.config.reader import Mistake

GSM8K_QUESTIONS = 1319

Fraction = Annotated[float, Field(ge=0, le=1)]


class ModelGate(ProcessGate):
    """Two arms: `model` with `arms` and `routes`, or `endpoints`."""

    model: Model | None = None
    dtype: Literal["float16", "bfloat16", "float32"] = "float16"
    arms: Function | None = None
    """`module:function`, which takes the loaded model and returns the control and the candidate."""
    options: Options = Field(default_factory=dict)
    """Keyword arguments for that function."""
    routes: tuple[str, ...] = ()
    """The routes that are the kernel under test."""
    min_share: float = Field(default=1, gt=0, le=1)
    """The share of the candidate's counted calls, in decode steps or a server's requests, that must take them."""
    endpoints: Endpoints | None = None

    @property
    def functions(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.arms, self.endpoints.counter if self.endpoints else None)))

    @property
    def needs(self) -> Needs:
        if self.endpoints:
            words = tuple(word for server in self.endpoints.arms.values() for word in server.command)
            return Needs(servers=self.endpoints, model=self.model, words=words)
        return Needs(imports_wheels=True, no_grad=True, model=self.model)

    @model_validator(mode="after")
    def _has_one_pair_of_arms(self) -> Self:
        served = self.endpoints
        if self.arms if served else not (self.model and self.arms and self.routes):
            raise ValueError("give either `model`, `arms` and `routes`, or `endpoints`")
        if served and self.model and not served.environment:
            raise ValueError("give either `model` or `endpoints`, unless the endpoints name an `environment`")
        if served and bool(self.routes) != bool(served.counter):
            raise ValueError("`routes` and the endpoints' `counter` go together: give both, or neither")
        if served and served.environment and not self.model and "{model}" in served.model_dump_json():
            raise ValueError("the endpoints use {model}, and the gate has no `model`. Add one")
        for arm, server in served.arms.items() if served and self.model else ():
            if "{model}" not in server.model_dump_json():
                problem = "the evidence would name the gate's `model`, which this server is not given."
                raise Mistake(f"{problem} Write {{model}} for its folder.", "endpoints", arm, "command")
        return self

    def pins(self) -> dict[str, str]:
        source = self.model or self.endpoints
        return source.pins() if source else {}


class Gsm8kGate(ModelGate):
    """GSM8K answers item by item, and next-token distributions."""

    kind: Literal["gsm8k"]
    questions: int = Field(default=64, ge=1, le=GSM8K_QUESTIONS)
    first_question: int = Field(default=0, ge=0)
    shots: int = Field(default=5, ge=0, le=32)
    prompt: Literal["chat", "raw"] = "chat"
    """`chat` uses the model's template, with the shots as turns. `raw` is for base models."""
    new_tokens: PositiveInt = 256
    batch: PositiveInt = 1
    """Questions decoded at once. At most the number of rows that the kernel serves."""
    min_score: Fraction = 0.2
    """A control that scores less makes the gate inconclusive."""
    min_parsed: float = Field(default=0.75, gt=0, le=1)
    """So does a control with a smaller share of answers that hold a number."""
    alpha: float = Field(default=0.01, gt=0, lt=1)
    """The paired test's level."""
    kl_tokens: int = Field(default=256, ge=0)
    """Positions at which the distributions are compared. 0 is only for servers without log-probabilities."""
    max_kl: Limit = 1e-3
    """The limit for the mean KL divergence from control to candidate, in nats."""
    min_top1: Fraction = 0.95
    """The share of those positions at which both arms must prefer the same token."""

    @property
    def module(self) -> str:
        return "endpoints.gsm8k" if self.endpoints else "model.gsm8k"

    @property
    def needs(self) -> Needs:
        return replace(super().needs, gsm8k=True, journal=True)

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if self.first_question + self.questions > GSM8K_QUESTIONS:
            raise ValueError(f"GSM8K has {GSM8K_QUESTIONS} questions: lower `first_question` or `questions`")
        if not self.kl_tokens and not (self.endpoints and self.min_score):
            raise ValueError("`kl_tokens: 0` needs `endpoints` and a `min_score` above 0")
        return self

    def pins(self) -> dict[str, str]:
        return super().pins() | {"dataset": f"gsm8k@{GSM8K_COMMIT}"}


class DecodeGate(ModelGate):
    """Tokens a second, prefill excluded, and the time to the first token."""

    kind: Literal["decode"]
    prompt_tokens: int = Field(default=1024, ge=2)
    new_tokens: int = Field(default=256, ge=2)
    batch: int = Field(default=1, ge=1, le=1024)
    """Requests decoded at once, each with a prompt of its own."""
    repeats: int = Field(default=3, ge=3)
    floor: Limit = 1.0
    """The floor for the candidate's tokens a second over the control's."""
    first_token_floor: Limit | None = None
    """The floor for the control's time to the first token over the candidate's. If left out, it is not timed."""
    release_floor: Limit | None = 0.97
    """The floor against the last release. null turns that comparison off, and so do `endpoints`."""

    @property
    def module(self) -> str:
        return "endpoints.decode" if self.endpoints else "model.decode"

    @property
    def needs(self) -> Needs:
        return replace(super().needs, last_release=self.release_floor is not None)

    @model_validator(mode="before")
    @classmethod
    def _servers_have_no_third_arm(cls, settings: Any) -> Any:
        if isinstance(settings, dict) and settings.get("endpoints"):
            if settings.get("release_floor"):
                raise ValueError(
                    "`release_floor` does not apply to servers: serve the last release as the control"
                )
            return settings | {"release_floor": None}
        return settings
