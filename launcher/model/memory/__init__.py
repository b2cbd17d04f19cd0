"""Memory savings. Each has a file that says what it does to a layer, what it costs, and when it applies."""

from launcher.model.memory.base import MemoryOptimization
from launcher.model.memory.checkpointing import Checkpointing
from launcher.model.memory.kept_attention import KeptAttention
from launcher.model.memory.offloading import ActivationOffload
from launcher.model.memory.pairing import Pairing
from launcher.model.memory.tiling import Tiling
from launcher.parallel.plans import Choice

# In the order in which they wrap a layer, from the inside out.
MEMORY_OPTIMIZATIONS: tuple[MemoryOptimization, ...] = (
    KeptAttention(),
    Tiling(),
    Checkpointing(),
    Pairing(),
    ActivationOffload(),
)
# Those that a key of `train` turns on and off, by that key.
OPTIMIZATIONS_BY_KEY = {saving.key: saving for saving in MEMORY_OPTIMIZATIONS if saving.key}


def optimizations_of(choice: Choice) -> list[MemoryOptimization]:
    return [saving for saving in MEMORY_OPTIMIZATIONS if saving.is_used(choice)]
