"""Dividing a job's devices among srun's tasks, and numbering their ranks."""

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
    """The devices and CPU cores that one srun task can use. Each task sends this to all the other tasks."""

    node: int
    # The devices that are visible to this task.
    hardware: Hardware
    cores: frozenset[int]
    # The number of GPUs that all of srun's tasks on this node have together, if SLURM lets each task see only its own
    # GPUs. Otherwise 0.
    held_gpus: int = 0


def seat(tasks: list[Task]) -> tuple[Hardware, list[Seats]]:
    """Divide the devices among srun's tasks. Returns the whole job's hardware, and the ranks that each task starts.

    The ranks on one node get consecutive numbers.
    """
    nodes = sorted({task.node for task in tasks})
    # For each node, the indices in `tasks` of the tasks that run there.
    groups = [[index for index, task in enumerate(tasks) if task.node == node] for node in nodes]
    devices_of: dict[int, tuple[Device, ...]] = {}
    for group in groups:
        devices_of |= zip(group, _share_node([tasks[index] for index in group], len(nodes)), strict=True)
    hardware = join_nodes([replace(tasks[index].hardware, devices=devices) for index, devices in devices_of.items()])
    if any(len({_visible_devices(tasks[index]) for index in group}) > 1 for group in groups):
        hardware = replace(hardware, notes=(*hardware.notes, _BOUND))

    seats = {}
    first_rank = 0
    for group in groups:
        for index in group:
            cores = tasks[index].cores
            ranks_on_these_cores = sum(len(devices_of[other]) for other in group if tasks[other].cores == cores)
            threads = max(1, len(cores) // ranks_on_these_cores)
            seats[index] = Seats(first_rank, devices_of[index], size=len(hardware.devices), threads=threads)
            first_rank += len(devices_of[index])
    return hardware, [seats[index] for index in range(len(tasks))]


def _visible_devices(task: Task) -> frozenset[str | int]:
    return frozenset(device.uuid or device.index for device in task.hardware.devices)


def _share_node(tasks: list[Task], nodes: int) -> list[tuple[Device, ...]]:
    """Return the devices that each task on one node should use.

    Raises `Refusal` if a device would be idle or used by two tasks.

    Two arrangements work. In the first, no two tasks see the same device, and each task takes all the devices that it
    sees. In the second, every task sees all devices, and there is exactly one task per device.
    """
    first = tasks[0].hardware
    seen = [_visible_devices(task) for task in tasks]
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
