"""Reads FP8 layers from safetensors checkpoints."""

import os
from pathlib import Path

import torch

from kernelgate.ops.weights import BLOCK, E4M3, FP8Weight, prepare_fp8, scale_shape

# As DeepSeek V4, then DeepSeek V3 and Qwen, then compressed-tensors name them. All of them multiply.
SCALE_NAMES = ("scale", "weight_scale_inv", "weight_scale")


def load_fp8(
    path: str | os.PathLike[str], layer: str, *more: str, device: torch.device | str = "cpu"
) -> FP8Weight:
    """Loads `layer` from a safetensors file or a folder of shards. Further layers are fused below its rows."""
    names = (layer, *more)
    tensors = _read(Path(path), {f"{name}.{suffix}" for name in names for suffix in ("weight", *SCALE_NAMES)})
    weights, scales = zip(*(_layer(tensors, name, path) for name in names), strict=True)
    if len({weight.shape[1] for weight in weights}) > 1 or any(
        len(weight) % BLOCK for weight in weights[:-1]
    ):
        shapes = ", ".join(f"{name} {tuple(w.shape)}" for name, w in zip(names, weights, strict=True))
        raise ValueError(
            f"Cannot fuse {shapes}: they need one K, and each N but the last must be a multiple of {BLOCK}. "
            "Load them one by one."
        )
    codes = torch.cat([weight.view(torch.uint8) for weight in weights]).view(E4M3)
    try:
        return prepare_fp8(codes.to(device), torch.cat(scales))
    except ValueError as error:
        raise ValueError(f"{' + '.join(names)} in {path}: {error}") from None


def block_scales(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor | None:
    """The scales, one for each block, or None if the pair is in some other format. Names cannot tell."""
    if weight.dtype != E4M3 or weight.dim() != 2:
        return None
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    blocks = scale_shape(*weight.shape)
    if not scale.is_floating_point() or (scale.shape != blocks and scale.numel() != 1):
        return None
    return scale.double().expand(blocks)


def _read(path: Path, keys: set[str]) -> dict[str, torch.Tensor]:
    from safetensors import SafetensorError, safe_open

    shards = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not shards or not path.exists():
        raise FileNotFoundError(
            f"No safetensors checkpoint at {path}. Pass a file, or the folder of its shards."
        )
    tensors: dict[str, torch.Tensor] = {}
    for shard in shards:
        try:
            with safe_open(shard, "pt") as file:
                found = {key: file.get_tensor(key) for key in keys.intersection(file.keys())}
        except SafetensorError as error:
            raise ValueError(f"{shard} is not a whole safetensors file ({error}). Fetch it again.") from None
        if twice := sorted(found.keys() & tensors.keys()):
            raise ValueError(f"More than one file in {path} holds {twice[0]}. Pass the file that you mean.")
        tensors |= found
    return tensors


def _layer(tensors: dict[str, torch.Tensor], name: str, path: object) -> tuple[torch.Tensor, torch.Tensor]:
    if (weight := tensors.get(f"{name}.weight")) is None:
        raise ValueError(f"{path} has no {name}.weight. Pass the layer's name without `.weight`.")
    keys = [key for suffix in SCALE_NAMES if (key := f"{name}.{suffix}") in tensors]
    if len(keys) != 1:
        raise ValueError(
            f"{name} in {path} has {len(keys)} scale tensors, and needs one of: {', '.join(SCALE_NAMES)}. "
            "Quantise a dense weight with quantize_fp8."
        )
    scale = tensors[keys[0]]
    if (scales := block_scales(weight, scale)) is None:
        raise ValueError(
            f"{name} in {path} is {weight.dtype} {tuple(weight.shape)} with {scale.dtype} {tuple(scale.shape)} "
            f"scales. Only E4M3 with {BLOCK}×{BLOCK} block scales, or one scale, can be loaded: MXFP4 and "
            "per-channel layers need another kernel."
        )
    return weight, scales
