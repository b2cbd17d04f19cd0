"""Model FLOPs utilisation (MFU): the arithmetic that a step needs, over what the devices could do in its time.

Only what the model itself needs counts: no recomputation, no padding, and no gradient of a frozen weight. Attention
counts the pairs of tokens that see each other, and the head counts only the targets.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from launcher.data.batches import Batch, SequenceSet
from launcher.hardware.devices import Device
from launcher.training.job import PlannedModel

# Matmuls of equal size per layer: one forward, and one backward for each operand that needs a gradient.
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
        # Attention FLOPs per query-key pair, summed over the layers with each sliding window. A pair takes part in two
        # matmuls, for the score and for the value.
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
    """Count the query-key pairs of causal attention, within a sliding window if any, in documents of `lengths`."""
    within = np.minimum(lengths, window or np.inf)
    return float((within * (within + 1) / 2 + (lengths - within) * within).sum())
