"""Tracing the real trainee, with one layer of each kind, forward and backward."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from launcher.attention.interface import WINDOW_ATTRIBUTE, Attention
from launcher.hardware.devices import DTYPES
from launcher.hardware.meters import Activity
from launcher.layout import Precision
from launcher.model.loss import chunked_loss
from launcher.model.micro_batch import MicroBatchMaker
from launcher.model.skeleton import decoder_layers, hidden_of, parameter_aliases, replace_parameter
from launcher.model.tiling import tokenwise_modules
from launcher.model.trainee import Trainee
from launcher.model.traits import Traits
from launcher.planning.tracing.ledger import Ledger, Segment
from launcher.planning.tracing.phantoms import Phantoms, phantom_like
from launcher.planning.tracing.stand_ins import ImaginedGroup, KernelFootprint, OneDocument, in_end_tiles

_CPU = torch.device("cpu")
_PRIMES = (11, 13, 17, 19, 23, 29, 31, 41, 47, 53, 59, 61)
_MOST_OPERATIONS_PER_LAYER = 4000
BEFORE, AFTER = "before", "after"


@dataclass(frozen=True)
class Variant:
    """What changes a pass's tensors, besides their number of tokens."""

    # Whether trainable weights are gathered in the compute type, and not cast at each use.
    gathers_cast: bool
    recomputes: bool
    ranks: int = 1
    trades_heads: bool = False
    tiles: bool = False
    # How many sliding windows a document spans. Past the first, attention is merged from blocks.
    windows: int = 1


# By (BEFORE, AFTER or a layer's number; whether it is the backward pass).
Trace = dict[tuple[int | str, bool], Segment]


class _LoopsOverTokens(Exception):
    pass


class Tracer:
    """Takes over `model`, which has no weights. `kinds` gives each layer the number of the one traced for it."""

    _ledger: Ledger

    def __init__(
        self, model: Any, traits: Traits, precision: Precision, kernel: str, kinds: list[int], on_gpus: bool
    ) -> None:
        self._traits = traits
        self._kernel = (
            KernelFootprint(kernel, lambda sizes: self._ledger.workspace_passed(sizes)) if traits.attention else None
        )
        attention = {model.get_submodule(name) for name in traits.attention}
        for layer in decoder_layers(model)[1] if on_gpus and precision != "fp32" else []:
            for module in (layer, *([] if traits.cannot_split else tokenwise_modules(layer, attention))):
                module.forward = partial(_as_on_cuda, module.forward)  # Innermost, so that recomputation sees it too.
        self._trainee = Trainee(model, traits, precision, Activity(_CPU))
        self._dtype = DTYPES[precision]
        self._traced = sorted(set(kinds))
        self._stored = dict(model.named_parameters())
        self._aliases = parameter_aliases(model)
        sizes = {size for parameter in self._stored.values() for size in parameter.shape}
        self._prime = next(prime for prime in _PRIMES if all(size % prime for size in sizes | {traits.hidden_size}))
        self._traces: dict[Variant, Trace] = {}
        self._parameters_cast: bool | None = None
        self._loops = False
        self._trainee.head.forward = self._loss

    def trace(self, variant: Variant) -> Trace:
        # Each new try begins outside the handler: while an error lives, torch 2.11 keeps its checkpoint's hooks active.
        while variant not in self._traces:
            try:
                self._traces[variant] = self._run(variant)
            except _LoopsOverTokens:
                self._loops = True
            except Exception:
                if len(self._traced) == self._traits.layers:
                    raise
                self._traced = list(range(self._traits.layers))  # Some layers need what earlier ones leave them.
        return self._traces[variant]

    def _run(self, variant: Variant) -> Trace:
        trainee, layers = self._trainee, self._trainee.layers
        # Room to split rows and spread experts; a model's own attention may also pad to chunks of 256.
        tokens = self._prime * (1 if self._loops else 96 if self._kernel else 256)
        sizes = {parameter.numel() for parameter in self._stored.values()} if self._loops else None
        self._ledger = ledger = Ledger(self._prime, tokens, trainee.head.out_features, sizes)
        trainee.recomputed, trainee.tiling = len(layers) * variant.recomputes, in_end_tiles if variant.tiles else None
        self._give_parameters(variant.gathers_cast)
        maker = MicroBatchMaker(ImaginedGroup(ranks=variant.ranks), self._kernel, _CPU, variant.trades_heads)
        corpus: Any = OneDocument()
        batch = maker.make(corpus, [tokens * variant.ranks])
        for name, site in self._traits.attention.items():
            window = site.window and tokens * variant.ranks // variant.windows
            setattr(trainee.model.get_submodule(name), WINDOW_ATTRIBUTE, window)
        if batch.attention:
            batch.attention = partial(self._attend, batch.attention)
        batch.target_positions, batch.targets = torch.arange(tokens), torch.ones(tokens, dtype=torch.int64)

        def observe(*operation: Any) -> None:
            ledger.observe(*operation)
            if (
                not self._kernel
                and not self._loops
                and ledger.operations > _MOST_OPERATIONS_PER_LAYER * len(self._traced)
            ):
                raise _LoopsOverTokens

        with ExitStack() as undo, torch.enable_grad(), torch.random.fork_rng(devices=[]):
            undo.callback(trainee.zero_grad)
            for index, layer in enumerate(layers):
                undo.callback(setattr, layer, "forward", layer.forward)
                layer.forward = partial(self._marked, index, layer.forward) if index in self._traced else self._skipped
            with Phantoms(self._prime, observe):
                ledger.begin((BEFORE, False))
                loss = trainee(batch)
                ledger.begin((AFTER, True))
                loss.backward()
            ledger.close()
        return ledger.segments

    def _give_parameters(self, cast: bool) -> None:
        if cast == self._parameters_cast:
            return
        self._parameters_cast = cast
        for name, stored in self._stored.items():
            phantom = phantom_like(stored, self._dtype if cast and stored.requires_grad else stored.dtype)
            parameter = replace_parameter(self._trainee.model, self._aliases[name], phantom, stored.requires_grad)
            if stored.requires_grad:
                parameter.register_post_accumulate_grad_hook(
                    lambda done: self._ledger.gradient_finished(done.numel() * done.element_size())
                )

    def _marked(self, index: int, forward: Callable[..., Any], hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        ledger = self._ledger
        if index == 0:  # The model holds on to the embeddings. With a copy of them, this layer is like the others.
            hidden = hidden.clone()
            hidden.register_hook(lambda _: ledger.begin((BEFORE, True)))
        ledger.begin((index, False))
        output = forward(hidden, *args, **kwargs)
        hidden_of(output).register_hook(lambda _: ledger.begin((index, True)))
        if index == self._traced[-1]:
            ledger.begin((AFTER, False))
        return output

    def _attend(self, attention: Attention, q: Tensor, *others: Any) -> Tensor:
        note = partial(setattr, self._ledger, "in_attention")
        note(True)
        try:
            out = attention(q, *others)
        finally:  # Recomputation ends by an exception.
            note(False)
        if q.requires_grad:
            out.register_hook(lambda _: note(True))
            q.register_hook(lambda _: note(False))
        return out

    def _skipped(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._traits.flow.as_layer_output(hidden)

    def _loss(self, hidden: Tensor) -> Tensor:
        """The real loss, in one chunk: the ledger scales its logits to the chunks of a real pass."""
        batch = self._trainee.batch
        self._ledger.in_loss = True
        chosen = hidden.flatten(0, -2).index_select(0, batch.target_positions)
        loss = chunked_loss(chosen, self._trainee.head, batch.targets, self._traits.logits, len(chosen))
        self._ledger.in_loss = False
        return loss


class _CudaAutocast(TorchFunctionMode):
    """CUDA's autocast runs these in fp32, and the CPU's leaves them in 16 bits."""

    _IN_FP32 = frozenset(("layer_norm", "pow", "__pow__", "exp", "rsqrt", "softplus", "softmax", "log_softmax", "sum"))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

        kwargs = kwargs or {}
        if (
            getattr(func, "__name__", "") in self._IN_FP32
            and torch.is_autocast_enabled("cpu")
            and not kwargs.get("dtype")
        ):
            args, kwargs = map(widened, args), {name: widened(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)


def _as_on_cuda(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _CudaAutocast():
        return forward(*args, **kwargs)
