"""Dealing a step's sequences out to the data-parallel ranks, as micro-batches."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from launcher.data.batches import (
    Batch,
    PackedSequence,
    SequenceSet,
    assign_micro_batches,
    filled_micro_batches,
    padded_batches,
)
from launcher.data.images.prefetching import ImageLoader, ImageQueue
from launcher.data.images.table import ImageTable
from launcher.data.rollouts import RolloutSet
from launcher.engines.base import Engine
from launcher.hardware.meters import Activity
from launcher.hardware.transfers import to_device
from launcher.kernels.attention.backends import make_kernel
from launcher.model.configuration import rotary_follows_length
from launcher.model.forward.micro_batch import MicroBatch, MicroBatchMaker
from launcher.model.forward.training_model import TrainingModel
from launcher.model.vision.placing import ImagePlacer
from launcher.objectives.base import Objective
from launcher.parallel.context_group import ContextGroup
from launcher.parallel.mesh import Mesh
from launcher.parallel.plans import fused_operations
from launcher.training.job import PlannedModel


@dataclass(frozen=True)
class LocalBatch:
    """This rank's share of one step's batch: its micro-batches, and the corpus indices of the documents in each."""

    documents: list[PackedSequence]
    micro_batches: list[MicroBatch]

    def set_baseline(self, baseline: float) -> None:
        """Give KTO's baseline to every micro-batch that has replies."""
        for micro_batch in self.micro_batches:
            if micro_batch.replies:
                micro_batch.replies.baseline = baseline


def micro_batch_maker(job: PlannedModel, model: TrainingModel, mesh: Mesh, activity: Activity) -> MicroBatchMaker:
    traits = job.spec.traits
    uses_ulysses = job.plan.choice.uses_ulysses
    uses_all_to_all = uses_ulysses or bool(traits.recurrent)
    uses_ring = bool(traits.attention) and not uses_ulysses
    group = ContextGroup(mesh.context_group(), activity.waiting)
    group.connect(mesh.device, uses_all_to_all, uses_ring)
    kernel = make_kernel(job.plan.attention, mesh.device.type) if traits.attention else None
    fused = fused_operations(job.plan.kernels)
    placer = ImagePlacer(model.model, job.spec.image_traits) if job.image_corpus else None
    return MicroBatchMaker(group, kernel, mesh.device, uses_ulysses, not traits.cannot_pack, fused, placer)


def local_batch(
    sequences: SequenceSet,
    batch: Batch,
    engine: Engine,
    objective: Objective,
    maker: MicroBatchMaker,
    image_loader: ImageLoader | None,
) -> LocalBatch:
    """Split `batch` among the data-parallel ranks, and return this rank's micro-batches.

    Every rank computes the same split on its own, so no communication is needed.
    """
    plan = engine.setup.plan
    layout = plan.layout
    traits = engine.training_model.traits
    sequences_per_micro_batch = 1 if isinstance(sequences, RolloutSet) else plan.micro_batch_size
    if traits.cannot_pack:
        # This model cannot take packed sequences, so it gets padded rows. Regroup the batch's documents by length, and
        # make each group one micro-batch.
        examples = [example for sequence in batch for example in objective.groups(sequence)]
        token_limit = 0 if traits.cannot_pad else plan.micro_batch_tokens
        fewest = layout.data * layout.micro_batches(len(batch), sequences_per_micro_batch)
        batch = padded_batches(examples, sequences.corpus.lengths, token_limit, fewest, layout.data)
        sequences_per_micro_batch = 1
    elif sequences.may_be_repacked and not rotary_follows_length(engine.model.config):
        room = plan.micro_batch_tokens * layout.context
        batch = filled_micro_batches(sequences, batch, room, layout.data * layout.pipeline, layout.data)
        sequences_per_micro_batch = 1

    costs = [sequences.cost(sequence, traits.hidden_size, plan.image_token_cost) for sequence in batch]
    micro_batches_per_rank = layout.micro_batches(len(batch), sequences_per_micro_batch)
    by_rank = assign_micro_batches(costs, layout.data, micro_batches_per_rank, sequences_per_micro_batch)
    documents: list[PackedSequence] = [
        [document for index in indices for document in batch[index]]
        for indices in by_rank[layout.data_index(dist.get_rank())]
    ]
    micro_batches = [maker.make(sequences.corpus, numbers) for numbers in documents]
    for numbers, micro_batch in zip(documents, micro_batches, strict=True):
        if micro_batch.replies and sequences.reference is not None:
            scores = torch.from_numpy(sequences.reference[list(numbers)])
            micro_batch.replies.reference = to_device(scores, maker.device)
        if isinstance(sequences, RolloutSet):
            _add_advantages(micro_batch, sequences, maker.device)
    for micro_batch in micro_batches:
        objective.prefetch(sequences.corpus, micro_batch)
    if image_loader and sequences.corpus.images:
        _start_decoding(micro_batches, sequences.corpus.images, image_loader.queue())
    return LocalBatch(documents, micro_batches)


def _add_advantages(micro_batch: MicroBatch, rollouts: RolloutSet, device: torch.device) -> None:
    advantages, log_probs = rollouts.of_targets(micro_batch.token_ranges)
    micro_batch.advantages = to_device(torch.from_numpy(advantages), device)
    if log_probs is not None:
        micro_batch.sampler_log_probs = to_device(torch.from_numpy(log_probs), device)


def _start_decoding(micro_batches: list[MicroBatch], table: ImageTable, queue: ImageQueue) -> None:
    for micro_batch in micro_batches:
        if images := micro_batch.images:
            queue.expect([table.file(digest) for digest in images.digests])
            images.inputs_of = lambda digest: queue.take(table.file(digest))
