"""Running a stock image-text model on one image, only as far as its decoder, to capture the image's vectors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel


class Features(NamedTuple):
    """The vectors that a vision tower computes for image tokens. Each tensor is [image tokens, hidden_size]."""

    # The vectors that replace the image tokens' embeddings.
    embeddings: Tensor
    # Any further vectors that the decoder takes, keyed by the name of its argument. For example, Qwen3-VL's
    # `deepstack_visual_embeds` is a list of three tensors, which are added to the output of its first three layers.
    extras: dict[str, list[Tensor]]


class _ReachedDecoder(Exception):
    """Ends a model's forward pass at the call of its decoder."""


def decoder_arguments(model: PreTrainedModel, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
    """Run the model on `inputs`, and return the keyword arguments that it passes to its decoder, which does not run.

    In the returned `inputs_embeds`, every token's embedding is NaN unless the model has replaced it with an image's.
    """
    captured: dict[str, Any] = {}

    def stop(decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        captured.update(kwargs)
        raise _ReachedDecoder

    if hasattr(model.base_model, "get_rope_index"):
        # The model would compute positions that nothing here uses, and wait for the device several times to do so.
        inputs = {**inputs, "position_ids": torch.zeros_like(inputs["input_ids"]).expand(3, -1, -1)}
    with (
        model.get_input_embeddings().register_forward_hook(lambda _, args, output: torch.full_like(output, torch.nan)),
        model.get_decoder().register_forward_pre_hook(stop, with_kwargs=True),
    ):
        try:
            model(**inputs, use_cache=False)
        except _ReachedDecoder:
            return captured
    raise ValueError("it does not call its decoder")


def image_token_places(inputs: Mapping[str, Tensor], image_token_id: int) -> Tensor:
    """Return the positions of the image tokens in a processor's output for one text, as a tensor [image tokens]."""
    return (inputs["input_ids"][0] == image_token_id).nonzero()[:, 0]


def record(model: PreTrainedModel, inputs: Mapping[str, Tensor], places: Tensor) -> Features:
    """Return an image's vectors. `places` has the positions of the image tokens in `inputs["input_ids"]`."""
    arguments = decoder_arguments(model, inputs)
    extras = {
        name: list(value)
        for name, value in arguments.items()
        if isinstance(value, list | tuple) and value and all(_has_rows(item, len(places)) for item in value)
    }
    return Features(arguments["inputs_embeds"][0].index_select(0, places), extras)


def _has_rows(value: Any, rows: int) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and len(value) == rows
