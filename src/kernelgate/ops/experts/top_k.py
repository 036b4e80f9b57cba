"""A router's last step: from each token's logits to its best experts. Servers' plugins call it before `moe`."""

from typing import NamedTuple

import torch

from kernelgate.ops.native.calls import TopKCuda, address, current_stream
from kernelgate.ops.native.modules import native

MOST_EXPERTS, MOST_CHOICES = 512, 32  # kMostRoutedExperts and kMostChoices in csrc/experts/top_k.h
DTYPES = (torch.float32, torch.float16, torch.bfloat16)  # `Logits` there
_MAY_OVERLAP = "kernelgate_may_overlap"


class Rule(NamedTuple):
    """The scores are a softmax or a sigmoid of the logits, and the chosen ones are the weights.

    A tie goes to the lower id. A score that is no number counts as 0, as all of a softmax's do if its highest logit
    is not finite. So a token's ids always differ, and name experts.
    """

    top_k: int
    renormalize: bool = True  # a token's weights add up to 1, unless all are 0
    sigmoid: bool = False
    bias: torch.Tensor | None = (
        None  # FP32, and only for a sigmoid. It shifts the choice, and not the weights.
    )
    factor: float = 1.0  # on the final weights

    def obstacle(self, experts: int) -> str:
        if experts > MOST_EXPERTS:
            return f"there are more than {MOST_EXPERTS} experts"
        if not 0 < self.top_k <= min(experts, MOST_CHOICES):
            return f"a token chooses {self.top_k} experts, and not 1 to {min(experts, MOST_CHOICES)}"
        if self.bias is not None and not self.sigmoid:
            return "the softmax has a bias"
        if self.bias is not None and (self.bias.shape, self.bias.dtype) != ((experts,), torch.float32):
            return "the bias is not one FP32 number for each expert"
        return ""


def choose(
    logits: torch.Tensor, rule: Rule, padding: torch.Tensor | None = None, overlap: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """FP32 weights and int32 ids, the best first. A token that `padding` marks gets weights of 0 and ids of −1.

    With `overlap`, the next kernel may start while this one runs, so it must wait before it reads the results. That
    of `moe` does, and then starts early even where a server's plugin has forbidden that for its other neighbours.
    """
    _check(logits, rule, padding)
    if not logits.is_cuda or len(logits) == 0:
        return _through_torch(logits, rule, padding)
    logits, device = logits.contiguous(), logits.device
    bias, padding = (None if tensor is None else tensor.contiguous() for tensor in (rule.bias, padding))
    weights = logits.new_empty((len(logits), rule.top_k), dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    call = TopKCuda(
        logits.data_ptr(),
        address(bias),
        address(padding),
        ids.data_ptr(),
        weights.data_ptr(),
        logits.shape[0],
        logits.shape[1],
        rule.top_k,
        rule.sigmoid,
        rule.renormalize,
        rule.factor,
        overlap,
        DTYPES.index(logits.dtype),
        device.index,
        current_stream(device),
    )
    native(device).top_k_cuda(call)
    setattr(ids, _MAY_OVERLAP, overlap)
    return weights, ids


def claim_overlap(ids: torch.Tensor) -> bool:
    """Whether a launch may overlap the kernel that wrote these ids. Only the first to ask can be next to it."""
    return bool(vars(ids).pop(_MAY_OVERLAP, False))


def _check(logits: torch.Tensor, rule: Rule, padding: torch.Tensor | None) -> None:
    if logits.dim() != 2 or logits.dtype not in DTYPES:
        raise ValueError(
            f"The logits are {logits.dtype} of shape {tuple(logits.shape)}. Pass FP32, FP16 or BF16, as [M, E]."
        )
    if obstacle := rule.obstacle(logits.shape[1]):
        raise ValueError(f"The top-k cannot run, as {obstacle}.")
    if padding is not None and (padding.shape, padding.dtype) != (logits.shape[:1], torch.bool):
        raise ValueError("The padding must be one bool for each token.")
    if any(tensor is not None and tensor.device != logits.device for tensor in (rule.bias, padding)):
        raise ValueError(f"The bias and the padding must be on {logits.device}, as the logits are.")


def _through_torch(
    logits: torch.Tensor, rule: Rule, padding: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    logits = logits.float()
    scores = (logits.sigmoid() if rule.sigmoid else logits.softmax(1)).nan_to_num(0)
    if rule.sigmoid:
        ranks = scores if rule.bias is None else scores + rule.bias
    else:
        ranks = logits.where(scores.any(1, keepdim=True), 0)  # which still differ where scores underflow
    ids = ranks.argsort(dim=1, descending=True, stable=True)[:, : rule.top_k]
    weights = scores.gather(1, ids)
    if rule.renormalize:
        weights = (weights / weights.sum(1, keepdim=True)).nan_to_num(0)
    if padding is not None:
        weights, ids = weights.masked_fill(padding[:, None], 0), ids.masked_fill(padding[:, None], -1)
    return (weights * rule.factor).contiguous(), ids.int().contiguous()
