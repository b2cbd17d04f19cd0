"""The degrees of parallelism, and the process groups that they make of the ranks."""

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
# The watchdog decides when waiting has gone on too long, because it can tell a slow save from a hang.
NO_TIMEOUT = timedelta(days=7)
# Each group has threads and buffers, and a program may train many runs in turn, so groups outlive a run.
_groups: dict[tuple[Any, Hashable], Any] = {}


@dataclass(frozen=True)
class Layout:
    """The degrees of parallelism: data × context × pipeline is the device count, and `shard` divides that.

    `expert` ranks divide a mixture's experts among them, and that divides `shard`. The ranks of each such group are
    neighbours, so that their traffic stays on the fastest links.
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
        """Say which share of a step's sequences `rank` works on."""
        return rank // (self.context * self.pipeline)

    def stage(self, rank: int) -> int:
        return rank % self.pipeline

    def micro_batches(self, sequences: int, micro_batch_size: int) -> int:
        """Count the micro-batches that each rank runs for a step's sequences. 1F1B needs one for every stage."""
        return max(-(-sequences // (self.data * micro_batch_size)), self.pipeline)


@dataclass(frozen=True)
class Mesh:
    """This rank's process groups. Every rank asks for the same ones in the same order, before it loads any weights."""

    layout: Layout
    device: torch.device

    def context_group(self) -> dist.ProcessGroup | None:
        """Return the ranks that share this one's sequences: a group apart, so as not to queue behind the weights."""
        return self._neighbours("context", self.layout.context) if self.layout.context > 1 else None

    def pipeline_group(self) -> dist.ProcessGroup:
        """Return the stages of this rank's pipeline, connected for sending to each other."""
        group = self._neighbours("pipeline", self.layout.pipeline)
        connect_neighbours(group, self.device)
        _connect_stages(group, self.device)
        return group

    def replica_group(self, stages: Collection[int]) -> dist.ProcessGroup | None:
        """Return the ranks of these stages in all pipelines, if there are several and this rank is one of them."""
        ranks = [rank for rank in range(self.layout.devices) if self.layout.stage(rank) in stages]
        group = _made_once(("replicas", *ranks), partial(dist.new_group, ranks)) if len(ranks) > 1 else None
        return self._started(group) if group and dist.get_rank() in ranks else None

    def expert_group(self) -> dist.ProcessGroup:
        """Return the ranks that trade tokens with this one."""
        return self._neighbours("expert", self.layout.expert)

    def shard_mesh(self, owners: int = 1) -> DeviceMesh:
        """Return FSDP's mesh: ranks shard the weights along `shard`, and such groups repeat along `replica`.

        For weights that so many `owners` divide among them, it has only the ranks with the same part as this one.
        """
        shape = {"replica": self.layout.devices // self.layout.shard, "shard": self.layout.shard // owners}
        whole = shape | ({"owner": owners} if owners > 1 else {})
        make = partial(init_device_mesh, self.device.type, tuple(whole.values()), mesh_dim_names=tuple(whole))
        mesh = _made_once(("shards", *make.args), make)
        for axis in shape:
            if shape[axis] > 1:
                self._started(mesh.get_group(axis))
        return mesh["replica", "shard"] if shape["replica"] > 1 else mesh["shard"]

    def _neighbours(self, purpose: str, size: int) -> dist.ProcessGroup:
        return self._started(_made_once((purpose, size), lambda: dist.new_subgroups(size)[0]))

    def _started(self, group: dist.ProcessGroup) -> dist.ProcessGroup:
        """Use a group once. NCCL then sets it up, which needs all its ranks, and memory that torch may later hold."""
        group.set_timeout(NO_TIMEOUT)  # A new group does not take its parent's.
        dist.all_reduce(torch.zeros(1, device=self.device), group=group)
        return group


def _connect_stages(group: dist.ProcessGroup, device: torch.device) -> None:
    """Send a number up the pipeline and back down. For sends that are not batched, each pair has a communicator."""
    number, stage = torch.zeros(1, device=device), group.rank()
    for step in (1, -1):
        if 0 <= stage - step < group.size():
            dist.recv(number, group=group, group_src=stage - step)
        if 0 <= stage + step < group.size():
            dist.send(number, group=group, group_dst=stage + step)


def _made_once(key: Hashable, make: Callable[[], T]) -> T:
    if (dist.group.WORLD, key) not in _groups:
        _groups[dist.group.WORLD, key] = make()
    return _groups[dist.group.WORLD, key]


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
