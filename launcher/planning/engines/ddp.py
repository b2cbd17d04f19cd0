"""The planner's memory model for DDP.

Every rank holds the whole model. DDP's gradient buckets stay allocated, and each new gradient is added into them.
"""

from launcher.planning.costs.stage import Timeline
from launcher.planning.engines.memory import EngineMemory
from launcher.planning.engines.rules import EngineRules


class DdpMemory(EngineMemory):
    def loading_peak(self) -> float:
        """Return the peak bytes while the weights are loaded, minus the bytes of the fully loaded weights.

        The peak comes while the largest weight is being quantized. The parameters that are loaded after that weight
        take no memory yet, so their bytes are subtracted.
        """
        return super().loading_peak() - self.counts.bytes_loaded_later

    def training_peak(self, gradient_bytes: float) -> float:
        timeline = Timeline(gradient_bytes)
        self.run_micro_batch(timeline, keeps_gradients=False)
        return timeline.peak


class DdpRules(EngineRules):
    memory = DdpMemory
    copies_the_model = True
