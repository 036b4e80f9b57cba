import itertools
from dataclasses import replace

import pytest
import torch

from kernelgate.gates.probes import leaks, memory_use, offsets
from kernelgate.gates.probes.call import Call
from kernelgate.gates.probes.declarations import Declarations
from kernelgate.gates.probes.table import COSTLY_PROBES, examine

from .right_kernels import RIGHT
from .wrong_kernels import WRONG

pytestmark = pytest.mark.usefixtures("small_and_seeded")


@pytest.mark.parametrize("name", WRONG)
def test_a_fault_is_found_by_its_probe(name):
    probe, words, make = WRONG[name]
    [outcome] = examine(Call.of(*make()), [probe])
    assert words in (outcome.fault or f"nothing, and it left out {outcome.skipped}")
    assert "\n" not in outcome.fault


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_kernel_is_probed_and_not_blamed(name):
    outcomes = {it.probe: it for it in examine(Call.of(*RIGHT[name]()))}
    assert [it.fault for it in outcomes.values() if it.fault] == []
    assert not any("the probe stopped" in reason for it in outcomes.values() for reason in it.skipped)
    assert all(outcomes[probe].trials for probe in ("state", "memory"))


@pytest.mark.parametrize("seed", range(1, 6))
def test_a_small_missing_term_is_found_whatever_the_values(seed):
    torch.manual_seed(seed)
    [outcome] = examine(Call.of(*WRONG["backward_lacks_a_term_in_bf16"][2]()), ["gradients"])
    assert "backward pass predicts" in outcome.fault


def test_a_fault_that_comes_and_goes_is_not_taken_for_a_tie():
    odd_calls = itertools.count()

    def kernel(x):
        return x.sum(1) + (100 if x.shape[1] % 2 and next(odd_calls) % 7 == 0 else 0)

    [outcome] = examine(Call.of(kernel, [torch.randn(4, 16)]), ["size"])
    assert "at 17, where the order of the slices should not matter" in outcome.fault


def test_a_fault_that_spoils_later_calls_is_not_taken_for_a_dependence():
    spoilt = []

    def kernel(x):
        spoilt.extend([True] * (len(x) == 17))
        return x.cumsum(1) + bool(spoilt)

    [outcome] = examine(Call.of(kernel, [torch.randn(16, 8)]), ["size"])
    assert "at 17" in outcome.fault


def test_a_cache_that_is_the_result_is_no_leak():
    cache = []
    call = Call.of(lambda x: cache.append(x) or torch.cat(cache), [torch.randn(1, 64)])
    assert [it.fault for it in examine(call) if it.fault] == []


@pytest.mark.parametrize("leak", [0, 400])
@pytest.mark.parametrize("other_bytes", [-1 << 20, 1 << 20])
@pytest.mark.parametrize("when", [6, 20, 100])
def test_other_memory_that_comes_or_goes_neither_hides_a_leak_nor_makes_one(
    leak, other_bytes, when, monkeypatch
):
    calls = []
    monkeypatch.setattr(leaks, "seeded", lambda *_: calls.append(None))
    monkeypatch.setattr(
        leaks, "bytes_in_use", lambda: [leak * len(calls) + other_bytes * (len(calls) > when)]
    )
    assert bool(leaks.memory_grows(None, {})) == bool(leak)


@pytest.mark.parametrize("copies_leak", [False, True])
def test_a_leak_in_the_copying_of_objects_is_not_the_kernels(copies_leak, monkeypatch):
    kept = []
    monkeypatch.setattr(leaks, "ENOUGH_SECONDS", 0)
    monkeypatch.setattr(leaks, "bytes_in_use", lambda: [1000 * len(kept)])
    call = Call.of(lambda x: kept.append(None) or 2 * x, [torch.randn(4)])
    [outcome] = examine(replace(call, copy_objects=kept.append if copies_leak else len), ["state"])
    assert bool(outcome.fault) != copies_leak
    assert any("copies of its objects" in reason for reason in outcome.skipped) == copies_leak


def test_what_could_not_run_is_listed_with_the_reason():
    outcomes = {it.probe: it.skipped for it in examine(Call.of(*RIGHT["refusals"]()))}
    [refusal] = outcomes["size"]  # one stands for all that are alike
    assert refusal.endswith("dimension 1 of argument 0 at 65, it raises AssertionError")
    assert outcomes["gradients"] == ["its backward pass is all torch's own"]
    assert outcomes["registration"] == ["it reaches no custom operator"]


def test_with_no_time_each_probe_stops_early_and_says_so():
    [outcome] = examine(Call.of(torch.sin, [torch.randn(4, 8)]), ["layout"], seconds=0)
    assert (outcome.trials, outcome.left_out) == (1, ["its time ran out"])


def test_a_limit_is_read_from_a_module_and_a_flag_from_a_function_of_autograd():
    class Kernel(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, inplace=False, not_in_place=True: x)

    layer = torch.nn.Identity()
    layer.max_length, layer.width, layer.max_value, layer.max_block_size = 512, 64, 127, 1024
    assert Declarations.of(type(layer).forward, [layer, None], {}) == Declarations(False, (512,))
    assert [Declarations.of(Kernel.apply, args, {}).in_place for args in ([0], [0, True])] == [False, True]


def test_an_offset_that_overflows_is_found_where_memory_allows(monkeypatch):
    monkeypatch.setattr(offsets, "LIMIT", limit := 2**18)
    call = Call.of(lambda x: x.flatten()[torch.arange(x.numel()) % limit].view(x.shape), [torch.randn(16, 8)])
    monkeypatch.setattr(memory_use, "available", lambda device: 1 << 40)
    [outcome] = examine(call, probes=COSTLY_PROBES)
    assert outcome.fault.startswith("With dimension 0 of argument 0 at 33,283")
    monkeypatch.setattr(memory_use, "available", lambda device: 1 << 10)
    [outcome] = examine(call, probes=COSTLY_PROBES)
    assert not outcome.fault and "can be spared" in outcome.skipped[0]
