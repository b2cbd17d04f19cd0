"""The token mixer: the attention and state-space (SSM) functions that a model runs for one micro-batch.

These functions know the micro-batch's document boundaries, and how its tokens are sharded among the ranks.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from launcher.kernels.attention.interface import Attention, running_attention
from launcher.kernels.recurrent.interface import Recurrent, running_recurrent

# The name of an extra keyword argument that `builder.py` adds to each decoder layer's call. Its value is the
# micro-batch's `TokenMixer`: the attention and state-space functions that know its document boundaries. Activation
# checkpointing saves the argument, so a layer that is recomputed after other micro-batches still uses the right ones.
KEYWORD = "shardfit_mixing"


class TokenMixer:
    """Holds two functions that know one micro-batch's document boundaries: `attention` and `recurrent`.

    `recurrent` computes the scans and convolutions of state-space layers. If either function is None, the model runs
    transformers' own code for that operation. This is not a dataclass, because FSDP would copy a dataclass argument.
    """

    def __init__(self, attention: Attention | None = None, recurrent: Recurrent | None = None) -> None:
        self.attention = attention
        self.recurrent = recurrent

    @contextmanager
    def running(self, sources: Sequence[ModuleType]) -> Iterator[None]:
        """Within this block, the model calls `self.attention` for attention and `self.recurrent` for SSM operations.

        Both functions handle packed documents and context parallelism. `sources` are the Python modules that define the
        model's scans and convolutions, such as `modeling_mamba2`, as returned by `recurrent_sources(model)`.
        """
        token = running_attention.set(self.attention)
        try:
            with running_recurrent(sources, self.recurrent):
                yield
        finally:
            running_attention.reset(token)
