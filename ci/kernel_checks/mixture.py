"""Turns a dense Llama into a mixture of experts with the same answers, since no trained mixture is small enough.

Each MLP's neurons are divided into `TOP_K` parts, and a token takes one of `COPIES` experts for each part. A copy's
down projection is scaled by a power of two, which its routing weight undoes. So the right experts with the right
weights give the dense MLP's output, and any other expert or weight does not. Two arms whose routers break a near tie
differently still agree.
"""

from collections.abc import Iterator

import torch
from torch import nn
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

TOP_K, COPIES = 4, 2


class Mixture(nn.Module):
    """Expert `copy * TOP_K + part` holds that part, with its down projection divided by 4 ** `copy`.

    Not multiplied: a trained MLP's largest outputs are near the top of FP16's range.
    """

    router: torch.Tensor

    def __init__(self, mlp: nn.Module, activation: str, generator: torch.Generator) -> None:
        super().__init__()
        gate, up, down = (mlp.get_parameter(f"{name}_proj.weight") for name in ("gate", "up", "down"))
        hidden, inner = down.shape
        config = MixtralConfig(
            hidden_size=hidden,
            intermediate_size=inner // TOP_K,
            num_local_experts=TOP_K * COPIES,
            hidden_act=activation,
        )
        # For the control's dense experts. transformers' loop waits for the host, so no graph can hold it.
        config._experts_implementation = "batched_mm" if down.is_cuda else "eager"
        with torch.device("meta"):
            self.experts = MixtralExperts(config)
        ups = torch.cat([gate.view(TOP_K, -1, hidden), up.view(TOP_K, -1, hidden)], dim=1)
        downs = down.view(hidden, TOP_K, -1).transpose(0, 1)
        self.experts.gate_up_proj = nn.Parameter(ups.repeat(COPIES, 1, 1), requires_grad=False)
        self.experts.down_proj = nn.Parameter(
            torch.cat([downs / 4**copy for copy in range(COPIES)]).contiguous(), requires_grad=False
        )
        router = torch.randn(hidden, COPIES * TOP_K, generator=generator) / hidden**0.5
        self.register_buffer("router", router.to(down))

    def route(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's experts and their weights."""
        copies = (tokens @ self.router).unflatten(-1, (COPIES, TOP_K)).argmax(-2)
        ids = copies * TOP_K + torch.arange(TOP_K, device=tokens.device)
        return ids, (1 << 2 * copies).to(tokens.dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, -2)
        y: torch.Tensor = self.experts(tokens, *self.route(tokens))
        return y.view_as(x)


def matrices(layer: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Views of a decoder layer's weights, under the names of a checkpoint that holds each expert apart."""
    for name, module in layer.named_modules():
        if isinstance(module, nn.Linear):
            yield name, module.weight.data
        elif isinstance(module, MixtralExperts):
            for expert, (both, down) in enumerate(
                zip(module.gate_up_proj.data, module.down_proj.data, strict=True)
            ):
                gate, up = both.chunk(2)
                for key, matrix in (("gate_proj", gate), ("up_proj", up), ("down_proj", down)):
                    yield f"{name}.{expert}.{key}", matrix


def from_dense(model: nn.Module) -> nn.Module:
    """Replaces each of the model's MLPs."""
    generator = torch.Generator().manual_seed(0)
    for layer in model.get_submodule("model.layers").children():
        mlp = layer.get_submodule("mlp")
        layer.mlp = Mixture(mlp, mlp.config.hidden_act, generator)  # type: ignore[union-attr, arg-type]
    return model
