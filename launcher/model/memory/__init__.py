"""Memory optimizations. Each has a file that says what it does to a layer, what it costs, and when it applies."""

from launcher.model.memory.base import MemoryOptimization
from launcher.model.memory.checkpointing import Checkpointing
from launcher.model.memory.kept_attention import KeptAttention
from launcher.model.memory.offloading import ActivationOffload
from launcher.model.memory.pairing import Pairing
from launcher.model.memory.tiling import Tiling
from launcher.parallel.plans import Choice

# The order is the order of wrapping: the first optimization is closest to the layer.
MEMORY_OPTIMIZATIONS: tuple[MemoryOptimization, ...] = (
    KeptAttention(),
    Tiling(),
    Checkpointing(),
    Pairing(),
    ActivationOffload(),
)
# The optimizations that a key in the recipe's `train` section turns on and off, indexed by that key.
OPTIMIZATIONS_BY_KEY = {optimization.key: optimization for optimization in MEMORY_OPTIMIZATIONS if optimization.key}


def optimizations_of(choice: Choice) -> list[MemoryOptimization]:
    return [optimization for optimization in MEMORY_OPTIMIZATIONS if optimization.is_used(choice)]
