"""What is right for the coverage benchmark: plain transformers and PEFT, a document at a time, without shardfit."""

import random
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from scripts.benchmarks.tiny_configs import PLAIN_TOKENS

TOLERANCE = 1e-5
LEARNING_RATE = 0.1
MAX_LENGTH = 40
# The lengths of the documents, by step and sequence. Packing in order gives just these sequences.
LENGTHS = (((23, 5, 9), (38,)), ((19, 17), (12, 27)))
_chance = random.Random(0)
STEPS = [[_chance.choices(PLAIN_TOKENS, k=length) for row in step for length in row] for step in LENGTHS]


class Training(NamedTuple):
    losses: list[float]
    norms: list[float]
    weights: dict[str, Tensor]

    def errors(self, right: "Training") -> dict[str, float]:
        """The largest of each kind. Tensors keep a NaN, which Python's `max` may drop."""
        losses, norms = (torch.tensor(pair, dtype=torch.float64) for pair in zip(self[:2], right[:2], strict=True))
        weights = torch.cat([(self.weights[name] - value).flatten() for name, value in right.weights.items()])
        errors = {"loss": losses[0] - losses[1], "gradient norm": norms[0] / norms[1] - 1, "weights": weights}
        return {name: error.abs().max().item() for name, error in errors.items()}


def published_class(model_type: str) -> Any:
    is_image_text = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return AutoModelForImageTextToText if is_image_text else AutoModelForCausalLM


def load(folder: Path) -> Any:
    model, report = published_class(AutoConfig.from_pretrained(folder).model_type).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    if missing := report["missing_keys"]:
        raise ValueError(f"transformers does not find {min(missing)} in what it saved")
    if model.config.model_type == "reformer":  # Its reversible layers get gradients only by way of their input.
        model.enable_input_require_grads()
    return model.train()


def logits(model: Any, document: list[int]) -> Tensor:
    ids = torch.tensor([document])
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    if model.config.model_type == "molmo2":  # In training it has to be told that there is no image.
        inputs["mm_token_type_ids"] = torch.zeros_like(ids)
    return model(input_ids=ids, use_cache=False, **inputs).logits[0]


def trainable(model: Any) -> dict[str, Tensor]:
    return {name: value.detach().clone() for name, value in model.named_parameters() if value.requires_grad}


def train(model: Any, start: dict[str, Tensor]) -> Training:
    """Take the steps with SGD, from the weights in `start`."""
    for name, value in start.items():
        model.get_parameter(name).data.copy_(value)
    optimizer, losses, norms = torch.optim.SGD(model.parameters(), LEARNING_RATE), [], []
    for documents in STEPS:
        predicted = torch.cat([logits(model, document)[:-1] for document in documents])
        targets = torch.tensor([token for document in documents for token in document[1:]])
        loss = torch.nn.functional.cross_entropy(predicted.float(), targets)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf")).item())
        optimizer.step()
        optimizer.zero_grad()
    return Training(losses, norms, trainable(model))
