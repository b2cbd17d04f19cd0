"""The size of each kind of parallelism, and the process groups that follow from those sizes."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from launcher.parallel.context_group import connect_neighbours

T = TypeVar("T")
# The timeout for collectives, set so long that it never expires. Stalled jobs are ended by shardfit's watchdog instead,
# because the watchdog can tell a slow checkpoint save from a hang.
NO_TIMEOUT = timedelta(days=7)
# Process groups, cached for the life of the process. Each group holds threads and buffers, which would pile up if a
# program that trains many runs made new groups for every run.
_groups: dict[tuple[Any, Hashable], Any] = {}


@dataclass(frozen=True)
class Layout:
    """The size of each kind of parallelism. data × context × pipeline is the number of devices.

    `shard` is the number of ranks that the weights are sharded over, and divides the number of devices. `expert` is the
    expert-parallel size, and divides `shard`. The ranks of an expert group are adjacent, so that their traffic stays on
    the fastest links.
    """

    data: int = 1
    context: int = 1
    pipeline: int = 1
    shard: int = 1
    expert: int = 1

    @property
    def devices(self) -> int:
        return self.data * self.context * self.pipeline

    def data_index(self, rank: int) -> int:
        """Return the data-parallel index of `rank`.

        The index decides which of a step's sequences the rank trains on.
        """
        return rank // (self.context * self.pipeline)

    def stage(self, rank: int) -> int:
        return rank % self.pipeline

    def micro_batches(self, sequences: int, micro_batch_size: int) -> int:
        """Return the number of micro-batches that each rank runs in a step of `sequences` sequences.

        The result is at least the number of pipeline stages, as the 1F1B schedule requires.
        """
        return max(-(-sequences // (self.data * micro_batch_size)), self.pipeline)


@dataclass(frozen=True)
class Mesh:
    """This rank's process groups. Every rank must ask for the same groups in the same order, before loading weights."""

    layout: Layout
    device: torch.device

    def context_group(self) -> dist.ProcessGroup | None:
        """Return the context-parallel process group, or None without context parallelism.

        The group is separate from FSDP's process group, so its collectives never queue behind FSDP's all-gathers.
        """
        return self._adjacent_ranks("context", self.layout.context) if self.layout.context > 1 else None

    def pipeline_group(self) -> dist.ProcessGroup:
        """Return the process group of this rank's pipeline, with the stages' point-to-point connections set up."""
        group = self._adjacent_ranks("pipeline", self.layout.pipeline)
        connect_neighbours(group, self.device)
        _connect_stages(group, self.device)
        return group

    def replica_group(self, stages: Collection[int]) -> dist.ProcessGroup | None:
        """Return the process group of all ranks that run any of the pipeline stages `stages`.

        Return None if this rank runs none of those stages, or if the group would have only one rank.
        """
        ranks = [rank for rank in range(self.layout.devices) if self.layout.stage(rank) in stages]
        if len(ranks) <= 1:
            return None
        group = _cached(("replicas", *ranks), partial(dist.new_group, ranks))
        return self._warmed_up(group) if group and dist.get_rank() in ranks else None

    def expert_group(self) -> dist.ProcessGroup:
        """Return the expert-parallel group, within which routed tokens travel by all-to-all."""
        return self._adjacent_ranks("expert", self.layout.expert)

    def shard_mesh(self, expert_parallel_size: int = 1) -> DeviceMesh:
        """Return FSDP's device mesh: weights are sharded along `shard`, and replicated along `replica`.

        For experts' weights, pass `expert_parallel_size`. The mesh then has only the ranks that hold the same experts
        as this rank.
        """
        shape = {
            "replica": self.layout.devices // self.layout.shard,
            "shard": self.layout.shard // expert_parallel_size,
        }
        full_shape = shape | ({"owner": expert_parallel_size} if expert_parallel_size > 1 else {})
        make = partial(init_device_mesh, self.device.type, tuple(full_shape.values()), mesh_dim_names=tuple(full_shape))
        mesh = _cached(("shards", *make.args), make)
        for axis in shape:
            if shape[axis] > 1:
                self._warmed_up(mesh.get_group(axis))
        return mesh["replica", "shard"] if shape["replica"] > 1 else mesh["shard"]

    def _adjacent_ranks(self, purpose: str, size: int) -> dist.ProcessGroup:
        return self._warmed_up(_cached((purpose, size), lambda: dist.new_subgroups(size)[0]))

    def _warmed_up(self, group: dist.ProcessGroup) -> dist.ProcessGroup:
        """Run a dummy all-reduce on `group`, so that NCCL creates its communicator now and not on first use.

        At this point, all of the group's ranks are making the same call, and device memory is still free.
        """
        group.set_timeout(NO_TIMEOUT)  # A new group does not inherit the default group's timeout.
        dist.all_reduce(torch.zeros(1, device=self.device), group=group)
        return group


def _connect_stages(group: dist.ProcessGroup, device: torch.device) -> None:
    """Send a dummy tensor through the pipeline stages and back, so that NCCL connects the stages now.

    NCCL creates a communicator for a pair of ranks at their first unbatched send.
    """
    number = torch.zeros(1, device=device)
    stage = group.rank()
    for step in (1, -1):
        if 0 <= stage - step < group.size():
            dist.recv(number, group=group, group_src=stage - step)
        if 0 <= stage + step < group.size():
            dist.send(number, group=group, group_dst=stage + step)


def _cached(key: Hashable, make: Callable[[], T]) -> T:
    if (dist.group.WORLD, key) not in _groups:
        _groups[dist.group.WORLD, key] = make()
    return _groups[dist.group.WORLD, key]


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
