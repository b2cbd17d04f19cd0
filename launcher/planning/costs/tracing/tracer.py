"""Tracing the real training model on fake tensors, to learn what one micro-batch allocates and computes.

The tracer runs the same model code as a rank does, forward and backward, but on tensors that have shapes and no data.
To be quick, it runs only one layer of each kind and skips the others, and it uses only about a thousand tokens. Fused
kernels, collectives and the data are replaced by stand-ins that allocate what the real ones would.

Hooks cut the run into segments: what precedes the layers, each layer, and what follows them, each forward and backward.
For every segment, the `MemoryRecorder` notes each allocation and release in a form that scales to any number of tokens.
So one trace serves every micro-batch size and sequence length, and a deep model is predicted by repeating segments.
Only what changes the tensors themselves, which a `TraceVariant` lists, needs another trace.
"""

import itertools
import weakref
from collections import defaultdict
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
from launcher.kernels.attention.blocks import TwoWayRuns
from launcher.kernels.attention.interface import KERNEL_ATTRIBUTE, WINDOW_ATTRIBUTE
from launcher.kernels.grouped import LoopedMatmul
from launcher.kernels.recurrent.interface import Recurrent
from launcher.kernels.recurrent.operations import RecurrentSite, Scan
from launcher.kernels.recurrent.stream import TokenStream
from launcher.model.builder import wrap_layers
from launcher.model.experts.sites import Experts, experts_in, own_parameters
from launcher.model.forward.micro_batch import MicroBatch, MicroBatchMaker, Replies
from launcher.model.forward.token_mixer import TokenMixer
from launcher.model.forward.training_model import TrainingModel
from launcher.model.forward.wrapping import Forward, replace_forward, restoring_forwards, wrap_forward
from launcher.model.memory.base import Layers, MemoryOptimization
from launcher.model.memory.tiling import tokenwise_modules
from launcher.model.skeleton import hidden_of, parameter_aliases, replace_parameter
from launcher.model.traits import TwoWay
from launcher.objectives.base import Objective, TargetLogProbs
from launcher.objectives.cross_entropy import chunked_loss
from launcher.objectives.head import padded_vocabulary
from launcher.parallel.plans import KernelChoice, attention_kernel_of, fused_operations
from launcher.parallel.sequence_shards import SequenceShard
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
# The tracer picks the first of these primes that divides none of the model's dimensions, and makes the traced token
# count a multiple of that prime. A tensor whose size is divisible by the prime is then known to grow with the number of
# tokens.
_PRIMES = (11, 13, 17, 19, 23, 29, 31, 41, 47, 53, 59, 61)
# A layer that runs more operations than this is taken to loop over its tokens in Python.
_MOST_OPERATIONS_PER_LAYER = 4000
# The part of the model before the decoder layers, such as the embedding.
BEFORE = "before"
# The part after the decoder layers: the final norm, the head and the loss.
AFTER = "after"


@dataclass(frozen=True)
class TraceVariant:
    """The settings, other than the number of tokens, that change which tensors a micro-batch allocates.

    The model is traced once for each distinct variant.
    """

    # Whether trainable weights are already in the compute dtype when a layer runs, so that autocast need not cast them.
    # For example, FSDP casts the weights when it gathers them.
    gathers_cast: bool
    optimizations: tuple[MemoryOptimization, ...]
    # The context-parallel size for attention.
    ranks: int
    uses_ulysses: bool
    # The longest document's length divided by the sliding attention window's size, as a rough whole number. Above 1,
    # attention is computed in blocks that are then merged, which allocates different tensors.
    windows: int
    # The context-parallel size for the recurrent layers, such as Mamba layers, of a hybrid model.
    scan_ranks: int = 1
    expert_parallel_size: int = 1
    # The layers in which image tokens also attend to later tokens, and the share of the tokens that are image tokens.
    two_way: TwoWay = "nowhere"
    image_share: float = 0


# A trace maps (part, is_backward) to what that part of the model allocates and computes in its forward or backward
# pass. A part is a decoder layer's index, or BEFORE or AFTER for the modules before or after the decoder layers.
Trace = dict[tuple[int | str, bool], TraceSegment]


@dataclass(frozen=True, kw_only=True)
class _WithTwoWayRuns(MicroBatchMaker):
    """Makes micro-batches that simulate images with bidirectional attention, as in Gemma 3.

    In each span of a document that a rank holds, the first `variant.image_share` of the tokens count as one image.
    """

    variant: TraceVariant

    def token_mixer(
        self, lengths: list[int], shared_prefix_lengths: list[int], shards: list[SequenceShard], two_way: object
    ) -> TokenMixer:
        runs = defaultdict(list)
        for span in itertools.chain(*shards):
            runs[span.document].append(
                range(span.start, span.start + int(self.variant.image_share * (span.stop - span.start)))
            )
        assumed = TwoWayRuns(runs, needs_window=self.variant.two_way == "sliding layers")
        return super().token_mixer(lengths, shared_prefix_lengths, shards, assumed)


class _LoopsOverTokens(Exception):
    """Aborts the trace of a model that loops over tokens in Python. The tracer then retries with far fewer tokens."""


class Tracer:
    """Traces the meta-device `model` on fake tensors, and modifies the model in place to do so.

    `kinds[i]` is the index of the layer that is traced to represent layer i. Identical layers share one index.
    """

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
        # The number of logits that the loss computes for each target.
        self._vocabulary = model.head.out_features
        if other_head := objective.other_head:
            self._vocabulary = len(other_head.weight)
            dimensions |= {*other_head.weight.shape, padded_vocabulary(self._vocabulary)}
        self._prime = next(prime for prime in _PRIMES if all(size % prime for size in dimensions))
        self._traces: dict[tuple[TraceVariant, bool], Trace] = {}
        # The settings that the current fake parameters were built for. `_set_fake_parameters` rebuilds the parameters
        # only when these settings change.
        self._fake_parameters_key: tuple[bool, int, int] | None = None
        self._trainable: dict[str, Tensor] = {}
        self._loops_over_tokens = False

        self._kernel = None
        for name in traits.attention:
            kernel = attention_kernel_of(kernels, traits.layer_of(name))
            self._kernel = KernelFootprint(kernel, lambda sizes: self._recorder.note_workspace(sizes))
            setattr(model.model.get_submodule(name), KERNEL_ATTRIBUTE, self._kernel)
        for site in traits.recurrent_sites:
            if isinstance(site.operation, Scan):
                # `scan_passes` finds the cost of a recurrent scan, and may run a trace of its own to do so. Traces
                # cannot be nested, so call it now, before the model's trace, to cache its result.
                scan_passes(site, site.operation.title in self._fused, model.compute_dtype)
        if on_gpus and model.compute_dtype != torch.float32:
            # Wrap each module's `forward` in `CudaAutocast` before memory optimizations, such as activation
            # checkpointing, wrap it too. `CudaAutocast` is then the innermost wrapper, so it is also active when the
            # module is recomputed in the backward pass.
            CudaAutocast().wrap([*model.layers, *tokenwise_modules(model, model.layers)])
        for experts in self._experts:
            self._remove_expert_loops(experts)
        replace_forward(model.head, self._loss)

    def trace(self, variant: TraceVariant, is_checkpointed: bool) -> Trace:
        """Return the trace for a variant, with activation checkpointing on all layers or on none. Traces are cached."""
        key = (variant, is_checkpointed)
        # Retry in this loop, and not inside an `except` block. While the exception is alive, torch 2.11 keeps the hooks
        # of the failed activation checkpoint active, and they would affect the retry.
        while key not in self._traces:
            try:
                self._traces[key] = self._run(variant, is_checkpointed)
            except _LoopsOverTokens:
                self._loops_over_tokens = True
            except Exception:
                every_layer = list(range(len(self._traits.layers)))
                if self._traced_layers == every_layer:
                    raise
                # The tracer normally skips a layer that is identical to one that it traces. The trace may have failed
                # because another layer needed a skipped layer's output, so retry with every layer.
                self._traced_layers = every_layer
        return self._traces[key]

    def _run(self, variant: TraceVariant, is_checkpointed: bool) -> Trace:
        model = self._training_model
        tokens = self._token_count()
        parameter_sizes = None
        if self._loops_over_tokens:
            parameter_sizes = {parameter.numel() for parameter in self._meta_parameters.values()}
        recorder = MemoryRecorder(self._prime, tokens, self._vocabulary, parameter_sizes)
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
        """Return the number of tokens to trace.

        The number is a multiple of `_prime`, a prime that divides none of the model's dimensions. So if `_prime`
        divides a tensor's size, the memory recorder knows that the tensor grows with the number of tokens.
        """
        if self._loops_over_tokens:
            return self._prime
        # Use a multiple of 96 tokens, which divides evenly into sequence shards and among experts. A model that runs
        # its own attention code may pad its input to a multiple of 256 tokens. Give such a model a multiple of 256
        # instead, so that it adds no padding.
        return self._prime * (256 if self._traits.cannot_pack else 96)

    def _micro_batch(self, variant: TraceVariant, tokens: int) -> MicroBatch:
        """Make the micro-batch to trace, with `tokens` tokens on this rank, all of which count in the loss.

        This also resizes the model's sliding windows, so that the traced sequence spans `variant.windows` of them.
        """
        traits = self._traits
        packs = not traits.cannot_pack
        # A group of sampled replies shares its prompt as a pair does, and so is traced as one.
        has_pairs = self._objective.needs.examples.group_size > 1 or self._objective.needs.samples_replies
        sequence_length = tokens * variant.ranks
        maker = MicroBatchMaker(FakeGroup(ranks=variant.ranks), self._kernel, _CPU, variant.uses_ulysses, packs)
        corpus: Any = FakeCorpus.of(sequence_length, has_pairs, traits)
        if variant.two_way != "nowhere":
            maker = _WithTwoWayRuns(**vars(maker), variant=variant)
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
        if self._objective.needs.examples.sums_replies:
            batch.replies = Replies([0, 1], batch.targets, torch.ones(2, dtype=torch.int64), maker.group)
            batch.replies.desirable = torch.ones(2, dtype=torch.bool)
        return batch

    def _remove_expert_loops(self, experts: Experts) -> None:
        """Replace an MoE layer's loops over its experts with single operations, for the planner's trace of the model.

        The loops are those that multiply by the experts' weights and that dequantize them. Each replacement still
        records the cost of all iterations of the real loop.
        """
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
                # The hook holds only a weak reference to the tracer. A strong one would form a reference cycle that
                # Python's garbage collector cannot free.
                parameter.register_post_accumulate_grad_hook(partial(Tracer._note_gradient, weakref.proxy(self)))

    def _note_gradient(self, parameter: Tensor) -> None:
        self._recorder.note_gradient(parameter.numel() * parameter.element_size())

    def _drop_gradients(self) -> None:
        # This is faster than `zero_grad`, which would visit every module of the model.
        for parameter in self._trainable.values():
            parameter.grad = None

    def _traced_layer(self, index: int, forward: Forward, hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        """Run a layer, and start a new segment of the trace for its forward pass and another for its backward pass."""
        recorder = self._recorder
        has_backward = not self._is_forward_only
        if index == 0:
            # Layer 0's trace is reused for later layers, whose inputs are freed after use. Layer 0's own input is never
            # freed, so its trace would overstate their memory. Give it a copy that can be freed.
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
        """Return the function that the planner's trace calls in place of the model's recurrent scans and convolutions.

        Mamba layers, for example, have both. The function imitates the memory use of scans and of fused convolutions,
        without computing them.
        """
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
        """Run attention or a convolution, with `recorder.in_token_mixer` set during its forward and backward passes."""
        set_in_token_mixer = partial(setattr, self._recorder, "in_token_mixer")
        set_in_token_mixer(True)
        try:
            output = mixer(first_input, *others)
        finally:
            # Reset the flag even after an exception, because torch raises one to end a checkpoint's recomputation
            # early.
            set_in_token_mixer(False)
        if first_input.requires_grad:
            output.register_hook(lambda _: set_in_token_mixer(True))
            first_input.register_hook(lambda _: set_in_token_mixer(False))
        return output

    def _loss(self, hidden: Tensor) -> Tensor:
        """Compute the real loss, with the logits of all target tokens in a single chunk.

        Training computes the logits in smaller chunks. The recorded memory is later scaled to that chunk size.
        """
        model = self._training_model
        set_in_loss = partial(setattr, self._recorder, "in_loss")
        set_in_loss(True)
        is_fused = CROSS_ENTROPY in self._fused
        log_probs = TargetLogProbs.of(self._traits.logits, hidden, model.head, model.batch, is_fused)
        in_one_chunk = replace(log_probs, chunk=len(log_probs.targets), summed=chunked_loss)
        # Keep the metric tensors that are returned with the loss, so that they stay allocated through the backward
        # pass, as they do in training.
        loss, self._measured = self._objective.loss(in_one_chunk, model.batch)
        set_in_loss(False)
        if hidden.requires_grad:
            # The recorder recognises logits only while its `in_loss` flag is set. Set the flag during the loss's
            # backward pass too, because that pass may recompute the logits if the head is trained.
            loss.register_hook(lambda _: set_in_loss(True))
            hidden.register_hook(lambda _: set_in_loss(False))
        return loss


class CudaAutocast(TorchFunctionMode):
    """Makes autocast on the CPU allocate the same tensors as autocast on CUDA.

    The functions that CUDA autocast runs in fp32 are run in fp32 here too. Dropout is replaced by CUDA's version, which
    saves a one-byte mask for the backward pass. The CPU's version would save a tensor of floats.
    """

    _IN_FP32 = frozenset(("layer_norm", "pow", "__pow__", "exp", "rsqrt", "softplus", "softmax", "log_softmax", "sum"))
    _is_active = False

    def wrap(self, modules: Sequence[torch.nn.Module]) -> None:
        for module in modules:
            wrap_forward(module, self._run)

    def _run(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Call a module's `forward` with this `TorchFunctionMode` active.

        A nested call does not enter the mode again, because that would only slow the trace.
        """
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
