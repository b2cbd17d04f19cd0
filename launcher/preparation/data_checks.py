"""Checks that reject data which training would misuse, for example by cutting off many of the replies.

The checks apply only to a new run, and are skipped when a run resumes."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial

import numpy as np

from launcher.data.columns import plain_name
from launcher.data.corpus import Corpus
from launcher.data.encoding import Encoder, Tally
from launcher.data.examples import Example, parse_example
from launcher.data.holding_out import Split
from launcher.data.notes import fate_of
from launcher.data.readers import Reader
from launcher.data.source_weights import repeats_for, source_names
from launcher.errors import BadInput
from launcher.model.configuration import rotary_reach, scaling_to_reach
from launcher.model.spec import ModelSpec
from launcher.preparation.data import Examples, TokenizedData
from launcher.preparation.label_balance import describe_labels
from launcher.recipe.objectives import PROMPT
from launcher.recipe.schema import DataSection, Recipe
from launcher.utils.places import named_templates
from launcher.utils.units import counted

log = logging.getLogger(__name__)

# Data is rejected if too many examples would lose some text. Too many means more than this fraction of all examples,
# and also more than `_TOLERATED_COUNT` examples.
_TOLERATED_SHARE = 0.05
_TOLERATED_COUNT = 2
_TEMPLATE_LOSSES = ("shortened", "reasoning", "call left out", "rendered otherwise")


def _are_many(count: int, examples: int) -> bool:
    return count > max(_TOLERATED_COUNT, _TOLERATED_SHARE * examples)


def check_surveyed(examples: Examples) -> None:
    """Run the checks on the data's columns, which need no tokenizer."""
    _check_dropped_columns([reader for reader, _ in examples])
    check_unread_columns(examples)


def check_tokenized(recipe: Recipe, spec: ModelSpec, examples: Examples, data: TokenizedData) -> None:
    """Run the checks that need tokenized data. They cover example lengths, the chat template and the held-out split."""
    training_reader, _ = examples[0]
    _check_lengths(data.corpus, recipe.data, spec)
    _check_template(data.corpus, training_reader, recipe.data, spec)
    _check_split(data.split, recipe)
    if recipe.method.vision != "frozen" and not data.corpus.images:
        raise BadInput(
            f"method.vision={recipe.method.vision} has nothing to learn from, because {training_reader.name} has no "
            "images. Name their column with data.columns.images, or use method.vision=frozen."
        )


def check_unread_columns(examples: Examples) -> None:
    """Raise `BadInput` if training would ignore a column that changes a row's meaning, such as a quality label."""
    for _, survey in examples:
        if survey.problem:
            raise BadInput(survey.problem)


def describe_data(recipe: Recipe, data: TokenizedData) -> None:
    """Log how many examples are held out, and the share of each data source in an epoch.

    A recipe that was saved by an earlier run records a hash of its data. Warn if the current data has another hash.
    """
    corpus = data.corpus
    _describe_split(data)
    if corpus.kind.is_rated:
        describe_labels(corpus, data.split.training, recipe)
    if weights := recipe.data.weights:
        mix = zip(source_names(corpus), weights, repeats_for(corpus, data.split.training, weights), strict=True)
        shares = [f"{name} {share:.0%} ({times:.3g} × its examples)" for name, share, times in mix]
        log.info("An epoch is %s.", ", ".join(shares))
    if recipe.provenance and recipe.provenance.data not in (None, corpus.fingerprint):
        log.warning("these examples are not the ones that this recipe's run had, so the losses will differ.")


def _check_dropped_columns(readers: list[Reader]) -> None:
    """Raise `BadInput` if `data.drop_rows` names a column that no row has.

    A misspelt name would silently drop nothing.
    """
    seen = set().union(*(reader.columns_seen for reader in readers))
    for reader in readers:
        # With a row limit, a column that seems to be missing may be in a row that was never read, so skip the check.
        if reader.limit:
            continue
        for source in reader.sources:
            for name in source.drop_rows:
                if plain_name(name) not in seen:
                    columns = ", ".join(sorted(seen))
                    raise BadInput(f"data.drop_rows names {name!r}, which no row has. The columns are {columns}.")


def _check_lengths(corpus: Corpus, data: DataSection, spec: ModelSpec) -> None:
    """With `data.max_length=auto`, refuse data in which many examples are longer than the model was trained for."""
    limit = corpus.max_length
    examples = corpus.summary["counts"]["examples"]
    count = sum(count for length, count in corpus.example_lengths if length > limit)
    if data.max_length != "auto" or not (_are_many(count, examples) or count == examples):
        return
    if corpus.kind == PROMPT:
        raise BadInput(
            f"{count:,} of {counted(examples, 'prompt')} are longer than the {limit:,} tokens that this model was "
            f"trained for. The longest has {corpus.longest_example:,}. To leave them out, add data.max_length={limit}."
        )
    advice = f"To cut them, add data.max_length={limit}."
    if rotary_reach(spec.config()):
        scaling = scaling_to_reach(spec.config(), math.ceil(corpus.longest_example / limit))
        advice += f" To stretch the model, add 'model.rope_scaling={scaling}'."
    raise BadInput(
        f"{count:,} of {counted(examples, 'example')} are longer than the {limit:,} tokens that this model was trained "
        f"for, and would lose their endings. The longest has {corpus.longest_example:,}. {advice}"
    )


def _check_template(corpus: Corpus, reader: Reader, data: DataSection, spec: ModelSpec) -> None:
    """Raise `BadInput` if the chat template drops part of the reply in many examples.

    The message suggests settings that would keep the replies whole.
    """
    counts = _losses(corpus.summary["counts"])
    examples = corpus.summary["counts"]["examples"]
    if data.lossy_template or not counts:
        return
    kind, count = counts.most_common(1)[0]
    if not _are_many(count, examples):
        return
    number = corpus.summary["firsts"][kind]
    source, record = next(itertools.islice(reader, number, None))
    example = parse_example(record, source, spec.traits.vocabulary, reader.kind)
    remedies = " or ".join(_lossless_settings(example, data, spec))
    advice = f"Add {remedies}, which takes it whole." if remedies else "Set data.chat_template to one that takes it."
    raise BadInput(
        f"{count:,} of {counted(examples, 'example')} {fate_of(kind, corpus.max_length)}; the first is "
        f"{corpus.places.of(number)}. {advice} To train on them all the same, add data.lossy_template=true."
    )


def _losses(counts: dict[str, int]) -> Counter[str]:
    """Return how many examples had text removed by the chat template, for each kind of removed text.

    `counts` holds all the counters that were recorded during tokenization. Only the non-zero counters for lost text are
    kept, such as the number of examples whose reasoning the template removed.
    """
    return +Counter({kind: count for kind, count in counts.items() if kind.partition(":")[0] in _TEMPLATE_LOSSES})


def _lossless_settings(example: Example, data: DataSection, spec: ModelSpec) -> Iterator[str]:
    """Yield recipe overrides, such as `data.train_on=last`, that would each let `example` keep all of its text."""
    changes = [*(("chat_template", name) for name in named_templates()), ("train_on", "last")]
    for key, value in changes:
        changed = data.model_copy(update={key: value})
        tally = Tally()
        encoder = Encoder(changed, cache(partial(spec.tokenizer, changed.chat_template)), spec.source.stop_tokens)
        with suppress(ValueError):
            if encoder.documents(example, tally) and not _losses(tally.counts):
                yield f"data.{key}={value}"


def _check_split(split: Split, recipe: Recipe) -> None:
    """Raise `BadInput` if early stopping or `output.keep_best` would rely on a figure measured on the training rows.

    That happens when `data.eval_path` contains every training example.
    """
    key = recipe.key_that_picks_a_step
    if key and split.evaluates_on_training_rows and recipe.data.hold_out == "by_content":
        measure = recipe.train.best_metric or "the evaluation loss"
        raise BadInput(
            f"{key} goes by {measure}, and data.eval_path has every training example, so that figure would "
            f"not show overfitting. Give other examples, or add '~data.eval_path' data.eval_fraction=0.1, or '~{key}'."
        )


def _describe_split(data: TokenizedData) -> None:
    split = data.split
    if split.held_out is None:
        return
    if split.evaluates_on_training_rows:
        log.warning(
            "data.eval_path has %s, so the evaluation loss is that of training rows, and is not held out. For another "
            "split, write [{path: ..., split: test}].",
            counted(split.repeated, "training example"),
        )
        return
    held_out = len(np.unique((data.eval_corpus or data.corpus).example_numbers[split.held_out]))
    log.info("%s held out for evaluation, and not trained on.", counted(held_out, "example"))
    if split.repeated:
        log.info("%s left out of training for being in data.eval_path too.", counted(split.repeated, "example"))
