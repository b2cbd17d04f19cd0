"""Checking and tokenizing a job's data, and describing its sequences to the planner."""

import hashlib
import json
import logging
import re
import shlex
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from transformers import PreTrainedTokenizerBase

from launcher.data.batches import SequenceSet, make_sequences
from launcher.data.corpus import Corpus, load_corpus
from launcher.data.encoding import Encoder
from launcher.data.holding_out import Split, split_documents
from launcher.data.images.processor import Processor
from launcher.data.readers import Reader, readers_of
from launcher.data.survey import Survey
from launcher.errors import BadInput
from launcher.model.spec import ModelSpec
from launcher.planning.workload import ImageLoad, Workload, budgets_below
from launcher.preparation.prompts import PromptDocuments, survey_of
from launcher.preparation.questions import held_out_questions, prompt_load
from launcher.recipe.schema import Recipe
from launcher.results.judging.questions import Question
from launcher.utils.places import named_templates

log = logging.getLogger(__name__)

# One (reader, survey) pair for each data set. The reader iterates over the data set's examples, and the survey holds
# the results of validating them. The first pair is for the training data. If `data.eval_path` is set, a second pair is
# for the evaluation data.
Examples = list[tuple[Reader, Survey]]


@dataclass(frozen=True)
class TokenizedData:
    corpus: Corpus
    eval_corpus: Corpus | None
    split: Split
    # `workload` summarises the packed sequences for the planner. `steps` is the run's total number of optimizer steps.
    workload: Workload
    steps: int
    # The held-out rows that the run's task metrics are measured on.
    questions: tuple[Question, ...] = ()

    def held_out_digests(self) -> dict[str, str] | None:
        """Return digests of the held-out `examples` and of their `tokens`, or None if nothing is held out.

        The digest of the examples depends on neither the tokenizer nor the examples' order.
        """
        documents = self.split.held_out
        if documents is None:
            return None
        corpus = self.eval_corpus or self.corpus
        # A long text is split into several documents, but counts as one example.
        _, first_documents = np.unique(corpus.example_numbers[documents], return_index=True)
        examples = np.sort(corpus.example_keys[documents[first_documents]])
        contents = {"examples": examples.tobytes(), "tokens": corpus.digest.encode() + documents.tobytes()}
        return {name: hashlib.sha256(content).hexdigest()[:16] for name, content in contents.items()}


def survey_data(recipe: Recipe, vocabulary: int) -> Examples:
    """Read and check every example, without a tokenizer. `vocabulary` is the size of the model's vocabulary."""
    return [(reader, survey_of(reader, vocabulary)) for reader in readers_of(recipe)]


def tokenize_data(recipe: Recipe, spec: ModelSpec, examples: Examples) -> TokenizedData:
    """Tokenize the examples, or load their tokens from the cache, and pack them into sequences as the ranks will."""
    corpus, eval_corpus = load_corpora(recipe, spec, examples)
    training, held_out = make_sequences(corpus, eval_corpus, recipe)
    questions = held_out_questions(recipe, spec, corpus, eval_corpus)
    prompts = prompt_load(questions, recipe, spec, corpus, eval_corpus)
    return TokenizedData(
        corpus=corpus,
        eval_corpus=eval_corpus,
        split=split_documents(corpus, eval_corpus, recipe),
        workload=replace(workload_of(training, held_out), prompts=prompts),
        steps=training.total_steps(recipe.train),
        questions=questions,
    )


def load_corpora(recipe: Recipe, spec: ModelSpec, examples: Examples) -> tuple[Corpus, Corpus | None]:
    """Return the tokenized training data, and the tokenized `data.eval_path` data or None if that key is not set."""
    processor = _processor_for(recipe, spec, examples)
    tokenizer = cache(lambda: processor.tokenizer if processor else spec.tokenizer(recipe.data.chat_template))
    encoder = Encoder(recipe.data, tokenizer, cache(spec.source.stop_tokens), spec.trained_length, processor)
    if recipe.objective.needs.samples_replies:
        encoder = PromptDocuments(recipe.data, spec, tokenizer, processor, shapes=examples[0][1].shapes)
    corpora = []
    for reader, survey in examples:
        corpus = load_corpus(reader, encoder, spec.traits.vocabulary, survey)
        _check_largest_image(corpus, spec)
        if isinstance(encoder, PromptDocuments):
            corpus = replace(corpus, has_conversations=encoder.is_chat)
        has_several_replies = corpus.group_size > 1 or recipe.objective.needs.samples_replies
        corpora.append(replace(corpus, shares_prompts=has_several_replies and spec.traits.can_share_prompts))
    if corpora[0].has_conversations:
        _explain_template(str(recipe.data.chat_template).lower(), tokenizer())
    elif recipe.data.system_prompt and not spec.source.has_other_tokenizer:
        log.warning("data.system_prompt has no effect, since the data holds no conversations.")
    return corpora[0], corpora[1] if len(corpora) > 1 else None


def _processor_for(recipe: Recipe, spec: ModelSpec, examples: Examples) -> Processor | None:
    """Return the model's processor if the data has images. Refuse a model that cannot be trained on them."""
    reader = next((reader for reader, survey in examples if survey.image_files), None)
    if reader is None:
        return None
    if not spec.traits.vision.towers:
        raise BadInput(
            f"{reader.name} has images, and {spec.source.repository.name} takes only text. Name an image-text model, "
            "or leave the images out with data.ignore_columns=<their column>."
        )
    if not spec.source.has_tokenizer():
        spec.tokenizer(None)  # This raises the error that explains what is missing.
    # Reading this property for the first time tests how the model takes images, and refuses an unsupported model.
    _ = spec.image_traits
    return spec.processor(recipe.data)


def _check_largest_image(corpus: Corpus, spec: ModelSpec) -> None:
    if not corpus.images:
        return
    tokens, _, _ = corpus.images.largest()
    most = spec.image_traits.most_image_tokens
    if most and tokens > most:
        raise BadInput(
            f"the largest image costs {tokens:,} tokens, and shardfit trains this model only on images that fit in its "
            f"sliding window of {most:,}. Set data.image_tokens={most}."
        )


def workload_of(sequences: SequenceSet, held_out: SequenceSet | None = None) -> Workload:
    """Summarise the sizes of a job's packed sequences for the planner.

    The planner estimates step time from `sequences` alone. It estimates memory from both `sequences` and `held_out`,
    the sequences that are evaluated during training.
    """
    sets = [sequences, held_out] if held_out else [sequences]
    sizes = [sequence_set.sizes() for sequence_set in sets]
    longest_first = sorted((size for set_sizes in sizes for size in set_sizes), reverse=True)
    # KTO also runs each row's mismatch, which may be longer than any row.
    longest_mismatch = max(map(_longest_mismatch, sets))
    longest_first[0] = max(longest_first[0], longest_mismatch)
    corpus = sequences.corpus
    lengths = corpus.lengths.astype(float)
    shared = corpus.shared_prefix_lengths.astype(float)
    return Workload(
        longest=tuple(longest_first[: sequences.batch_size]),
        mean_tokens=float(np.mean(sizes[0])),
        document_tokens=float((lengths @ lengths - shared @ shared) / corpus.sizes.sum()),
        longest_document=max(longest_mismatch, *(int(sequence_set.corpus.lengths.max()) for sequence_set in sets)),
        sequences=len(sequences),
        documents_per_sequence=max(len(sequence) for sequence_set in sets for sequence in sequence_set.sequences),
        batch_size=sequences.batch_size,
        example_lengths=corpus.example_lengths,
        images=_image_load(sets, longest_first[0]),
        most_images=int(np.bincount(corpus.images.entries["document"]).max()) if corpus.images else 0,
    )


def _longest_mismatch(sequences: SequenceSet) -> int:
    return 0 if sequences.mismatched is None else int(sequences.mismatched.corpus.lengths.max())


def _image_load(sets: list[SequenceSet], longest: int) -> ImageLoad | None:
    """Summarise the data's images for the planner, or return None if there are none.

    `sets[0]` is the training set, and any others are evaluation sets. `longest` is the length in tokens of the longest
    sequence.
    """
    with_images = [(one, one.corpus.images) for one in sets if one.corpus.images]
    if not with_images:
        return None
    tokens, width, height = max(table.largest() for _, table in with_images)
    first, table = with_images[0]
    sizes = table.entries["image_tokens"].astype(float)
    return ImageLoad(
        settings=json.dumps(first.corpus.summary["image_settings"]),
        largest_size=(width, height),
        largest_tokens=tokens,
        mean_tokens=float(sizes.mean()),
        typical_tokens=float(sizes @ sizes / sizes.sum()),
        mean_share=float(sets[0].corpus.image_tokens.sum() / sets[0].corpus.sizes.sum()),
        most_share=max(one.image_tokens(sequence) for one, _ in with_images for sequence in one.sequences) / longest,
        longest_document_at={
            budget: max(_longest_document_at(budget, one.corpus) for one in sets) for budget in budgets_below(tokens)
        },
    )


def _longest_document_at(budget: int, corpus: Corpus) -> int:
    """Return the length that the corpus's longest document would have if no image had more than `budget` tokens."""
    if not corpus.images:
        return int(corpus.lengths.max())
    entries = corpus.images.entries
    saved = np.bincount(entries["document"], np.maximum(0, entries["image_tokens"] - budget), len(corpus.lengths))
    return int((corpus.lengths - saved).max())


def _explain_template(name: str, tokenizer: PreTrainedTokenizerBase) -> None:
    """Tell the user if the model has no chat template.

    If `name` is one of shardfit's built-in templates, also warn if the tokenizer lacks special tokens that the template
    uses.
    """
    if not tokenizer.chat_template:
        log.info("This model has no chat template, so turns are written under `User:` and `Assistant:` headings.")
    if name not in named_templates():
        return
    markers = dict.fromkeys(re.findall(r"<\|\w+\|>", tokenizer.chat_template))
    if missing := [marker for marker in markers if marker not in tokenizer.get_added_vocab()]:
        override = f"model.special_tokens.additional_special_tokens={json.dumps(missing, separators=(',', ':'))}"
        log.warning(
            "this tokenizer lacks %s of the %s template, so they are spelt out, and replies end with its own stop "
            "token. To add them, which trains the embeddings too: %s",
            ", ".join(missing),
            name,
            shlex.quote(override),
        )
