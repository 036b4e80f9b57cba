"""The autotune probe: whichever config Triton picks, on this GPU or another, the result is the same."""

import sys
from typing import Any

from kernelgate.gates.probes.backward import both_passes_of
from kernelgate.gates.probes.findings import NotApplicable
from kernelgate.gates.probes.standalone import Function, Tensors, Tolerance, copied, difference, run
from kernelgate.gates.probes.subject import Subject, varied

AUTOTUNER = "triton.runtime.autotuner"


def probe(subject: Subject) -> None:
    passes = both_passes_of(varied(subject)) if AUTOTUNER in sys.modules else ()
    tuned = False
    for each in passes:
        for config in _configs_of(each):
            tuned, what = True, f"With the autotuner's config for {config}"
            each.check(what, config_matters, config=config, tolerance=each.tolerance)
    if not tuned:
        raise NotApplicable("it reaches no Triton kernel that has a choice of configs")


def _configs_of(subject: Subject) -> list[str]:
    call = subject.call
    return subject.explore("configs", lambda: with_config(call.function, call.tensors, "")[1]) or []


def with_config(call: Function, inputs: Tensors, chosen: str) -> tuple[Tensors, list[str]]:
    """The results with one kernel held to one config, and the names of all that the kernels' pruning leaves."""
    tuner, names = sys.modules[AUTOTUNER].Autotuner, {}
    usual = tuner.run

    def held(self: Any, *args: Any, **kwargs: Any) -> Any:
        configs = self.configs
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        valid = {f"{self.base_fn.__name__} ({it})": it for it in self.prune_configs(kwargs)}
        if len(valid) > 1:
            names.update(valid)
        self.configs = [valid[chosen]] if chosen in valid else configs  # with one config, it does not tune
        try:
            return usual(self, *args, **kwargs)
        finally:
            self.configs = configs

    tuner.run = held
    try:
        return run(call, copied(inputs)), list(names)
    finally:
        tuner.run = usual


def config_matters(call: Function, inputs: Tensors, config: str, tolerance: Tolerance) -> str | None:
    want = run(call, copied(inputs))
    return difference(with_config(call, inputs, config)[0], want, tolerance)
