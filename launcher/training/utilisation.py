"""Model FLOPs utilisation (MFU): the model's useful FLOPs per second, as a fraction of the devices' peak rate.

Only the FLOPs that the model itself needs are counted. Recomputation, padding and gradients of frozen weights are left
out. Attention is counted only for the query-key pairs that are not masked. The output head is counted only for the
tokens that contribute to the loss."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from launcher.data.batches import Batch, SequenceSet
from launcher.hardware.devices import Device
from launcher.training.job import PlannedModel

# The number of equal-sized matmuls that a linear layer runs in one step. There is one in the forward pass, one for the
# input's gradient, and one for the weight's gradient unless the weight is frozen.
_PASSES_IF_TRAINED = 3
_PASSES_IF_FROZEN = 2


class Utilisation:
    def __init__(self, job: PlannedModel, devices: Sequence[Device]) -> None:
        plan = job.plan
        spec = job.spec
        traits = spec.traits
        is_fp32 = plan.precision == "fp32"
        self._peak_flops = sum(device.speed.single_flops if is_fp32 else device.speed.half_flops for device in devices)
        self._per_token = plan.flops_per_token
        head_passes = _PASSES_IF_TRAINED if spec.adapter is None or spec.trains_embeddings else _PASSES_IF_FROZEN
        self._per_target = head_passes * 2 * traits.hidden_size * traits.vocabulary
        # Maps each sliding-window size (None for full attention) to the attention FLOPs per query-key pair, summed over
        # the layers with that window. Each pair takes part in two matmuls: one for the attention score, and one for
        # weighting the value.
        self._per_pair: Counter[int | None] = Counter()
        for site in traits.attention.values():
            self._per_pair[site.window] += _PASSES_IF_TRAINED * 2 * 2 * site.heads * site.head_dim

    def flops(self, sequences: SequenceSet, batch: Batch) -> float:
        documents = [document for sequence in batch for document in sequence]
        lengths = sequences.corpus.lengths[documents].astype(float)
        shared = sequences.corpus.shared_prefix_lengths[documents].astype(float)
        attention = sum(
            flops * (_causal_pairs(lengths, window) - _causal_pairs(shared, window))
            for window, flops in self._per_pair.items()
        )
        return self._per_token * (lengths - shared).sum() + self._per_target * sequences.targets(batch) + attention

    def of_step(self, sequences: SequenceSet, batch: Batch, seconds: float) -> float:
        return float(self.flops(sequences, batch) / seconds / self._peak_flops)


def _causal_pairs(lengths: np.ndarray, window: int | None) -> float:
    """Return the number of unmasked query-key pairs in causal attention over documents with the given `lengths`.

    `window` is the size of the sliding attention window, or None for full attention.
    """
    within = np.minimum(lengths, window or np.inf)
    return float((within * (within + 1) / 2 + (lengths - within) * within).sum())
