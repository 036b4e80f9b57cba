"""vLLM's own dense 4-bit layers: its kernel, and ours on its tiles. As a script, it times some of the suite."""

import argparse
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from cases import LLAMA_SHAPES, require_agreement
from gpu import GPU
from report import OURS, Table, show
from vllm_engine import MXFP4, NVFP4, UNROUNDED
from vllm_layers import LayersAlone, is_served, loaded

from kernelgate.ops.integrations.serving import shared_weights
from kernelgate.ops.integrations.serving.probes import Probe
from kernelgate.timing import calls

TOKENS = (1, 4, 8, 16, 24, 32)  # the plugin leaves the last ones to vLLM, and these times show why
# A layer's four projections, as (N, K), with q, k and v fused, and gate and up.
MODELS = {
    "Llama-8B": LLAMA_SHAPES,
    "Llama-1B": ((3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192)),
    "Llama-8B-TP4": ((1536, 4096), (4096, 1024), (7168, 4096), (4096, 3584)),
}
LAYOUTS = {"NVFP4": (NVFP4, {}), "MXFP4": (MXFP4, UNROUNDED)}
KERNELS = {"Humming": OURS, "Marlin": "ours, on Marlin's tiles"}


class Projections(LayersAlone):
    """For each shape, a layer for each call of a sample, so that no call finds its weights in a cache."""

    def __init__(self, vllm_config: Any, prefix: str = "") -> None:
        from vllm.model_executor.layers.linear import ReplicatedLinear

        super().__init__()
        options = {"bias": False, "quant_config": vllm_config.quant_config}
        self.shapes = torch.nn.ModuleList(
            torch.nn.ModuleList(
                ReplicatedLinear(k, n, prefix=f"shapes.{i}.{copy}", **options)
                for copy in range(calls.calls_in_a_sample(n * k // 2, GPU))
            )
            for i, (n, k) in enumerate(vllm_config.model_config.hf_config.shapes)
        )


def load(model: str, kind: str, kernel: str) -> torch.nn.ModuleList:
    """vLLM's dummy scales include negative ones, which no checkpoint has, so the layers get other values."""
    layout, options = LAYOUTS[kind]
    settings = {"quantization_config": layout, "shapes": MODELS[model]}
    shapes = loaded(Projections, settings, {"linear_backend": kernel.lower()}, **options).shapes
    for layer in (layer for copies in shapes for layer in copies):
        if not is_served(layer):
            raise RuntimeError(f"The plugin leaves {model} in {kind} to {kernel}. Its log line says why.")
        for name, values in layer.kernelgate_tensors.made_up(layer, Probe(layer.weight.device)).items():
            getattr(layer, name).data.copy_(values)
    return shapes


def _ours(layer: Any, x: torch.Tensor) -> torch.Tensor:
    return shared_weights.linear(x, *layer.kernelgate_tensors.operands(layer, None))


def _theirs(layer: Any, x: torch.Tensor) -> torch.Tensor:
    return layer.quant_method.servers_apply(layer, x, None)


def _race(by_kernel: dict[str, Sequence[Any]], tokens: int) -> dict[str, float]:
    contenders = {}
    for kernel, layers in by_kernel.items():
        n, k = layers[0].output_size, layers[0].input_size
        copies = [(layer, torch.randn(tokens, k, dtype=torch.bfloat16, device=GPU)) for layer in layers]
        require_agreement(f"{kernel} at {tokens}×{n}×{k}", _theirs(*copies[0]), _ours(*copies[0]))
        contenders |= {KERNELS[kernel]: (_ours, copies), kernel: (_theirs, copies)}
    return calls.race(contenders, GPU)


def tables(model: str, kind: str, peers: Sequence[str]) -> Iterator[Table]:
    """Marlin is timed only as a peer, since an older driver than vLLM's CUDA cannot run it."""
    gc.collect()  # the last model's layers
    kernels = ("Humming", "Marlin") if "marlin" in peers else ("Humming",)
    shapes, each = {kernel: load(model, kind, kernel) for kernel in kernels}, []
    for i, (n, k) in enumerate(MODELS[model]):
        by_kernel = {kernel: own[i] for kernel, own in shapes.items()}
        each.append({str(tokens): _race(by_kernel, tokens) for tokens in TOKENS})
        yield Table(f"{kind} in vLLM's layer, {n}×{k}", each[-1], by_batch=True)
    rows = {m: {name: sum(own[m][name] for own in each) for name in row} for m, row in each[0].items()}
    yield Table(f"{kind} in vLLM's layers, a {model} layer, summed", rows, by_batch=True)


def dense(peers: list[str]) -> Iterator[Table]:
    for model in MODELS:
        for kind in LAYOUTS:
            yield from tables(model, kind, peers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("kind", choices=LAYOUTS)
    parser.add_argument("--peer", action="append", default=[], choices=["marlin"])
    arguments = parser.parse_args()
    with torch.no_grad():
        for table in tables(arguments.model, arguments.kind, arguments.peer):
            show(table)
