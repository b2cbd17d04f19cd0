"""Running a job on ranks that were started before the job was planned, as happens under torchrun and srun.

Rank 0 reads the model config and the data, and makes the plan, which says how to run the job on this hardware. Rank 0
then sends the planned job to the other ranks through the job's key-value store. On every other node, the first rank
then makes sure that the node has the same tokenized data and weights as rank 0's node.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

# Every rank imports the training code now, so that none has to do it after waiting for rank 0 to prepare the job.
import launcher.launch.training_task  # noqa: F401
from launcher.errors import Refusal
from launcher.events import Notify
from launcher.hardware.devices import Hardware, join_nodes
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.launch.job_key import share_job_key
from launcher.launch.job_request import AlreadyDone, JobRequest
from launcher.launch.local import Deliver
from launcher.launch.membership import Membership
from launcher.launch.rank_task import JobTask
from launcher.launch.slurm.allocation import Allocation, number
from launcher.parallel.signing import store_value, stored_value
from launcher.runs.lock import RunLock
from launcher.utils import signals
from launcher.utils.units import counted

T = TypeVar("T")


def join_torchrun(request: JobRequest, allocation: Allocation | None, deliver: Deliver, notify: Notify | None) -> Any:
    """Run a job as one of the processes that the user's torchrun started."""
    membership = Membership(deliver)
    share_job_key(membership.store, request, membership.rank == 0, membership.size, membership.wait_for)
    with membership.reporting_failure():
        first_on_this_node = membership.rank - membership.local_rank
        find_node = partial(_this_node, membership, request.hardware, allocation)
        _computed_by(membership, first_on_this_node, "hardware", find_node)
        return carry_out(request, membership, partial(_all_nodes, membership), notify)


def carry_out(
    request: JobRequest, membership: Membership, find_all: Callable[[], Hardware], notify: Notify | None = None
) -> Any:
    """Take part in a job as one rank: rank 0 reads the data and plans the job, and then every rank runs the job.

    `notify` runs the user's callbacks. It is None unless the user's Python code passed callbacks to shardfit in this
    same process.
    """
    with RunLock() as lock:

        def prepare() -> JobTask | AlreadyDone:
            with signals.interruptible():
                return request.prepare(find_all(), lock)

        task = _computed_by(membership, 0, "job", prepare)
        if isinstance(task, AlreadyDone):
            return task.outcome
        hosts = [device.host for device in task.hardware.devices]
        host = hosts[membership.rank]
        first_on_this_node = hosts.index(host)
        if first_on_this_node > 0:
            task = _computed_by(membership, first_on_this_node, "node", partial(task.on_this_node, host))
        holds_the_lock = lock.folder is not None
        with task.recording_an_early_end() if holds_the_lock else nullcontext():
            return replace(task, notify=notify).perform(membership)


def _this_node(membership: Membership, flags: HardwareFlags, allocation: Allocation | None) -> Hardware:
    """Find this node's devices, and check that torchrun started one process for each."""
    node = find_hardware(flags, to_run=True)
    if allocation:
        allocation.check_torchrun(number("GROUP_WORLD_SIZE", membership.size // membership.local_size))
    if len(node.devices) != membership.local_size:
        raise Refusal(
            "duplicate-job" if membership.local_size > len(node.devices) else "idle-gpu",
            f"torchrun started {counted(membership.local_size, 'process')} on a node with "
            f"{counted(len(node.devices), node.noun)}. Use --nproc-per-node={len(node.devices)}.",
        )
    return node


def _all_nodes(membership: Membership) -> Hardware:
    """Return the hardware of all the job's nodes.

    Each node's first rank has already put a description of its node in the job's key-value store.
    """
    nodes: list[Hardware] = []
    first_rank = 0
    while first_rank < membership.size:
        node: Hardware = _wait_for_value(membership, f"hardware/{first_rank}")
        # Containers on different machines may have the same host name. Add a suffix to tell such nodes apart.
        if any(other.devices[0].host == node.devices[0].host for other in nodes):
            renamed = (replace(device, host=f"{device.host}#{len(nodes)}") for device in node.devices)
            node = replace(node, devices=tuple(renamed))
        nodes.append(node)
        first_rank += len(node.devices)
    return join_nodes(nodes)


def _computed_by(membership: Membership, rank: int, topic: str, compute: Callable[[], T]) -> T:
    """Run `compute` on rank `rank` only, and return its result on every rank that calls this function.

    If `compute` fails, the waiting ranks raise the same error once it has been reported.
    """
    if membership.rank == rank:
        store_value(membership.store, f"{topic}/{rank}", compute())
    return _wait_for_value(membership, f"{topic}/{rank}")


def _wait_for_value(membership: Membership, key: str) -> Any:
    membership.wait_for(key)
    return stored_value(membership.store, key)
