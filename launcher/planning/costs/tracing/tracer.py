"""Tracing the real training model on fake tensors, forward and backward, with one layer of each kind."""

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
from launcher.model.forward.micro_batch import MicroBatchMaker, Replies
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
_PRIMES = (11, 13, 17, 19, 23, 29, 31, 41, 47, 53, 59, 61)
_MOST_OPERATIONS_PER_LAYER = 4000
BEFORE, AFTER = "before", "after"


@dataclass(frozen=True)
class TraceVariant:
    """What changes a micro-batch's tensors, besides their number of tokens."""

    # Whether trainable weights are gathered in the compute type, and not cast at each use.
    gathers_cast: bool
    optimizations: tuple[MemoryOptimization, ...]
    ranks: int
    uses_ulysses: bool
    # How many sliding windows a document spans. Past the first, attention is merged from blocks.
    windows: int
    # The ranks that share a scan.
    scan_ranks: int = 1
    # The ranks that divide the experts.
    owners: int = 1


# By (BEFORE, AFTER or a layer's number; whether it is the backward pass).
Trace = dict[tuple[int | str, bool], TraceSegment]


class _LoopsOverTokens(Exception):
    pass


class Tracer:
    """Takes over `model`, which has no weights. `kinds` gives each layer the number of the one traced for it."""

    _recorder: MemoryRecorder

    def __init__(
        self,
        model: TrainingModel,
        objective: Objective,
        kernels: tuple[KernelChoice, ...],
        kinds: list[int],
        on_gpus: bool,
    ) -> None:
        self._training_model, self._objective = model, objective
        self._traits = traits = model.traits
        self._fused, self._on_gpus = fused_operations(kernels), on_gpus
        self._kernel = None
        for name in traits.attention:
            kernel = attention_kernel_of(kernels, traits.layer_of(name))
            self._kernel = KernelFootprint(kernel, lambda sizes: self._recorder.workspace_passed(sizes))
            setattr(model.model.get_submodule(name), KERNEL_ATTRIBUTE, self._kernel)
        for site in traits.recurrent_sites:
            if isinstance(site.operation, Scan):  # Now, since no trace can be taken within another.
                scan_passes(site, site.operation.title in self._fused, model.compute_dtype)
        if on_gpus and model.compute_dtype != torch.float32:
            for module in (*model.layers, *tokenwise_modules(model, model.layers)):
                wrap_forward(module, _as_on_cuda)  # Inside the savings, so that recomputation sees it too.
        self._traced = sorted(set(kinds))
        self._stored = dict(model.model.named_parameters())
        self._experts, self._by_expert = experts_in(model), own_parameters(model)
        for experts in self._experts:
            self._without_loops(experts)
        self._aliases = parameter_aliases(model.model)
        sizes = {size for parameter in self._stored.values() for size in parameter.shape}
        sizes |= {traits.hidden_size, padded_vocabulary(model.head.out_features)}
        self._prime = next(prime for prime in _PRIMES if all(size % prime for size in sizes))
        self._traces: dict[tuple[TraceVariant, bool], Trace] = {}
        self._parameters_given: tuple[bool, int, int] | None = None
        self._trainable: dict[str, Tensor] = {}
        self._loops = False
        replace_forward(model.head, self._loss)

    def _without_loops(self, experts: Experts) -> None:
        """Have a layer's loops over experts traced once, and counted as often as they would run."""
        if isinstance(experts.kernels.grouped_matmul, LoopedMatmul):
            footprint = LoopFootprint(lambda count: self._recorder.launched(count))
            experts.kernels = replace(experts.kernels, grouped_matmul=footprint)
        for projection in experts.projections:
            if (held := projection.weight_format) and not experts.kernels.dequantizes_in_one_pass:
                projection.weight_format = OneRunOfExperts(
                    held.whole, held.count, lambda times: self._recorder.repeating(times)
                )

    def trace(self, variant: TraceVariant, is_checkpointed: bool) -> Trace:
        # Each new try begins outside the handler: while an error lives, torch 2.11 keeps its checkpoint's hooks active.
        while (key := (variant, is_checkpointed)) not in self._traces:
            try:
                self._traces[key] = self._run(*key)
            except _LoopsOverTokens:
                self._loops = True
            except Exception:
                if len(self._traced) == len(self._traits.layers):
                    raise
                self._traced = list(range(len(self._traits.layers)))  # Some layers need what earlier ones leave them.
        return self._traces[key]

    def _run(self, variant: TraceVariant, is_checkpointed: bool) -> Trace:
        model, layers = self._training_model, self._training_model.layers
        # Room to split sequences and spread experts; a model's own attention may also pad to chunks of 256.
        tokens = self._prime * (1 if self._loops else 256 if self._traits.cannot_pack else 96)
        sizes = {parameter.numel() for parameter in self._stored.values()} if self._loops else None
        self._recorder = recorder = MemoryRecorder(self._prime, tokens, model.head.out_features, sizes)
        self._give_parameters(variant.gathers_cast, variant.owners)
        packs = not self._traits.cannot_pack
        maker = MicroBatchMaker(FakeGroup(ranks=variant.ranks), self._kernel, _CPU, variant.uses_ulysses, packs)
        corpus: Any = FakeCorpus.of(tokens * variant.ranks, self._objective.needs.examples.group_size > 1, self._traits)
        batch = maker.make(corpus, range(len(corpus.lengths)))
        for name, site in self._traits.attention.items():
            window = site.window and tokens * variant.ranks // variant.windows
            setattr(model.model.get_submodule(name), WINDOW_ATTRIBUTE, window)
        if batch.token_mixer.attention:
            batch.token_mixer.attention = partial(self._mix, batch.token_mixer.attention)
        if packs:
            batch.token_mixer.recurrent = self._recurrent(
                replace(maker, group=FakeGroup(ranks=variant.scan_ranks)), tokens
            )
        batch.target_positions, batch.targets = torch.arange(tokens), torch.ones(tokens, dtype=torch.int64)
        if self._objective.needs.examples.group_size > 1:
            batch.replies = Replies([0, 1], batch.targets, torch.ones(2, dtype=torch.int64), maker.group)

        def observe(*operation: Any) -> None:
            recorder.observe(*operation)
            is_endless = recorder.operations > _MOST_OPERATIONS_PER_LAYER * len(self._traced)
            if is_endless and not packs and not self._loops:
                raise _LoopsOverTokens

        with ExitStack() as undo, torch.enable_grad(), torch.random.fork_rng(devices=[]):
            undo.callback(self._drop_gradients)
            undo.callback(model.after_forward.clear)
            running = Layers(model, len(layers) if is_checkpointed else 0, _CPU, only=self._traced)
            undo.enter_context(
                restoring_forwards([*layers, *(one for layer in running.all for one in layer.modules())])
            )
            wrap_layers(running, variant.optimizations)
            for index, layer in enumerate(layers):
                wrap_forward(layer, partial(self._marked, index) if index in self._traced else self._skipped)
            with FakeExecution(self._prime, observe):
                recorder.begin((BEFORE, False))
                loss = model(batch)
                recorder.begin((AFTER, True))
                loss.backward()
            recorder.close()
        return recorder.segments

    def _give_parameters(self, cast: bool, owners: int) -> None:
        if (cast, owners, len(self._traced)) == self._parameters_given:
            return
        is_again = self._parameters_given is not None
        self._parameters_given = cast, owners, len(self._traced)
        group = FakeExpertGroup(ranks=owners, block=self._prime, note_trade=lambda size: self._recorder.traded(size))
        for experts in self._experts:
            experts.group = group
        for name, stored in self._stored.items():
            if is_again and self._traits.layer_of(name) not in self._traced:
                continue
            fake = fake_like(
                stored[: len(stored) // owners] if stored in self._by_expert else stored,
                self._training_model.compute_dtype if cast and stored.requires_grad else stored.dtype,
            )
            parameter = replace_parameter(self._training_model.model, self._aliases[name], fake, stored.requires_grad)
            if stored.requires_grad:
                self._trainable[name] = parameter
                # Python cannot collect a cycle that passes through such a hook, so it holds the tracer weakly.
                parameter.register_post_accumulate_grad_hook(partial(Tracer._note_gradient, weakref.proxy(self)))

    def _note_gradient(self, parameter: Tensor) -> None:
        self._recorder.gradient_finished(parameter.numel() * parameter.element_size())

    def _drop_gradients(self) -> None:
        for parameter in self._trainable.values():  # `zero_grad` would walk every module of a deep model.
            parameter.grad = None

    def _marked(self, index: int, forward: Callable[..., Any], hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if index == 0:  # The model holds on to the embeddings. With a copy of them, this layer is like the others.
            hidden = hidden.clone()
            hidden.register_hook(lambda _: recorder.begin((BEFORE, True)))
        recorder.begin((index, False))
        output = forward(hidden, *args, **kwargs)
        hidden_of(output).register_hook(lambda _: recorder.begin((index, True)))
        if index == self._traced[-1]:
            recorder.begin((AFTER, False))
        return output

    def _recurrent(self, maker: MicroBatchMaker, tokens: int) -> Recurrent:
        lengths = [tokens * maker.group.size]
        stream = TokenStream(lengths, maker.shares(lengths), maker.group, _CPU)
        dtype = self._training_model.compute_dtype
        footprint = RecurrenceFootprint(stream, self._fused, self._recorder, dtype, self._on_gpus)

        def recurrent(site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
            if isinstance(site.operation, Scan):
                return footprint(site, inputs)
            return self._mix(lambda *inputs: footprint(site, inputs), *inputs)

        return recurrent

    def _mix(self, attention: Callable[..., Tensor], q: Tensor, *others: Any) -> Tensor:
        """Run attention or a convolution, and tell the recorder when either pass is within it."""
        note = partial(setattr, self._recorder, "in_mixing")
        note(True)
        try:
            out = attention(q, *others)
        finally:  # Recomputation ends by an exception.
            note(False)
        if q.requires_grad:
            out.register_hook(lambda _: note(True))
            q.register_hook(lambda _: note(False))
        return out

    def _skipped(self, forward: Forward, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._traits.flow.as_layer_output(hidden)

    def _loss(self, hidden: Tensor) -> Tensor:
        """Run the real objective, in one chunk: the recorder scales its logits to the chunks of a real micro-batch."""
        model, self._recorder.in_loss = self._training_model, True
        log_probs = TargetLogProbs.of(
            self._traits.logits, hidden, model.head, model.batch, CROSS_ENTROPY in self._fused
        )
        loss, self._measured = self._objective.loss(
            replace(log_probs, chunk=len(log_probs.targets), summed=chunked_loss), model.batch
        )
        note = partial(setattr, self._recorder, "in_loss")
        note(False)
        if hidden.requires_grad:  # A trained head's logits may be made again in the backward pass.
            loss.register_hook(lambda _: note(True))
            hidden.register_hook(lambda _: note(False))
        return loss


class _CudaAutocast(TorchFunctionMode):
    """Runs in fp32 the functions that CUDA's autocast does, and that the CPU's leaves in 16 bits.

    Dropout also takes CUDA's form, which saves a mask of one byte where the CPU's saves the scaled noise.
    """

    _IN_FP32 = frozenset(("layer_norm", "pow", "__pow__", "exp", "rsqrt", "softplus", "softmax", "log_softmax", "sum"))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

        kwargs = kwargs or {}
        if func is functional.dropout and kwargs.get("training") and kwargs.get("p"):
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        is_listed = getattr(func, "__name__", "") in self._IN_FP32
        if is_listed and torch.is_autocast_enabled("cpu") and not kwargs.get("dtype"):
            args, kwargs = map(widened, args), {name: widened(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def _as_on_cuda(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _CudaAutocast():
        return forward(*args, **kwargs)
