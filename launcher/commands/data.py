"""`shardfit data`: the examples as the model will see them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from rich.text import Text

from launcher.data.batches import make_sequences
from launcher.data.corpus import Corpus
from launcher.data.images.expanding import Placement
from launcher.preparation.inputs import read_inputs
from launcher.preparation.request import Request
from launcher.recipe.objectives import PROMPT
from launcher.recipe.schema import Recipe
from launcher.reporting.data import (
    describe_document,
    describe_groups,
    describe_images,
    describe_lengths,
    describe_packing,
)


@dataclass(frozen=True)
class DataPreview:
    recipe: Recipe
    corpus: Corpus
    eval_corpus: Corpus | None
    decode: Callable[[list[int]], str]

    def as_token_ids(self) -> Iterator[dict[str, Any]]:
        """Yield a dict of `input_ids` and `labels` for each example.

        For a preference pair, the keys are `chosen_input_ids`, `chosen_labels`, `rejected_input_ids` and
        `rejected_labels`. A rated reply also has `desirable`. An example with images has their tokens among its ids,
        and their paths under `images`.
        """
        sides = self.corpus.kind.sides
        for first in range(0, len(self.corpus.lengths), len(sides)):
            row: dict[str, Any] = {}
            for number, side in enumerate(sides, first):
                prefix = f"{side}_" if side else ""
                row[f"{prefix}input_ids"], row[f"{prefix}labels"] = self.corpus.document(number).T.tolist()
            if self.corpus.kind.is_rated:
                row["desirable"] = bool(self.corpus.ratings["desirable"][first])
            if images := self._images_of(first):
                row["images"] = [str(file) for _, file in images]
            yield row

    def _images_of(self, document: int) -> list[tuple[Placement, Path]]:
        table = self.corpus.images
        return [(image, table.file(image.digest).path) for image in table.placements(document)] if table else []

    def first_documents(self, examples: int, in_colour: bool) -> Iterator[tuple[str, Text]]:
        """Yield a heading and the decoded text for each of the first `examples` examples.

        The tokens that count in the loss are highlighted. A preference pair yields two items, one for each reply.
        """
        corpus = self.corpus
        sides = corpus.kind.sides
        for number in range(min(examples * len(sides), len(corpus.lengths))):
            place = ", ".join(filter(None, [corpus.place(number), sides[number % len(sides)]]))
            if corpus.kind.is_rated:
                place += ", desirable" if corpus.ratings["desirable"][number] else ", undesirable"
            sizes = f"{corpus.lengths[number]:,} tokens, {corpus.targets[number]:,} targets"
            heading = f"{place}: {sizes}{' in green' if in_colour else ''}"
            if corpus.kind == PROMPT:
                heading = f"{place}: a prompt of {corpus.lengths[number]:,} tokens"
            yield heading, describe_document(corpus.document(number), self.decode, in_colour, self._images_of(number))

    def summary(self) -> str:
        """Return a text that describes the examples' lengths, and how the examples are packed into training steps."""
        corpus = self.corpus
        recipe = self.recipe
        training, held_out = make_sequences(corpus, self.eval_corpus, recipe)
        sizes = training.sizes()
        capacity = max(sizes) if recipe.train.batch_size == "auto" else corpus.packed_length
        lengths = describe_lengths(corpus.lengths, int(corpus.targets.sum()), corpus.longest_example)
        steps = training.total_steps(recipe.train)
        packing = describe_packing(sizes, capacity, recipe.data.packing, training.batch_size, steps)
        evaluation = f" Sequences for evaluation: {len(held_out):,}." if held_out else ""
        if corpus.kind == PROMPT:
            settings = recipe.objective
            packing = describe_groups(
                len(sizes), training.batch_size, settings.group_size, settings.max_new_tokens, steps
            )
            evaluation = f" Prompts for evaluation: {len(held_out):,}." if held_out else ""
        if corpus.images:
            lengths += f"\n{describe_images(corpus.images.entries['image_tokens'], int(corpus.lengths.sum()))}"
        return f"{lengths}\n{packing}{evaluation}"


def preview_data(request: Request) -> DataPreview:
    inputs = read_inputs(request)
    assert inputs.data
    spec = inputs.model.spec
    decode: Callable[[list[int]], str] = _as_numbers
    if spec.source.has_tokenizer():
        decode = partial(spec.tokenizer(None).decode, clean_up_tokenization_spaces=False)
    return DataPreview(inputs.model.recipe, inputs.data.corpus, inputs.data.eval_corpus, decode)


def _as_numbers(ids: list[int]) -> str:
    return "".join(f" {token}" for token in ids)
