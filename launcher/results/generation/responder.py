"""Loading a trained model for generation.

The same loaded model also generates the base model's replies: its trainable parameters are temporarily given their
values from before training.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase, TextStreamer

from launcher.engines.base import load_buffers, load_parameter
from launcher.errors import BadInput, RunFailed, first_line
from launcher.hardware.devices import Device, Hardware, choose_precision
from launcher.hardware.meters import is_out_of_memory
from launcher.kernels.eager import without_hidden_compiles
from launcher.kernels.recurrent.interface import recurrent_sources, without_fla
from launcher.kernels.recurrent.operations import FLA
from launcher.kernels.triton_check import TRITON_NEEDS, triton_problem
from launcher.model.builder import build_model
from launcher.model.skeleton import parameter_aliases, replace_parameter
from launcher.model.spec import ModelSpec
from launcher.model.towers import empty_towers, is_within
from launcher.model.weights.initial import InitialValues
from launcher.results.exporting.serving import Serving
from launcher.results.generation.placement import as_current, place_layers, run_on
from launcher.results.trained_model import TrainedModel
from launcher.runs.checkpoints.state import values_of

log = logging.getLogger(__name__)

# The sampling keys of a model's generation_config.json. They are ignored, because the user's `Decoding` options decide
# how to sample.
_OF_SAMPLING = ("do_sample", "temperature", "top_p", "top_k", "min_p", "typical_p")
# Other keys of generation_config.json that are ignored. `max_length` would conflict with `max_new_tokens`, and
# `cache_implementation` would make transformers compile the model.
_NOT_KEPT = ("max_length", "cache_implementation", "transformers_version")


@dataclass(frozen=True)
class Decoding:
    """The options for generating a reply. Decoding is greedy if `temperature` is 0, and otherwise samples."""

    max_new_tokens: int = 256
    temperature: float = 0
    top_p: float = 1
    seed: int = 0

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1 or not 0 <= self.temperature < math.inf or not 0 < self.top_p <= 1:
            raise BadInput("--max-new-tokens should be 1 or more, --temperature 0 or more, and --top-p within (0, 1].")
        if self.top_p < 1 and not self.temperature:
            raise BadInput("--top-p is for sampling. Add --temperature 1, or another above 0.")


@dataclass(frozen=True)
class Reply:
    text: str
    tokens: list[int]
    # Whether generation hit the token limit before it produced a stop token.
    is_cut: bool


class Responder:
    """Loads a trained model and generates replies with it.

    `tokens` is the maximum number of tokens in a prompt plus its reply. Device memory is reserved for a sequence of
    that length. The vision tower is loaded, on the first device, only if `has_images`.
    """

    def __init__(self, trained: TrainedModel, hardware: Hardware, tokens: int, has_images: bool = False) -> None:
        self._source = trained
        spec = trained.spec.with_vision() if has_images else trained.spec
        self._spec = spec
        has_only_fp16 = trained.dtype == torch.bfloat16 and choose_precision("auto", hardware) == "fp16"
        if has_only_fp16:
            log.warning("the run was trained in bf16, which these cards lack, so it answers in fp16.")
        dtype = torch.float16 if has_only_fp16 else trained.dtype
        self._dtype = dtype
        model = build_model(spec, dtype, dtype, stock_attention=True).eval()
        self._model = model
        # The weight files are checked against this model, which has every parameter that was trained.
        self._whole_model = model
        if not has_images and spec.loaded_towers:
            self._whole_model = build_model(spec, dtype, dtype, stock_attention=True)
            empty_towers(model, spec.loaded_towers)
        for name, parameter in model.named_parameters():
            if ".default." in name:  # Keep the adapter's parameters in fp32, as PEFT does.
                replace_parameter(model, [name], parameter.detach().float(), trainable=True)
        placed = place_layers(model, spec.traits, hardware, dtype, tokens)
        device_count = len(set(placed))
        if device_count > 1:
            log.info("The layers are spread over %d %ss.", device_count, hardware.noun)
        self._devices = [device.torch_device() for device in placed]
        files = spec.source.weight_files()
        self._trained = values_of(spec, self._whole_model, files, trained.checkpoint, 0, self._devices[0])
        self._serving = Serving.of(spec, trained.recipe.data, trained.record.has_conversations)
        self._saved_settings = self._serving.generation_settings()
        self._is_base = False
        self._plain_sources = _sources_without_fla(model, spec, hardware, dtype, placed[0])
        with _explaining_out_of_memory("loading the model"):
            self._load()
        layers = model.get_submodule(spec.traits.layers_name)
        for layer, device, torch_device in zip(layers, placed, self._devices, strict=True):
            if device is not placed[0]:
                run_on(layer, torch_device, home=self._devices[0])

    def reply(
        self,
        prompt: list[int],
        decoding: Decoding,
        of_base: bool = False,
        show: Callable[[str], None] | None = None,
        image_inputs: Mapping[str, torch.Tensor] | None = None,
    ) -> Reply:
        """Generate a reply to a prompt's token ids. If `of_base` is true, use the weights from before training.

        `show`, if given, is called with each new piece of the reply's text as it is generated. `image_inputs` has the
        processor's outputs for the prompt's images, such as `pixel_values`.
        """
        self._use(of_base)
        limit = self._spec.traits.position_limit
        max_new_tokens = min(decoding.max_new_tokens, limit - len(prompt)) if limit else decoding.max_new_tokens
        if max_new_tokens < 1:
            raise BadInput(f"a prompt has {len(prompt):,} tokens, and this model's positions end at {limit:,}.")
        self._model.generation_config = self._generation_config(decoding, max_new_tokens)
        tokenizer = self._serving.tokenizer
        ids = torch.tensor([prompt], device=self._devices[0])  # Shape: [1, number of prompt tokens]
        streamer = _Streamer(tokenizer, show) if show else None
        with (
            _explaining_out_of_memory(f"a prompt of {len(prompt):,} tokens"),
            as_current(ids.device),
            without_hidden_compiles(),
            without_fla(self._plain_sources),
            torch.random.fork_rng(devices=[]),
        ):
            torch.manual_seed(decoding.seed)
            inputs = {
                name: value.to(ids.device, self._dtype if value.is_floating_point() else None)
                for name, value in (image_inputs or {}).items()
            }
            output = self._model.generate(
                input_ids=ids, attention_mask=torch.ones_like(ids), streamer=streamer, **inputs
            )
        tokens = output[0, len(prompt) :].tolist()
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        return Reply(text, tokens, is_cut=tokens[-1] not in self._serving.stops)

    def _generation_config(self, decoding: Decoding, max_new_tokens: int) -> GenerationConfig:
        settings = {
            name: value for name, value in self._saved_settings.items() if name not in (*_OF_SAMPLING, *_NOT_KEPT)
        }
        if decoding.temperature:
            settings |= {
                "do_sample": True,
                "temperature": float(decoding.temperature),
                "top_p": decoding.top_p,
                "top_k": 0,
            }
        # A single sequence is never padded, but transformers still wants a padding token.
        padding = next(iter(self._serving.stops), 0)
        return GenerationConfig(
            **settings | {"max_new_tokens": max_new_tokens, "num_beams": 1, "pad_token_id": padding}
        )

    def _device_of(self, name: str) -> torch.device:
        return self._devices[self._spec.traits.layer_of(name)]

    def _load(self) -> None:
        model = self._model
        for name, aliases in parameter_aliases(model).items():
            load_parameter(model, name, aliases, self._trained, self._device_of(name))
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            load_buffers(model, {name: buffer}, self._trained, self._device_of(name))

    @cached_property
    def _base(self) -> InitialValues:
        start = self._source.start.with_vision() if self._spec.has_vision else self._source.start
        seed = self._source.recipe.train.seed
        return InitialValues(start, self._whole_model, start.source.weight_files(), seed, self._devices[0])

    @torch.no_grad()
    def _use(self, base: bool) -> None:
        """Set the trainable parameters to their values from before training if `base`, or else to the trained ones."""
        if base == self._is_base:
            return
        values = self._base if base else self._trained
        self._is_base = base
        for name, parameter in self._model.named_parameters():
            # Also copy the frozen parameters of the vision and audio towers. These can differ between the base model
            # and the trained one, for example in an export that has an adapter merged into it.
            if parameter.requires_grad or is_within(name, self._spec.traits.towers):
                parameter.copy_(values.parameter(name))


def _sources_without_fla(
    model: torch.nn.Module, spec: ModelSpec, hardware: Hardware, dtype: torch.dtype, device: Device
) -> list[ModuleType]:
    """List the Python modules of transformers in which to disable the fla (flash-linear-attention) package.

    transformers runs linear attention with fla whenever fla is installed, even where its Triton kernels cannot run.
    With fla disabled, transformers falls back to plain PyTorch. The list is empty if the kernels can run here.
    """
    if not any(site.operation.package is FLA for site in spec.traits.recurrent_sites):
        return []
    if hardware.is_ampere_or_later and dtype != torch.float32:
        with as_current(device.torch_device()):
            problem = triton_problem(device, dtype)
        if not problem:
            return []
        log.warning("%s\n  The scans run in plain PyTorch, which is slower. %s", problem, TRITON_NEEDS)
    return recurrent_sources(model)


@contextmanager
def _explaining_out_of_memory(what: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "A lower --memory-limit spreads the layers over more cards, and --cpu-ranks 1 uses none."
        raise RunFailed(f"{what} ran out of memory: {first_line(error)[:200]}\n  {advice}") from None


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text)
