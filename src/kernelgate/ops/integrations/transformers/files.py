"""A checkpoint's tensors, read one at a time. Importing this needs transformers."""

from functools import lru_cache
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import modeling_utils

from kernelgate.ops.integrations.transformers.lost_scales import OTHER_CHECKPOINT

_PAIRS = torch.float4_e2m1fn_x2
_DTYPES = modeling_utils.str_to_torch_dtype | {"F8_E8M0": torch.float8_e8m0fnu, "F4": _PAIRS}


class Checkpoint:
    """transformers maps the files, so a tensor that was quantised would still count as memory until the end."""

    def __init__(self, paths: list[str]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}  # on the meta device
        self.metadata: dict[str, str] = {}
        self._paths: dict[str, str] = {}
        self._open = lru_cache(maxsize=4)(_open)
        for path in paths:
            tensors = self._list(path)
            self.tensors |= tensors
            self._paths |= dict.fromkeys(tensors, path)

    def read(self, key: str) -> torch.Tensor:
        file = self._open(self._paths[key])
        tensor: torch.Tensor
        if isinstance(file, dict):
            tensor = file[key].clone()
        elif self.tensors[key].dtype == _PAIRS:  # safetensors 0.8 only reads these from a mapped file
            with safe_open(self._paths[key], "pt") as mapped:
                tensor = mapped.get_tensor(key).view(torch.uint8).clone().view(_PAIRS)
        else:
            tensor = file.get_tensor(key)
        return tensor

    def _list(self, path: str) -> dict[str, torch.Tensor]:
        if isinstance(file := self._open(path), dict):
            return {key: tensor.to("meta") for key, tensor in file.items()}
        self.metadata |= file.metadata() or {}
        tensors = {}
        for key in file.keys():  # noqa: SIM118
            part = file.get_slice(key)
            if (dtype := _DTYPES.get(part.get_dtype())) is None:
                raise ValueError(
                    f"{key} in {path} is {part.get_dtype()}, which no kernel here reads. {OTHER_CHECKPOINT}"
                )
            shape = part.get_shape()
            if dtype == _PAIRS:  # the file counts codes, and torch their bytes
                shape[-1] //= 2
            tensors[key] = torch.empty(shape, dtype=dtype, device="meta")
        return tensors


def _open(path: str) -> Any:
    if not path.endswith(".safetensors"):
        return modeling_utils.load_state_dict(path)
    try:
        return safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file ({error}). Fetch it again.") from None
