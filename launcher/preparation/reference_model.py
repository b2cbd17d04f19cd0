"""Opening DPO's reference model, and checking that it can run with the trained model's parallelism plan."""

import hashlib
import json
from dataclasses import replace
from typing import Any

import torch

from launcher.errors import BadInput, Refusal
from launcher.model.builder import build_model
from launcher.model.configuration import configure
from launcher.model.repository import Repository
from launcher.model.result_record import ResultRecord
from launcher.model.spec import ModelSpec
from launcher.model.weights.initial import InitialValues
from launcher.recipe.compose import amended
from launcher.recipe.interpolation import escape
from launcher.recipe.schema import Recipe
from launcher.results.bases import adapter_record, is_same_base
from launcher.results.exporting.description import reference_identity
from launcher.results.trained_model import TrainedModel
from launcher.training.job import Reference
from launcher.utils.model_files import ADAPTER_CONFIG, ADAPTER_WEIGHT_FILES, CONFIG

# The key under which a run's stored settings record the Hub commit of the DPO reference model.
REVISION_KEY = "reference content"


def open_reference(recipe: Recipe, policy: ModelSpec) -> tuple[ModelSpec | None, str | None]:
    """Open the DPO reference model that `objective.reference` names, and return its spec and its Hub commit.

    Returns (None, None) if that key is not set. The reference is either a full model, or an adapter on the same base
    model as `policy`. `policy` is the model that the job trains.
    """
    if not (name := recipe.objective.reference):
        return None, None
    repository = Repository("objective.reference", name)
    is_adapter = repository.holds_an_adapter()
    repository = repository.pinned(ADAPTER_CONFIG if is_adapter else CONFIG)
    if is_adapter:
        folder = repository.require(ADAPTER_CONFIG).parent
        _check_is_for_this_base(name, adapter_record(repository), recipe, policy)
        for weights in ADAPTER_WEIGHT_FILES:
            repository.find(weights)  # This downloads the file, if the adapter has it.
        method = ["method=lora"] if recipe.method.name == "full" else []
        spec = ModelSpec.of(amended(recipe, [*method, f"model.adapter={escape(str(folder))}"]), policy.source)
        if spec.grown_vocabulary != policy.grown_vocabulary:
            raise BadInput(
                f"objective.reference={name} has other tokens than model.name, so it cannot score its replies."
            )
    else:
        tokenizer_from = policy.source.tokenizer_from if policy.source.has_other_tokenizer else None
        source = replace(policy.source, repository=repository, is_shape=False, tokenizer_from=tokenizer_from)
        spec = ModelSpec.of(amended(recipe, ["model.adapter=null"]), source)
        _check_alike(name, spec, policy)
    return spec, repository.revision


def reference_as_trained(trained: TrainedModel) -> ModelSpec:
    """Open the DPO reference model that was used to train `trained`.

    If the user overrides `objective.reference`, open that model instead.
    """
    recipe = trained.recipe
    recorded = trained.record.reference
    if recorded and not recipe.is_overridden("objective.reference") and recorded != reference_identity(recipe):
        fate = "has changed or moved" if recipe.objective.reference else "is not at hand"
        raise BadInput(
            f"the reference that this model was trained against {fate}. Add objective.reference=<where it is now>."
        )
    return open_reference(recipe, trained.spec)[0] or trained.start


def fetch_reference(spec: ModelSpec) -> None:
    """Download the weights of a reference model or a teacher, and check that they match its config."""
    InitialValues(spec, build_model(spec, torch.float32), spec.source.weight_files(), 0, torch.device("cpu"))


def reference_of(spec: ModelSpec | None, policy: ModelSpec, settings: dict[str, Any]) -> Reference:
    """Return the `Reference` for the DPO reference model `spec`.

    Its `identity` is a hash of the settings that affect that model's log-probabilities. The log-probabilities are
    cached under this hash.
    """
    keys = [key for key in settings if key.startswith("model.") or key in ("objective.reference", REVISION_KEY)]
    deciding = {key: settings[key] for key in keys} | {"4 bits": policy.is_qlora}
    return Reference(spec, hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:16])


def _check_is_for_this_base(name: str, record: ResultRecord, recipe: Recipe, policy: ModelSpec) -> None:
    """Refuse a reference adapter that was trained on another base model, or with other RoPE scaling."""
    if recipe.model.other_base:
        return
    advice = "Merge it with `shardfit export --merge`, and name that; or add model.other_base=true."
    if not is_same_base(record.base, policy.source):
        raise BadInput(f"objective.reference={name} is an adapter for {record.base.name}, not for model.name. {advice}")
    scaled = policy.settings.model_copy(update={"rope_scaling": record.settings.get("model.rope_scaling")})
    reference_rope = getattr(configure(policy.source, scaled).get_text_config(), "rope_parameters", None)
    policy_rope = getattr(policy.config().get_text_config(), "rope_parameters", None)
    if reference_rope != policy_rope:
        raise BadInput(f"objective.reference={name} was trained with another model.rope_scaling than this run has.")


def _check_alike(name: str, spec: ModelSpec, policy: ModelSpec) -> None:
    """Raise an error if the reference model `spec` differs from `policy` in its parameter shapes or token ids."""
    shapes = {key: parameter.shape for key, parameter in spec.meta_model().named_parameters()}
    policy_shapes = {key: parameter.shape for key, parameter in policy.meta_model().named_parameters()}
    if differing := [key for key in shapes | policy_shapes if shapes.get(key) != policy_shapes.get(key)]:
        raise Refusal(
            "unsupported",
            f"objective.reference={name} runs on the job's own layout, so it needs the shapes of model.name, and "
            f"differs in {differing[0]}.",
        )
    published = spec.source.as_published()
    if not (published.has_tokenizer() and policy.source.has_tokenizer()):
        return
    if not published.tokenizer(None).get_vocab().items() <= policy.tokenizer(None).get_vocab().items():
        raise BadInput(f"objective.reference={name} has other tokens than model.name, so it cannot score its replies.")
