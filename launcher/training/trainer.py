"""One optimizer step or one evaluation, the same for every engine."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist

from launcher.data.batches import Batch, PackedSequence, SequenceSet, assign_micro_batches, padded_batches
from launcher.engines.base import Engine
from launcher.engines.optim.schedule import LossScale
from launcher.errors import RunFailed
from launcher.hardware.transfers import to_device
from launcher.model.forward.micro_batch import MicroBatch, MicroBatchMaker
from launcher.objectives.base import Objective
from launcher.objectives.load_balancing import RouterBalance
from launcher.parallel.collectives import gather_from_ranks, sum_over_ranks
from launcher.recipe.schema import TrainSection

# Tells the watchdog that a rank which is stuck here is waiting for another.
WAITS_FOR_OTHER_RANKS = True

# The documents in each of a rank's micro-batches, and those micro-batches.
_Share = tuple[list[PackedSequence], list[MicroBatch]]


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float | None  # None for a step that fp16's loss scaling skipped.
    tokens: int
    targets: int
    router_loss: float | None
    # The objective's own.
    metrics: dict[str, float]


class Trainer:
    """Turns a batch of sequences into this rank's micro-batches, and has the engine train or evaluate on them."""

    def __init__(self, engine: Engine, objective: Objective, maker: MicroBatchMaker, settings: TrainSection) -> None:
        self.engine, self._objective, self._maker, self._settings = engine, objective, maker, settings
        self._plan = engine.setup.plan
        self.loss_scale = LossScale.for_precision(self._plan.precision)
        self._routers = None
        self._ready: tuple[Batch, _Share] | None = None
        if settings.router_loss:
            self._routers = RouterBalance(engine.model, lambda: engine.training_model.batch.token_weights, maker.device)

    def train(
        self, step: int, sequences: SequenceSet, batch: Batch, learning_rate: float, upcoming: Batch
    ) -> StepResult:
        """Take one optimizer step. It is all queued, and `upcoming` made ready, before any result is waited for."""
        documents, micro_batches = (
            self._ready[1] if self._ready and self._ready[0] is batch else self._own_micro_batches(sequences, batch)
        )
        count, scale = self._objective.count(sequences, batch), self.loss_scale.value
        with self._balancing(step, micro_batches, self._routers) if self._routers else nullcontext():
            self._seed(step)
            losses = self.engine.accumulate(micro_batches, 1 / count, scale)
        pending_norm = self.engine.update(learning_rate, scale, losses)
        tally = self._tally(micro_batches)
        self._ready = (upcoming, self._own_micro_batches(sequences, upcoming)) if upcoming else None
        loss = self._finite_sum("loss", step, sequences, documents, losses) / count
        norm = float(pending_norm)
        if math.isfinite(norm):
            self.loss_scale.count_good_step()
        elif not self.loss_scale.back_off():
            raise self._not_finite("gradient", step, sequences, batch)
        tokens = sum(map(sequences.tokens, batch))
        metrics = {name: total / count for name, total in self._summed_metrics(tally).items()}
        grad_norm = norm if math.isfinite(norm) else None
        router_loss = float(self._routers.loss) if self._routers else None
        return StepResult(loss, grad_norm, tokens, sequences.targets(batch), router_loss, metrics)

    def _tally(self, micro_batches: list[MicroBatch]) -> torch.Tensor | None:
        """Sum the objective's metrics over this rank's micro-batches, on the device."""
        measured = self.engine.training_model.take_measured()
        sums = [self._objective.sum_metrics(measured[batch], batch) for batch in micro_batches if batch in measured]
        tallies = [tally for tally in sums if tally is not None]
        return torch.stack(tallies).sum(0) if tallies else None

    def _summed_metrics(self, tally: torch.Tensor | None) -> dict[str, float]:
        if not (names := self._objective.metrics):
            return {}
        own = [0.0] * len(names) if tally is None else tally.tolist()
        return dict(zip(names, sum_over_ranks(own), strict=True))

    def _seed(self, step: int) -> None:
        """Seed dropout by the step and the rank, so that there is no random state to save."""
        torch.manual_seed(zlib.crc32(f"{self._settings.seed} {step} {dist.get_rank()}".encode()))

    @contextmanager
    def _balancing(self, step: int, micro_batches: list[MicroBatch], routers: RouterBalance) -> Iterator[None]:
        """Have the step's routing counted before its first backward pass."""
        weight = self._settings.router_loss * self.loss_scale.value * self.engine.gradient_divisor
        routers.start_counting()
        if len(micro_batches) == 1 and self._plan.engine != "pipeline":
            with self.engine.training_model.register_forward_hook(lambda *_: routers.finish_counting(weight)):
                yield
            return
        self._seed(step)
        with torch.no_grad():
            self.engine.losses(micro_batches)
        routers.finish_counting(weight)
        yield

    def _finite_sum(
        self, what: str, step: int, sequences: SequenceSet, documents: list[PackedSequence], losses: torch.Tensor
    ) -> float:
        own = losses.tolist()
        total = sum_over_ranks([sum(own)])[0]
        if not math.isfinite(total):
            suspects = [part for part, loss in zip(documents, own, strict=True) if not math.isfinite(loss)]
            raise self._not_finite(
                what, step, sequences, [sequence for some in gather_from_ranks(suspects) for sequence in some]
            )
        return total

    def evaluate(self, step: int, sequences: SequenceSet) -> dict[str, float]:
        """Return the mean loss over all of `sequences`, the objective's metrics, and each source's loss if several."""
        totals: dict[str, float] = defaultdict(float)
        of_sources = {}
        for source, own in sequences.by_source().items():
            before = totals["loss"]
            for batch in own.batches(shuffle_seed=None):
                documents, micro_batches = self._own_micro_batches(own, batch)
                losses = self._forward_only(micro_batches)
                totals["loss"] += self._finite_sum("evaluation loss", step, own, documents, losses)
                for name, total in self._summed_metrics(self._tally(micro_batches)).items():
                    totals[name] += total
            of_sources[f"loss/{source}"] = (totals["loss"] - before) / self._objective.count(own, own.sequences)
        count, has_several = (
            self._objective.count(sequences, sequences.sequences),
            len(sequences.corpus.places.sources) > 1,
        )
        return {name: total / count for name, total in totals.items()} | (of_sources if has_several else {})

    def mean_loss(self, sequences: SequenceSet, batch: Batch) -> float:
        """Measure one batch's loss without training on it. It may not be finite."""
        losses = self._forward_only(self._own_micro_batches(sequences, batch)[1])
        return sum_over_ranks([sum(losses.tolist())])[0] / self._objective.count(sequences, batch)

    def score(self, sequences: SequenceSet, batch: Batch) -> dict[int, float]:
        """Give every rank the summed log-probability of each document in a batch of pairs."""
        micro_batches = self._own_micro_batches(sequences, batch)[1]
        self._forward_only(micro_batches)
        own: dict[int, float] = {}
        for micro_batch, log_probs in self.engine.training_model.take_measured().items():
            if (replies := micro_batch.replies) and replies.group.rank == 0:
                own |= zip(replies.documents, log_probs.tolist(), strict=True)
        scores = {document: score for some in gather_from_ranks(own) for document, score in some.items()}
        if suspects := [document for document, score in scores.items() if not math.isfinite(score)]:
            raise self._not_finite("reference's log-probability", 1, sequences, [suspects])
        return scores

    def _forward_only(self, micro_batches: list[MicroBatch]) -> torch.Tensor:
        self.engine.training_model.take_measured()
        self.engine.training_model.eval()
        with torch.no_grad():
            losses = self.engine.losses(micro_batches)
        self.engine.training_model.train()
        return losses

    def _own_micro_batches(self, sequences: SequenceSet, batch: Batch) -> _Share:
        plan = self._plan
        size, layout, traits = plan.micro_batch_size, plan.layout, self.engine.training_model.traits
        if traits.cannot_pack:
            groups = [group for sequence in batch for group in self._objective.groups(sequence)]
            room = 0 if traits.cannot_pad else plan.micro_batch_tokens
            least = layout.data * layout.micro_batches(len(batch), size)
            batch, size = padded_batches(groups, sequences.corpus.lengths, room, least, layout.data), 1
        costs = [sequences.cost(sequence, traits.hidden_size) for sequence in batch]
        shares = assign_micro_batches(costs, layout.data, layout.micro_batches(len(batch), size), size)
        own = shares[layout.data_index(dist.get_rank())]
        documents: list[PackedSequence] = [
            [document for index in indices for document in batch[index]] for indices in own
        ]
        micro_batches = [self._maker.make(sequences.corpus, part) for part in documents]
        for part, micro_batch in zip(documents, micro_batches, strict=True):
            if micro_batch.replies and sequences.reference is not None:
                values = torch.from_numpy(sequences.reference[list(part)])
                micro_batch.replies.reference = to_device(values, self._maker.device)
        return documents, micro_batches

    def _not_finite(
        self, what: str, step: int, sequences: SequenceSet, suspects: Sequence[PackedSequence]
    ) -> RunFailed:
        places = list(
            dict.fromkeys(sequences.corpus.place(number) for number in sorted({n for r in suspects for n in r}))
        )
        listed = ", ".join(places[:20]) + (f" and {len(places) - 20} more" if len(places) > 20 else "")
        advice = "use train.precision=fp32 or bf16" if self._plan.precision == "fp16" else "lower optimizer.lr"
        return RunFailed(
            f"the {what} of step {step} is not finite, so the run stopped before the next update.\n"
            f"  Examples: {listed or 'none in particular; the weights themselves may not be finite'}\n"
            f"  Check those examples, or {advice}."
        )
