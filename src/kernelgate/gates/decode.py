"""The decode gate's judgement, wherever the times came from."""

from statistics import median

from kernelgate.config.gates import DecodeGate
from kernelgate.evidence.records import Result, Timing
from kernelgate.gates.measure.checks import at_least, describe

RATIO = "candidate against control"


def judge(gate: DecodeGate, timing: Timing, rates: dict[str, list[float]], prompt_tokens: int) -> Result:
    """`rates` are each arm's tokens a second in each repeat."""
    timing = timing.model_copy(update={"floor": gate.floor})
    summary = (
        f"{median(rates['candidate']):.1f} tokens/s against {median(rates['control']):.1f}, "
        f"{describe(timing)}; {prompt_tokens} tokens in, {gate.new_tokens} out"
    )
    return Result(
        summary=summary, checks=(at_least(timing, gate.floor),), timings=(timing,), details={"rates": rates}
    )
