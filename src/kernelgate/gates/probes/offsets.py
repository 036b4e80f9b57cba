"""Part of the size probe: nothing goes wrong past 2^31 elements, where a 32-bit offset overflows."""

import math
import mmap
from contextlib import suppress

import torch

from kernelgate.gates.probes import memory_use
from kernelgate.gates.probes.backward import both_passes_of
from kernelgate.gates.probes.resizing import Resizer
from kernelgate.gates.probes.standalone import Function, Tensors, Tolerance, copied, difference, run
from kernelgate.gates.probes.subject import Subject, varied

LIMIT = 2**31
# Of that size. Each trial shows what the next would take. Two of them pass 65,535 blocks of 256 and of 1,024.
DIVISORS = (2**14, 2**10, 2**7, 2**5, 1)
MOST_SPREAD = 4096  # slices, each of which takes a page of memory
MAP_NORESERVE = 0x4000


def try_distant_slices(subject: Subject) -> None:
    """A kernel that takes strides overflows on a few slices as it would on many. That is quick at any speed."""
    if "layout" in subject.examination.faulty:
        return
    tolerance = {name: subject.tolerance[name] for name in subject.produced if name in subject.tolerance}
    for name in subject.free:
        x = subject.call.tensors[name]
        dim = next((dim for dim, size in enumerate(x.shape[:-1]) if 3 <= size <= MOST_SPREAD), None)
        if dim is None or not x.numel():
            continue
        near = 64 * (x.numel() // x.shape[dim] // 64 + 1)
        far = 64 * (LIMIT // (x.shape[dim] - 1) // 64 + 1)
        if x.is_cuda and far * x.shape[dim] * x.itemsize > memory_use.available(x.device):
            subject.skip(f"{name} as part of a tensor of 2^31 elements would take too much memory")
            continue
        what = f"With {name} part of a tensor of 2^31 elements (stride {far:,} in dimension {dim})"
        subject.check(what, distance_matters, name=name, dim=dim, near=near, far=far, tolerance=tolerance)
        if x.is_cuda:
            torch.cuda.empty_cache()


def distance_matters(
    call: Function, inputs: Tensors, name: str, dim: int, near: int, far: int, tolerance: Tolerance
) -> str | None:
    want = run(call, copied(inputs))
    if difference(run(call, copied(inputs) | {name: spread(inputs[name], dim, near)}), want, tolerance):
        return None  # any stride matters, which is for the layout probe to judge
    return difference(run(call, copied(inputs) | {name: spread(inputs[name], dim, far)}), want, tolerance)


def spread(x: torch.Tensor, dim: int, stride: int) -> torch.Tensor:
    """A copy with that stride. On the CPU, the memory between its slices is mapped and never used."""
    slices = x.movedim(dim, 0)
    count, nbytes = math.prod(slices.shape[1:]), len(slices) * stride * x.itemsize
    if x.is_cuda:
        room = x.new_empty([nbytes], dtype=torch.uint8)
    else:  # with as much again ahead of it, for an offset that turns negative
        pages = mmap.mmap(-1, 2 * nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE)
        with suppress(OSError):  # where Linux has no huge pages
            pages.madvise(mmap.MADV_NOHUGEPAGE)
        room = torch.frombuffer(pages, dtype=torch.uint8, offset=nbytes)
    view = room.view(x.dtype).view(len(slices), stride)[:, :count].view(slices.shape)
    return view.copy_(slices).movedim(0, dim).detach()


def probe_with_many_slices(subject: Subject) -> None:
    """Apart from the rest, as it takes much time and memory."""
    for each in both_passes_of(varied(subject)):
        if not _try_many_slices(Resizer(each)):
            return


def _try_many_slices(resizer: Resizer) -> bool:
    """Along the outermost axis of the largest tensor, so that its last slices lie past the limit."""
    subject = resizer.subject
    candidates = [
        (subject.want[name].numel(), -dims[0], at)
        for at, axis in enumerate(resizer.axes)
        for name, dims in axis.dims.items()
        if axis.most > LIMIT
    ]
    if not candidates:
        return False
    elements, _, at = max(candidates)
    size = (LIMIT * 65 // 64 * resizer.axes[at].size // elements + 2) | 1
    needed, room = resizer.bytes_at({at: size}), memory_use.available(subject.device)
    for divisor in DIVISORS:
        sizes = {at: size // divisor | 1}
        if needed // divisor > room:
            subject.skip(
                f"2^31 elements need {needed / 2**30:.1f} GiB, and {room / 2**30:.1f} GiB can be spared"
            )
            return False
        if resizer.seconds_at(sizes) > subject.seconds_left:
            subject.skip("2^31 elements would take too much time")
            return False
        with memory_use.Peak(subject.device) as peak:
            if not resizer.check(sizes):
                return False
        if divisor <= 2**7:  # in a smaller trial, other memory would outweigh the call's
            needed = max(resizer.bytes_at({at: size}), peak.bytes * divisor)
    return True
