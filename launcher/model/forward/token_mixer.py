"""The token mixer: a micro-batch's attention and SSM functions, which know its document boundaries and sharding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from launcher.kernels.attention.interface import Attention, running_attention
from launcher.kernels.recurrent.interface import Recurrent, running_recurrent

# The keyword argument that carries a micro-batch's token mixer through a layer's wrappers. Activation checkpointing
# saves it, so a layer that is recomputed after other micro-batches still gets the right token mixer.
KEYWORD = "shardfit_mixing"


class TokenMixer:
    """A micro-batch's attention function and its function for SSM scans and convolutions.

    Where one is None, the model runs its stock code. This is not a dataclass, because FSDP would copy that.
    """

    def __init__(self, attention: Attention | None = None, recurrent: Recurrent | None = None) -> None:
        self.attention = attention
        self.recurrent = recurrent

    @contextmanager
    def running(self, sources: Sequence[ModuleType]) -> Iterator[None]:
        """Route the model's attention and SSM calls to this micro-batch's packed, context-parallel versions.

        `sources` are the Python modules that define the model's scans and convolutions, from `recurrent_sources`.
        """
        token = running_attention.set(self.attention)
        try:
            with running_recurrent(sources, self.recurrent):
                yield
        finally:
            running_attention.reset(token)
