"""Samples the visible GPUs' memory use and utilization through NVML while any program runs, for `shardfit watch`."""

from dataclasses import dataclass, field
from statistics import mean

from launcher.hardware import nvml

_WORKING_PERCENT = 10
# A GPU counts as holding data if at least this many bytes are in use. A CUDA context alone takes less than this.
_HOLDING_BYTES = 2**30


@dataclass
class Usage:
    gpu: nvml.Gpu
    # The most GPU memory in use, beyond what was in use before the program started.
    peak_bytes: int = 0
    loads: list[int] = field(default_factory=list)

    @property
    def is_idle(self) -> bool:
        """Whether the GPU did no work while it was watched.

        A brief spike of utilization does not count as work if the GPU's memory use grew by less than 1 GiB. A MIG slice
        reports no utilization, so it counts as idle whenever its memory use grew by less than 1 GiB.
        """
        if not self.loads:
            return self.peak_bytes < _HOLDING_BYTES
        working = sum(load >= _WORKING_PERCENT for load in self.loads)
        return working == 0 or (working <= max(1, len(self.loads) // 100) and self.peak_bytes < _HOLDING_BYTES)


class Watcher:
    def __init__(self, gpus: list[nvml.Gpu]) -> None:
        self.usages = [Usage(gpu) for gpu in gpus]

    def sample(self) -> None:
        for usage in self.usages:
            used, load = nvml.sample(usage.gpu.uuid)
            usage.peak_bytes = max(usage.peak_bytes, used - usage.gpu.used_bytes)
            if load is not None:
                usage.loads.append(load)

    @property
    def idle(self) -> list[Usage]:
        return [usage for usage in self.usages if usage.is_idle]

    @property
    def takes_turns(self) -> bool:
        """Whether the GPUs work one at a time instead of in parallel.

        This is taken to be so if the GPUs' utilizations add up to about 100% or less on average. Four GPUs that work in
        parallel would add up to nearly 400%. Samples in which every GPU is idle are left out of the average.
        """
        loads = [usage.loads for usage in self.usages if not usage.is_idle]
        totals = [sum(moment) for moment in zip(*loads, strict=False) if max(moment) >= _WORKING_PERCENT]
        return len(loads) > 1 and bool(totals) and mean(totals) <= 115

    @property
    def looks_copied(self) -> bool:
        """Whether the working GPUs peak at nearly equal memory, which suggests that each holds a copy of the model."""
        peaks = [usage.peak_bytes for usage in self.usages if not usage.is_idle]
        return len(peaks) > 1 and min(peaks) >= max(_HOLDING_BYTES, 0.95 * max(peaks))
