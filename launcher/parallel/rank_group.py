"""Some ranks that work on one thing together."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch.distributed as dist


@dataclass(frozen=True)
class RankGroup:
    """Without a process group, this rank is alone. `waiting` is entered around each wait for the others."""

    process_group: dist.ProcessGroup | None = None
    waiting: Callable[[], AbstractContextManager[None]] = nullcontext

    @property
    def size(self) -> int:
        return self.process_group.size() if self.process_group else 1

    @property
    def rank(self) -> int:
        return self.process_group.rank() if self.process_group else 0
