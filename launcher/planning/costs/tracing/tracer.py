"""Tracing the real training model on fake tensors, to learn what one micro-batch allocates and computes.

The tracer runs the same model code as a rank does, forward and backward, but on tensors that have shapes and no data.
To be quick, it runs only one layer of each kind and skips the others, and it uses only about a thousand tokens. Fused
kernels, collectives and the data are replaced by stand-ins that allocate what the real ones would.

Hooks cut the run into segments: what precedes the layers, each layer, and what follows them, each forward and backward.
For every segment, the `MemoryRecorder` notes each allocation and release in a form that scales to any number of tokens.
So one trace serves every micro-batch size and sequence length, and a deep model is predicted by repeating segments.
Only what changes the tensors themselves, which a `TraceVariant` lists, needs another trace.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from launcher.kernels import CROSS_ENTROPY
from launcher.kernels.attention.interface import KERNEL_ATTRIBUTE, WINDOW_ATTRIBUTE
from launcher.kernels.grouped import LoopedMatmul
from launcher.kernels.recurrent.interface import Recurrent
from launcher.kernels.recurrent.operations import RecurrentSite, Scan
from launcher.kernels.recurrent.stream import TokenStream
from launcher.model.builder import wrap_layers
from launcher.model.experts.sites import Experts, experts_in, own_parameters
from launcher.model.forward.micro_batch import MicroBatch, MicroBatchMaker, Replies
from launcher.model.forward.training_model import TrainingModel
from launcher.model.forward.wrapping import Forward, replace_forward, restoring_forwards, wrap_forward
from launcher.model.memory.base import Layers, MemoryOptimization
from launcher.model.memory.tiling import tokenwise_modules
from launcher.model.skeleton import hidden_of, parameter_aliases, replace_parameter
from launcher.objectives.base import Objective, TargetLogProbs
from launcher.objectives.cross_entropy import chunked_loss
from launcher.objectives.head import padded_vocabulary
from launcher.parallel.plans import KernelChoice, attention_kernel_of, fused_operations
from launcher.planning.costs.tracing.fake_tensors import FakeExecution, fake_like
from launcher.planning.costs.tracing.footprints import LoopFootprint
from launcher.planning.costs.tracing.recorder import MemoryRecorder, TraceSegment
from launcher.planning.costs.tracing.scans import RecurrenceFootprint, scan_passes
from launcher.planning.costs.tracing.stand_ins import (
    FakeCorpus,
    FakeExpertGroup,
    FakeGroup,
    KernelFootprint,
    OneRunOfExperts,
)

_CPU = torch.device("cpu")
# The traced number of tokens is a multiple of the first of these primes that divides none of the model's dimensions.
_PRIMES = (11, 13, 17, 19, 23, 29, 31, 41, 47, 53, 59, 61)
# A layer that runs more operations than this is taken to loop over its tokens in Python.
_MOST_OPERATIONS_PER_LAYER = 4000
# The part of the model before the decoder layers, such as the embedding.
BEFORE = "before"
# The part after the decoder layers: the final norm, the head and the loss.
AFTER = "after"


@dataclass(frozen=True)
class TraceVariant:
    """Everything that changes a micro-batch's tensors, other than its number of tokens."""

    # Whether the engine hands layers their trainable weights in the compute dtype, so that autocast need not cast them.
    gathers_cast: bool
    optimizations: tuple[MemoryOptimization, ...]
    # The context-parallel size for attention.
    ranks: int
    uses_ulysses: bool
    # How many sliding windows a document spans. With more than one, attention is merged from several blocks.
    windows: int
    # The context-parallel size for a hybrid model's scans.
    scan_ranks: int = 1
    expert_parallel_size: int = 1


# A trace's segments, keyed by (BEFORE, AFTER or a layer's index; whether it is the backward pass).
Trace = dict[tuple[int | str, bool], TraceSegment]


class _LoopsOverTokens(Exception):
    """Ends a trace of a model that loops over its tokens, so that it can be traced again on only a few."""


class Tracer:
    """Traces a meta-device `model`, which it modifies. `kinds` has, for each layer, the index of the layer to trace."""

    # The recorder for the trace that is running.
    _recorder: MemoryRecorder

    def __init__(
        self,
        model: TrainingModel,
        objective: Objective,
        kernels: tuple[KernelChoice, ...],
        kinds: list[int],
        on_gpus: bool,
        is_forward_only: bool = False,
    ) -> None:
        traits = model.traits
        self._training_model = model
        self._objective = objective
        self._traits = traits
        self._fused = fused_operations(kernels)
        self._on_gpus = on_gpus
        self._is_forward_only = is_forward_only
        self._traced_layers = sorted(set(kinds))
        self._meta_parameters = dict(model.model.named_parameters())
        self._aliases = parameter_aliases(model.model)
        self._experts = experts_in(model)
        self._by_expert = own_parameters(model)
        dimensions = {size for parameter in self._meta_parameters.values() for size in parameter.shape}
        dimensions |= {traits.hidden_size, padded_vocabulary(model.head.out_features)}
        self._prime = next(prime for prime in _PRIMES if all(size % prime for size in dimensions))
        self._traces: dict[tuple[TraceVariant, bool], Trace] = {}
        # What the model's current fake parameters were made for. See `_set_fake_parameters`.
        self._fake_parameters_key: tuple[bool, int, int] | None = None
        self._trainable: dict[str, Tensor] = {}
        self._loops_over_tokens = False

        self._kernel = None
        for name in traits.attention:
            kernel = attention_kernel_of(kernels, traits.layer_of(name))
            self._kernel = KernelFootprint(kernel, lambda sizes: self._recorder.note_workspace(sizes))
            setattr(model.model.get_submodule(name), KERNEL_ATTRIBUTE, self._kernel)
        for site in traits.recurrent_sites:
            if isinstance(site.operation, Scan):  # Fill this cache now, because traces cannot be nested.
                scan_passes(site, site.operation.title in self._fused, model.compute_dtype)
        if on_gpus and model.compute_dtype != torch.float32:
            # This wrapper goes inside those of the memory optimizations, so that recomputation runs through it too.
            autocast = _CudaAutocast()
            for module in (*model.layers, *tokenwise_modules(model, model.layers)):
                wrap_forward(module, autocast.run)
        for experts in self._experts:
            self._remove_expert_loops(experts)
        replace_forward(model.head, self._loss)

    def trace(self, variant: TraceVariant, is_checkpointed: bool) -> Trace:
        """Return the trace for a variant, with activation checkpointing on all layers or on none. Traces are cached."""
        key = (variant, is_checkpointed)
        # Retry outside the handler: while an exception is alive, torch 2.11 keeps a failed checkpoint's hooks active.
        while key not in self._traces:
            try:
                self._traces[key] = self._run(variant, is_checkpointed)
            except _LoopsOverTokens:
                self._loops_over_tokens = True
            except Exception:
                every_layer = list(range(len(self._traits.layers)))
                if self._traced_layers == every_layer:
                    raise
                self._traced_layers = every_layer  # A layer may have needed the output of a layer that was skipped.
        return self._traces[key]

    def _run(self, variant: TraceVariant, is_checkpointed: bool) -> Trace:
        model = self._training_model
        tokens = self._token_count()
        parameter_sizes = None
        if self._loops_over_tokens:
            parameter_sizes = {parameter.numel() for parameter in self._meta_parameters.values()}
        recorder = MemoryRecorder(self._prime, tokens, model.head.out_features, parameter_sizes)
        self._recorder = recorder
        self._set_fake_parameters(variant.gathers_cast, variant.expert_parallel_size)
        batch = self._micro_batch(variant, tokens)
        may_loop = self._traits.cannot_pack and not self._loops_over_tokens

        def observe(operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
            recorder.observe(operator, inputs, outputs)
            if may_loop and recorder.operations > _MOST_OPERATIONS_PER_LAYER * len(self._traced_layers):
                raise _LoopsOverTokens

        with ExitStack() as undo, torch.set_grad_enabled(not self._is_forward_only), torch.random.fork_rng(devices=[]):
            undo.callback(self._drop_gradients)
            undo.callback(model.after_forward.clear)
            traced = Layers(model, len(model.layers) if is_checkpointed else 0, _CPU, only=self._traced_layers)
            traced_modules = [module for layer in traced.all for module in layer.modules()]
            undo.enter_context(restoring_forwards([*model.layers, *traced_modules]))
            wrap_layers(traced, variant.optimizations)
            for index, layer in enumerate(model.layers):
                is_traced = index in self._traced_layers
                wrap_forward(layer, partial(self._traced_layer, index) if is_traced else self._skipped_layer)
            with FakeExecution(self._prime, observe):
                recorder.begin((BEFORE, False))
                loss = model(batch)
                if not self._is_forward_only:
                    recorder.begin((AFTER, True))
                    loss.backward()
            recorder.close()
        return recorder.segments

    def _token_count(self) -> int:
        """Return the number of tokens to trace: a multiple of the prime."""
        if self._loops_over_tokens:
            return self._prime
        # 96 divides evenly into sequence shards and among experts. A model's own attention may pad to chunks of 256.
        return self._prime * (256 if self._traits.cannot_pack else 96)

    def _micro_batch(self, variant: TraceVariant, tokens: int) -> MicroBatch:
        """Make a micro-batch with `tokens` tokens on this rank, all of them targets, and scale windows to match."""
        traits = self._traits
        packs = not traits.cannot_pack
        has_pairs = self._objective.needs.examples.group_size > 1
        sequence_length = tokens * variant.ranks
        maker = MicroBatchMaker(FakeGroup(ranks=variant.ranks), self._kernel, _CPU, variant.uses_ulysses, packs)
        corpus: Any = FakeCorpus.of(sequence_length, has_pairs, traits)
        batch = maker.make(corpus, range(len(corpus.lengths)))
        for name, site in traits.attention.items():
            window = site.window and sequence_length // variant.windows
            setattr(self._training_model.model.get_submodule(name), WINDOW_ATTRIBUTE, window)
        if batch.token_mixer.attention:
            batch.token_mixer.attention = partial(self._run_token_mixer, batch.token_mixer.attention)
        if packs:
            scan_maker = replace(maker, group=FakeGroup(ranks=variant.scan_ranks))
            batch.token_mixer.recurrent = self._recurrent(scan_maker, tokens)
        batch.target_positions = torch.arange(tokens)
        batch.targets = torch.ones(tokens, dtype=torch.int64)
        if has_pairs:
            batch.replies = Replies([0, 1], batch.targets, torch.ones(2, dtype=torch.int64), maker.group)
        return batch

    def _remove_expert_loops(self, experts: Experts) -> None:
        """Make a layer's loops over its experts run once in a trace, while counting the work of every iteration."""
        if isinstance(experts.kernels.grouped_matmul, LoopedMatmul):
            footprint = LoopFootprint(lambda count: self._recorder.note_launches(count))
            experts.kernels = replace(experts.kernels, grouped_matmul=footprint)
        for projection in experts.projections:
            weight_format = projection.weight_format
            if weight_format and not experts.kernels.dequantizes_in_one_pass:
                projection.weight_format = OneRunOfExperts(
                    weight_format.whole, weight_format.count, lambda times: self._recorder.repeating(times)
                )

    def _set_fake_parameters(self, gathers_cast: bool, expert_parallel_size: int) -> None:
        """Give the model fake parameters, in the dtypes and with the share of experts that a rank would have."""
        key = (gathers_cast, expert_parallel_size, len(self._traced_layers))
        if key == self._fake_parameters_key:
            return
        is_first_time = self._fake_parameters_key is None
        self._fake_parameters_key = key
        group = FakeExpertGroup(
            ranks=expert_parallel_size,
            block=self._prime,
            note_all_to_all=lambda size: self._recorder.note_all_to_all(size),
        )
        for experts in self._experts:
            experts.group = group
        for name, meta in self._meta_parameters.items():
            if not is_first_time and self._traits.layer_of(name) not in self._traced_layers:
                continue
            local = meta[: len(meta) // expert_parallel_size] if meta in self._by_expert else meta
            dtype = self._training_model.compute_dtype if gathers_cast and meta.requires_grad else meta.dtype
            fake = fake_like(local, dtype)
            parameter = replace_parameter(self._training_model.model, self._aliases[name], fake, meta.requires_grad)
            if meta.requires_grad:
                self._trainable[name] = parameter
                # Python cannot collect a reference cycle through this hook, so the hook holds the tracer weakly.
                parameter.register_post_accumulate_grad_hook(partial(Tracer._note_gradient, weakref.proxy(self)))

    def _note_gradient(self, parameter: Tensor) -> None:
        self._recorder.note_gradient(parameter.numel() * parameter.element_size())

    def _drop_gradients(self) -> None:
        for parameter in self._trainable.values():  # `zero_grad` would walk every module of a deep model.
            parameter.grad = None

    def _traced_layer(self, index: int, forward: Forward, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Run a layer, and start a new segment where its forward pass begins and where its backward pass begins."""
        recorder = self._recorder
        has_backward = not self._is_forward_only
        if index == 0:
            # The model keeps the embeddings alive. Given a copy, the first layer frees its input as the others do.
            hidden = hidden.clone()
            if has_backward:
                hidden.register_hook(lambda _: recorder.begin((BEFORE, True)))
        recorder.begin((index, False))
        output = forward(hidden, *args, **kwargs)
        if has_backward:
            hidden_of(output).register_hook(lambda _: recorder.begin((index, True)))
        if index == self._traced_layers[-1]:
            recorder.begin((AFTER, False))
        return output

    def _skipped_layer(self, forward: Forward, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._traits.flow.as_layer_output(hidden)

    def _recurrent(self, maker: MicroBatchMaker, tokens: int) -> Recurrent:
        """Return the stand-in for a micro-batch's scans and convolutions."""
        lengths = [tokens * maker.group.size]
        stream = TokenStream(lengths, maker.shares(lengths), maker.group, _CPU)
        dtype = self._training_model.compute_dtype
        footprint = RecurrenceFootprint(stream, self._fused, self._recorder, dtype, self._on_gpus)

        def recurrent(site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
            if isinstance(site.operation, Scan):
                return footprint(site, inputs)
            return self._run_token_mixer(lambda *inputs: footprint(site, inputs), *inputs)

        return recurrent

    def _run_token_mixer(self, mixer: Callable[..., Tensor], first_input: Tensor, *others: Any) -> Tensor:
        """Run attention or a convolution, with the recorder's `in_token_mixer` set during both of its passes."""
        set_in_token_mixer = partial(setattr, self._recorder, "in_token_mixer")
        set_in_token_mixer(True)
        try:
            output = mixer(first_input, *others)
        finally:  # torch ends a checkpoint's recomputation early, by raising an exception.
            set_in_token_mixer(False)
        if first_input.requires_grad:
            output.register_hook(lambda _: set_in_token_mixer(True))
            first_input.register_hook(lambda _: set_in_token_mixer(False))
        return output

    def _loss(self, hidden: Tensor) -> Tensor:
        """Run the real objective on one chunk of all targets. The recorder later scales that to the real chunk size."""
        model = self._training_model
        set_in_loss = partial(setattr, self._recorder, "in_loss")
        set_in_loss(True)
        is_fused = CROSS_ENTROPY in self._fused
        log_probs = TargetLogProbs.of(self._traits.logits, hidden, model.head, model.batch, is_fused)
        in_one_chunk = replace(log_probs, chunk=len(log_probs.targets), summed=chunked_loss)
        # What the objective measured stays alive through the backward pass, as it does on a rank.
        loss, self._measured = self._objective.loss(in_one_chunk, model.batch)
        set_in_loss(False)
        if hidden.requires_grad:  # With a trained head, the backward pass may compute the logits again.
            loss.register_hook(lambda _: set_in_loss(True))
            hidden.register_hook(lambda _: set_in_loss(False))
        return loss


class _CudaAutocast(TorchFunctionMode):
    """Makes CPU autocast allocate what CUDA autocast does, by running in fp32 the functions that CUDA would.

    Dropout also takes CUDA's form, which saves a one-byte mask where the CPU's form saves the scaled noise.
    """

    _IN_FP32 = frozenset(("layer_norm", "pow", "__pow__", "exp", "rsqrt", "softplus", "softmax", "log_softmax", "sum"))
    _is_active = False

    def run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Run a module under this mode. A nested call does not enter it again, which would only slow the trace."""
        if self._is_active:
            return forward(*args, **kwargs)
        self._is_active = True
        try:
            with self:
                return forward(*args, **kwargs)
        finally:
            self._is_active = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout and kwargs.get("training") and kwargs.get("p"):
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        needs_fp32 = getattr(func, "__name__", "") in self._IN_FP32
        if needs_fp32 and torch.is_autocast_enabled("cpu") and not kwargs.get("dtype"):
            args = map(_in_fp32, args)
            kwargs = {name: _in_fp32(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def _in_fp32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value
