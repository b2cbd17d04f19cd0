"""Running a generation job on every copy of its model.

The copies do not communicate. A copy that is spread over several devices is run by one process, which uses them all.
"""

import itertools
from dataclasses import dataclass
from typing import Self

import torch.distributed as dist

from launcher.hardware.devices import Device
from launcher.hardware.meters import Activity, release_tensors
from launcher.launch.local import launch_here
from launcher.launch.membership import Membership
from launcher.launch.rank_task import JobTask
from launcher.parallel.collectives import gather_from_ranks
from launcher.parallel.signing import store_value, stored_value
from launcher.results.generation.answering import Generation
from launcher.results.generation.decoding import Answers, Deliver, Reply
from launcher.utils import signals


def generate_here(generation: Generation, deliver: Deliver) -> None:
    """Run a generation job on this machine, and call `deliver` in this process as each reply ends.

    A single copy runs in this process. Otherwise each copy gets a process, which puts its replies in the job's store.
    """
    if len(generation.copies) == 1:
        with signals.interruptible():
            generation.answer_share(0, deliver)
        for device in generation.copies[0].devices:
            release_tensors(device.torch_device())
        return

    taken = [0] * len(generation.copies)

    def collect(store: dist.Store) -> None:
        for rank in range(len(taken)):
            while store.check([key := _key(rank, taken[rank])]):
                deliver(*stored_value(store, key))
                store.delete_key(key)
                taken[rank] += 1

    launch_here(_CopyTask(generation), tuple(copy.devices[0] for copy in generation.copies), collect=collect)


def _key(rank: int, number: int) -> str:
    return f"reply/{rank}/{number}"


@dataclass(frozen=True)
class _CopyTask:
    """The work of each process that `generate_here` starts. It needs no process group."""

    generation: Generation

    @signals.interruptible()
    def perform(self, membership: Membership) -> None:
        numbers = itertools.count()

        def send(index: int, of_base: bool, reply: Reply) -> None:
            store_value(membership.store, _key(membership.rank, next(numbers)), (index, of_base, reply))

        self.generation.answer_share(membership.rank, send)


@dataclass(frozen=True)
class GenerationTask(JobTask):
    """The work of each rank under torchrun or srun, where every device already has a rank."""

    generation: Generation

    @signals.interruptible()
    def work(self, device: Device, activity: Activity) -> Answers:
        """Answer this rank's share of the prompts, if a copy begins on its device. Returns every rank's replies."""
        activity.beat("generating")
        answers = Answers()
        for number, copy in enumerate(self.generation.copies):
            if copy.devices[0] == device:
                self.generation.answer_share(number, answers.add, activity.beat)
                for held in copy.devices:
                    release_tensors(held.torch_device())
        for of_rank in gather_from_ranks(answers):
            answers.tuned |= of_rank.tuned
            answers.base |= of_rank.base
        return answers

    def on_this_node(self, node: str) -> Self:
        self.generation.fetch_weights()
        return self
