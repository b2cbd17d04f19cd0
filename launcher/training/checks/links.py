"""Checks that run on all ranks before the first step.

They are needed because a broken GPU link or kernel gives wrong numbers without raising an error.
"""

import os
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.errors import Refusal
from launcher.hardware.devices import Device, Hardware
from launcher.parallel.collectives import barrier, gather_from_ranks
from launcher.training.checks.kernel_checks import KernelsInUse, check_kernels

# When training hangs, the watchdog inspects each rank's stack to find the rank at fault. This flag tells the watchdog
# that a rank which is blocked in this file's code is only waiting for another rank.
WAITS_FOR_OTHER_RANKS = True

LINK_ADVICE = (
    "Try NCCL_P2P_DISABLE=1. If that helps, the cause is often the IOMMU or PCIe ACS setting in the BIOS, or an old "
    "driver; NCCL_DEBUG=INFO shows the route taken."
)
_COPY_ELEMENTS = 2**18


def check_links(hardware: Hardware) -> None:
    """Check that each rank has its own device, and that the devices exchange data correctly.

    If a check fails, every rank raises the same `Refusal`.
    """
    device = hardware.devices[dist.get_rank()]
    _check_distinct(device, hardware)
    torch_device = device.torch_device()
    for check in (lambda: _check_copies(hardware, torch_device), lambda: _check_sum(device, torch_device)):
        problem = check()
        _raise_first(problem and f"{problem}\n  {LINK_ADVICE}")


def check_arithmetic(device: Device, used: KernelsInUse) -> None:
    """Compare the results of the job's kernels with plain PyTorch, on every rank.

    If a kernel fails on any rank, all ranks raise the same `Refusal` exception.
    """
    _raise_first(check_kernels(device, used))


def _raise_first(problem: str | None) -> None:
    """Gather every rank's error message, if it has one, and raise the first message as a `Refusal` on all ranks."""
    problems = [reported for reported in gather_from_ranks(problem) if reported]
    if problems:
        others = f"\n  {len(problems) - 1} other ranks failed their checks too." if len(problems) > 1 else ""
        raise Refusal("devices", f"{problems[0]}{others}")


def identity(device: Device) -> str:
    """Return a name for the physical device that this process is using: a GPU's UUID, or a CPU rank's process id."""
    if device.type == "cuda":
        return f"GPU-{torch.cuda.get_device_properties(torch.cuda.current_device()).uuid}"
    return f"{device.host} process {os.getpid()}"


def _check_distinct(device: Device, hardware: Hardware) -> None:
    identities = gather_from_ranks(identity(device))
    for rank, name in enumerate(identities):
        if (first := identities.index(name)) != rank:
            advice = f"Start one launcher per node, with one rank per {hardware.noun}."
            raise Refusal("duplicate-job", f"ranks {first} and {rank} are both on {name}. {advice}")


def _pattern(sender: int, receiver: int, device: torch.device) -> Tensor:
    """Return test data that differs for each pair of sender and receiver."""
    return (torch.arange(_COPY_ELEMENTS, device=device, dtype=torch.int32) * 7 + 4099 * sender + receiver + 1) % 65521


def exchange(sent: Tensor, to: int, source: int, group: dist.ProcessGroup) -> Tensor:
    received = torch.zeros_like(sent)
    transfers = [dist.P2POp(dist.isend, sent, to, group), dist.P2POp(dist.irecv, received, source, group)]
    for request in dist.batch_isend_irecv(transfers):
        request.wait()
    return received


def _check_copies(hardware: Hardware, device: torch.device) -> str | None:
    """Check that test data arrives intact when sent between ranks. Returns an error message, or None.

    Data is sent between every pair of ranks in a node, and between ranks with the same local index on neighbouring
    nodes.

    This uses a temporary process group, because NCCL keeps up to 384 MiB of buffers per peer while a group lives.
    """
    rank = dist.get_rank()
    size = dist.get_world_size()
    problem = None
    if size == 1:
        return None
    group = cast(dist.ProcessGroup, dist.new_group())
    for shift in sorted({*range(1, min(hardware.per_node + 1, size)), *range(max(1, size - hardware.per_node), size)}):
        to = (rank + shift) % size
        source = (rank - shift) % size
        wrong = exchange(_pattern(rank, to, device), to, source, group) != _pattern(source, rank, device)
        if wrong.any() and not problem:
            pair = f"from {hardware.devices[source].label} to {hardware.devices[rank].label}"
            problem = f"a copy {pair} arrived with {int(wrong.sum()):,} of {len(wrong):,} values wrong."
    barrier()  # No rank may destroy the group while another is still receiving from it.
    dist.destroy_process_group(group)
    return problem


def _check_sum(device: Device, torch_device: torch.device) -> str | None:
    size = dist.get_world_size()
    total = _pattern(0, 0, torch_device) + dist.get_rank()
    dist.all_reduce(total)
    is_right = torch.equal(total, _pattern(0, 0, torch_device) * size + size * (size - 1) // 2)
    return None if is_right else f"a sum over all ranks came out wrong on {device.label}."
