"""Memory savings. Each has a file that says what it does to a layer, what it costs, and when it applies."""

from launcher.model.savings.base import Saving
from launcher.model.savings.checkpointing import Checkpointing
from launcher.model.savings.kept_attention import KeptAttention
from launcher.model.savings.offloading import ActivationOffload
from launcher.model.savings.pairing import Pairing
from launcher.model.savings.tiling import Tiling
from launcher.plans import Choice

# In the order in which they wrap a layer, from the inside out.
SAVINGS: tuple[Saving, ...] = (KeptAttention(), Tiling(), Checkpointing(), Pairing(), ActivationOffload())
# Those that a key of `train` turns on and off, by that key.
SWITCHES = {saving.key: saving for saving in SAVINGS if saving.key}


def savings_of(choice: Choice) -> list[Saving]:
    return [saving for saving in SAVINGS if saving.is_used(choice)]
