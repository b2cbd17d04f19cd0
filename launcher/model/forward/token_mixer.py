"""How a micro-batch's tokens meet in a model's layers, and how each layer learns which micro-batch it is running."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from launcher.kernels.attention.interface import Attention, running_attention
from launcher.kernels.recurrent.interface import Recurrent, running_recurrent

# Carries a micro-batch's mixing through the wrappers of a layer, which may run it again after other micro-batches.
KEYWORD = "shardfit_mixing"


class TokenMixer:
    """A micro-batch's attention, and its scans and convolutions. A model that has neither runs its own code.

    It is no dataclass, because FSDP copies those.
    """

    def __init__(self, attention: Attention | None = None, recurrent: Recurrent | None = None) -> None:
        self.attention, self.recurrent = attention, recurrent

    @contextmanager
    def running(self, sources: Sequence[ModuleType]) -> Iterator[None]:
        """Have a model use this mixing. `sources` are its `recurrent_sources`."""
        token = running_attention.set(self.attention)
        try:
            with running_recurrent(sources, self.recurrent):
                yield
        finally:
            running_attention.reset(token)
