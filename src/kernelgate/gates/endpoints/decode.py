"""The decode gate against two servers."""

from functools import partial

from kernelgate.config.gates import DecodeGate
from kernelgate.evidence.records import Result
from kernelgate.gates.decode import RATIO, judge
from kernelgate.gates.endpoints.client import Streamed
from kernelgate.gates.endpoints.servers import Servers
from kernelgate.gates.measure.checks import precondition, with_checks
from kernelgate.gates.measure.job import Job
from kernelgate.gates.measure.progress import progress
from kernelgate.gates.measure.statistics import paired_ratio
from kernelgate.timing.turns import interleave

ENDLESS = "Count on. 1, 2, 3, 4, 5, 6, 7, 8, 9,"  # a text that a model is unlikely to end
ENDLESS_TOKENS = 32
WARM_UP_TOKENS = 16


def run(job: Job, gate: DecodeGate) -> Result:
    assert gate.endpoints
    prompt = " the" * max(0, gate.prompt_tokens - ENDLESS_TOKENS) + f"\n{ENDLESS}"
    streams: dict[str, list[Streamed]] = {"control": [], "candidate": []}

    def request(arm: str) -> float:
        client = servers.use(arm)
        client.complete(prompt, WARM_UP_TOKENS)
        streams[arm].append(client.stream(prompt, gate.new_tokens))
        return streams[arm][-1].seconds_a_token

    with Servers(job, gate.endpoints) as servers:
        repeats = progress(range(gate.repeats), "repeats", gate.repeats)
        times = interleave([partial(request, arm) for arm in streams], repeats)
    rates = {arm: [1 / stream.seconds_a_token for stream in seen] for arm, seen in streams.items()}
    lengths = sorted({stream.usage.prompt_tokens for seen in streams.values() for stream in seen})
    result = with_checks(
        judge(gate, paired_ratio(RATIO, *times), rates, lengths[0]),
        precondition("same prompt", len(lengths) == 1, f"the servers read the prompt as {lengths} tokens"),
        chunks={arm: [stream.chunks for stream in seen] for arm, seen in streams.items()},
    )
    return servers.vouch(result)
