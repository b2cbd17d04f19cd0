"""Loading a trained model for generation.

The same loaded model also generates the base model's replies: its trainable parameters are temporarily given their
values from before training.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import ModuleType

import torch
from transformers import PreTrainedTokenizerBase, TextStreamer

from launcher.engines.base import load_buffers, load_parameter
from launcher.errors import RunFailed, first_line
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
from launcher.results.generation.decoder import Decoder
from launcher.results.generation.decoding import Decoding, EncodedPrompt, Reply
from launcher.results.generation.placement import as_current, place_layers, run_on
from launcher.results.trained_model import TrainedModel
from launcher.runs.checkpoints.state import values_of

log = logging.getLogger(__name__)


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
        self._is_base = False
        self._plain_sources = _sources_without_fla(model, spec, hardware, dtype, placed[0])
        with _explaining_out_of_memory("loading the model"):
            self._load()
        layers = model.get_submodule(spec.traits.layers_name)
        for layer, device, torch_device in zip(layers, placed, self._devices, strict=True):
            if device is not placed[0]:
                run_on(layer, torch_device, home=self._devices[0])

        serving = Serving.of(spec, trained.recipe.data, trained.record.has_conversations)
        self._tokenizer = serving.tokenizer
        self._decoder = Decoder(model, spec.traits, serving, 0)

    def reply(
        self,
        prompt: EncodedPrompt,
        decoding: Decoding,
        of_base: bool = False,
        show: Callable[[str], None] | None = None,
    ) -> Reply:
        self._use(of_base)
        streamer = _Streamer(self._tokenizer, show or (lambda _: None))
        with (
            _explaining_out_of_memory(f"a prompt of {len(prompt.ids):,} tokens"),
            as_current(self._devices[0]),
            without_hidden_compiles(),
            without_fla(self._plain_sources),
        ):
            ((_, reply),) = self._decoder.replies(
                [prompt], decoding, lambda _, token: streamer.put(torch.tensor([token]))
            )
        streamer.end()
        return reply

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
        super().__init__(tokenizer, skip_special_tokens=True)
        self._show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text)
