"""The token mixer: the attention and state-space (SSM) functions that a model runs for one micro-batch.

These functions know the micro-batch's document boundaries, and how its tokens are sharded among the ranks.
"""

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

    If either function is None, the model runs its stock code for that operation. This is not a dataclass, because FSDP
    would copy a dataclass argument.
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
