"""Gives small batches a compiled graph of their own in vLLM, which holds our kernels."""

import hashlib
import math
import sys
from functools import cache
from pathlib import Path
from typing import Any

from kernelgate.ops.integrations.serving import shared_weights
from kernelgate.ops.integrations.serving.server import DoesNotFit
from kernelgate.ops.integrations.serving.tally import MOST_TOKENS
from kernelgate.ops.integrations.vllm import early_start, one_pass_norms

_PASSES = "vllm.compilation.passes.inductor_pass"
_CACHE_VARIABLE = "KERNELGATE_SERVED_LAYERS"
# Of every model in this process, since a draft model shares its target's cache key and runs between its steps.
_served: list[tuple[str, int]] = []
_starts_early: list[bool] = []


def is_compiled(compilation: Any) -> bool:
    return bool(compilation.mode.name != "NONE" or compilation.compile_mm_encoder)


def require_graphs_by_batch(compilation: Any) -> None:
    by_range = compilation.mode.name == "VLLM_COMPILE" and compilation.backend == "inductor"
    if is_compiled(compilation) and (not by_range or compilation.compile_mm_encoder):
        raise DoesNotFit("this compilation config cannot have a graph of its own for small batches")


def prepare(compilation: Any, limits: dict[str, int], starts_early: bool) -> None:
    """For each model that is loaded, before vLLM traces any. `limits` has each served layer's largest batch."""
    _starts_early.append(starts_early)
    if not limits:
        return
    _define_choice()
    _served.extend(limits.items())
    if is_compiled(compilation):
        _require_the_range_being_compiled()
        _key_the_cache(compilation)
        if starts_early:
            _rewrite_kernels()
        endpoints = compilation.compile_ranges_endpoints
        if added := {limit for limit in limits.values() if limit < max(endpoints)}:
            compilation.compile_ranges_endpoints = sorted({*added, *endpoints})


@cache
def _define_choice() -> object:
    # vLLM writes weights only between steps, and a step begins with ordinary launches, which wait for those writes.
    return shared_weights.define_choice(_largest_batch, settled=_graph_starts_early)


@cache
def _rewrite_kernels() -> None:
    early_start.rewrite_kernels(when=_graph_starts_early)
    one_pass_norms.keep_rows_in_registers(when=_graph_starts_early)


def _largest_batch() -> float:
    """Of the graph that vLLM is compiling. A model that it does not compile may still trace a function."""
    context = getattr(sys.modules.get(_PASSES), "_pass_context", None)
    return math.inf if context is None else int(context.compile_range.end)


def _graph_starts_early() -> bool:
    return all(_starts_early) and _largest_batch() <= MOST_TOKENS


def _require_the_range_being_compiled() -> None:
    from vllm.compilation.passes.inductor_pass import pass_context
    from vllm.config.utils import Range

    with pass_context(Range(start=1, end=MOST_TOKENS)):
        if _largest_batch() != MOST_TOKENS:
            raise DoesNotFit("its compiler does not tell for which batches it compiles")


def _key_the_cache(compilation: Any) -> None:
    """vLLM keys its compile cache by every entry of a table of variables, unless the user has named its folder."""
    from vllm import envs

    envs.environment_variables[_CACHE_VARIABLE] = _cache_key
    if _CACHE_VARIABLE not in envs.compile_factors():
        raise DoesNotFit("its compile cache would not tell graphs with our kernels from those without")
    if compilation.cache_dir:
        compilation.cache_dir = str(Path(compilation.cache_dir, f"kernelgate-{_cache_key()}"))


def _cache_key() -> str:
    """vLLM notices a change only in the files that it traces, and others shape its graphs too."""
    folders = (Path(__file__).parent, Path(shared_weights.__file__).parent)
    sources = [path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py"))]
    return hashlib.sha256(repr((sources, _served, _starts_early)).encode()).hexdigest()[:16]
