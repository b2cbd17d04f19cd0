"""The planner's memory model for DDP.

Every rank holds the whole model. DDP's gradient buckets stay allocated, and each new gradient is added into them.
"""

from launcher.planning.costs.stage import Timeline
from launcher.planning.engines.memory import EngineMemory
from launcher.planning.engines.rules import EngineRules


class DdpMemory(EngineMemory):
    def loading_peak(self) -> float:
        """Return the bytes by which the memory peak during loading exceeds the size of the loaded model.

        The peak comes while the largest weight is being quantized. Some parameters have not been loaded by then, so
        their bytes are subtracted from the temporary memory that quantizing needs.
        """
        return super().loading_peak() - self.counts.bytes_loaded_later

    def training_peak(self, gradient_bytes: float) -> float:
        timeline = Timeline(gradient_bytes)
        self.run_micro_batch(timeline, keeps_gradients=False)
        return timeline.peak


class DdpRules(EngineRules):
    memory = DdpMemory
    copies_the_model = True
