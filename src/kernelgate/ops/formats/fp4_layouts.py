"""4-bit weights in checkpoints. Every maker puts the even column's code in a byte's low bits.

maker                 codes            scales          global scale
DeepSeek V4           .weight          .scale
ModelOpt              .weight          .weight_scale   .weight_scale_2, which multiplies
compressed-tensors    .weight_packed   .weight_scale   .weight_global_scale, which divides
gpt-oss               _blocks          _scales         (the parameter is the transpose)

ModelOpt gives a stack of experts the same names, as in `down_proj_weight_scale`. Where the parameter is [E, K, N], as
in Llama 4 and gpt-oss, it packs along K, so its NVFP4 codes are [E, K/2, N] and its scales [E, K/16, N].

Some of ModelOpt's NVFP4 recipes have a scale for each 32 codes. Each is held twice, which gives the same values.
"""

from collections.abc import Callable, Mapping

import torch

from kernelgate.ops.formats import fp4
from kernelgate.ops.formats.checkpoint import (
    BLOCKS,
    PACKED,
    FileForm,
    Tensors,
    code_keys,
    keys_beside,
    only_key,
    scale_keys,
)
from kernelgate.ops.formats.fp4 import NVFP4, FP4Weight

_MULTIPLIES, _DIVIDES = "weight_scale_2", "weight_global_scale"


def find(tensors: Mapping[str, torch.Tensor], name: str) -> FileForm | None:
    found = [key for key in code_keys(name) if getattr(tensors.get(key), "dtype", None) in fp4.CODE_DTYPES]
    if not found:
        return None
    codes = only_key(tensors, code_keys(name), "tensors of codes")
    scales = only_key(
        tensors, [f"{name}_scales"] if codes == name + BLOCKS else scale_keys(name), "scale tensors"
    )
    parts = {key: tensors[key] for key in (codes, scales)}
    pair = _in_rows(parts)
    kind = fp4.format_of(*pair)
    global_keys = keys_beside(name, (_MULTIPLIES, _DIVIDES))
    if kind.has_global_scale or any(key in tensors for key in global_keys):
        key = only_key(tensors, global_keys, "global scales")
        if key.endswith(_DIVIDES) and not codes.endswith(PACKED):
            raise ValueError(
                f"{key} may multiply or divide, since the codes are not in {name}{PACKED}, as compressed-tensors' "
                f"are. If it multiplies, rename it to {global_keys[0]}."
            )
        parts[key] = tensors[key]
    *experts, n, k = fp4.shape_of(*pair)
    return FileForm(kind.name, (*experts, k, n) if is_transposed(parts) else (*experts, n, k), parts)


def is_transposed(parts: Tensors) -> bool:
    """Whether the parameter that a form's tensors stand for is [E, K, N]."""
    return next(iter(parts)).endswith(BLOCKS) or _is_packed_in_columns(parts)


def _is_packed_in_columns(parts: Tensors) -> bool:
    codes, scales, *_ = parts.values()
    return codes.dim() == scales.dim() == 3 and codes.shape[-1] == scales.shape[-1]


def _has_double_groups(parts: Tensors) -> bool:
    codes, scales, *_ = parts.values()
    is_nvfp4 = scales.dtype == NVFP4.scale_dtype and codes.dim() == scales.dim() > 1
    return is_nvfp4 and codes.numel() == NVFP4.group * scales.numel()


def _in_rows(parts: Tensors) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and a scale for each of the format's groups, with K on their last axis."""
    codes, scales, *_ = parts.values()
    if _is_packed_in_columns(parts):
        codes, scales = codes.mT, scales.mT
    if _has_double_groups(parts):
        scales = scales.view(torch.uint8).repeat_interleave(2, -1).view(scales.dtype)
    return codes, scales


def read(form: FileForm, tensors: Mapping[str, torch.Tensor]) -> FP4Weight:
    parts = {key: _multiplier(key, tensors[key]) for key in form.tensors}
    return fp4.checked(*_in_rows(parts), *list(parts.values())[2:])


def _multiplier(key: str, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float().reciprocal() if key.endswith(_DIVIDES) else tensor


def written(weight: FP4Weight, form: FileForm) -> Tensors | None:
    """Undoes `read`. None if tensors of that form cannot give these values."""
    (codes_key, codes), (scales_key, scales), *rest = form.tensors.items()
    if (weight.format, weight.shape) != (form.format, fp4.shape_of(*_in_rows(form.tensors))):
        return None
    stored = weight.scales.view(scales.dtype) if scales.itemsize == 1 else None
    if stored is None:
        values = weight.kind.scale_values(weight.scales)
        if not (stored := values.to(scales.dtype)).float().equal(values):
            return None
    if _has_double_groups(form.tensors):
        if not weight.scales[..., ::2].equal(weight.scales[..., 1::2]):
            return None
        stored = stored[..., ::2]
    packed = weight.packed
    if _is_packed_in_columns(form.tensors):
        packed, stored = packed.mT, stored.mT
    tensors = {codes_key: packed.view(codes.shape).view(codes.dtype), scales_key: stored}
    for key, like in rest:
        assert weight.global_scales is not None
        shares = weight.global_scales.cpu().view(like.numel() if like.numel() > 1 else 1, -1)
        # Two divisors can have one reciprocal, so the checkpoint's own is tried first.
        own = [] if like.is_meta else [like]
        for candidate in (*own, _multiplier(key, shares[:, 0]).to(like.dtype).reshape(like.shape)):
            if (_multiplier(key, candidate).float().view(-1, 1) == shares).all():
                tensors[key] = candidate.clone()
                break
        else:
            return None
    return tensors


def with_rows_moved(
    move: Callable[[Tensors], Tensors], weights: dict[str, FP4Weight], splits_blocks: bool
) -> dict[str, FP4Weight] | None:
    """Applies `move`, which only moves elements, if it keeps each row whole. It is tried on the elements' numbers.

    Two columns show what joining, cutting and transposing do. For anything else, pass `splits_blocks`.
    """
    matrices = [weight.as_matrix() for weight in weights.values()]
    if len({(matrix.format, matrix.shape[1]) for matrix in matrices}) > 1:
        return None
    k, heights = matrices[0].shape[1], [matrix.shape[0] for matrix in matrices]
    width = k if splits_blocks else 2
    count = sum(heights) * width
    numbers = torch.arange(count, dtype=torch.int32 if count < 2**31 else torch.int64, device="cpu")
    parts = zip(weights.items(), numbers.view(-1, width).split(heights), strict=True)
    shapes = move({key: torch.empty(w.shape, dtype=torch.uint8, device="meta") for key, w in weights.items()})
    try:
        moved = move({key: part.view(*weight.shape[:-1], width) for (key, weight), part in parts})
    except RuntimeError:  # it cuts or reshapes the columns
        return None
    for key, elements in moved.items():
        if shapes[key].shape != (*elements.shape[:-1], k) or elements.shape[-1] != width:
            return None
        if (elements[..., 0] % width).any() or (elements.diff() != 1).any():
            return None
    whole = matrices[0] if len(matrices) == 1 else below_one_another(matrices)
    return {key: _rows(whole, elements[..., 0] // width) for key, elements in moved.items()}


def _rows(matrix: FP4Weight, numbers: torch.Tensor) -> FP4Weight:
    """A view where they are consecutive, or else saving a mixture would take its memory twice."""
    flat = numbers.flatten()
    if (flat.diff() != 1).any():
        return matrix[numbers.to(matrix.device)]
    return matrix[int(flat[0]) : int(flat[-1]) + 1].map(lambda tensor: tensor.unflatten(0, numbers.shape))


def below_one_another(matrices: list[FP4Weight]) -> FP4Weight:
    return FP4Weight(*map(torch.cat, zip(*(matrix.tensors() for matrix in matrices), strict=True)))
