"""Choosing the linear modules and expert matrices that get a LoRA adapter."""

import re
from collections.abc import Collection

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from launcher.data.chat.runaway import limited_to
from launcher.errors import BadInput, did_you_mean
from launcher.model.experts.sites import find_experts, named_projections
from launcher.model.skeleton import decoder_layers
from launcher.model.towers import is_image_text, text_only_name
from launcher.recipe.schema import MethodSection

_REGEX_SECONDS = 5


def choose_linears(model: PreTrainedModel, method: MethodSection, excluded: Collection[str]) -> list[str]:
    """Return the full names of the linear modules that the recipe's `method.targets` selects.

    With `method.targets=all-linear`, the modules named in `excluded` are left out.
    """
    linears = list(linear_modules(model))
    if method.targets == "all-linear":
        chosen = [name for name in layer_linears(model) if name not in excluded]
        if not chosen:
            names = ", ".join(sorted({name.rpartition(".")[2] for name in linears})) or "it has none"
            raise BadInput(
                f"{type(model).__name__} has linear modules only beside its experts, where they may be routers. "
                f"Choose method.targets among them ({names}), or use method=full."
            )
        return chosen
    if isinstance(method.targets, str):
        return _matching_regex(method.targets, model, linears)
    return [name for target in method.targets for name in _matching(target, model, linears)]


def layer_linears(model: PreTrainedModel) -> list[str]:
    """Return the names of the decoder layers' linear modules, except for the routers of a mixture of experts."""
    prefix = decoder_layers(model)[0] + "."
    mixtures = {
        name for name, module in model.named_modules() if isinstance(getattr(module, "experts", None), nn.Module)
    }
    inside = [name for name in linear_modules(model) if name.startswith(prefix)]
    return [name for name in inside if name.rpartition(".")[0] not in mixtures and "router" not in name]


def linear_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the language model's linear modules by name, except for the output head."""
    head = model.get_output_embeddings()
    return {
        name: module
        for name, module in model.named_modules()
        # Skip vision and audio towers that are not loaded. Their weights are empty tensors, not parameters.
        if isinstance(module, nn.Linear | Conv1D) and module is not head and isinstance(module.weight, nn.Parameter)
    }


def matches_target(name: str, target: str) -> bool:
    """Return whether the dotted `name` ends in `target`, comparing whole parts, as PEFT does for `target_modules`."""
    return f".{name}".endswith(f".{target}")


def _matching(target: str, model: PreTrainedModel, linears: list[str]) -> list[str]:
    """Return the linear modules whose names end with `target`. Raise an error if there are none."""
    matches = [name for name in linears if matches_target(name, target) or matches_target(text_only_name(name), target)]
    if not matches:
        hint = did_you_mean(target, {name.rpartition(".")[2] for name in linears})
        raise BadInput(
            f"method.targets names {target}, which is no linear layer in {type(model).__name__}'s body. {hint}"
        )
    return matches


def _matching_regex(pattern: str, model: PreTrainedModel, linears: list[str]) -> list[str]:
    """Return the names in `linears` that the regular expression matches in full. Raise an error if there are none.

    In an image-text model, the pattern may instead match the name without its `language_model.` part.
    """
    with limited_to(
        _REGEX_SECONDS, f"method.targets={pattern:.200} takes over {_REGEX_SECONDS} s to match. Simplify it."
    ):
        matches = [
            name for name in linears if re.fullmatch(pattern, name) or re.fullmatch(pattern, text_only_name(name))
        ]
    if not matches:
        raise BadInput(
            f"method.targets={pattern:.200} matches no linear layer in {type(model).__name__}'s body. A regular "
            f"expression has to match a whole name, such as {next(iter(linears), 'model.layers.0.mlp.up_proj')}."
        )
    return matches


def shortest_names(chosen: list[str], model: PreTrainedModel) -> list[str]:
    """Return the `chosen` module names shortened to their last part, such as `q_proj`.

    Return the full names instead if a short name would also match a module or parameter that was not chosen.
    """
    endings = {name.rpartition(".")[2] for name in chosen}
    # Check parameter names as well as module names, because PEFT also matches a target such as `down_proj` against the
    # fused experts' parameter of that name.
    matched = {
        name for name, _ in [*model.named_modules(), *model.named_parameters()] if name.rpartition(".")[2] in endings
    }
    return sorted(endings if matched == set(chosen) else chosen)


def expert_targets(model: PreTrainedModel) -> list[str]:
    """Return the value of PEFT's `target_parameters` option that selects all fused experts' weights.

    The names are shortened to the part after the layer number, such as `mlp.experts.down_proj`. The full names are
    returned instead if the short ones could also match other parameters.
    """
    matrices = expert_matrices(model)
    if not matrices:
        raise BadInput(f"{type(model).__name__} has no fused experts to adapt. Use method.experts=false.")
    endings = {re.sub(r"^.*\.\d+\.", "", name) for name in matrices}
    matched = {name for name, _ in model.named_parameters() if any(matches_target(name, end) for end in endings)}
    # In an image-text model, short names might also match experts in the vision tower. We cannot check that, because
    # shardfit does not load the tower's parameters. So such a model always gets the full names.
    return sorted(endings if matched == set(matrices) and not is_image_text(model.config) else matrices)


def expert_matrices(model: PreTrainedModel) -> list[str]:
    """Return the names of the fused experts' weight parameters."""
    return list(named_projections(model, find_experts(model)))
