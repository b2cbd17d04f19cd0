"""`shardfit prepare`, and the first half of `train`: opening, checking, tokenizing and fetching the model and data."""

import json
import logging
import re
import shlex
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from launcher.data.batches import SequenceSet, make_sequences
from launcher.data.corpus import Corpus, load_corpus
from launcher.data.encoding import Encoder
from launcher.data.holding_out import Split, split_documents
from launcher.data.readers import Reader, readers_of
from launcher.data.source_weights import repeats_for, source_names
from launcher.data.survey import Survey
from launcher.errors import BadInput, printable
from launcher.hardware.devices import Hardware
from launcher.model.builder import build_model
from launcher.model.source import ModelSource
from launcher.model.spec import ModelSpec
from launcher.model.weights.initial import InitialValues
from launcher.model.weights.unlearnt import unlearnt_among
from launcher.planning.decision import Decision
from launcher.planning.planner import Planner
from launcher.planning.workload import Workload
from launcher.preparation.continuing import check_adapter_suits, continued
from launcher.preparation.data_checks import (
    check_dropped_columns,
    check_lengths,
    check_split,
    check_template,
    describe_split,
)
from launcher.preparation.reference_model import REVISION_KEY, fetch_reference, open_reference, reference_of
from launcher.preparation.request import Request
from launcher.preparation.stored_run import as_it_began, data_settings, wants_restart
from launcher.recipe.compose import with_values
from launcher.recipe.saved import decisive_settings
from launcher.recipe.schema import Recipe
from launcher.results.exporting.carried_files import carried_files, licence_of
from launcher.runs.folder import RunFolder
from launcher.runs.settings import defaulted_values, differences
from launcher.training.job import Reference
from launcher.utils.places import named_templates

log = logging.getLogger(__name__)

Examples = tuple[Reader, Survey]


def open_model(recipe: Recipe, trust: bool) -> tuple[Recipe, ModelSource]:
    """Open the model that a run starts from. Returns the recipe with what that supplies, its commit included."""
    recipe = continued(recipe, trust)
    source = ModelSource.open(recipe.model.name, recipe.model.revision, trust)
    return with_values(recipe, {"model.revision": source.repository.revision}, "the Hub"), source


class JobInputs:
    """The steps towards a job, which `prepare`, `submit` and `train` each take some of."""

    def __init__(self, request: Request) -> None:
        self.request = request
        if not request.recipe.data.path:
            raise BadInput("no data is named. Add data.path=<a file, a folder or a hub data set>.")
        self.recipe, source = as_it_began(request, partial(open_model, trust=request.trust_remote_code))
        self.planner = Planner(ModelSpec.of(self.recipe, source))
        self.steps = self.recipe.train.steps
        self._reference, self._reference_revision = open_reference(self.recipe, self.spec)

    @property
    def spec(self) -> ModelSpec:
        """The model as it is to be trained. A run that has begun, and the weights once they are read, may change it."""
        return self.planner.spec

    def decision(self, hardware: Hardware) -> Decision:
        """Set up the planner for some hardware. This raises the refusals that need no data."""
        decision = Decision(self.planner, self.recipe, hardware, self.request.hardware)
        decision.compare_layouts()
        return decision

    def tokenize(self) -> tuple[Corpus, Corpus | None]:
        examples = self._check_examples()  # Which may change the spec.
        corpus, eval_corpus = load_data(self.recipe, self.spec, examples)
        self.steps = set_workload(self.planner, self.recipe, corpus, eval_corpus)
        split = split_documents(corpus, eval_corpus, self.recipe)
        if self._is_new:
            check_tokenized(self.recipe, self.spec, examples[0][0], corpus, split)
        describe_split(split, corpus)
        if weights := self.recipe.data.weights:
            mix = zip(source_names(corpus), weights, repeats_for(corpus, split.training, weights), strict=True)
            shares = [f"{name} {share:.0%} ({times:.3g} × its examples)" for name, share, times in mix]
            log.info("An epoch is %s.", ", ".join(shares))
        if (made := self.recipe.provenance) and made.data not in (None, corpus.fingerprint):
            log.warning("these examples are not the ones that this recipe's run had, so the losses will differ.")
        return corpus, eval_corpus

    def read_data(self, tokenize: bool) -> Corpus | None:
        """Tokenize the examples, or only check them."""
        if tokenize:
            return self.tokenize()[0]
        self._check_examples()
        return None

    def _check_examples(self) -> list[Examples]:
        """Read the examples once. A run that has begun is spared the refusals that are for new ones."""
        examples = survey_data(self.recipe, self.spec)
        self._contents = data_settings(survey for _, survey in examples)
        folder = self.folder()
        begun = (
            folder.record() if (folder.path / "run.json").exists() and not wants_restart(self.request, folder) else None
        )
        self._is_new = begun is None or bool(differences(begun["settings"], self.settings, self.recipe))
        if begun is None or self._is_new:
            check_adapter_suits(self.request.recipe, self.recipe, self.spec.source)
            check_surveyed(examples)
        elif begun.get("keeps_base_tokenizer") and folder.checkpoints.by_step():
            source = self.spec.source
            self.planner.spec = ModelSpec.of(self.recipe, source.with_tokenizer_of(source.repository))
            self._reference = open_reference(self.recipe, self.spec)[0]
        return examples

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Everything that decides the result, once the data has been read."""
        pinned = {REVISION_KEY: self._reference_revision} if self._reference_revision else {}
        return decisive_settings(self.recipe) | self._contents | pinned

    def folder(self) -> RunFolder:
        return RunFolder.of(self.recipe, self.settings, self.request.attempt.array_task)

    def claim(self, folder: RunFolder, steps_done: int = 0) -> str:
        """Record the run in its folder, which is locked, and return its identity."""
        before = None if wants_restart(self.request, folder) else folder.record()
        defaulted = defaulted_values(self.request.recipe, self.recipe, before["defaulted"] if before else {})
        return folder.claim(self.recipe, self.settings, defaulted, self.steps, self.request.attempt.job, steps_done)

    def reference(self) -> Reference | None:
        is_needed = self.recipe.objective.needs.reference_scores
        return reference_of(self._reference, self.spec, self.settings) if is_needed else None

    def check_targets(self, corpus: Corpus) -> bool:
        """Fetch the weights, and say whether the embeddings must now be trained too, for a token never learnt."""
        spec, note = for_unlearnt_targets(self.spec, self.recipe, corpus)
        if note:
            log.warning("%s", note)
        is_changed, self.planner.spec = spec is not self.spec, spec
        return is_changed

    def fetch_model(self) -> tuple[list[Path], Any]:
        """Fetch and check the model's files. Returns the weight files, and the model without weights."""
        source, model = self.spec.source, build_model(self.spec, torch.float32)
        weight_files = source.weight_files()
        InitialValues(self.spec, model, weight_files, self.recipe.train.seed, torch.device("cpu"))  # Checks the files.
        source.generation_settings()
        carried_files(source, self.spec.tokenizer(self.recipe.data.chat_template) if source.has_tokenizer() else None)
        licence_of(source.repository)
        if self._reference:
            fetch_reference(self._reference)
        return weight_files, model


def check_surveyed(examples: list[Examples]) -> None:
    """Raise the refusals for a new run that need no tokens."""
    check_dropped_columns([reader for reader, _ in examples])
    if problem := next((survey.problem for _, survey in examples if survey.problem), None):
        raise BadInput(problem)


def check_tokenized(recipe: Recipe, spec: ModelSpec, reader: Reader, corpus: Corpus, split: Split) -> None:
    check_lengths(corpus, recipe.data, spec)
    check_template(corpus, reader, recipe.data, spec)
    check_split(split, recipe)


def for_unlearnt_targets(spec: ModelSpec, recipe: Recipe, corpus: Corpus) -> tuple[ModelSpec, str | None]:
    """Return the model to train, given the special tokens among the targets, and what the user should know of it."""
    if not spec.adapter or spec.trains_embeddings or not spec.source.has_tokenizer():
        return spec, None
    texts = {token: str(text) for token, text in spec.tokenizer(None).added_tokens_decoder.items()}
    targets = corpus.targets_among(texts)
    if not (unlearnt := targets and unlearnt_among(spec, spec.source.weight_files(), targets)):
        return spec, None
    names = printable(", ".join(texts[token] for token in unlearnt[:5]))
    problem = f"the data teaches {names}, which this model never learnt to write, and an adapter alone cannot."
    if recipe.method.embeddings != "auto":
        return spec, f"{problem} Replies may then never end. Add method.embeddings=true."
    remedy = "So the embeddings and the head are trained too. To keep them frozen, add method.embeddings=false."
    return spec.with_unlearnt_targets(recipe), f"{problem} {remedy}"


def set_workload(planner: Planner, recipe: Recipe, corpus: Corpus, eval_corpus: Corpus | None) -> int:
    """Tell the planner of the data's sequences, and return the number of steps."""
    training, held_out = make_sequences(corpus, eval_corpus, recipe)
    planner.workload = workload_of([training, held_out] if held_out else [training])
    return training.total_steps(recipe.train)


def workload_of(sets: list[SequenceSet]) -> Workload:
    """Describe the sequences that a job runs. The first set is the one that takes its time."""
    training, corpus = sets[0], sets[0].corpus
    sizes, lengths, shared_prefix_lengths = (
        [one.sizes() for one in sets],
        corpus.lengths.astype(float),
        corpus.shared_prefix_lengths.astype(float),
    )
    return Workload(
        longest=tuple(sorted((size for some in sizes for size in some), reverse=True)[: training.batch_size]),
        mean_tokens=float(np.mean(sizes[0])),
        document_tokens=float((lengths @ lengths - shared_prefix_lengths @ shared_prefix_lengths) / corpus.sizes.sum()),
        longest_document=max(int(one.corpus.lengths.max()) for one in sets),
        sequences=len(training),
        documents_per_sequence=max(len(sequence) for one in sets for sequence in one.sequences),
        batch_size=training.batch_size,
        example_lengths=corpus.example_lengths,
    )


def survey_data(recipe: Recipe, spec: ModelSpec) -> list[Examples]:
    """Check the examples for training, and those for evaluation if there are any."""
    readers = readers_of(recipe)
    return [(reader, Survey.of(reader, spec.traits.vocabulary)) for reader in readers]


def load_data(recipe: Recipe, spec: ModelSpec, examples: list[Examples]) -> tuple[Corpus, Corpus | None]:
    tokenizer = cache(partial(spec.tokenizer, recipe.data.chat_template))
    encoder = Encoder(recipe.data, tokenizer, cache(spec.source.stop_tokens), spec.trained_length)
    loaded = [load_corpus(reader, encoder, spec.traits.vocabulary, survey) for reader, survey in examples]
    corpus, *held_out = (
        replace(one, shares_prompts=one.group_size > 1 and spec.traits.can_share_prompts) for one in loaded
    )
    if corpus.has_conversations and not tokenizer().chat_template:
        log.info("This model has no chat template, so turns are written under `User:` and `Assistant:` headings.")
    if corpus.has_conversations and (name := str(recipe.data.chat_template).lower()) in named_templates():
        _note_missing_markers(name, tokenizer())
    if recipe.data.system_prompt and not corpus.has_conversations and not spec.source.has_other_tokenizer:
        log.warning("data.system_prompt has no effect, since the data holds no conversations.")
    return corpus, held_out[0] if held_out else None


def _note_missing_markers(name: str, tokenizer: Any) -> None:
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


def prepare_inputs(request: Request, tokenize: bool) -> dict[str, Any]:
    inputs = JobInputs(request)
    corpus = inputs.read_data(tokenize)
    weight_files, _ = inputs.fetch_model()
    found = {"weights": str(weight_files[0].parent), "tokens": corpus and str(corpus.folder)}
    return {"version": 1, "ok": True, "revision": inputs.recipe.model.revision, **found, "steps": inputs.steps}
