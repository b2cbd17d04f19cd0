"""Generating many replies at a time with a stock transformers model, by continuous batching.

Prompts are taken longest first. Prompts of similar length are prefilled together, so that little of that work is
padding, and a prompt that occurs several times is prefilled once. Their caches are then joined into one batch, which
gains a token in every row with each forward pass. When enough rows have ended, they are dropped, and waiting prompts
take their place.

That is exact only for a model whose rows do not affect each other, whatever their padding. Probing has shown this for
every model that can be packed. Other models use transformers' own loop, on prompts of equal length.
"""

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensLogitsProcessor,
)

from launcher.errors import BadInput
from launcher.model.cache_size import MAX_ROWS, PREFILL_TOKENS, CacheSize
from launcher.model.configuration import fixed_rotary_length
from launcher.model.traits import Traits
from launcher.results.exporting.serving import Serving
from launcher.results.generation import caches
from launcher.results.generation.batch import Batch, Row, prepared_by_generate
from launcher.results.generation.choosing import choose_tokens, noise_source
from launcher.results.generation.decoding import Decoding, EncodedPrompt, Reply
from launcher.results.generation.response_parsing import reply_from

log = logging.getLogger(__name__)

# The keys of a model's generation_config.json that are ignored. The user's `Decoding` decides how to sample and when to
# stop, and `cache_implementation` would make transformers compile the model.
_IGNORED_SETTINGS = (
    *("do_sample", "temperature", "top_p", "top_k", "min_p", "typical_p", "num_beams", "num_return_sequences"),
    *("max_length", "max_new_tokens", "cache_implementation", "return_dict_in_generate", "transformers_version"),
)
# The logits processors that a generation config may ask for, and whose result does not depend on a row's padding.
_SAFE_WITH_PADDING = (RepetitionPenaltyLogitsProcessor, SuppressTokensLogitsProcessor)
# Rows that have ended stay in the batch until they are this share of it, because a change copies part of the cache.
_ENDED_SHARE = 1 / 8
# A prefill may have this share of padding, or this many tokens of padding if that is more.
_PREFILL_PADDING_SHARE = 0.1
_PREFILL_PADDING_TOKENS = 32
# A batch may always hold this much padding in its cache, even if the model's weights are smaller.
_PADDING_BYTES = 2**30

# A function that is called with a prompt's index and each new token of its reply.
OnToken = Callable[[int, int], None]


class Decoder:
    """Generates replies with a loaded model. It issues no collectives.

    `cache_bytes` is the memory for the rows of a batch, as `CacheSize.row_bytes` counts it. A batch always has at least
    one row. `settings` replaces the model's generation config, which may hold a repetition penalty.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        traits: Traits,
        serving: Serving,
        cache_bytes: int,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self._model = model
        self._traits = traits
        self._serving = serving
        self._stops = set(serving.stops)
        self._cache_bytes = cache_bytes
        embeddings = model.get_input_embeddings().weight
        self._device = embeddings.device
        self._dtype = embeddings.dtype
        self._size = CacheSize.of(model, traits, self._dtype)
        # Every step reads the cache, padding included. A second batch would instead read the weights a second time.
        self._padding_bytes = max(_PADDING_BYTES, sum(parameter.nbytes for parameter in model.parameters()))

        model.generation_config = _generation_config(serving, settings)
        ids = torch.ones(1, 1, dtype=torch.long, device=self._device)
        self._processors, arguments = prepared_by_generate(model, ids, ids, {})
        self._cannot_pad = traits.cannot_pack
        if not any(map(caches.can_join, arguments.values())):
            self._cannot_pad = self._cannot_pad or "it keeps a cache of its own kind"
        if not all(isinstance(processor, _SAFE_WITH_PADDING) for processor in self._processors):
            self._cannot_pad = "its generation_config.json has rules that count tokens"

    @torch.no_grad()
    def replies(
        self,
        prompts: Sequence[EncodedPrompt],
        decoding: Decoding,
        on_token: OnToken | None = None,
        window: int | None = None,
    ) -> Iterator[tuple[int, Reply]]:
        """Generate a reply to each prompt. Yield each prompt's index and its reply, in the order that replies end.

        With `window`, prompts are sorted by length only within runs of that many, so replies end roughly in order.
        """
        rows = [
            Row(number, prompt, reply_limit(self._traits, prompt, decoding), noise_source(prompt, decoding))
            for number, prompt in enumerate(prompts)
        ]
        rows.sort(key=lambda row: (row.number // (window or len(prompts)), -len(row.prompt.ids), row.prompt.digest))
        # Past this length, the model scales its positions by the longest row of the batch.
        fixed_length = fixed_rotary_length(self._model.config)
        padded = [row for row in rows if not self._cannot_pad and row.final_length <= fixed_length]
        unpadded = [row for row in rows if self._cannot_pad or row.final_length > fixed_length]
        if len({len(row.prompt.ids) for row in unpadded}) > 1:
            reason = self._cannot_pad or "it scales its positions by each reply's length"
            log.info("This model answers only prompts of equal length together, because %s.", reason)

        def append(row: Row, token: int) -> None:
            row.tokens.append(token)
            row.has_ended = token in self._stops or len(row.tokens) == row.max_new_tokens
            if on_token:
                on_token(row.number, token)

        for row in itertools.chain(
            self._continuously(deque(padded), decoding, append), self._by_length(unpadded, decoding, append)
        ):
            yield row.number, self._reply(row.prompt, row.tokens)

    def _continuously(
        self, waiting: deque[Row], decoding: Decoding, append: Callable[[Row, int], None]
    ) -> Iterator[Row]:
        """Decode the `waiting` rows by continuous batching, and yield each row when it ends."""
        batch = self._refilled(None, waiting)
        while batch:
            logits = self._processors(batch.ids, batch.logits)
            tokens = choose_tokens(logits, decoding, [row.noise for row in batch.rows])
            for row, token in zip(batch.rows, tokens, strict=True):
                if not row.has_ended:
                    append(row, token)
                    if row.has_ended:
                        yield row
            ended = sum(row.has_ended for row in batch.rows)
            if ended == len(batch.rows):
                del batch  # Free the cache before the next prefill.
                batch = self._refilled(None, waiting)
                continue
            batch.step(self._model, tokens)
            has_idle_rows = ended >= _ENDED_SHARE * len(batch.rows)
            if not batch.steps_left or (has_idle_rows and waiting):
                batch = self._refilled(batch, waiting)
            elif has_idle_rows:
                batch.drop_ended()

    def _refilled(self, batch: Batch | None, waiting: deque[Row]) -> Batch | None:
        """Return a batch of the unfinished rows and as many waiting rows as fit, or None if none is left."""
        parts = []
        rows: list[Row] = []
        if batch:
            rows = [row for row in batch.rows if not row.has_ended]
            parts.append((batch, [index for index, row in enumerate(batch.rows) if not row.has_ended]))
        admitted = self._admit(rows, waiting)
        if batch and admitted:
            # Free the ended rows' cache before the new rows allocate theirs.
            parts = [(Batch.joined(parts, rows, will_step=False), list(range(len(rows))))]
        for group in _prefill_groups(admitted):
            distinct = {row.prompt.digest: row.prompt for row in group}
            places = {digest: place for place, digest in enumerate(distinct)}
            ids = [prompt.ids for prompt in distinct.values()]
            prefilled = Batch.prefill(self._model, ids, self._image_inputs(group[0].prompt))
            # Joining trims each sliding layer's cache to its window, and repeats a prompt for each of its rows.
            repeated = [places[row.prompt.digest] for row in group]
            prefilled = Batch.joined([(prefilled, repeated)], group, will_step=False)
            parts.append((prefilled, list(range(len(group)))))
        return Batch.joined(parts, rows + admitted, will_step=True) if parts else None

    def _admit(self, running: list[Row], waiting: deque[Row]) -> list[Row]:
        """Take as many rows from `waiting` as can join the `running` rows."""
        rows = list(running)
        while waiting and len(rows) < MAX_ROWS:
            trial = [*rows, waiting[0]]
            width = max(row.length for row in trial)
            padding = sum(width - row.length for row in trial) * sum(layer.token_bytes for layer in self._size.layers)
            needed = len(trial) * self._size.row_bytes(max(row.final_length for row in trial))
            is_another_sample = bool(rows) and rows[-1].prompt.digest == waiting[0].prompt.digest
            if rows and (needed > self._cache_bytes or (padding > self._padding_bytes and not is_another_sample)):
                break
            rows.append(waiting.popleft())
        return rows[len(running) :]

    def _by_length(self, rows: list[Row], decoding: Decoding, append: Callable[[Row, int], None]) -> Iterator[Row]:
        """Decode rows whose prompts have the same length together, with transformers' `generate`."""
        for length, equal in itertools.groupby(rows, key=lambda row: len(row.prompt.ids)):
            waiting = list(equal)
            size = min(MAX_ROWS, PREFILL_TOKENS // length)
            size = min(size, self._cache_bytes // self._size.row_bytes(waiting[0].final_length))
            if size < 1 or self._traits.cannot_pad or any(row.prompt.images for row in waiting):
                size = 1
            for start in range(0, len(waiting), size):
                group = waiting[start : start + size]
                self._generate(group, decoding, append)
                yield from group

    def _generate(self, rows: list[Row], decoding: Decoding, append: Callable[[Row, int], None]) -> None:
        def choose(_: Tensor, logits: Tensor) -> Tensor:
            """Choose each row's token, and return logits from which a greedy search takes that token."""
            tokens = choose_tokens(logits, decoding, [row.noise for row in rows])
            for row, token in zip(rows, tokens, strict=True):
                if not row.has_ended:
                    append(row, token)
            return torch.zeros_like(logits).scatter_(1, torch.tensor(tokens, device=logits.device)[:, None], 1)

        ids = torch.tensor([row.prompt.ids for row in rows], device=self._device)  # [rows, prompt tokens]
        self._model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=rows[0].max_new_tokens,
            logits_processor=LogitsProcessorList([choose]),
            **self._image_inputs(rows[0].prompt),
        )

    def _image_inputs(self, prompt: EncodedPrompt) -> dict[str, Tensor]:
        inputs = prompt.image_inputs() if prompt.image_inputs else {}
        return {
            name: value.to(self._device, self._dtype if value.is_floating_point() else None)
            for name, value in inputs.items()
        }

    def _reply(self, prompt: EncodedPrompt, tokens: list[int]) -> Reply:
        tokenizer = self._serving.tokenizer
        is_cut = tokens[-1] not in self._stops
        if tokenizer is None:
            return Reply(text="", tokens=tokens, is_cut=is_cut)
        return reply_from(tokenizer, prompt, tokens, is_cut)


def reply_limit(traits: Traits, prompt: EncodedPrompt, decoding: Decoding) -> int:
    """Return the most tokens that a reply may have, which is fewer than asked for if the model's positions end."""
    limit = traits.position_limit
    if not limit:
        return decoding.max_new_tokens
    if len(prompt.ids) >= limit:
        raise BadInput(f"a prompt has {len(prompt.ids):,} tokens, and this model's positions end at {limit:,}.")
    return min(decoding.max_new_tokens, limit - len(prompt.ids))


def _generation_config(serving: Serving, settings: dict[str, Any] | None) -> GenerationConfig:
    if settings is None:
        settings = serving.generation_settings()
    kept = {name: value for name, value in settings.items() if name not in _IGNORED_SETTINGS}
    stops = {"eos_token_id": serving.stops or None, "pad_token_id": next(iter(serving.stops), 0)}
    return GenerationConfig(**kept | stops | {"use_cache": True})


def _prefill_groups(rows: list[Row]) -> Iterator[list[Row]]:
    """Divide consecutive rows into the groups that are prefilled together.

    Rows with the same prompt stay together, and count as one. A prompt with images is prefilled by itself.
    """
    group: list[Row] = []
    lengths: list[int] = []
    for _, same in itertools.groupby(rows, key=lambda row: row.prompt.digest):
        samples = list(same)
        prompt = samples[0].prompt
        if group:
            tokens = max(*lengths, len(prompt.ids)) * (len(lengths) + 1)
            padding = tokens - sum(lengths) - len(prompt.ids)
            is_wasteful = padding > max(_PREFILL_PADDING_TOKENS, _PREFILL_PADDING_SHARE * tokens)
            if tokens > PREFILL_TOKENS or is_wasteful or prompt.images or group[0].prompt.images:
                yield group
                group = []
                lengths = []
        group += samples
        lengths.append(len(prompt.ids))
    if group:
        yield group
