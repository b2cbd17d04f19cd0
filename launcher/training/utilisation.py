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

# A matmul's backward pass makes one more of its size for each input that needs a gradient.
_PASSES_IF_TRAINED, _PASSES_IF_FROZEN = 3, 2


class Utilisation:
    def __init__(self, job: PlannedModel, devices: Sequence[Device]) -> None:
        plan, spec, traits = job.plan, job.spec, job.spec.traits
        is_fp32 = plan.precision == "fp32"
        self._peak_flops = sum(device.speed.single_flops if is_fp32 else device.speed.half_flops for device in devices)
        self._per_token = plan.flops_per_token
        head_passes = _PASSES_IF_TRAINED if spec.adapter is None or spec.trains_embeddings else _PASSES_IF_FROZEN
        self._per_target = head_passes * 2 * traits.hidden_size * traits.vocabulary
        # By sliding window. A pair of tokens takes two matmuls, for its score and for its value.
        self._per_pair: Counter[int | None] = Counter()
        for site in traits.attention.values():
            self._per_pair[site.window] += _PASSES_IF_TRAINED * 2 * 2 * site.heads * site.head_dim

    def flops(self, sequences: SequenceSet, batch: Batch) -> float:
        documents = [document for sequence in batch for document in sequence]
        lengths, shared = (
            one[documents].astype(float) for one in (sequences.corpus.lengths, sequences.corpus.shared_prefix_lengths)
        )
        attention = sum(
            flops * (_causal_pairs(lengths, window) - _causal_pairs(shared, window))
            for window, flops in self._per_pair.items()
        )
        return self._per_token * (lengths - shared).sum() + self._per_target * sequences.targets(batch) + attention

    def of_step(self, sequences: SequenceSet, batch: Batch, seconds: float) -> float:
        return float(self.flops(sequences, batch) / seconds / self._peak_flops)


def _causal_pairs(lengths: np.ndarray, window: int | None) -> float:
    """Count the pairs of a query and a key that it sees, in documents of these lengths."""
    within = np.minimum(lengths, window or np.inf)
    return float((within * (within + 1) / 2 + (lengths - within) * within).sum())
