"""Generating replies on all ranks of a training job, between two steps.

Each call is a *round*. Every rank builds a stock copy of the model, fills it with the engine's current weights, and
decodes its share of the prompts. The copy uses the engine's own tensors where the rank holds them whole. The layers
that the plan has no room for are streamed (`streaming.py`). The copy and its cache are freed before the round returns,
and nothing of the training state is written to.
"""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from launcher.engines.base import Engine, load_buffers
from launcher.errors import RunFailed, ShardfitError
from launcher.hardware.devices import DTYPES
from launcher.hardware.meters import release_tensors
from launcher.kernels.recurrent.interface import recurrent_sources, without_fla
from launcher.kernels.recurrent.operations import FLA
from launcher.model.skeleton import parameter_aliases, replace_parameter
from launcher.model.spec import ModelSpec
from launcher.model.stock_copy import build_stock_copy, streamable_parameters
from launcher.model.towers import is_within
from launcher.parallel.collectives import gather_from_ranks
from launcher.parallel.sampling_plan import streamed_layers
from launcher.results.exporting.serving import Serving
from launcher.results.generation.decoder import Decoder
from launcher.results.generation.decoding import Decoding, EncodedPrompt, Reply
from launcher.training.sampling.dealing import deal_prompts
from launcher.training.sampling.streaming import AnotherRankFailed, LayerStream
from launcher.utils.terminal import Counting


class RankSampler:
    """Generates replies with the weights that `engine` holds, within the memory of the engine's `plan.sampling`.

    `tower_weights` has the vision tower's parameters by name, if this rank has loaded them. `settings` replaces the
    model's generation config, as in `Decoder`.
    """

    def __init__(
        self,
        engine: Engine,
        spec: ModelSpec,
        serving: Serving,
        tower_weights: Mapping[str, Tensor],
        settings: dict[str, Any] | None = None,
    ) -> None:
        assert engine.setup.plan.sampling
        self._engine = engine
        self._spec = spec
        self._serving = serving
        self._settings = settings
        self._tower_weights = tower_weights
        self._setup = engine.setup
        self._plan = engine.setup.plan.sampling

    def replies(self, prompts: Sequence[EncodedPrompt], decoding: Decoding) -> list[Reply]:
        """Return a reply to each prompt, in order. Every rank must call this with the same arguments.

        If a rank cannot finish its replies, for example because an image is unreadable, all ranks raise its error.
        """
        hand = deal_prompts(prompts, dist.get_world_size())[dist.get_rank()]
        has_images = any(prompt.images for prompt in prompts)
        self._engine.free_buffers()
        release_tensors(self._setup.device)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            outcome = self._decode({index: prompts[index] for index in hand}, decoding, has_images)
        release_tensors(self._setup.device)

        replies: dict[int, Reply] = {}
        for of_rank in gather_from_ranks(outcome):
            if isinstance(of_rank, ShardfitError):
                raise of_rank
            replies |= of_rank
        return [replies[index] for index in range(len(prompts))]

    def _decode(
        self, hand: dict[int, EncodedPrompt], decoding: Decoding, has_images: bool
    ) -> dict[int, Reply] | ShardfitError:
        """Reply to this rank's prompts. Return the replies by the prompts' indices, or the error that stopped them."""
        model = build_stock_copy(self._spec, DTYPES[self._setup.plan.precision], has_images)
        stream = self._fill(model)
        versions = {parameter: parameter._version for parameter in model.parameters()}
        for layer in model.get_submodule(self._spec.traits.layers_name):
            layer.register_forward_pre_hook(lambda *_: self._setup.activity.beat())

        indices = list(hand)
        replies = {}
        try:
            decoder = Decoder(model, self._spec.traits, self._serving, self._plan.cache_bytes, self._settings)
            with (
                suppress(AnotherRankFailed),
                self._with_checked_scans(model),
                Counting("Replies of the first rank", len(hand)) as progress,
            ):
                for number, reply in decoder.replies(list(hand.values()), decoding):
                    replies[indices[number]] = reply
                    progress.add(1)
            if any(parameter._version != version for parameter, version in versions.items()):
                raise RunFailed(
                    "this model changes its weights in place when it generates, which would change the run. Use "
                    "train.metrics=[], and score the checkpoints with `shardfit evaluate`."
                )
        except ShardfitError as error:
            stream.finish(has_failed=True)
            return error.with_traceback(None)  # The traceback would keep the copy and its cache in memory.
        stream.finish(has_failed=False)
        return replies

    def _fill(self, model: PreTrainedModel) -> LayerStream:
        """Give `model` its buffers and its resident parameters, and return the stream that serves the other layers."""
        traits = self._spec.traits
        layers = model.get_submodule(traits.layers_name)
        streamable = streamable_parameters(model, traits)
        indices = streamed_layers(self._plan.layers, self._plan.resident_layers)
        streamed = {layers[index]: streamable[index] for index in indices}

        streamed_names = set(itertools.chain.from_iterable(streamed.values()))
        aliases = parameter_aliases(model)
        # Gathering a parameter may briefly take a second copy of it. The embedding and the head are the largest, so
        # they are gathered first, while the layers take no memory yet.
        for name in sorted(aliases, key=lambda name: is_within(name, [traits.layers_name])):
            if name not in streamed_names:
                whole = self._whole(name, model.get_parameter(name).dtype)
                replace_parameter(model, aliases[name], whole, trainable=False)
        buffers = dict(model.named_buffers(remove_duplicate=False))
        load_buffers(model, buffers, self._setup.initial, self._setup.device)
        return LayerStream(model, streamed, self._whole, self._setup.device)

    def _whole(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return a parameter's current value, unsharded. For a parameter outside the towers, this is a collective."""
        self._setup.activity.beat()
        if not is_within(name, self._spec.traits.towers):
            return self._engine.all_gather_parameter(name, dtype)
        if name in self._tower_weights:
            return self._tower_weights[name].detach().to(dtype)
        # A later pipeline stage does not load a frozen tower.
        return self._setup.initial.parameter(name).to(self._setup.device, dtype, copy=True)

    def _with_checked_scans(self, model: PreTrainedModel) -> AbstractContextManager[None]:
        """Keep transformers from using flash-linear-attention, unless its kernels passed the job's start-up checks."""
        uses_fla = any(kernel.name == FLA.title for kernel in self._setup.plan.kernels)
        return without_fla([] if uses_fla else recurrent_sources(model))
