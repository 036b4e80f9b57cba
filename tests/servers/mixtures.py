"""What a routed block must compute, and torch code for the grouped product that a server's Triton kernel computes."""

import torch
import torch.nn.functional as F

from kernelgate.ops.routing import count_routes

from .layouts import BLOCKS, E4M3, SERVED, compressed, values

EXPERTS, TOP_K, HIDDEN, INNER = 8, 2, 256, 128
TENSORS = {"quant_method": "fp8", "activation_scheme": "dynamic"}
LAYOUTS = SERVED | {
    "tensors": TENSORS,
    "compressed tensors": compressed({"strategy": "tensor"}, {"strategy": "tensor", "dynamic": True}),
}
SMALL_BLOCKS = BLOCKS | {"weight_block_size": [64, 64]}
DIFFERS = "its experts' kernel gives other results than ours"


def silu(both, limit=torch.inf):
    gate, up = both.chunk(2, -1)
    return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def gelu(both, approximate="none"):
    gate, up = both.chunk(2, -1)
    return F.gelu(gate, approximate=approximate) * up


def gpt_oss(both, limit=7.0, interleaved=False, alpha=1.702, beta=1.0):
    gate, up = (both[:, ::2], both[:, 1::2]) if interleaved else both.chunk(2, -1)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


def grouped_product(x, out, codes, scales, bias, ids, weights):
    """One row for each entry of `ids`. It rounds the activations to FP8, which a probe must put up with."""
    largest = x.float().abs().amax(1, keepdim=True).clamp(min=1e-10) / 448
    x, ids = (x / largest).to(E4M3).float() * largest, ids.flatten()
    x, y = x.repeat_interleave(len(ids) // len(x), 0), torch.zeros(len(ids), codes.shape[1])
    for expert in range(len(codes)):
        y[ids == expert] = x[ids == expert] @ values(codes[expert], scales[expert]).T
        y[ids == expert] += 0 if bias is None else bias[expert]
    out.copy_((y if weights is None else y * weights.view(-1, 1)).view(out.shape))


def top_k(scores, top_k, renormalize, bias, factor, padding):
    """Padding keeps its weights, as in vLLM's kernel."""
    ids = (scores + (0 if bias is None else bias)).argsort(dim=1, descending=True, stable=True)[:, :top_k]
    weights = scores.gather(1, ids)
    weights = factor * (F.normalize(weights, p=1) if renormalize else weights)
    return weights, ids if padding is None else ids.masked_fill(padding[:, None], -1)


def load_random(layer):
    """Writes other values in place, as a reload does. Returns each projection's weights and biases."""
    loaded = []
    for projection in ("w13", "w2"):
        own = {name: t.data for name, t in layer.named_parameters() if name.startswith(projection)}
        codes = own.pop(f"{projection}_weight")
        scales = next(t for name, t in own.items() if "weight_scale" in name)
        bias = next((t.normal_() for name, t in own.items() if "bias" in name), torch.zeros(codes.shape[:2]))
        codes.copy_(torch.randn(codes.shape))
        scales.uniform_(0.1, 0.4)
        loaded.append((torch.stack([values(*expert) for expert in zip(codes, scales, strict=True)]), bias))
    return loaded


def calls_of_ours(layer, forward, tokens, activation=silu, held=None, factor=1.0, loaded=None):
    """The result must be right, whoever computes it. `held` lists the ids of this GPU's experts."""
    (up, up_bias), (down, down_bias) = loaded or load_random(layer)
    held = range(len(up)) if held is None else held
    x = torch.randn(tokens, up.shape[2], dtype=torch.bfloat16)
    weights, ids = torch.rand(tokens, max(EXPERTS, len(up))).topk(layer.top_k)
    ids[0, 0] = held[-1]
    ids[1::4] = -1  # padding
    exact = torch.zeros(x.shape)
    for own, expert in enumerate(held):
        result = activation(x.float() @ up[own].T + up_bias[own]) @ down[own].T + down_bias[own]
        exact += factor * ((ids == expert) * weights).sum(1, keepdim=True) * result
    with count_routes() as routes:
        y = forward(x, weights, ids.int())
    assert (y - exact).norm() < (0.006 if routes["experts"] else 0.1) * exact.norm()
    return routes["experts"]


# Faults in `grouped_product`: each returns the arguments that it changes.
MISREADINGS = {
    "up before the gate": lambda codes, **_: (
        {"codes": codes.view(torch.uint8).roll(INNER, 1).view(E4M3)} if codes.shape[2] == HIDDEN else {}
    ),
    "other scales": lambda scales, **_: {"scales": scales.flip(0)},
    "other weights": lambda weights, **_: {"weights": None if weights is None else weights.flip(1)},
    "a routed scaling factor": lambda weights, **_: {"weights": None if weights is None else weights * 1.25},
    "another map": lambda ids, **_: {"ids": ids.masked_fill(ids < 0, 0)},
    "no bias for up": lambda weights, **_: {"bias": None} if weights is None else {},
    "no bias for down": lambda weights, **_: {} if weights is None else {"bias": None},
}
