"""Logs how many layers our kernels really run.

That cannot be known at load. A model may read a layer's weight itself, or give it many rows for each token.
"""

import logging
from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import torch

MOST_TOKENS = 32  # beyond this, kernels that also round the activations to FP8 catch up


class Layer(NamedTuple):
    most_tokens: int
    label: str


@dataclass
class _Model:
    logger: logging.Logger
    layers: dict[int, Layer]  # those that can be served, by their weights' addresses
    lowest_limit: int
    served: set[int] = field(default_factory=set)
    served_within_all_limits: set[int] = field(default_factory=set)
    logged: int = 0

    def log(self) -> None:
        self.logged = len(self.served)
        counts = Counter(self.layers[address] for address in self.served)
        line = "serves " + ", and ".join(
            f"{' and '.join(f'{counts[layer]} {layer.label}' for layer in layers)} layers up to {most} tokens"
            for most, layers in groupby(sorted(counts), key=lambda layer: layer.most_tokens)
        )
        if idle := len(self.layers) - len(self.served):
            line += f"; {idle} more have had no such call"
        self.logger.info("kernelgate: %s.", line)


_models: dict[int, _Model] = {}  # by the address of each weight


def expect(logger: logging.Logger, layers: dict[int, Layer]) -> None:
    if layers:
        _models.update(dict.fromkeys(layers, _Model(logger, layers, min(layers.values()).most_tokens)))


def note(weight: torch.Tensor, tokens: int) -> None:
    """For each call that our kernels take. The line is logged once all layers have run, or one runs again.

    Only a batch that every layer could take counts as a repeat, since a server warms up with its largest ones first.
    """
    address = weight.data_ptr()
    if (model := _models.get(address)) is None:
        return
    model.served.add(address)
    again = False
    if tokens <= model.lowest_limit:
        again = address in model.served_within_all_limits
        model.served_within_all_limits.add(address)
    if len(model.served) > model.logged and (again or len(model.served) == len(model.layers)):
        model.log()
