"""The peak of live tensors on one device: a traced pass, and around it what each engine holds, gathers and reduces."""

from dataclasses import dataclass

from launcher.hardware.allocator import pinned_bytes
from launcher.layout import Choice
from launcher.planning.census import Unit
from launcher.planning.costs import Costs
from launcher.planning.pinning import pinning_waste
from launcher.planning.tracing.ledger import Span
from launcher.planning.tracing.tracer import AFTER, BEFORE
from launcher.strategies.pipeline import round_sizes
from launcher.strategies.zero3 import BUCKET_ELEMENTS

# Bytes of state per trainable parameter, and the temporary fp32 copies of one tensor that a step makes on the CPU.
_OPTIMIZERS: dict[str, tuple[float, float]] = {"adamw": (8, 0), "adamw8bit": (2.03, 5), "lion": (4, 3), "sgd": (0, 0)}
# The same in bf16, with each weight's compensation.
_COMPENSATED: dict[str, tuple[float, float]] = {"adamw": (6, 0.5), "lion": (4, 0.5), "sgd": (2, 0)}
# For the small tensors and kernel workspaces that a trace cannot see.
_MARGIN = 1.01
# Allowances for what is not a tensor. None is measured here; docs/planning.md gives their sources.
CONTEXT_BYTES = 2**29
NCCL_GROUP_BYTES = 700 * 2**20
FRAGMENTATION = 0.12


@dataclass(frozen=True)
class Need:
    """Bytes on one device, and what that rank keeps in host memory."""

    peak: int
    weights: int
    gradients: int
    optimizer: int
    overhead: int
    host: int

    @property
    def total(self) -> int:
        return self.peak + self.overhead

    @property
    def activations(self) -> int:
        """With gathered weights and every other passing tensor."""
        return max(0, self.peak - self.weights - self.gradients - self.optimizer)


@dataclass(frozen=True)
class Load:
    """A rank's work in a step: `passes` micro-batches, each of at most so many tokens and documents."""

    tokens: int
    documents: int
    passes: int
    longest_document: int


class _Timeline:
    def __init__(self, live: float = 0) -> None:
        self.live = self.peak = live

    def add(self, size: float) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def spike(self, size: float) -> None:
        self.peak = max(self.peak, self.live + size)

    def run(self, span: Span) -> None:
        self.spike(span.peak)
        self.live += span.end


class StageMemory:
    """The memory of a rank of `stage`, which holds `layers`."""

    def __init__(self, costs: Costs, choice: Choice, optimizer: str, stage: int, layers: range, load: Load) -> None:
        self._costs, self._choice, self._census, self._optimizer = costs, choice, costs.census, optimizer
        self._stage, self._layers = stage, layers
        self._tokens, self._documents, self._passes = load.tokens, load.documents, load.passes
        self._state_bytes, self._step_copies = (_COMPENSATED if costs.precision == "bf16-pure" else _OPTIMIZERS)[
            optimizer
        ]
        self._trained_bytes = costs.trained_item_bytes
        self._variant = costs.variant(choice, load.longest_document)
        self._spans: dict[tuple[int, ...], Span] = {}
        self._last_recomputed = min(layers.stop, choice.recompute) - 1
        self._shard = choice.layout.shard
        self._is_first, self._is_last = stage == 0, stage == choice.layout.pipeline - 1
        self._item_bytes = costs.gathered_item_bytes(choice.engine)
        # gloo copies what it gathers or reduces, where NCCL works in place.
        self._copies_transfers = not costs.on_gpus and self._shard > 1
        self._offloads_activations = choice.offload in ("activations", "all")
        units = {*self._census.whole, self._census.tied, self._census.first_stage, self._census.last_stage}
        self._sizes = {unit: unit.size(self._shard if choice.engine == "fsdp" else 1) for unit in units}
        self._gathered = {unit: size.bytes(self._item_bytes) for unit, size in self._sizes.items()}
        sizes = [self._sizes[unit] for unit in self._census.on_stage(layers, self._is_first, self._is_last)]
        self._weights = sum(size.bytes(self._trained_bytes) for size in sizes) / self._shard
        self._trainable = sum(size.trainable for size in sizes) / self._shard
        in_layers = sum(self._sizes[unit].trainable for unit in self._census.layers[layers.start : layers.stop])
        # What lies outside the layers keeps fp32 state.
        self._outer_state = (
            (8 - self._state_bytes) * (self._trainable - in_layers / self._shard) * (optimizer == "adamw8bit")
        )
        self._largest_trainable = max(size.largest_trainable for size in sizes) / self._shard

    def need(self) -> Need:
        choice, costs = self._choice, self._costs
        held = {
            "weights": self._weights,
            "gradients": self._trained_bytes * self._trainable,
            "optimizer": self._state_bytes * self._trainable + self._outer_state,
        }
        if choice.engine == "zero3":  # In its bf16 mode the fp32 weights are the optimizer's.
            held["weights"] -= self._trainable * (self._trained_bytes - self._item_bytes)
        # Where the host takes the step, it has its own copy of the weights and of their gradients.
        steps_on_copies = choice.offload == "optimizer" or (choice.engine == "zero3" and choice.offload == "all")
        if steps_on_copies:
            held["optimizer"] += 2 * self._trained_bytes * self._trainable
        elif choice.engine == "zero3" and self._item_bytes < self._trained_bytes:
            held["optimizer"] += self._trained_bytes * self._trainable
        moved = {"optimizer": ["optimizer"], "all": list(held)}.get(choice.offload, [])
        if choice.engine == "zero3" and choice.offload == "optimizer":
            moved.append("gradients")
        host = sum(held[kind] for kind in moved) + self._host_extras(held["gradients"])
        if costs.on_gpus:
            held |= dict.fromkeys(moved, 0)
        gradients = held["gradients"]
        passing = {
            "ddp": self._replicated,
            "pipeline": self._pipelined,
            "fsdp": self._sharded,
            "zero3": self._partitioned,
        }
        training = passing[choice.engine](gradients)
        # On the CPU the norm of a bf16 gradient is taken from a copy in fp32.
        copies = max(self._step_copies, self._trained_bytes < 4)
        updating = gradients + (0 if costs.on_gpus else copies * 4 * self._largest_trainable)
        if choice.engine == "pipeline":  # The schedule is kept for the next step, with the gradients that it sent.
            updating += self._pipeline_buffers(gradients_too=True)
        if choice.engine == "zero3":
            updating = self._partitioned_update(gradients)
        running = held["optimizer"] + max(training, updating, self._saving())
        if not costs.has_host_apart:
            running += self._activation_buffers() * self._hidden_states_bytes()
        peak = _MARGIN * (held["weights"] + self._census.buffer_bytes + max(running, self._loading()))
        kinds = {kind: int(size) for kind, size in held.items()}
        return Need(int(peak), **kinds, overhead=self._overhead(peak), host=int(host) * costs.on_gpus)

    def _hidden_states_bytes(self) -> int:
        return self._tokens * self._costs.hidden_bytes(self._choice.engine)

    def _activation_buffers(self) -> int:
        """How many layers' inputs wait in host memory at once."""
        if not self._offloads_activations:
            return 0
        in_flight = min(self._choice.layout.pipeline - self._stage, self._passes)
        return in_flight * len(range(self._layers.start, self._last_recomputed + 1))

    def _host_extras(self, gradients: float) -> float:
        """Host memory beyond the offloaded weights, gradients and optimizer state themselves."""
        choice = self._choice
        extras: float = self._activation_buffers() * pinned_bytes(self._hidden_states_bytes())
        if choice.offload in ("optimizer", "all"):
            extras += pinning_waste(self._costs, choice.engine, choice.offload, self._shard, self._optimizer)
            if choice.engine == "zero3":  # Its flat gradient exists twice while it is pinned, before any state does.
                extras += max(0, gradients - self._state_bytes * self._trainable)
        return extras

    def _overhead(self, peak: float) -> int:
        if not self._costs.on_gpus:
            return 0
        layout, engine = self._choice.layout, self._choice.engine
        groups = 1 + (layout.context > 1) + (1 < layout.shard < layout.devices) + (engine == "pipeline") * 2
        # Counted for one device too, so that a copy's need is the same on any number of them.
        return int(CONTEXT_BYTES + NCCL_GROUP_BYTES * groups + FRAGMENTATION * peak)

    def _span(self, part: int | str, is_backward: bool, keeps_gradients: bool = True) -> Span:
        if isinstance(part, str):
            return self._costs.span(self._variant, part, is_backward, False, self._tokens, 1, keeps_gradients)
        # Layers differ only by their kind and by where they lie among the recomputed ones.
        place = part - self._last_recomputed
        key = (
            self._census.kinds[part],
            is_backward,
            keeps_gradients,
            max(-1, min(place, 1)),
            part == self._layers.start,
            self._is_rebuilt(part),
        )
        if key not in self._spans:
            self._spans[key] = self._layer_span(part, is_backward, keeps_gradients)
        return self._spans[key]

    def _is_rebuilt(self, layer: int) -> bool:
        """Whether it is the second of a pair, and so keeps no input."""
        return self._choice.pair_layers and layer <= self._last_recomputed and (layer - self._layers.start) % 2 == 1

    def _layer_span(self, layer: int, is_backward: bool, keeps_gradients: bool) -> Span:
        kind, is_recomputed = self._census.kinds[layer], layer <= self._last_recomputed
        span = self._costs.span(
            self._variant, kind, is_backward, is_recomputed, self._tokens, self._documents, keeps_gradients
        )
        if is_recomputed and self._choice.keep_attention:
            # The trace has it made in the backward pass, where it is now already there.
            kept = self._tokens * self._costs.attention_output_bytes(layer) * (-1 if is_backward else 1)
            span = Span(span.peak + kept, span.end + kept, span.gradients)
        moved = self._hidden_states_bytes()
        if self._is_rebuilt(layer):
            if not is_backward:
                return Span(span.peak, span.end - moved, span.gradients)
            return Span(max(span.peak + moved, self._span(layer - 1, False).peak), span.end + moved, span.gradients)
        if not (is_recomputed and self._offloads_activations):
            return span
        if not is_backward:
            return Span(span.peak, span.end - moved, span.gradients)
        # The layer before's input returns now, and this one's too if no later layer fetched it.
        arriving = moved * ((layer == self._last_recomputed) + (layer != self._layers.start))
        return Span(span.peak + arriving, span.end + arriving, span.gradients)

    def _loading(self) -> float:
        """Tensors are read one at a time. Quantizing one takes it, its copy in the compute type and its scales."""
        quantizing = self._census.largest_quantized * (2 * self._costs.item_bytes + 1)
        return max(quantizing, self._census.largest_bytes * (self._choice.engine == "zero3"))

    def _saving(self) -> float:
        """One gathered tensor, twice over while it is put together."""
        return 2 * self._largest_trainable * self._shard * self._item_bytes * (self._shard > 1)

    def _one_pass(self, line: _Timeline, keeps_gradients: bool) -> float:
        """Returns what the forward pass leaves for the backward one."""
        parts: list[int | str] = [*[BEFORE] * self._is_first, *self._layers, *[AFTER] * self._is_last]
        start = line.live
        for part in parts:
            line.run(self._span(part, False))
        hidden = self._hidden_states_bytes()
        # The trace makes the embeddings before the layers, and lets go of them after.
        line.live += hidden * (self._is_last - self._is_first)
        kept = line.live - start
        line.add(hidden * (not self._is_last))  # The gradient that arrives is copied out of its padding.
        for part in reversed(parts):
            line.run(self._span(part, True, keeps_gradients))
            if part == AFTER and not self._is_first and not keeps_gradients:
                # In the trace, a tied head's gradient waits for the embedding's.
                line.live -= self._trained_bytes * self._sizes[self._census.tied].trainable
        return kept

    def _replicated(self, gradients: float) -> float:
        line = _Timeline(gradients)
        self._one_pass(line, keeps_gradients=False)
        return line.peak

    def _pipeline_buffers(self, gradients_too: bool = False) -> float:
        """A stage has a buffer for each micro-batch of a round, from each neighbour."""
        per_round = max(round_sizes(self._passes, self._choice.layout.pipeline))
        from_earlier = 0 if self._is_first else 2 if gradients_too else 1
        return per_round * self._hidden_states_bytes() * (from_earlier + (0 if self._is_last else 1))

    def _pipelined(self, gradients: float) -> float:
        stages, hidden = self._choice.layout.pipeline, self._hidden_states_bytes()
        per_round = max(round_sizes(self._passes, stages))
        own = hidden * (not self._is_first)
        first, later = _Timeline(own), _Timeline(own + gradients)
        kept = self._one_pass(first, keeps_gradients=True) + own
        self._one_pass(later, keeps_gradients=False)
        in_flight = min(stages - self._stage, per_round)
        still_in_flight = in_flight if self._passes > in_flight else in_flight - 1
        peaks = [first.peak + kept * (in_flight - 1), (later.peak + kept * (still_in_flight - 1)) * (self._passes > 1)]
        # The gradient being sent back, and the output being sent on.
        return self._pipeline_buffers() + max(peaks) + hidden * (stages > 1)

    def _sharded(self, gradients: float) -> float:
        """A step's first pass, one like those between, and its last. Each leaves only gradients and kept weights."""
        line, kept = _Timeline(), self._choice.keep_gathered
        layout = self._choice.layout
        # A sum that waits for the other groups stays in fp32.
        waits = layout.shard < layout.devices and self._choice.offload != "all" and self._passes > 1
        item_bytes = (4 if waits else self._trained_bytes) * (gradients > 0)
        count = min(self._passes, 2 if kept == "none" else 3)
        for number in range(1, count + 1):
            if kept != "none" or number == count:  # When all is gathered anew, the last pass holds the most.
                self._sharded_pass(line, number == 1, number == count, item_bytes)
            line.live = sum(self._gathered[unit] for unit in self._census.whole) * (kept != "none")
            line.live += self._trainable * (4 * self._shard if kept == "all" else item_bytes)
        return line.peak

    def _sharded_pass(self, line: _Timeline, is_first: bool, is_last: bool, gradient_item_bytes: int) -> None:
        census, is_split, kept = self._census, self._shard > 1, self._choice.keep_gathered
        regathers = kept == "none"
        # In fp32 a whole gradient that stays is added to as it comes; in 16 bits, once its unit is done.
        adds_at_once = kept == "all" and not is_first and self._item_bytes == 4
        keeps_fp32_sums = self._shard < self._choice.layout.devices and self._trained_bytes < 4
        waiting = reducing = 0.0  # The last gather's buffer, and the last reduction's.

        def gather(unit: Unit) -> None:
            nonlocal waiting
            if (size := self._gathered[unit]) and (regathers or is_first):
                line.spike(size * (is_split + self._copies_transfers))
                line.add(size * is_split - waiting)
                line.add(size)
                waiting = size * is_split

        def prefetch(unit: Unit) -> None:
            size = self._gathered[unit] * is_split * regathers
            line.add(size)
            line.spike(size * self._copies_transfers)

        def regather(unit: Unit) -> None:
            line.spike(self._gathered[unit] * regathers)
            line.add(self._gathered[unit] * (not is_split) * regathers)

        def backward(part: int | str) -> float:
            line.run(span := self._span(part, True, not adds_at_once))
            return span.gradients * (not adds_at_once)

        def reduce(unit: Unit, finished: float) -> None:
            nonlocal reducing
            elements = self._sizes[unit].trainable
            size = 4 * elements
            if kept == "all" and self._passes > 1:
                line.spike(4 * self._sizes[unit].largest_trainable * (is_first and self._item_bytes < 4))
                line.add(size * is_first - finished)
                if not is_last:
                    return
                finished = size
            line.add(-self._gathered[unit] * (regathers or is_last))
            if size:
                line.add(-reducing)
                line.add(size)
                line.add(-finished)
                line.spike(size / self._shard + size * self._copies_transfers)
                line.add(gradient_item_bytes * elements / self._shard * (is_first or kept == "all"))
                if is_last and keeps_fp32_sums:  # Until the backward pass ends, a gradient is held in both types.
                    line.add((2 if gradient_item_bytes == 4 else 4) * elements / self._shard)
                reducing = size

        gather(census.rest)
        gather(census.embedding)
        line.run(self._span(BEFORE, False))
        line.add(-self._gathered[census.embedding] * regathers)
        for layer in self._layers:
            gather(census.layers[layer])
            line.run(self._span(layer, False))
            line.add(-self._gathered[census.layers[layer]] * regathers)
        gather(census.head)
        line.run(self._span(AFTER, False))
        line.add(-waiting)

        earlier = [census.embedding, *census.layers]
        prefetch(earlier[-1])
        finished = backward(AFTER)
        # A gloo thread keeps its last transfer.
        lingering = self._gathered[census.head] * self._copies_transfers * (regathers or is_first)
        line.live += lingering
        reduce(census.head, finished)
        line.live -= lingering
        for layer in reversed(self._layers):
            if not self._is_rebuilt(layer + 1):
                regather(census.layers[layer])
            prefetch(earlier[layer])
            if self._is_rebuilt(layer):
                regather(earlier[layer])
            reduce(census.layers[layer], backward(layer))
        if self._sizes[census.embedding].trainable:
            regather(census.embedding)
        reduce(census.rest if census.is_tied else census.embedding, backward(BEFORE))

    def _bucket_bytes(self) -> float:
        return 4 * min(max(sum(unit.elements) for unit in self._census.layers), BUCKET_ELEMENTS, self._census.trainable)

    def _partitioned(self, gradients: float) -> float:
        census, is_split = self._census, self._shard > 1
        line = _Timeline(gradients + self._bucket_bytes())
        ends = [census.tied] * 2 if census.is_tied else [census.embedding, census.head]
        units: dict[int | str, Unit] = {BEFORE: ends[0], **dict(enumerate(census.layers)), AFTER: ends[1]}
        order = [(part, False) for part in units] + [(part, True) for part in reversed(units)]
        bucket, waiting = self._bucket_bytes(), 0.0
        # Reducing takes the result, a share of the input, and on gloo a copy of it.
        reducing = 1 / self._shard + self._copies_transfers
        for (part, is_backward), (following, _) in zip(order, [*order[1:], order[-1]], strict=True):
            size, span = self._gathered[units[part]], self._span(part, is_backward, keeps_gradients=False)
            ahead = self._gathered[units[following]] * (is_split and self._costs.on_gpus)
            line.add(size + ahead)
            line.spike(waiting + max(size * is_split, waiting * reducing))  # Gathered flat, then copied into shape.
            line.spike(span.peak + bucket * (1 + reducing) * self._fills_bucket(units[part]) * is_backward)
            line.live += span.end - size - ahead
            # A gradient too large for the bucket is kept until the next one comes.
            waiting = span.gradients if not isinstance(part, int) and span.gradients > bucket else 0
        line.spike(max(waiting * (1 + reducing), bucket * (1 + reducing)))
        return line.peak

    def _fills_bucket(self, unit: Unit) -> bool:
        return 2 * 4 * self._sizes[unit].trainable > self._bucket_bytes() and unit in self._census.layers

    def _partitioned_update(self, gradients: float) -> float:
        """It steps a group at a time, on a flat copy of that group's gradients."""
        group = self._trained_bytes * min(self._trainable, BUCKET_ELEMENTS + self._largest_trainable) * (gradients > 0)
        copies = 0 if self._choice.offload in ("optimizer", "all") else 1  # The host keeps its copy.
        return gradients + self._bucket_bytes() + group * (copies + self._step_copies * (not self._costs.on_gpus))
