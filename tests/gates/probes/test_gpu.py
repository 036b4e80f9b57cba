"""What can be checked of the GPU probes without one. ../gpu/on_a_gpu.py has the rest."""

import pytest
import torch
import triton

from kernelgate.gates.kinds.hunt.scripts import _sources
from kernelgate.gates.probes.call import Call
from kernelgate.gates.probes.gpu import autotune, devices, graphs, shared_memory, streams
from kernelgate.gates.probes.gpu.objects import with_objects_made
from kernelgate.gates.probes.standalone import judged
from kernelgate.gates.probes.table import GPU_PROBES, examine


def outcome(name, function):
    (found,) = examine(Call.of(function, [torch.randn(4, 48)]), probes={name: GPU_PROBES[name]})
    return found


@pytest.mark.parametrize("name", ["autotune", "devices", "shared-memory", "graph"])
def test_a_probe_that_cannot_run_neither_finds_nor_passes(name):
    found = outcome(name, lambda x: 2 * x)
    assert (found.fault, found.trials, bool(found.skipped)) == (None, 0, True)


def test_a_lack_of_memory_neither_shows_a_fault_nor_that_it_is_gone():
    def experiment(call, inputs):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")

    with pytest.raises(RuntimeError):
        judged(experiment, None, {})


def test_objects_are_made_ahead_and_apart_for_each_call():
    made = []
    names = {"OBJECTS": "", "unpickled": lambda text, tensors: made.append(object()) or made[-1]}
    exec("def call(t): return unpickled(OBJECTS, t)", names)
    ready = with_objects_made(names["call"], {}, calls=2)
    assert len(made) == 2
    assert [ready({}), ready({})] == made


def test_each_experiment_can_be_copied_into_a_script():
    experiments = [streams.side_stream_matters, streams.other_stream_matters, graphs.replay_differs]
    experiments += [devices.current_device_matters, autotune.config_matters, shared_memory.asks_for_too_much]
    imports, definitions = _sources(experiments)
    script = {}
    exec("\n".join([*imports, *definitions]), script)
    assert {"as_refusal", "with_objects_made", "Replay", "DELAY_CYCLES", "AUTOTUNER", "mock"} <= script.keys()


@pytest.mark.parametrize(("pruned", "trials"), [(False, 3), (True, 2)])
def test_tritons_own_autotuner_is_held_to_each_config(pruned, trials):
    """Around a kernel in Python, which takes only whole blocks."""

    def double(x, y, BLOCK):
        y[:, : 48 // BLOCK * BLOCK] = 2 * x[:, : 48 // BLOCK * BLOCK]

    def whole(configs, *_, **__):
        return [config for config in configs if 48 % config.kwargs["BLOCK"] == 0]

    class Kernel:
        fn, arg_names = staticmethod(double), ("x", "y", "BLOCK")

        def run(self, x, y, BLOCK, **_):
            double(x, y, BLOCK)

    tuned = triton.autotune(
        [triton.Config({"BLOCK": size}) for size in (8, 16, 32)],
        key=[],
        prune_configs_by={"early_config_prune": whole} if pruned else None,
        do_bench=lambda call, quantiles: [1, 1, 1],
    )(Kernel())
    found = outcome("autotune", lambda x: (y := torch.zeros_like(x), tuned[1,](x, y))[0])
    assert (found.trials, found.fault is None) == (trials, pruned)
    assert pruned or "config for double (BLOCK: 32," in found.fault
