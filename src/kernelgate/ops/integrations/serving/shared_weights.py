"""Serves small batches from a weight that belongs to a server, and leaves the others to the server's own kernel."""

import math
from collections.abc import Callable

import torch

from kernelgate.ops.integrations.serving import tally
from kernelgate.ops.integrations.serving.weight_formats import FORMATS


def linear(
    x: torch.Tensor,
    format_name: str,
    tensors: list[torch.Tensor],
    rows: int,
    bias: torch.Tensor | None,
    settled: bool = False,
) -> torch.Tensor:
    """`settled` promises that no kernel which may still be running writes to the weight's tensors."""
    tally.note(tensors[0], x.numel() // x.shape[-1])
    form = FORMATS[format_name]
    # A server's parameters are tensor subclasses.
    w = form.borrowed([tensor.data for tensor in tensors], (rows, x.shape[-1]))
    return form.linear(x, w, None if bias is None else bias.data, settled)


_op = torch.library.custom_op("kernelgate::shared_linear", linear, mutates_args=())


@_op.register_fake
def _(
    x: torch.Tensor,
    format_name: str,
    tensors: list[torch.Tensor],
    rows: int,
    bias: torch.Tensor | None,
    settled: bool = False,
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], rows))


def _most_rows(x: torch.Tensor, batch: int) -> float:
    """A traced x may have several rows for each token, such as one for each head."""
    rows = math.prod(x.shape[:-1])
    if not isinstance(rows, torch.SymInt):
        return rows
    sizes = rows.node.expr.free_symbols
    return int(rows.node.expr.subs(dict.fromkeys(sizes, batch))) if len(sizes) <= 1 else math.inf


def define_choice(largest_batch: Callable[[], float], settled: Callable[[], bool]) -> torch.library.Library:
    """Defines `kernelgate::ours_or_theirs`, for as long as the result is kept.

    A server traces a model once, and compiles that trace for each range of batches. This op takes the result of the
    server's kernel, and is expanded in each compilation: to our kernel if `largest_batch()` is within the format's
    limit, and otherwise to that result. The other is dead code, so a large batch runs the server's own graph, with
    all of its fusions.
    """

    def expand(
        x: torch.Tensor,
        format_name: str,
        tensors: list[torch.Tensor],
        rows: int,
        bias: torch.Tensor | None,
        theirs: torch.Tensor,
    ) -> torch.Tensor:
        batch, most = largest_batch(), FORMATS[format_name].most_tokens
        if batch > most or _most_rows(x, int(batch)) > most:
            return theirs.clone()
        y: torch.Tensor = _op(x, format_name, tensors, rows, bias, settled())
        return y

    library = torch.library.Library("kernelgate", "FRAGMENT")
    library.define(
        "ours_or_theirs(Tensor x, str format_name, Tensor[] tensors, int rows, Tensor? bias, Tensor theirs) -> Tensor"
    )
    library.impl("ours_or_theirs", expand, "CompositeImplicitAutograd")
    return library
