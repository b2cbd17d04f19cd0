"""Memory optimizations, such as activation checkpointing and offloading, with one file for each.

Each file says what its optimization does to a layer, what it costs, and when it can be used."""

from launcher.model.memory.base import MemoryOptimization
from launcher.model.memory.checkpointing import Checkpointing
from launcher.model.memory.kept_attention import KeptAttention
from launcher.model.memory.offloading import ActivationOffload
from launcher.model.memory.pairing import Pairing
from launcher.model.memory.tiling import Tiling
from launcher.parallel.plans import Choice

# All memory optimizations, in the order in which they wrap a layer. The first is the innermost wrapper.
MEMORY_OPTIMIZATIONS: tuple[MemoryOptimization, ...] = (
    KeptAttention(),
    Tiling(),
    Checkpointing(),
    Pairing(),
    ActivationOffload(),
)
# Maps a key of the recipe's `train` section to the optimization that the key turns on or off.
OPTIMIZATIONS_BY_KEY = {optimization.key: optimization for optimization in MEMORY_OPTIMIZATIONS if optimization.key}


def optimizations_of(choice: Choice) -> list[MemoryOptimization]:
    return [optimization for optimization in MEMORY_OPTIMIZATIONS if optimization.is_used(choice)]
