"""Opening the model that a job starts from, and fetching its weights."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import nn

from launcher.data.corpus import Corpus
from launcher.errors import printable
from launcher.model.builder import build_model
from launcher.model.source import ModelSource
from launcher.model.spec import ModelSpec
from launcher.model.teacher import Teacher
from launcher.model.weights.initial import InitialValues
from launcher.model.weights.unlearnt import unlearnt_among
from launcher.preparation.continuing import continued
from launcher.preparation.reference_model import fetch_reference, open_reference
from launcher.preparation.request import Request
from launcher.preparation.stored_settings import as_it_began
from launcher.preparation.teacher import open_teacher, with_pinned_teacher
from launcher.recipe.compose import with_values
from launcher.recipe.schema import Recipe
from launcher.results.exporting.carried_files import carried_files, licence_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenedModel:
    """A job's model as its config describes it. No weights have been read."""

    # The user's recipe with these values filled in: the model's commit on the Hub, the settings of any adapter that
    # training starts from, and, if the run has already begun, the defaults that it began with.
    recipe: Recipe
    spec: ModelSpec
    # The DPO reference model that `objective.reference` names, if any. `reference_revision` is its commit on the Hub.
    reference: ModelSpec | None = None
    reference_revision: str | None = None
    teacher: Teacher | None = None


def open_source(request: Request) -> tuple[Recipe, ModelSource]:
    """Find the model's files. Return them with the recipe, after filling in the settings that the user omitted.

    When a run resumes, an omitted setting gets the value that it had when the run began, even if shardfit's default has
    changed since.
    """
    return as_it_began(request, partial(_open_pinned, trust=request.trust_remote_code))


def _open_pinned(recipe: Recipe, trust: bool) -> tuple[Recipe, ModelSource]:
    recipe = with_pinned_teacher(continued(recipe, trust))
    source = ModelSource.open(recipe.model.name, recipe.model.revision, trust)
    return with_values(recipe, {"model.revision": source.repository.revision}, "the Hub"), source


def open_model(recipe: Recipe, source: ModelSource) -> OpenedModel:
    """Inspect the model's architecture. If the recipe names a reference model or a teacher, open that too."""
    spec = ModelSpec.of(recipe, source)
    return OpenedModel(recipe, spec, *open_reference(recipe, spec), teacher=open_teacher(recipe, spec))


def with_unlearnt_targets(model: OpenedModel, corpus: Corpus) -> tuple[OpenedModel, str | None]:
    """Make the embeddings and the LM head trainable if the labels include an untrained special token.

    That is a token that the base model never learnt to generate, such as a chat template's end-of-turn token. An
    adapter alone cannot teach the model to generate it. Detecting such a token requires the head's weights, so this
    function may download them.

    Returns the model to train, and a warning for the user or None.
    """
    spec = model.spec
    if not spec.adapter or spec.trains_embeddings or not spec.source.has_tokenizer():
        return model, None
    added_tokens = {token: str(text) for token, text in spec.tokenizer(None).added_tokens_decoder.items()}
    targets = corpus.targets_among(added_tokens)
    unlearnt = unlearnt_among(spec, spec.source.weight_files(), targets) if targets else []
    if not unlearnt:
        return model, None
    names = printable(", ".join(added_tokens[token] for token in unlearnt[:5]))
    problem = f"the data teaches {names}, which this model never learnt to write, and an adapter alone cannot."
    if model.recipe.method.embeddings != "auto":
        return model, f"{problem} Replies may then never end. Add method.embeddings=true."
    remedy = "So the embeddings and the head are trained too. To keep them frozen, add method.embeddings=false."
    return replace(model, spec=spec.with_unlearnt_targets(model.recipe)), f"{problem} {remedy}"


def fetch_model(model: OpenedModel) -> tuple[list[Path], nn.Module]:
    """Download and check every model file that the job will need.

    Returns the paths of the weight files, and the model built on the meta device.
    """
    spec = model.spec
    source = spec.source
    meta_model = build_model(spec, torch.float32)
    weight_files = source.weight_files()
    # This object is built only as a check: its constructor compares the tensors in the weight files with the model's
    # parameters.
    InitialValues(spec, meta_model, weight_files, model.recipe.train.seed, torch.device("cpu"))
    # Download the generation config, tokenizer files and licence now. Saving the final model needs them, and a compute
    # node may have no network.
    source.generation_settings()
    carried_files(source, spec.tokenizer(model.recipe.data.chat_template) if source.has_tokenizer() else None)
    licence_of(source.repository)
    if model.reference:
        fetch_reference(model.reference)
    if model.teacher:
        fetch_reference(model.teacher.spec)
    return weight_files, meta_model
