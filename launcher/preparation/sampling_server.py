"""Refusing `objective.server` before a job starts. Nothing here contacts the server."""

import shlex

from launcher.errors import BadInput, Refusal
from launcher.model.spec import ModelSpec
from launcher.recipe.schema import Recipe
from launcher.recipe.trust import is_typed
from launcher.results.exporting.adapter_notes import changes_a_tower, has_whole_embeddings, why_it_must_be_merged
from launcher.results.generation.endpoint import api_root, is_this_machine, key_for

_KEY = "objective.server"
_WITHOUT_SERVER = "set objective.server=null, so that the job's own devices sample"
# vLLM raises a lower temperature to the first of these without failing, and rejects one above the second.
_VLLM_TEMPERATURES = (0.01, 2)


def server_override(server: str) -> str:
    """Return the override that names a server. The quotes let the grammar of overrides take any address."""
    return f"{_KEY}='{api_root(server, _KEY)}'"


def check_server_may_be_asked(recipe: Recipe) -> None:
    """Raise `BadInput` unless the user has agreed to send the training prompts, and any API key, to the server.

    Recipes are passed around, so an address in a file is not that agreement. The one exception is a local file that
    names this machine, when no API key would be sent.
    """
    if not recipe.objective.server or is_typed(recipe, _KEY):
        return
    url = api_root(recipe.objective.server, _KEY)
    setting = recipe.written[_KEY]
    has_key = bool(key_for(url))
    if is_this_machine(url.host) and not setting.is_remote and not has_key:
        return
    sent = "your prompts and your API key" if has_key else "your prompts"
    raise BadInput(
        f"{_KEY} (in {setting.origin}) would send {sent} to {url}. If that is your server, name it yourself: "
        f"{shlex.quote(f'{_KEY}={url}')}. Otherwise {_WITHOUT_SERVER}."
    )


def check_servable(recipe: Recipe, spec: ModelSpec, has_images: bool = False) -> None:
    """Raise `Refusal` if the recipe names a server, and vLLM could not sample from the model that is trained."""
    if not recipe.objective.server:
        return
    api_root(recipe.objective.server, _KEY)
    if obstacle := _obstacle(recipe, spec, has_images):
        reason, fix = obstacle
        advice = f"Use {fix}, or {_WITHOUT_SERVER}." if fix else f"To train it, {_WITHOUT_SERVER}."
        raise Refusal("unsupported", f"{_KEY} cannot sample for this job: {reason}. {advice}")


def _obstacle(recipe: Recipe, spec: ModelSpec, has_images: bool) -> tuple[str, str | None] | None:
    """Return what keeps vLLM from sampling, and the change to the recipe that removes it, if there is one."""
    lowest, highest = _VLLM_TEMPERATURES
    if not spec.adapter:
        return "only an adapter is sent to the server, and method=full has none", "method=lora"
    if has_images:
        return "prompts are sent as token ids, which carry no images", None
    if not lowest <= recipe.objective.temperature <= highest:
        return f"vLLM takes temperatures from {lowest} to {highest}", "an objective.temperature in that range"
    if spec.quantizes_its_base:
        return "method=qlora trains on a base in 4 bits, and the server would run the base as published", "method=lora"
    if not (reason := why_it_must_be_merged(spec)):
        return None
    if recipe.model.adapter:  # The adapter's files decide its form, and the recipe does not.
        return reason, "the result of `shardfit export --merge` as model.name, in place of model.adapter"
    if spec.grown_vocabulary:
        return f"model.special_tokens adds embeddings, and {reason}", "only tokens that the model has"
    if has_whole_embeddings(spec):
        return f"the embeddings are trained, and {reason}", "method.embeddings=false"
    if changes_a_tower(spec):
        return reason, "method.vision=frozen"
    if spec.adapter.config.use_dora:
        return reason, "method.dora=false"
    return reason, "method.experts=false" if spec.adapter.config.target_parameters else None
