"""Running one optimizer step or one evaluation. The same code serves every parallelism engine."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from launcher.data.batches import Batch, PackedSequence, SequenceSet
from launcher.data.corpus import Corpus
from launcher.engines.base import Engine
from launcher.engines.optim.schedule import LossScale
from launcher.engines.optim.shard import OptimizerShard
from launcher.errors import RunFailed
from launcher.hardware.scheduling import yielding_to_transfers
from launcher.model.forward.micro_batch import MicroBatch, MicroBatchMaker
from launcher.objectives.base import Objective
from launcher.objectives.load_balancing import RouterBalance
from launcher.parallel.collectives import gather_from_ranks, sum_over_ranks
from launcher.recipe.schema import OptimizerSection, TrainSection
from launcher.runs.checkpoints.manifest import Manifest
from launcher.runs.checkpoints.state import TrainedValues, restore
from launcher.training.feedback import measure_baseline
from launcher.training.images import ImageSupport
from launcher.training.micro_batching import LocalBatch, local_batch

# The watchdog reads this flag. It means that a rank which is blocked in this module is waiting for another rank, and so
# did not cause the stall.
WAITS_FOR_OTHER_RANKS = True
_MOST_EXAMPLES_LISTED = 20
# A function that is called with a micro-batch's documents, the micro-batch, and what the objective measured on it.
Inspect = Callable[[PackedSequence, MicroBatch, torch.Tensor], None]
Check = Callable[[dict[str, float]], None]


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float | None  # None for a step that fp16's loss scaling skipped.
    tokens: int
    targets: int
    router_loss: float | None
    # The training objective's metrics by name, such as `token_accuracy`, or `reward_margin` for preference tuning.
    metrics: dict[str, float]


class Trainer:
    """Splits a batch into this rank's micro-batches, and trains or evaluates on them.

    The parallelism engine, such as FSDP, runs the forward and backward passes.
    """

    def __init__(
        self, engine: Engine, objective: Objective, maker: MicroBatchMaker, settings: TrainSection, images: ImageSupport
    ) -> None:
        self.images = images
        self.engine = engine
        self.objective = objective
        self._maker = maker
        self._settings = settings
        self._plan = engine.setup.plan
        self.loss_scale = LossScale.for_precision(self._plan.precision)
        # The next step's batch, with its micro-batches already on the device.
        self._prefetched: tuple[Batch, LocalBatch] | None = None
        self._routers = None
        if settings.router_loss:
            self._routers = RouterBalance(engine.model, lambda: engine.training_model.batch.token_weights, maker.device)

    def warm_up(self, corpus: Corpus) -> None:
        """Run a micro-batch of only padding, so that the parallelism engine allocates its buffers before step 1."""
        self.engine.warm_up(self._maker.make(corpus, []))
        # Reset the device's busy-time counter, so that the warm-up is not counted as part of the first step.
        self.engine.setup.activity.take_busy_seconds()

    def restore(self, manifest: Manifest, optimizer: OptimizerSection) -> None:
        """Restore the optimizer state and the loss scale from the checkpoint that the weights were loaded from."""
        weights = self.engine.setup.initial
        assert isinstance(weights, TrainedValues)
        for shard in self.optimizer_shards():
            restore(shard, weights.saved, optimizer, self.engine.setup.activity.beat)
        if manifest.precision == self._plan.precision:
            self.loss_scale.value = manifest.loss_scale
            self.loss_scale.good_steps = manifest.steps_at_loss_scale

    def optimizer_shards(self) -> list[OptimizerShard]:
        """List the trainable weights that this rank updates, with their optimizer state."""
        of_tower = self.images.optimizer.optimizer_shards() if self.images.optimizer else []
        return [*self.engine.optimizer_shards(), *of_tower]

    def running(self) -> AbstractContextManager[None]:
        """Return the context manager to run steps in.

        When training on the CPU, it gives gloo's communication threads priority over the computation.
        """
        return yielding_to_transfers(self._plan.device_type)

    def train(
        self,
        step: int,
        sequences: SequenceSet,
        batch: Batch,
        learning_rate: float,
        upcoming: Batch,
        check: Check | None = None,
    ) -> StepResult:
        """Take one optimizer step on `batch`.

        To keep the device busy, the host first queues the whole step and prepares the next batch, `upcoming`. Only then
        does the host read the results, which makes it wait for the device. `check` gets the step's metrics before
        the weights change, and may raise an error.
        """
        if self._prefetched and self._prefetched[0] is batch:
            local = self._prefetched[1]
        else:
            local = self._local_batch(sequences, batch)
        count = self.objective.count(sequences, batch)
        scale = self.loss_scale.value
        local.set_baseline(self._baseline(sequences, [batch]))

        with self._balancing_experts(step, local.micro_batches):
            self._seed(step)
            losses = self.engine.accumulate(local.micro_batches, 1 / count, scale)
        pending_metrics = self._local_metrics(local)
        if check:
            self._finite_sum("loss", step, sequences, local, losses)
            check(self.objective.mean_metrics(self._all_reduce_metrics(pending_metrics), count))
        pending_norm = self._update(learning_rate, losses, sequences.has_images(batch))
        self._prefetched = (upcoming, self._local_batch(sequences, upcoming)) if upcoming else None

        # Reading the loss is this step's first synchronisation: the host now waits for the device to finish the queued
        # work.
        loss = self._finite_sum("loss", step, sequences, local, losses) / count
        norm = float(pending_norm)
        if math.isfinite(norm):
            self.loss_scale.count_good_step()
        elif not self.loss_scale.back_off():
            raise self._not_finite("gradient", step, sequences, batch)
        metrics = self.objective.mean_metrics(self._all_reduce_metrics(pending_metrics), count)
        return StepResult(
            loss=loss,
            grad_norm=norm if math.isfinite(norm) else None,
            tokens=sum(map(sequences.tokens, batch)),
            targets=sequences.targets(batch),
            router_loss=float(self._routers.loss) if self._routers else None,
            metrics=metrics,
        )

    def _update(self, learning_rate: float, losses: torch.Tensor, has_images: bool) -> torch.Tensor:
        """Update the language model and the vision tower, clipping both by one norm, and return that norm.

        The tower is left alone in a step without images, just as a torch optimizer skips a parameter without gradient.
        """
        scale = self.loss_scale.value
        tower = self.images.optimizer
        if not (tower and has_images):
            return self.engine.update(learning_rate, scale, losses)
        tower_norm = tower.reduce_gradients(self.engine.gradient_divisor)
        norm = self.engine.update(learning_rate, scale, losses, tower_norm)
        tower.update(learning_rate, scale, norm)
        return norm

    def evaluate(self, step: int, sequences: SequenceSet, inspect: Inspect | None = None) -> dict[str, float]:
        """Return the loss and the training objective's metrics, such as `token_accuracy`, averaged over `sequences`.

        If the data comes from several sources, the result also has each source's loss, under the key `loss/<source>`.
        """
        totals: dict[str, float] = defaultdict(float)
        source_losses = {}
        # One baseline serves all the sequences, so that the result does not depend on the batch size.
        baseline = self._baseline(sequences, sequences.batches(shuffle_seed=None))
        for source, source_sequences in sequences.by_source().items():
            loss_before = totals["loss"]
            for batch in source_sequences.batches(shuffle_seed=None):
                local = self._local_batch(source_sequences, batch)
                local.set_baseline(baseline)
                losses = self._forward_only(local.micro_batches)
                totals["loss"] += self._finite_sum("evaluation loss", step, source_sequences, local, losses)
                for name, total in self._all_reduce_metrics(self._local_metrics(local, inspect)).items():
                    totals[name] += total
            source_count = self.objective.count(source_sequences, source_sequences.sequences)
            source_losses[f"loss/{source}"] = (totals["loss"] - loss_before) / source_count
        count = self.objective.count(sequences, sequences.sequences)
        means = self.objective.mean_metrics(totals, count)
        has_several_sources = len(sequences.corpus.places.sources) > 1
        return means | source_losses if has_several_sources else means

    def mean_loss(self, sequences: SequenceSet, batch: Batch) -> float:
        """Measure one batch's loss without training on it. The result may be infinite or NaN."""
        local = self._local_batch(sequences, batch)
        local.set_baseline(self._baseline(sequences, [batch]))
        losses = self._forward_only(local.micro_batches)
        return sum_over_ranks([sum(losses.tolist())])[0] / self.objective.count(sequences, batch)

    def score(self, sequences: SequenceSet, batch: Batch) -> dict[int, float]:
        """Return `reply_log_probs` for the reference model, and raise `RunFailed` if any is not finite."""
        scores = self.reply_log_probs(sequences, batch)
        if suspects := [document for document, score in scores.items() if not math.isfinite(score)]:
            raise self._not_finite("reference's log-probability", 1, sequences, [suspects])
        return scores

    def _baseline(self, sequences: SequenceSet, batches: Iterable[Batch]) -> float:
        """Return KTO's baseline for `batches`, from a pass without gradients. Return 0 for any other objective."""
        return 0.0 if sequences.mismatched is None else measure_baseline(self.reply_log_probs, sequences, batches)

    def reply_log_probs(self, sequences: SequenceSet, batch: Batch) -> dict[int, float]:
        """Return the summed log-probability of each document's reply.

        The dict is keyed by the document's index in the corpus. Every rank gets the whole dict.
        """
        self._forward_only(self._local_batch(sequences, batch).micro_batches)
        local_scores: dict[int, float] = {}
        for micro_batch, log_probs in self.engine.training_model.take_measured().items():
            replies = micro_batch.replies
            if replies and replies.group.rank == 0:
                local_scores |= zip(replies.documents, log_probs.tolist(), strict=True)
        scores: dict[int, float] = {}
        for rank_scores in gather_from_ranks(local_scores):
            scores |= rank_scores
        return scores

    def _local_batch(self, sequences: SequenceSet, batch: Batch) -> LocalBatch:
        return local_batch(sequences, batch, self.engine, self.objective, self._maker, self.images.loader)

    def _forward_only(self, micro_batches: list[MicroBatch]) -> torch.Tensor:
        model = self.engine.training_model
        # Each forward pass leaves tensors on the model for computing metrics such as `token_accuracy`. Discard those
        # that earlier forward passes left.
        model.take_measured()
        model.eval()
        with torch.no_grad():
            losses = self.engine.losses(micro_batches)
        model.train()
        return losses

    def _seed(self, step: int) -> None:
        """Seed dropout from the step and the rank, so that checkpoints do not need to store the RNG state."""
        torch.manual_seed(zlib.crc32(f"{self._settings.seed} {step} {dist.get_rank()}".encode()))

    @contextmanager
    def _balancing_experts(self, step: int, micro_batches: list[MicroBatch]) -> Iterator[None]:
        """If `train.router_loss` is set, count the step's tokens per MoE expert before the first backward pass.

        The gradient of the load-balancing loss depends on the counts over the whole step. With one micro-batch, the
        normal forward pass gives those counts. With several micro-batches, or with pipeline parallelism, an extra
        forward pass has to run first.
        """
        routers = self._routers
        if routers is None:
            yield
            return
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

    def _local_metrics(self, local: LocalBatch, inspect: Inspect | None = None) -> torch.Tensor | None:
        """Sum the training objective's metrics, such as `token_accuracy`, over this rank's micro-batches.

        Returns a tensor on the device with one element per metric, or None if this rank measured none.
        """
        measured = self.engine.training_model.take_measured()
        sums = []
        for documents, micro_batch in zip(local.documents, local.micro_batches, strict=True):
            if micro_batch in measured:
                sums.append(self.objective.sum_metrics(measured[micro_batch], micro_batch))
                if inspect and documents:
                    inspect(documents, micro_batch, measured[micro_batch])
        reported = [values for values in sums if values is not None]
        return torch.stack(reported).sum(0) if reported else None

    def _all_reduce_metrics(self, local_sums: torch.Tensor | None) -> dict[str, float]:
        names = self.objective.metrics
        if not names:
            return {}
        values = [0.0] * len(names) if local_sums is None else local_sums.tolist()
        return dict(zip(names, sum_over_ranks(values), strict=True))

    def _finite_sum(
        self, what: str, step: int, sequences: SequenceSet, local: LocalBatch, losses: torch.Tensor
    ) -> float:
        """Sum the micro-batches' losses over all ranks. If the sum is not finite, every rank raises the same error."""
        local_losses = losses.tolist()
        total = sum_over_ranks([sum(local_losses)])[0]
        if math.isfinite(total):
            return total
        pairs = zip(local.documents, local_losses, strict=True)
        local_suspects = [documents for documents, loss in pairs if not math.isfinite(loss)]
        suspects = [documents for of_rank in gather_from_ranks(local_suspects) for documents in of_rank]
        raise self._not_finite(what, step, sequences, suspects)

    def _not_finite(
        self, what: str, step: int, sequences: SequenceSet, suspects: Sequence[PackedSequence]
    ) -> RunFailed:
        documents = sorted({document for sequence in suspects for document in sequence})
        places = list(dict.fromkeys(map(sequences.corpus.place, documents)))
        listed = ", ".join(places[:_MOST_EXAMPLES_LISTED])
        if len(places) > _MOST_EXAMPLES_LISTED:
            listed += f" and {len(places) - _MOST_EXAMPLES_LISTED} more"
        advice = "use train.precision=fp32 or bf16" if self._plan.precision == "fp16" else "lower optimizer.lr"
        return RunFailed(
            f"the {what} of step {step} is not finite, so the run stopped before the next update.\n"
            f"  Examples: {listed or 'none in particular; the weights themselves may not be finite'}\n"
            f"  Check those examples, or {advice}."
        )
