"""Loading a trained model for generation.

The same loaded model also generates the base model's replies: its trainable parameters are temporarily given their
values from before training.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from types import ModuleType

import torch
from transformers import PreTrainedTokenizerBase, TextStreamer

from launcher.engines.base import load_buffers, load_parameter
from launcher.errors import RunFailed, first_line
from launcher.hardware.devices import DTYPES, Device, Hardware, choose_precision
from launcher.hardware.heap import release_freed_memory
from launcher.hardware.meters import is_out_of_memory
from launcher.kernels.eager import without_hidden_compiles
from launcher.kernels.recurrent.interface import recurrent_sources, without_fla
from launcher.kernels.recurrent.operations import FLA
from launcher.kernels.triton_check import TRITON_NEEDS, triton_problem
from launcher.model.builder import build_model
from launcher.model.skeleton import parameter_aliases
from launcher.model.spec import ModelSpec
from launcher.model.stock_copy import build_for_answering
from launcher.model.towers import is_within
from launcher.model.weights.initial import InitialValues
from launcher.results.exporting.serving import Serving
from launcher.results.generation.decoder import Decoder, OnToken
from launcher.results.generation.decoding import Decoding, EncodedPrompt, Reply
from launcher.results.generation.placement import Copy, as_current, run_on
from launcher.results.trained_model import TrainedModel
from launcher.runs.checkpoints.state import values_of

log = logging.getLogger(__name__)

# Prompts are sorted by length within runs of this many batches. Longer runs need less padding, but hold back the
# replies that are written in order.
_SORTED_BATCHES = 2


def answering_dtype(trained: TrainedModel, hardware: Hardware) -> torch.dtype:
    """Return the dtype that the model was trained in, or else stored in, unless the user overrides the precision."""
    if trained.recipe.is_overridden("train.precision"):
        return DTYPES[choose_precision(trained.recipe.train.precision, hardware)]
    if not hardware.on_gpus and not trained.record.precision:
        return torch.float32  # On most CPUs, matmuls in 16 bits are many times slower.
    if trained.dtype == torch.bfloat16 and choose_precision("auto", hardware) == "fp16":
        log.warning("the model is in bf16, which these cards lack, so it answers in fp16.")
        return torch.float16
    return trained.dtype


class Responder:
    """Loads one copy of a trained model, and generates replies with it.

    The vision tower is loaded, on the first device, only if `has_images`. `beat` is called for each weight that is
    loaded and each forward pass, to show a watchdog that the work goes on.
    """

    def __init__(
        self,
        trained: TrainedModel,
        hardware: Hardware,
        copy: Copy,
        dtype: torch.dtype,
        has_images: bool,
        beat: Callable[[], None] = lambda: None,
    ) -> None:
        self._source = trained
        self._beat = beat
        self._rows = copy.rows
        spec = trained.spec.with_vision() if has_images else trained.spec
        self._spec = spec
        model = build_for_answering(spec, dtype)
        self._model = model
        # The weight files are checked against this model, which has every parameter that was trained.
        self._whole_model = model
        if not has_images and spec.loaded_towers:
            self._whole_model = build_model(spec, dtype, dtype, stock_attention=True)

        home = copy.layer_devices[0]
        self._devices = [device.torch_device() for device in copy.layer_devices]
        files = spec.source.weight_files()
        self._trained = values_of(spec, self._whole_model, files, trained.checkpoint, 0, self._devices[0])
        self._is_base = False
        self._plain_sources = _sources_without_fla(model, spec, hardware, dtype, home)
        with _explaining_out_of_memory("loading the model"):
            self._load()
        layers = model.get_submodule(spec.traits.layers_name)
        for layer, device in zip(layers, copy.layer_devices, strict=True):
            if device != home:
                run_on(layer, device.torch_device(), home=self._devices[0])
        if not hardware.on_gpus and 8 * copy.cache_bytes < home.memory_bytes:
            release_freed_memory(False)  # Otherwise every large tensor of every step is paged in afresh.
        model.register_forward_hook(lambda *_: beat())

        self._serving = Serving.of(spec, trained.recipe.data, trained.record.has_conversations)
        self._decoder = Decoder(model, spec.traits, self._serving, copy.cache_bytes)

    def answer(
        self,
        prompts: Sequence[EncodedPrompt],
        decoding: Decoding,
        of_base: bool,
        deliver: Callable[[int, Reply], None],
        on_token: OnToken | None = None,
    ) -> None:
        """Generate a reply to each prompt. If `of_base` is true, use the weights from before training.

        `deliver` is called with each prompt's index and its reply. Replies end only roughly in order.
        """
        self._use(of_base)
        longest = max(len(prompt.ids) for prompt in prompts)
        with (
            _explaining_out_of_memory(f"answering prompts of up to {longest:,} tokens"),
            as_current(self._devices[0]),
            without_hidden_compiles(),
            without_fla(self._plain_sources),
        ):
            for index, reply in self._decoder.replies(prompts, decoding, on_token, _SORTED_BATCHES * self._rows):
                deliver(index, reply)

    def streamed(
        self, prompt: EncodedPrompt, decoding: Decoding, of_base: bool, show: Callable[[str], None] | None = None
    ) -> Reply:
        """Generate one reply, and call `show` with each new piece of its text."""
        streamer = _Streamer(self._serving.tokenizer, show or (lambda _: None))
        replies: dict[int, Reply] = {}
        self.answer([prompt], decoding, of_base, replies.__setitem__, lambda _, new: streamer.put(torch.tensor([new])))
        streamer.end()
        return replies[0]

    def _device_of(self, name: str) -> torch.device:
        return self._devices[self._spec.traits.layer_of(name)]

    def _load(self) -> None:
        model = self._model
        for name, aliases in parameter_aliases(model).items():
            load_parameter(model, name, aliases, self._trained, self._device_of(name))
            self._beat()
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
                self._beat()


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
        advice = "A lower --memory-limit makes the batches smaller, and --cpu-ranks 1 uses none."
        raise RunFailed(f"{what} ran out of memory: {first_line(error)[:200]}\n  {advice}") from None


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: PreTrainedTokenizerBase, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self._show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text)
