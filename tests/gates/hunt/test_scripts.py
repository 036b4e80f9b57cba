"""A script is the only confirmation of a finding, so each kind of trial must survive being written as one."""

import sys
from types import ModuleType

import pytest
import torch

from kernelgate.gates.kinds.hunt.recording import Recording
from kernelgate.gates.kinds.hunt.script_inputs import written_inputs
from kernelgate.gates.kinds.hunt.scripts import script
from kernelgate.gates.probes.table import examine
from tests.gates.probes.wrong_kernels import WRONG

ONE_OF_EACH_EXPERIMENT = [
    "takes_a_zero_stride_for_a_default",
    "drops_the_tail_of_a_sum",
    "backward_drops_odd_rows",
    "returns_its_workspace",
    "caches_by_address",
    "writes_its_last_block_whole",
    "adds_a_long_sum_to_fresh_memory",
    "weight_gradient_drops_odd_rows",
    "backward_works_in_its_gradient",
    "saves_for_backward_in_a_global",
    "keeps_every_input",
    "fake_has_another_dtype",
    "multiplies_its_stride_in_32_bits",
    "reads_the_first_row_of_an_empty_batch",
    "softmax_sums_one_block",
    "softmax_counts_its_padding",
    "scan_starts_its_last_chunk_anew",
    "never_subtracts_the_maximum",
    "a_masked_row_spoils_the_next",
]


@pytest.mark.parametrize("name", ONE_OF_EACH_EXPERIMENT)
def test_a_script_shows_its_fault(name, tmp_path, monkeypatch, small_and_seeded):
    probe, words, make = WRONG[name]
    monkeypatch.setitem(sys.modules, "hunted", module := ModuleType("hunted"))
    module.kernel, arguments = make()
    tensors = {f"argument {at}": x for at, x in enumerate(arguments)}
    trained = tuple(key for key, x in tensors.items() if x.requires_grad)
    torch.save({key: x.detach() for key, x in tensors.items()}, file := tmp_path / "call.pt")
    source = f"def call(t):\n    from hunted import kernel\n    return kernel(*map(t.get, {list(tensors)}))"
    recording = Recording(name, "hunted", source, file, test='test["""\nx]', trained=trained)
    [outcome] = examine(recording.load(), [probe])
    assert words in outcome.fault
    for made_up in (True, False)[: 1 if name == "keeps_every_input" else 2]:
        text = script(recording, outcome.trial, outcome.fault, made_up)
        with pytest.raises(SystemExit) as end:
            exec(text, {"__name__": "__main__"})
        assert end.value.code
        assert ("kernelgate" in text) == (probe == "memory")
        assert ("TENSORS" in text) != made_up or arguments[0].numel() <= 256


def test_made_up_inputs_are_like_the_real_ones_and_indices_are_kept():
    codes, index = torch.randint(3, 9, (40, 30), dtype=torch.uint8).T, torch.randperm(300)
    listed, stored = written_inputs(
        {"codes": codes, "index": index, "x": torch.rand(4, 9).half()}, made_up=True
    )
    made = {name: eval(text) for name, text in listed.items()}
    assert list(stored) == ["index"]
    assert (made["codes"].stride(), *map(int, made["codes"].aminmax())) == (codes.stride(), 3, 8)
    assert made["x"].dtype == torch.half and made["x"].min() >= 0
