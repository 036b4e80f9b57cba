"""Greedy decoding of several prompts at once, which makes GSM8K affordable on a CPU.

All prompts live in one sequence of cache slots, and a mask keeps them apart. So the shots that they share
are computed and read once, and a finished answer makes room for the next question at once.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer

from kernelgate.gates.model.arms import RouteCounter
from kernelgate.gates.model.decoder import Finished

SHARED, FREE = -1, -2  # owners of a slot, beside the prompts' indices


def can_pack(model: Any) -> bool:
    """Only where every layer is full attention that goes by the given mask and positions alone."""
    config = model.config.get_text_config()
    windowed = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
    kinds = set(getattr(config, "layer_types", None) or ["full_attention"])
    return bool(model.is_backend_compatible()) and not windowed and kinds == {"full_attention"}


class PackedDecoder:
    def __init__(self, model: Any, count_routes: RouteCounter, batch: int, new_tokens: int) -> None:
        self.model, self.count_routes, self.batch, self.new_tokens = model, count_routes, batch, new_tokens
        self.routes: Counter[str] = Counter()

    def generate(
        self, prompts: Mapping[int, list[int]], finished: Finished
    ) -> Iterator[tuple[int, list[int]]]:
        if not prompts:
            return
        columns = zip(*(prompt[:-1] for prompt in prompts.values()), strict=False)
        shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
        longest = max(map(len, prompts.values())) - len(shared) + self.new_tokens
        slots = _Slots(self.model, len(shared) + self.batch * longest)
        if shared:
            slots.extend(SHARED, shared, start=0)
        waiting = list(prompts)[::-1]
        answers: dict[int, list[int]] = {}
        while waiting or answers:
            if waiting and len(answers) < self.batch:
                index = waiting.pop()
                answers[index] = [slots.extend(index, prompts[index][len(shared) :], start=len(shared))]
            else:
                self._step(slots, prompts, answers)
            for index in [index for index, tokens in answers.items() if finished(tokens)]:
                slots.release(index)
                yield index, answers.pop(index)

    def _step(self, slots: "_Slots", prompts: Mapping[int, list[int]], answers: dict[int, list[int]]) -> None:
        last = [tokens[-1] for tokens in answers.values()]
        positions = [len(prompts[index]) + len(tokens) - 1 for index, tokens in answers.items()]
        with self.count_routes() as routes:
            following = slots.forward(list(answers), last, positions, keep=len(last))
        self.routes.update(routes)
        for tokens, token in zip(answers.values(), following, strict=True):
            tokens.append(token)


class _Slots:
    """The cache, with the owner and the position of the token in each slot."""

    def __init__(self, model: Any, capacity: int) -> None:
        self.model = model
        self.owners = torch.full((capacity,), FREE, device=model.device)
        self.positions = torch.zeros_like(self.owners)
        self.written = self.owners[:0]  # the slots that the current call fills
        self.end = 0  # no slot from here on is in use
        layers = model.config.get_text_config().num_hidden_layers
        self.cache = Cache(layers=[_SlotLayer(self) for _ in range(layers)])

    def extend(self, owner: int, tokens: list[int], start: int) -> int:
        return self.forward([owner] * len(tokens), tokens, list(range(start, start + len(tokens))), keep=1)[0]

    def release(self, owner: int) -> None:
        self.owners[self.owners == owner] = FREE

    def forward(self, owners: list[int], tokens: list[int], positions: list[int], keep: int) -> list[int]:
        """The likeliest successors of the last `keep` tokens."""
        owner, token, position = torch.tensor([owners, tokens, positions], device=self.model.device)
        self.written = (self.owners == FREE).nonzero()[: len(tokens), 0]
        self.owners[self.written], self.positions[self.written] = owner, position
        self.end = int((self.owners != FREE).nonzero().max()) + 1
        related = (self.owners[: self.end] == owner[:, None]) | (self.owners[: self.end] == SHARED)
        visible = related & (self.positions[: self.end] <= position[:, None])
        mask = torch.zeros_like(visible, dtype=self.model.dtype).masked_fill_(~visible, -torch.inf)
        output = self.model(
            input_ids=token[None],
            position_ids=position[None],
            attention_mask=mask[None, None],
            past_key_values=self.cache,
            use_cache=True,
            logits_to_keep=keep,
        )
        return list(output.logits[0, -keep:].argmax(-1).tolist())


class _SlotLayer(DynamicLayer):
    def __init__(self, slots: _Slots) -> None:
        super().__init__()
        self.slots = slots
        self.stores: list[torch.Tensor] = []

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        states = (key_states, value_states)
        if not self.stores:
            capacity = len(self.slots.owners)
            # Slots fill from the front, so none before `end` is ever unwritten.
            self.stores = [new.new_empty(1, new.shape[1], capacity, new.shape[3]) for new in states]
        keys, values = (
            store.index_copy_(2, self.slots.written, new)[:, :, : self.slots.end]
            for store, new in zip(self.stores, states, strict=True)
        )
        return keys, values
