"""Probing whether a model can be trained on images by recording and replaying them (see `launcher.model.vision`).

The stock model runs on a document with two images, fed by its own processor. That is the reference. The same document
is then packed behind another and run as in training: each image is recorded alone, and replayed with our attention
function. The final hidden states of all its tokens must equal the reference.

Some models let an image's tokens attend to later tokens of the same image, in all layers or only in those with a
sliding window. The replay is tried each way, and the way that matches is the one used in training.

A large image can be longer than the sliding window, so the window is first made shorter than the test images. A model
that matches only with a long window is limited to images that fit in its real window.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from launcher.data.examples import NO_TARGET
from launcher.data.images.expanding import Placement
from launcher.data.images.processor import Processor
from launcher.errors import Refusal, first_line
from launcher.kernels.attention.backends.tiled import TiledKernel
from launcher.kernels.attention.interface import IMPLEMENTATION, WINDOW_ATTRIBUTE, attention_forward
from launcher.model.forward.micro_batch import MicroBatchMaker
from launcher.model.forward.wrapping import Forward, wrap_forward
from launcher.model.probing.probe_model import DOCUMENT, ProbeModel, agree
from launcher.model.skeleton import hidden_of
from launcher.model.towers import is_within
from launcher.model.traits import ImageTraits, Traits, TwoWay
from launcher.model.vision.placing import ImageDocument, ImagePlacer, replaying
from launcher.model.vision.recording import Features, decoder_arguments, image_token_places, record
from launcher.parallel.context_group import ContextGroup
from launcher.utils.threads import on_one_thread

# The widths and heights of the two test images. They are not square, so that the probe fails if the position ids of an
# image's rows and columns are swapped.
_SIZES = ((168, 56), (56, 224))
# The text of the test document. Each {} is replaced by an image.
_TEXT = "a {} b c {} d e"
# A sliding attention window, in tokens, that is smaller than the number of tokens of either test image.
_SHORT_WINDOW = 5
# The name under which `_without_mixing` is registered as an attention implementation.
_NO_MIXING = "shardfit_no_mixing"


class _Inexact(Exception):
    """Raised with the reason why recording and replaying an image would not give the stock model's result."""


def find_image_traits(
    config: PreTrainedConfig, trust_remote_code: bool, traits: Traits, processor: Processor
) -> ImageTraits:
    """Probe how a model takes images. Refuse the model unless recording and replaying gives the stock result."""
    AttentionInterface.register(IMPLEMENTATION, attention_forward)
    AttentionInterface.register(_NO_MIXING, _without_mixing)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), on_one_thread():
        try:
            return _probe(config, trust_remote_code, traits, processor)
        except Exception as error:
            reason = str(error) if isinstance(error, _Inexact) else f"a trial run failed: {first_line(error)}"
            raise Refusal(
                "unsupported",
                f"{config.model_type} cannot be trained on images, because {reason.removesuffix('.')}. "
                "Train it on text alone, or name another model.",
            ) from error


def _probe(config: PreTrainedConfig, trust_remote_code: bool, traits: Traits, processor: Processor) -> ImageTraits:
    random = np.random.RandomState(0)
    images = [Image.fromarray(random.randint(0, 256, (height, width, 3), np.uint8)) for width, height in _SIZES]
    whole = processor.model_inputs(images, _TEXT.format(processor.placeholder, processor.placeholder))
    ids = whole["input_ids"][0].numpy()
    _check_tokens(ids, processor)
    alone = [processor.model_inputs([image], processor.placeholder) for image in images]

    def with_window(window: int | None) -> ImageTraits | None:
        return _matching_traits(*_with_window(config, traits, window), trust_remote_code, processor, whole, alone)

    window = _window_of(config, traits)
    if found := with_window(window and _SHORT_WINDOW):
        return found
    if window and (found := with_window(len(ids))):
        return replace(found, most_image_tokens=window)
    raise _Inexact("its images reach the language model in a way that shardfit does not reproduce")


def _matching_traits(
    config: PreTrainedConfig,
    traits: Traits,
    trust_remote_code: bool,
    processor: Processor,
    whole: dict[str, Tensor],
    alone: list[dict[str, Tensor]],
) -> ImageTraits | None:
    """Return the `ImageTraits` with which shardfit reproduces the stock model's hidden states, or None if none do.

    `whole` is the processor's output for the test document, and `alone` has its output for each image by itself.
    """
    ids = whole["input_ids"][0].numpy()
    stock = _probe_model(config, trust_remote_code, traits, "eager")
    with _watching_layers(stock) as altered_after:
        expected = stock.hidden(ids.tolist(), **{name: value for name, value in whole.items() if name != "input_ids"})

    ours = stock if traits.cannot_pack else _probe_model(config, trust_remote_code, traits, IMPLEMENTATION)
    features = {str(number): _recorded(ours, inputs, processor, traits) for number, inputs in enumerate(alone)}
    with ours.weightless:
        arguments = decoder_arguments(ours.model, alone[0])
    has_extras = bool(features["0"].extras)
    found = ImageTraits(
        image_token_id=processor.image_token_id,
        mask_arguments=tuple(name for name, value in arguments.items() if _is_token_mask(name, value)),
        vectors_per_token=1 + sum(map(len, features["0"].extras.values())),
        # Some decoders take extra image vectors besides the embeddings. Qwen3-VL adds them between layers. If no such
        # addition was seen, assume that any layer, up to the last, may use them.
        last_layer_with_images=max(altered_after, default=len(stock.layers) - 1) + 1 if has_extras else 0,
    )
    document = ImageDocument(ids, _placements(ids, processor))
    for two_way in get_args(TwoWay)[: 1 if traits.cannot_pack else None]:
        candidate = replace(found, two_way=two_way)
        if agree(_replayed(ours, traits, candidate, document, features), expected):
            return candidate
    return None


def _check_tokens(ids: np.ndarray, processor: Processor) -> None:
    """Check that shardfit tokenizes the test document into `ids`, the token ids that the processor gave for it.

    Unlike the processor, shardfit expands each image's placeholder into tokens without seeing the rest of the example.
    """
    text = _TEXT.format(*(processor.expansion(*size).text for size in _SIZES))
    if processor.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"] != ids.tolist():
        raise _Inexact("the tokens that its processor writes for an image depend on the rest of the example")


def _window_of(config: PreTrainedConfig, traits: Traits) -> int | None:
    """Return the config's `sliding_window`, if shardfit's attention applies that window and no other."""
    window = getattr(config.get_text_config(), "sliding_window", None)
    return window if {site.window for site in traits.attention.values()} - {None} == {window} else None


def _with_window(config: PreTrainedConfig, traits: Traits, window: int | None) -> tuple[PreTrainedConfig, Traits]:
    """Return copies of `config` and `traits` with a sliding window of `window` tokens, or the originals for None."""
    if window is None:
        return config, traits
    config = copy.deepcopy(config)
    config.get_text_config().sliding_window = window
    attention = {name: replace(site, window=site.window and window) for name, site in traits.attention.items()}
    return config, replace(traits, attention=attention)


def _probe_model(config: PreTrainedConfig, trust_remote_code: bool, traits: Traits, attention: str) -> ProbeModel:
    """Build a model with fake weights for the probe.

    To save time, its vision encoder runs only its first block, and each patch there attends only to itself.
    """
    probe = ProbeModel(config, trust_remote_code, attention)
    if not traits.cannot_run_apart:
        probe.skip_repeated_layers(traits.flow)
    for name, site in traits.attention.items():
        setattr(probe.model.get_submodule(name), WINDOW_ATTRIBUTE, site.window)
    if traits.vision.blocks:
        first, *others = probe.model.get_submodule(traits.vision.blocks).children()
        outputs: list[Any] = []

        def remembered(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            outputs[:] = [forward(*args, **kwargs)]
            return outputs[0]

        wrap_forward(first, remembered)
        for block in others:
            wrap_forward(block, lambda *args, **kwargs: outputs[0])
        encoder = probe.model.get_encoder(modality="image")
        if encoder.is_backend_compatible():
            encoder.set_attn_implementation(_NO_MIXING)
    return probe


def _without_mixing(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    """An attention function in which each token attends only to itself. value: [batch, heads, tokens, head_dim]."""
    return value.repeat_interleave(query.shape[1] // value.shape[1], dim=1).transpose(1, 2).contiguous(), None


@contextmanager
def _watching_layers(probe: ProbeModel) -> Iterator[list[int]]:
    """Yield a list that collects the indices of the decoder layers whose output is not the next layer's input.

    For example, Qwen3-VL adds image vectors to the output of its first three layers.
    """
    altered_after: list[int] = []
    outputs: list[Tensor] = []

    def entering(layer: nn.Module, args: Any) -> None:
        if outputs and not torch.equal(args[0], outputs[-1]):
            altered_after.append(len(outputs) - 1)

    def leaving(layer: nn.Module, args: Any, output: Any) -> None:
        outputs.append(hidden_of(output).clone())

    with ExitStack() as hooks:
        for layer in probe.layers:
            hooks.enter_context(layer.register_forward_pre_hook(entering))
            hooks.enter_context(layer.register_forward_hook(leaving))
        yield altered_after


def _recorded(probe: ProbeModel, inputs: dict[str, Tensor], processor: Processor, traits: Traits) -> Features:
    places = image_token_places(inputs, processor.image_token_id)
    with _only_weights_of(traits.vision.towers, probe.model), probe.weightless:
        features = record(probe.model, inputs, places)
    if not len(places) or not features.embeddings.isfinite().all():
        raise _Inexact("it does not replace its image tokens' embeddings with the vision tower's output")
    return features


@contextmanager
def _only_weights_of(towers: tuple[str, ...], model: nn.Module) -> Iterator[None]:
    """Temporarily zero every weight of `model` outside the modules `towers`, as `VisionTower` does in training.

    A model then fails the probe if its images pass through a module that also runs on text, as Gemma 3n's do.
    """
    others = [(weight, weight.data) for name, weight in model.named_parameters() if not is_within(name, towers)]
    for weight, value in others:
        weight.data = value.new_zeros(()).expand(value.shape)
    try:
        yield
    finally:
        for weight, value in others:
            weight.data = value


def _is_token_mask(name: str, value: Any) -> bool:
    return name != "attention_mask" and isinstance(value, Tensor) and value.dtype == torch.bool and value.ndim == 2


def _placements(ids: np.ndarray, processor: Processor) -> list[Placement]:
    """Locate the test images in the token ids.

    A `Placement` normally identifies its image by the hash of the image's file. Here it has the image's index instead,
    "0" or "1".
    """
    places = np.flatnonzero(ids == processor.image_token_id).tolist()
    expansions = [processor.expansion(*size) for size in _SIZES]
    placements = []
    for number, (size, expansion) in enumerate(zip(_SIZES, expansions, strict=True)):
        own, places = places[: expansion.image_tokens], places[expansion.image_tokens :]
        placements.append(Placement(str(number), own[0], own[-1] + 1, len(own), *size, expansion.grid))
    return placements


def _replayed(
    probe: ProbeModel, traits: Traits, image_traits: ImageTraits, document: ImageDocument, features: dict[str, Features]
) -> Tensor:
    """Run a document with images through the model as training would, and return its final hidden states.

    The images' vectors are not computed again, but taken from `features`. If the model supports packing, the document
    is packed after a text-only document.
    """
    documents = [document] if traits.cannot_pack else [ImageDocument(np.array(DOCUMENT), []), document]
    maker = MicroBatchMaker(
        group=ContextGroup(),
        kernel=TiledKernel(256) if traits.attention else None,
        device=torch.device("cpu"),
        packs=not traits.cannot_pack,
        placer=ImagePlacer(probe.model, image_traits),
    )
    contents = [np.stack([one.ids, np.full_like(one.ids, NO_TARGET)], axis=1) for one in documents]
    batch = maker.of_contents(contents, [one.images for one in documents])
    assert batch.images
    images = batch.images
    with replaying(probe.model, image_traits, images, lambda: images.joined(features)):
        hidden = probe.hidden(batch.input_ids.tolist(), token_mixer=batch.token_mixer, **batch.model_inputs(traits))
    return hidden[-len(document.ids) :]
