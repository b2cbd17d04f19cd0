"""A batch of replies that are being decoded: the model's cache, and each row's tokens so far."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel
from transformers.cache_utils import Cache

from launcher.results.generation import caches
from launcher.results.generation.decoding import EncodedPrompt

# A cache is allocated with room for this many more tokens, and is copied when they are used up.
_SPARE_TOKENS = 256
# The limit for a call of `generate` that generates nothing. A low limit could conflict with the generation config.
_NO_LIMIT = 2**24


@dataclass
class Row:
    """One reply in progress."""

    # The prompt's index in the caller's list.
    number: int
    prompt: EncodedPrompt
    max_new_tokens: int
    noise: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    has_ended: bool = False

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.tokens)

    @property
    def final_length(self) -> int:
        """The length of the prompt and the reply, if no stop token comes."""
        return len(self.prompt.ids) + self.max_new_tokens


@dataclass
class Batch:
    """Rows that the model runs on together. They are padded on the left, to the same width."""

    rows: list[Row]
    # [rows, width]: the tokens in the cache. Padding repeats the row's first token, which leaves a repetition penalty
    # unchanged.
    ids: Tensor
    # [rows, width]: 1 for a token, and 0 for padding.
    mask: Tensor
    # [rows, 1]: each row's last position. It is [axes, rows, 1] if the model gives images' tokens several coordinates,
    # and None if the model takes no positions.
    positions: Tensor | None
    # [rows, vocabulary]: the logits of each row's next token, in fp32.
    logits: Tensor
    cache: Cache
    # The name of the model's argument for the cache, which differs between models and versions of transformers.
    cache_argument: str
    # The number of steps that the cache has room for.
    steps_left: int = 0

    @classmethod
    def prefill(cls, model: PreTrainedModel, prompts: list[list[int]], image_inputs: dict[str, Tensor]) -> Self:
        """Run the model on some prompts. The batch has no `rows` yet, and has to be joined before it takes a step.

        `generate` prepares the inputs, since it knows how each model numbers the positions of images' tokens.
        """
        width = max(map(len, prompts))
        device = model.get_input_embeddings().weight.device
        ids = torch.tensor([prompt[:1] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)

        _, arguments = prepared_by_generate(model, ids, mask, image_inputs)
        inputs = model.prepare_inputs_for_generation(ids, is_first_iteration=True, **arguments)
        logits = model(**inputs).logits[:, -1].float()

        positions = inputs.get("position_ids")
        if positions is not None:
            positions = positions[..., -1:].expand(*positions.shape[:-2], len(prompts), 1)
        name = next(name for name, value in inputs.items() if isinstance(value, Cache))
        return cls([], ids, mask, positions, logits, cache=inputs[name], cache_argument=name)

    @classmethod
    def joined(cls, parts: Sequence[tuple["Batch", list[int]]], rows: list[Row], will_step: bool) -> Self:
        """Make one batch from some rows of several. Each part is a batch, and the indices of the rows to take from it.

        `rows` lists those rows, in order. The parts' caches are used up. The new cache has room for more tokens only
        if `will_step`.
        """
        first = parts[0][0]
        taken = [(batch, torch.tensor(indices, device=first.ids.device)) for batch, indices in parts]
        width = max(row.length for row in rows)
        steps_left = min(_SPARE_TOKENS, *(row.max_new_tokens - len(row.tokens) for row in rows)) if will_step else 0

        ids = []
        masks = []
        for batch, indices in taken:
            # A column before the first is padding. Clamping its index repeats the first column's token.
            columns = torch.arange(batch.ids.shape[1] - width, batch.ids.shape[1], device=indices.device)
            ids.append(batch.ids[indices][:, columns.clamp(min=0)])
            masks.append(batch.mask[indices][:, columns.clamp(min=0)] * (columns >= 0))
        positions = [batch.positions[..., indices, :] for batch, indices in taken if batch.positions is not None]
        return cls(
            rows=rows,
            ids=torch.cat(ids),
            mask=torch.cat(masks),
            positions=torch.cat(positions, dim=-2) if positions else None,
            logits=torch.cat([batch.logits[indices] for batch, indices in taken]),
            cache=caches.join([(batch.cache, indices) for batch, indices in taken], width, steps_left),
            cache_argument=first.cache_argument,
            steps_left=steps_left,
        )

    def drop_ended(self) -> None:
        """Drop the rows that have ended, by moving the last rows into their places. This frees no memory."""
        running = [index for index, row in enumerate(self.rows) if not row.has_ended]
        last = [index for index in running if index >= len(running)]
        order = [last.pop() if row.has_ended else index for index, row in enumerate(self.rows[: len(running)])]
        self.cache.reorder_cache(torch.tensor(order))
        indices = torch.tensor(order, device=self.ids.device)
        self.rows = [self.rows[index] for index in order]
        self.ids = self.ids[indices]
        self.mask = self.mask[indices]
        self.logits = self.logits[indices]
        if self.positions is not None:
            self.positions = self.positions[..., indices, :]

    def step(self, model: PreTrainedModel, tokens: list[int]) -> None:
        """Append a token to each row, and compute the logits of the token after it."""
        new = torch.tensor(tokens, device=self.ids.device)[:, None]
        self.ids = torch.cat([self.ids, new], dim=1)
        self.mask = torch.cat([self.mask, torch.ones_like(new)], dim=1)
        arguments: dict[str, Any] = {"attention_mask": self.mask, self.cache_argument: self.cache, "use_cache": True}
        if self.positions is not None:
            self.positions = self.positions + 1
            arguments["position_ids"] = self.positions
        inputs = model.prepare_inputs_for_generation(self.ids, next_sequence_length=1, **arguments)
        self.logits = model(**inputs).logits[:, -1].float()
        self.steps_left -= 1


def prepared_by_generate(
    model: PreTrainedModel, ids: Tensor, mask: Tensor, image_inputs: dict[str, Tensor]
) -> tuple[LogitsProcessorList, dict[str, Any]]:
    """Return the logits processors and the model's arguments, such as an empty cache, that `generate` starts from."""

    def instead_of_decoding(
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: object,
        generation_config: object,
        **arguments: Any,
    ) -> tuple[LogitsProcessorList, dict[str, Any]]:
        return logits_processor, arguments

    return model.generate(
        input_ids=ids,
        attention_mask=mask,
        max_new_tokens=_NO_LIMIT,
        custom_generate=instead_of_decoding,
        **image_inputs,
    )
