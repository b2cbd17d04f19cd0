"""A tiny checkpoint of any model type, and what plain transformers shows about it. Nothing here uses shardfit."""

import copy
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from scripts.benchmarks import plain
from scripts.benchmarks.tiny_configs import tiny_config

_MOST_ELEMENTS = 30_000_000
# The size of the noise on the weights, and the least epsilon of the norms. Each is gentler than the one before.
CONDITIONS = ((0.1, 0.0), (0.05, 0.0), (0.05, 0.01), (0.05, 0.1), (0.02, 0.1))


def save_tiny_model(model_type: str, folder: Path) -> dict[str, Any]:
    """Save the roughest model on which rounding stays well within the tolerance, and return facts about it."""
    config = tiny_config(model_type)
    fit_to_skeleton(config)
    for noise, epsilon in CONDITIONS:
        random_model(config, noise, epsilon).save_pretrained(folder)
        model = plain.load(folder)
        facts = _facts(model) | {"noise": noise, "epsilon": epsilon}
        rounding = _rounding_error(model)
        if rounding < plain.TOLERANCE / 5:
            break
    if not rounding < float("inf"):
        raise ValueError("its loss or its gradient is not finite")
    return facts | {"rounding": rounding}


def fit_to_skeleton(config: Any) -> None:
    """Check the size before any memory is taken, and set what only the modules reveal."""
    with torch.device("meta"):
        model = plain.published_class(config.model_type).from_config(copy.deepcopy(config))
    sizes = {name: tensor.numel() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    if (total := sum(sizes.values())) > _MOST_ELEMENTS:
        raise ValueError(f"it still has {total:,} elements, most of them in {max(sizes, key=sizes.__getitem__)}")
    for module in model.get_decoder().modules():
        if getattr(module, "mrope_section", None) and hasattr(module, "inv_freq"):  # Its default suits wide heads.
            axes, count = len(module.mrope_section), len(module.inv_freq)
            sections = [(count + axes - 1 - axis) // axes for axis in range(axes)]
            config.get_text_config().rope_parameters["mrope_section"] = sections


def nested_configs(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from nested_configs(value)


def random_model(config: Any, noise: float, epsilon: float) -> Any:
    config = copy.deepcopy(config)
    for part in nested_configs(config):
        for name, value in list(vars(part).items()):
            if re.search(r"norm_eps(ilon)?$", name) and isinstance(value, float):
                setattr(part, name, max(value, epsilon))
    torch.manual_seed(0)
    model = plain.published_class(config.model_type).from_config(config, dtype=torch.float32)
    for parameter in filter(torch.is_floating_point, model.parameters()):
        parameter.data += noise * torch.randn_like(parameter)  # So that a wrong mask or position shows in the loss.
    return model


@torch.no_grad()
def _facts(model: Any) -> dict[str, Any]:
    """What a refusal's reason can be checked against."""
    document, head_outputs = plain.STEPS[0][0], []

    def note_if_linear(head: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> None:
        if torch.allclose(output, nn.Linear.forward(head, inputs[0]), atol=1e-5):  # A subclass may do more.
            head_outputs.append(output.clone())

    changed = plain.logits(model, [*document[:-4], *reversed(document[:4])])
    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Linear) and module.out_features == changed.shape[1]:
                hooks.enter_context(module.register_forward_hook(note_if_linear))
        logits = plain.logits(model, document)
    # Scaling and capping keep the order of all the logits.
    keeps_order = bool(head_outputs) and head_outputs[-1].numel() == logits.numel()
    keeps_order = keeps_order and bool(logits.flatten()[head_outputs[-1].flatten().argsort()].diff().min() > -1e-5)
    return {
        "is_encoder_decoder": bool(model.config.is_encoder_decoder),
        "sees_later_tokens": not torch.allclose(changed[:-4], logits[:-4], atol=1e-4),
        "has_no_linear_head": not head_outputs,
        "reworks_logits": not keeps_order,
    }


def _rounding_error(model: Any) -> float:
    """Train an adapter twice, the second time with each frozen weight off by about its last bit."""
    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)]
    # PEFT takes none on Mamba's out_proj or a grouped o_a_proj, and some routers are read without being called.
    targets = [name for name in linears if re.search(r"\.\d+\.(?!.*(out_proj|o_a_proj|router|gate$))", name)]
    adapted = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=targets))
    start = plain.trainable(adapted)
    first = plain.train(adapted, start)
    for parameter in filter(torch.is_floating_point, adapted.parameters()):
        parameter.data *= 1 + 1e-7 * torch.randn_like(parameter)
    return torch.tensor([*plain.train(adapted, start).errors(first).values()]).max().item()
