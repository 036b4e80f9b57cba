"""MXFP4 and NVFP4 weights: E2M1 codes, two to a byte, with a one-byte scale for each few along a row."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch

from kernelgate.ops.formats import fp8
from kernelgate.ops.formats.arguments import Index, indexed, moved
from kernelgate.ops.formats.fp8 import E4M3, E4M3_MAX

LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of codes 0 to 7. Codes 8 to 15 are their negatives.
CODE_DTYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
PIECE = 1 << 24  # weights that torch expands at a time, for which it takes about 10 bytes each
PICKLE_VERSION = 1
VECTOR_BYTES = 16  # of codes, which a GPU loads at a time


@dataclass(frozen=True)
class Format:
    name: str
    group: int  # consecutive codes that share a scale
    scale_dtype: torch.dtype
    largest_scale: int  # as a byte. The bytes above it are NaN or negative, or their products overflow FP32.
    scale_rule: str
    scale_values: Callable[[torch.Tensor], torch.Tensor]  # from bytes to FP32
    has_global_scale: bool
    fits_fp16: bool  # every code times every scale does


def _powers_of_two(scales: torch.Tensor) -> torch.Tensor:
    """The byte 0 is 2^-127, which is subnormal."""
    return (scales.int() << 23).clamp(min=1 << 22).view(torch.float32)


def _e4m3_values(scales: torch.Tensor) -> torch.Tensor:
    return fp8.code_values(scales, torch.float32)


MXFP4 = Format(
    "mxfp4",
    32,
    torch.float8_e8m0fnu,
    252,
    "powers of two up to 2^125",
    _powers_of_two,
    has_global_scale=False,
    fits_fp16=False,
)
NVFP4 = Format(
    "nvfp4",
    16,
    E4M3,
    0x7E,
    "E4M3 numbers that are not negative",
    _e4m3_values,
    has_global_scale=True,
    fits_fp16=True,
)
_BY_GROUP = {kind.group: kind for kind in (MXFP4, NVFP4)}


@dataclass(frozen=True, eq=False)
class FP4Weight:
    """Made by `prepare_fp4`: a matrix [N, K], or one projection of all of a mixture's experts [E, N, K]."""

    bits: ClassVar[int] = 4

    packed: torch.Tensor  # bytes [..., N, K/2], with the even column's code in the low bits
    scales: torch.Tensor  # bytes [..., N, K/group]
    global_scales: torch.Tensor | None = None  # FP32 [..., N], since fused layers keep one each
    # They were given as two for each expert: for the gate's half of the rows, and for up's.
    in_halves: bool = field(default=False, kw_only=True)

    @property
    def kind(self) -> Format:
        return NVFP4 if self.global_scales is not None else MXFP4

    @property
    def format(self) -> str:
        return self.kind.name

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.packed.shape[:-1], 2 * self.packed.shape[-1])

    @property
    def device(self) -> torch.device:
        return self.packed.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    @property
    def obstacle(self) -> str:
        """Why a kernel cannot read it, or else nothing."""
        if not all(tensor.is_contiguous() for tensor in self.tensors()):
            return "the weight is not contiguous"
        if self.packed.is_cuda and not self._rows_are_vectors:
            return f"a GPU's kernel takes aligned 4-bit rows that are a multiple of {2 * VECTOR_BYTES} long"
        return ""

    @property
    def _rows_are_vectors(self) -> bool:
        scales_per_vector = 2 * VECTOR_BYTES // self.kind.group
        return not (
            self.packed.shape[-1] % VECTOR_BYTES
            or self.packed.data_ptr() % VECTOR_BYTES
            or self.scales.data_ptr() % scales_per_vector
        )

    def tensors(self) -> list[torch.Tensor]:
        """The arguments that make it again."""
        return [t for t in (self.packed, self.scales, self.global_scales) if t is not None]

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "FP4Weight":
        global_scales = None if self.global_scales is None else change(self.global_scales)
        return FP4Weight(change(self.packed), change(self.scales), global_scales, in_halves=self.in_halves)

    def to(self, device: torch.device | str, *, copy: bool = False) -> "FP4Weight":
        return self.map(lambda tensor: moved(tensor, device, copy))

    def clone(self) -> "FP4Weight":
        return self.map(torch.clone)

    def __getitem__(self, index: Index) -> "FP4Weight":
        """Some experts of a stack, or some rows of a matrix."""
        codes = indexed(self.packed, index)
        return self.map(lambda tensor: codes if tensor is self.packed else tensor[index])

    def select(self, experts: torch.Tensor) -> "FP4Weight":
        """A copy of the experts with these numbers, if any."""
        return self.map(lambda tensor: tensor[experts])

    def as_matrix(self) -> "FP4Weight":
        """With all the experts' rows below one another."""
        leading = self.packed.dim() - 2
        return self.map(lambda tensor: tensor.flatten(0, leading))

    def pieces(self) -> list["FP4Weight"]:
        """A matrix's rows, in as many parts as bound the memory of expanding one."""
        n, k = self.shape
        step = max(1, PIECE // k)
        return [self[first : first + step] for first in range(0, n, step)]

    def expands_to(self, dtype: torch.dtype) -> bool:
        """Whether torch may multiply by its values in that dtype. 16 bits would lose scales or digits."""
        return dtype.itemsize >= 4

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """In FP32 a code times its scale is exact, and the global scale rounds that once."""
        if len(pieces := self.as_matrix().pieces()) == 1:
            return self._values(dtype)
        values = self.packed.new_empty(self.shape, dtype=dtype)
        for rows, piece in zip(values.flatten(0, -2).split(pieces[0].shape[0]), pieces, strict=True):
            rows.copy_(piece._values(dtype))
        return values

    def _values(self, dtype: torch.dtype) -> torch.Tensor:
        values = code_values(self.packed, torch.promote_types(dtype, torch.float32))
        groups = torch.unflatten(values, -1, (-1, self.kind.group))
        values = groups.mul_(self.kind.scale_values(self.scales)[..., None]).flatten(-2)
        if self.global_scales is not None:
            values = values.mul_(self.global_scales[..., None])
        return values.to(dtype)

    def pickled(self) -> dict[str, Any]:
        state = {"version": PICKLE_VERSION, "format": self.format, "tensors": self.tensors()}
        return state | {"in_halves": self.in_halves}

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickled, (self.pickled(),)


def unpickled(state: dict[str, Any]) -> FP4Weight:
    """Pickles name this function by its module."""
    if state["version"] > PICKLE_VERSION:
        raise ValueError("A newer kernelgate saved this 4-bit weight. Upgrade kernelgate to load it.")
    return replace(checked(*state["tensors"]), in_halves=state.get("in_halves", False))


torch.serialization.add_safe_globals([unpickled])


def code_values(packed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A code's bits, shifted into FP16, are its value / 2^14. A table would need a copy that no CUDA graph holds."""
    codes = torch.stack((packed & 15, packed >> 4), dim=-1).flatten(-2).to(torch.int16)
    bits = (codes & 8).mul_(-0x1000).add_(codes.bitwise_and_(7), alpha=0x200)
    return bits.view(torch.float16).to(dtype).mul_(2.0**14)


def prepare_fp4(
    codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | float | None = None
) -> FP4Weight:
    """Checks and copies E2M1 codes [N, K/2] or [E, N, K/2], two to a byte with the low one first.

    MXFP4 has an E8M0 scale for each 32 codes of a row. NVFP4 has an E4M3 scale for each 16, and a global scale that
    multiplies them: one for the tensor, for each expert, or for each equal share of a matrix's rows.
    """
    for name, part in (("codes", codes), ("scales", scales)):
        if not torch.is_tensor(part):
            raise TypeError(
                f"The {name} are a {type(part).__name__}. Pass tensors: the codes, and then a scale for each "
                "32 or 16 of them. One number for the whole weight is global_scale."
            )
    w = checked(codes, scales, global_scale).clone()
    given = 0 if global_scale is None else _as_tensor(global_scale).numel()
    return replace(w, in_halves=len(w.shape) == 3 and given == 2 * w.shape[0])


def format_of(codes: torch.Tensor, scales: torch.Tensor) -> Format:
    """Going by shapes and dtypes alone. It raises for any other format."""
    if codes.dtype not in CODE_DTYPES:
        raise ValueError(f"The codes are {codes.dtype}. Pass bytes that hold two E2M1 codes each.")
    rows, width = _rows_and_width(codes, scales)
    if len(rows) not in (1, 2) or codes.numel() == 0:
        raise ValueError(
            f"The codes have shape {tuple(codes.shape)}. Pass [N, K/2] or [E, N, K/2], with sizes of at least 1."
        )
    for group, kind in _BY_GROUP.items():
        is_wide = scales.is_floating_point() and scales.itemsize > 1
        fits = is_wide or scales.dtype in (kind.scale_dtype, torch.uint8)
        if fits and width % group == 0 and scales.shape == (*rows, width // group):
            return kind
    raise ValueError(
        f"The codes are {tuple(codes.shape)} bytes, with {scales.dtype} {tuple(scales.shape)} scales. Pass an E8M0 "
        "scale for each 32 codes of a row (MXFP4) or an E4M3 scale for each 16 (NVFP4), unpadded and unswizzled."
    )


def shape_of(codes: torch.Tensor, scales: torch.Tensor) -> tuple[int, ...]:
    rows, width = _rows_and_width(codes, scales)
    return (*rows, width)


def _rows_and_width(codes: torch.Tensor, scales: torch.Tensor) -> tuple[tuple[int, ...], int]:
    """gpt-oss gives each group's bytes an axis of their own."""
    if codes.dim() > 2 and codes.shape[:-1] == scales.shape:
        return tuple(codes.shape[:-2]), 2 * codes.shape[-2] * codes.shape[-1]
    return tuple(codes.shape[:-1]), 2 * codes.shape[-1:].numel()


def checked(
    codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | float | None = None
) -> FP4Weight:
    """It may share the tensors' memory."""
    kind, rows = format_of(codes, scales), scales.shape[:-1]
    if global_scale is not None and not kind.has_global_scale:
        raise ValueError("Scales for each 32 codes are MXFP4's, which has no global scale. Leave it out.")
    if global_scale is None and kind.has_global_scale and scales.dtype == torch.uint8:
        raise ValueError(f"Bytes do not say which type the scales are. For NVFP4, pass scales.view({E4M3}).")
    packed = codes.detach().view(torch.uint8).reshape(*rows, -1).contiguous()
    tensors = [scale_bytes(scales.detach(), kind)]
    if kind.has_global_scale:
        tensors.append(_for_each_row(1.0 if global_scale is None else global_scale, rows))
    return FP4Weight(packed, *(tensor.to(packed.device).contiguous() for tensor in tensors))


def scale_bytes(scales: torch.Tensor, kind: Format) -> torch.Tensor:
    """From bytes, or from wider floats that are exactly such scales."""
    narrow = (scales if scales.itemsize == 1 else scales.float().to(kind.scale_dtype)).view(torch.uint8)
    if scales.is_meta:
        return narrow
    bad = narrow > kind.largest_scale
    if scales.itemsize > 1:
        bad |= kind.scale_values(narrow) != scales
    if bad.any():
        place = bad.nonzero()[0].tolist()
        given = (scales.view(kind.scale_dtype) if scales.itemsize == 1 else scales)[tuple(place)].cpu()
        raise ValueError(
            f"The scale at {place} is {given.double().item()}. {kind.name.upper()}'s scales must be "
            f"{kind.scale_rule}: fetch the checkpoint, or quantise the weight, again."
        )
    return narrow


def _as_tensor(numbers: torch.Tensor | float) -> torch.Tensor:
    return numbers if torch.is_tensor(numbers) else torch.tensor(numbers, dtype=torch.float64)


def _for_each_row(global_scale: torch.Tensor | float, rows: torch.Size) -> torch.Tensor:
    given = _as_tensor(global_scale)
    *experts, n = rows
    if given.numel() == 1:
        given = given.reshape(1).expand(*experts, 1)
    shares = given.shape[len(experts) :].numel()
    if list(given.shape[: len(experts)]) != experts or not shares or n % shares:
        raise ValueError(
            f"The global scale has shape {tuple(given.shape)}, and the weight's rows {tuple(rows)}. Pass one "
            "number, one for each expert, or one for each equal share of the rows, as [E, 2] for gate and up."
        )
    if not given.is_meta:
        given = fp8.checked_scales(given.detach())
        if not (given * (LEVELS[-1] * E4M3_MAX)).isfinite().all():
            raise ValueError(
                f"The global scale {float(given.max()):g} takes the weights beyond FP32. "
                "It multiplies: pass the reciprocal of one that divides."
            )
    return given.reshape(*experts, shares).repeat_interleave(n // shares, -1)
