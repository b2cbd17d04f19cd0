"""Which of srun's tasks drives which devices."""

import itertools
from dataclasses import dataclass, replace

from launcher.errors import Refusal
from launcher.hardware.devices import Device, Hardware, join_nodes
from launcher.launch.local import Seats
from launcher.launch.slurm.allocation import sbatch_lines
from launcher.utils.units import counted

_BOUND = (
    "Warning: each task is bound to GPUs of its own, and NCCL may then fail to copy between them. "
    "If it does, ask with --gpus-per-node and not --gpus-per-task."
)


@dataclass(frozen=True)
class Task:
    node: int
    # What this task sees.
    hardware: Hardware
    cores: frozenset[int]
    # The node's GPUs that the step holds, if tasks are bound to some of them.
    held_gpus: int = 0


def seat(tasks: list[Task]) -> tuple[Hardware, list[Seats]]:
    """Share out the devices: give the job's hardware, with a node's ranks side by side, and each task's ranks."""
    by_node = itertools.groupby(sorted(range(len(tasks)), key=lambda at: tasks[at].node), lambda at: tasks[at].node)
    groups = [list(numbers) for _, numbers in by_node]
    shares: dict[int, tuple[Device, ...]] = {}
    for numbers in groups:
        shares |= zip(numbers, _share_node([tasks[at] for at in numbers], len(groups)), strict=True)
    hardware = join_nodes([replace(tasks[at].hardware, devices=share) for at, share in shares.items()])
    if any(len({_names(tasks[at]) for at in numbers}) > 1 for numbers in groups):
        hardware = replace(hardware, notes=(*hardware.notes, _BOUND))
    seats, first = {}, 0
    for numbers in groups:
        for at in numbers:
            sharing = sum(len(shares[other]) for other in numbers if tasks[other].cores == tasks[at].cores)
            seats[at] = Seats(first, shares[at], len(hardware.devices), max(1, len(tasks[at].cores) // sharing))
            first += len(shares[at])
    return hardware, [seats[at] for at in range(len(tasks))]


def _names(task: Task) -> frozenset[str | int]:
    return frozenset(device.uuid or device.index for device in task.hardware.devices)


def _share_node(tasks: list[Task], nodes: int) -> list[tuple[Device, ...]]:
    first, seen = tasks[0].hardware, [_names(task) for task in tasks]
    count = len(frozenset().union(*seen))
    held = max(count, tasks[0].held_gpus)
    if count == held and sum(map(len, seen)) == count:
        return [task.hardware.devices for task in tasks]
    if count == held and len(set(seen)) == 1 and len(tasks) == count:
        return [(device,) for device in first.devices]
    is_duplicate = len(tasks) > held or (len(set(seen)) > 1 and sum(map(len, seen)) > count)
    raise Refusal(
        "duplicate-job" if is_duplicate else "idle-gpu",
        f"srun started {counted(len(tasks), 'task')} on {first.devices[0].host}, which has "
        f"{counted(held, first.noun)}, so {'some tasks would share one' if is_duplicate else 'some would idle'}.\n"
        f"  Ask for one task per node, or for {held}:{sbatch_lines(nodes, held if first.on_gpus else 0)}",
    )
