"""A rank of a job that has no plan yet, as under torchrun or srun: the first rank plans, and tells the others."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from launcher.commands.evaluate import prepare_evaluation
from launcher.commands.prepare import load_data, survey_data
from launcher.commands.train import TrainingTask, prepare_job
from launcher.errors import BadInput, Refusal
from launcher.events import Notify
from launcher.hardware.devices import Hardware, join_nodes
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.launch.job_key import VISIBLE_SECONDS, share_job_key
from launcher.launch.local import Deliver
from launcher.launch.membership import Membership
from launcher.launch.slurm.allocation import Allocation, number
from launcher.parallel.signing import signed, verified
from launcher.preparation.request import Request
from launcher.recipe.saved import decisive_settings
from launcher.runs.folder import RunFolder
from launcher.runs.lock import RunLock, is_held_by
from launcher.training.job import Job
from launcher.utils import signals
from launcher.utils.units import counted

T = TypeVar("T")


def join_torchrun(request: Request, allocation: Allocation | None, deliver: Deliver, notify: Notify | None) -> Any:
    membership = Membership(deliver)
    share_job_key(membership.store, request, membership.rank == 0, membership.size, membership.wait_for)
    with membership.reporting_failure():
        node_leader = membership.rank - membership.local_rank
        _decided_by(membership, node_leader, "hardware", partial(_own_node, membership, request.hardware, allocation))
        return carry_out(request, membership, partial(_all_nodes, membership), notify)


def carry_out(
    request: Request, membership: Membership, find_all: Callable[[], Hardware], notify: Notify | None = None
) -> Any:
    """Take this rank's part in a job. `notify` is given where the callbacks are in this very process."""
    if request.evaluated:
        return _evaluate(request, membership, find_all)
    with RunLock() as lock:

        def prepare() -> tuple[Hardware, Job | RunFolder]:
            with signals.interruptible():
                hardware = find_all()
                return hardware, prepare_job(request, hardware, lock)

        hardware, prepared = _decided_by(membership, 0, "job", prepare)
        if not isinstance(prepared, Job):
            return prepared.path
        hosts = [device.host for device in hardware.devices]
        job, host = prepared, hosts[membership.rank]

        def adapt() -> Job:
            with signals.interruptible(prepared.folder.path, prepared.steps_done):
                return on_this_node(prepared, host)

        if node_leader := hosts.index(host):
            job = _decided_by(membership, node_leader, "node", adapt)
        with job.folder.recording_an_early_end() if lock.folder else nullcontext():
            TrainingTask(hardware, request.stall_timeout, job, request, notify).perform(membership)
    return job.folder.path


def _evaluate(request: Request, membership: Membership, find_all: Callable[[], Hardware]) -> dict[str, Any]:
    task = _decided_by(membership, 0, "job", lambda: prepare_evaluation(request, find_all()))
    hosts = [device.host for device in task.hardware.devices]
    if node_leader := hosts.index(hosts[membership.rank]):
        task = _decided_by(membership, node_leader, "node", task.on_this_node)
    return task.perform(membership)


def _own_node(membership: Membership, flags: HardwareFlags, allocation: Allocation | None) -> Hardware:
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
    nodes: list[Hardware] = []
    while (first := sum(len(node.devices) for node in nodes)) < membership.size:
        node: Hardware = _outcome(membership, f"hardware/{first}")
        if any(other.devices[0].host == node.devices[0].host for other in nodes):  # Containers may share a name.
            node = replace(node, devices=tuple(replace(one, host=f"{one.host}#{len(nodes)}") for one in node.devices))
        nodes.append(node)
    return join_nodes(nodes)


def _decided_by(membership: Membership, rank: int, topic: str, decide: Callable[[], T]) -> T:
    """Give every rank that asks one rank's result. If that fails, they learn of it as of any failure."""
    if membership.rank == rank:
        membership.store.set(f"{topic}/{rank}", signed(decide()))
    return _outcome(membership, f"{topic}/{rank}")


def _outcome(membership: Membership, key: str) -> Any:
    membership.wait_for(key)
    return verified(membership.store.get(key))


def on_this_node(job: Job, node: str) -> Job:
    """Return the job with its data and weights in this node's caches, which need not be the first node's."""
    if not is_held_by(job.folder.path, job.lock_token, VISIBLE_SECONDS):
        raise BadInput(
            f"{node} does not see the run folder {job.folder.path} that the first node made. "
            "Put output.dir, or SHARDFIT_RUNS, on a file system that all nodes share."
        )
    try:
        corpus, eval_corpus = load_data(job.recipe, job.spec, survey_data(job.recipe, job.spec))
        weight_files = job.spec.source.weight_files()
    except BadInput as error:
        raise BadInput(f"on {node}, {error}") from None
    for key, own, first in (("data.path", corpus, job.corpus), ("data.eval_path", eval_corpus, job.eval_corpus)):
        if own and first and own.digest != first.digest:
            raise BadInput(f"{key} gives other tokens on {node} than on the first node. Give them all the same data.")
    for key, value in decisive_settings(job.recipe).items():
        if value != job.settings.get(key):
            raise BadInput(f"the files of {key} on {node} differ from the first node's. Give them all the same.")
    return replace(job, corpus=corpus, eval_corpus=eval_corpus, weight_files=weight_files)
