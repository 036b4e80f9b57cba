import random

import pytest

from kernelgate.gates.model.packed import PackedDecoder, can_pack

from .doubles import count_routes, greedy, tiny_model


def finished(tokens):
    return len(tokens) == 10 or tokens[-1] % 7 == 0


@pytest.mark.parametrize("shots", [[], [1, 2, 3, 4]])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_prompts_that_share_a_sequence_do_not_see_each_other(kind, shots):
    model, rng = tiny_model(kind), random.Random(0)
    prompts = {row: shots + rng.sample(range(97), rng.randint(1, 9)) for row in range(9)}
    answers = dict(PackedDecoder(model, count_routes, batch=3, new_tokens=10).generate(prompts, finished))
    assert len({len(answer) for answer in answers.values()}) > 2  # so slots were freed and used again
    assert answers == {row: greedy(model, prompts[row], len(answers[row])) for row in prompts}


def test_a_sliding_window_is_not_packed():
    assert can_pack(tiny_model("llama"))
    assert not can_pack(tiny_model("sliding"))
