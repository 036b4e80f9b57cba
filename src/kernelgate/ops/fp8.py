"""The FP8 linear op and its admission."""

import torch
import torch.nn.functional as F

from kernelgate.ops import plugins
from kernelgate.ops.operands import aligned, check_operands, deliver, destination
from kernelgate.ops.routing import CHOSEN_TORCH, FP8, Decision, is_traced, record
from kernelgate.ops.weights import CHUNK_COLUMNS, FP8Weight

MAX_ROWS = 8

_PRESCALED = Decision("prescaled", "every scale is a power of two that stays finite when multiplied by 256")
_CHOSEN_PLAIN = Decision("plain", "the plain backend was chosen")
_NOT_PRESCALED = "a scale is not a power of two, or overflows when multiplied by 256"


def fp8_linear(
    x: torch.Tensor,
    w: FP8Weight,
    bias: torch.Tensor | None = None,
    *,
    backend: str | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """x·Wᵀ + bias, summed in FP32 and returned in x's dtype."""
    if not isinstance(w, FP8Weight):
        raise TypeError(f"The weight is a {type(w).__name__}. Pass what prepare_fp8(weight, scale) returns.")
    check_operands(x, w.shape, w.device, bias, out)
    if not is_traced(x):
        return _run(x, w, bias, backend, out)
    if _records_gradients(x, bias):
        return deliver(_through_torch(x, w, bias), out)
    return deliver(_op(x, w.packed, w.scales, w.prescaled, bias, w.shape[0], w.fits_fp16, backend), out)


def decide(x: torch.Tensor, w: FP8Weight, bias: torch.Tensor | None, backend: str | None) -> Decision:
    backend = FP8.read(backend)
    if backend == "torch":
        return CHOSEN_TORCH
    support = plugins.support(w.device)
    if support.plugin is None:
        return FP8.refuse(backend, support.fp8_obstacle)
    if x.dtype != torch.float16 and not _takes(support.plugin, x):
        return FP8.refuse(
            backend, f"kernelgate-{support.plugin.name} has no kernel for {x.dtype} activations"
        )

    if backend == "plain":
        decision = _CHOSEN_PLAIN
    elif w.prescaled is None:
        decision = FP8.refuse(backend, _NOT_PRESCALED, fallback="plain")
    else:
        decision = _PRESCALED
    if not 1 <= (rows := x.numel() // w.shape[1]) <= MAX_ROWS:
        return Decision("torch", f"the kernel serves 1 to {MAX_ROWS} rows, and x has {rows}")
    if _records_gradients(x, bias):
        return Decision("torch", "autograd is recording")
    return decision


def _takes(plugin: plugins.Plugin, x: torch.Tensor) -> bool:
    if x.is_cuda:
        return x.dtype == torch.bfloat16 and plugin.has_bfloat16
    return x.dtype in (torch.bfloat16, torch.float32)


def _records_gradients(x: torch.Tensor, bias: torch.Tensor | None) -> bool:
    return (x.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled()


def _run(
    x: torch.Tensor, w: FP8Weight, bias: torch.Tensor | None, backend: str | None, out: torch.Tensor | None
) -> torch.Tensor:
    route = decide(x, w, bias, backend).route
    record(route)
    if route == "torch":
        return deliver(_through_torch(x, w, bias), out)
    if x.is_cuda or x.dtype == torch.float32:
        return deliver(_launch(x, w, bias, route == "prescaled", out), out)
    return deliver(_launch(x.float(), w, bias, route == "prescaled", None).to(x.dtype), out)


def _launch(
    x: torch.Tensor, w: FP8Weight, bias: torch.Tensor | None, prescaled: bool, out: torch.Tensor | None
) -> torch.Tensor:
    n, k = w.shape
    rows, padding = x.numel() // k, -k % CHUNK_COLUMNS
    x = aligned(F.pad(x, (0, padding)) if padding else x)
    if bias is not None:
        bias = bias.to(x.dtype).contiguous()
    y = destination(x, n, out)
    device = x.device
    plugin, scales = plugins.support(device).plugin, w.prescaled if prescaled else w.scales
    assert plugin is not None and scales is not None
    tensors = (x.data_ptr(), w.packed.data_ptr(), scales.data_ptr(), 0 if bias is None else bias.data_ptr())
    problem = (*tensors, y.data_ptr(), rows, n, k + padding, prescaled)
    if x.is_cuda:
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        plugin.native.fp8_cuda(*problem, x.dtype == torch.bfloat16, device.index, stream)
    else:
        plugin.native.fp8_cpu(*problem, torch.get_num_threads(), _portable())
    return y


def _portable() -> bool:
    """Follows torch, whose ATEN_CPU_CAPABILITY=default turns vector code off."""
    return torch.backends.cpu.get_cpu_capability() in ("DEFAULT", "NO AVX")


def _through_torch(x: torch.Tensor, w: FP8Weight, bias: torch.Tensor | None) -> torch.Tensor:
    if not x.is_floating_point():
        raise ValueError(f"x is {x.dtype}. Pass floating-point activations.")
    narrow = x.is_cuda and (x.dtype != torch.float16 or w.fits_fp16)
    dtype = x.dtype if narrow else torch.promote_types(x.dtype, torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        y = F.linear(x.to(dtype), w.dequantize(dtype), None if bias is None else bias.to(dtype))
    return y.to(x.dtype)


@torch.library.custom_op("kernelgate::fp8_linear", mutates_args=())
def _op(
    x: torch.Tensor,
    packed: torch.Tensor,
    scales: torch.Tensor,
    prescaled: torch.Tensor | None,
    bias: torch.Tensor | None,
    n: int,
    fits_fp16: bool,
    backend: str | None,
) -> torch.Tensor:
    """Routing happens in here, out of the compiler's sight, so a changing batch does not recompile."""
    w = FP8Weight(packed, scales, prescaled, (n, x.shape[-1]), fits_fp16)
    return _run(x, w, bias, backend, None).contiguous()


@_op.register_fake
def _(
    x: torch.Tensor,
    packed: torch.Tensor,
    scales: torch.Tensor,
    prescaled: torch.Tensor | None,
    bias: torch.Tensor | None,
    n: int,
    fits_fp16: bool,
    backend: str | None,
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], n))
