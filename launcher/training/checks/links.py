"""Checks before the first step. A broken link or kernel gives wrong numbers, not errors."""

import os
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from launcher.errors import Refusal
from launcher.hardware.devices import Device, Hardware
from launcher.parallel.collectives import barrier, gather_from_ranks
from launcher.training.checks.kernel_checks import KernelsInUse, check_kernels

# Tells the watchdog that a rank which is stuck here is waiting for another.
WAITS_FOR_OTHER_RANKS = True

LINK_ADVICE = (
    "Try NCCL_P2P_DISABLE=1. If that helps, the cause is often the IOMMU or PCIe ACS setting in the BIOS, or an old "
    "driver; NCCL_DEBUG=INFO shows the route taken."
)
_COPY_ELEMENTS = 2**18


def check_links(hardware: Hardware) -> None:
    """Check that the devices are distinct and exchange data correctly. Every rank raises the same refusal."""
    own = hardware.devices[dist.get_rank()]
    _check_distinct(own, hardware)
    device = own.torch_device()
    for check in (lambda: _check_copies(hardware, device), lambda: _check_sum(own, device)):
        problem = check()
        _raise_first(problem and f"{problem}\n  {LINK_ADVICE}")


def check_arithmetic(own: Device, used: KernelsInUse) -> None:
    """Check the kernels on every rank, and raise the same refusal on all."""
    _raise_first(check_kernels(own, used))


def _raise_first(problem: str | None) -> None:
    problems = [found for found in gather_from_ranks(problem) if found]
    if problems:
        others = f"\n  {len(problems) - 1} other ranks failed their checks too." if len(problems) > 1 else ""
        raise Refusal("devices", f"{problems[0]}{others}")


def identity(device: Device) -> str:
    """Name the device that this process really has."""
    if device.type == "cuda":
        return f"GPU-{torch.cuda.get_device_properties(torch.cuda.current_device()).uuid}"
    return f"{device.host} process {os.getpid()}"


def _check_distinct(own: Device, hardware: Hardware) -> None:
    identities = gather_from_ranks(identity(own))
    for rank, name in enumerate(identities):
        if (first := identities.index(name)) != rank:
            advice = f"Start one launcher per node, with one rank per {hardware.noun}."
            raise Refusal("duplicate-job", f"ranks {first} and {rank} are both on {name}. {advice}")


def _pattern(sender: int, receiver: int, device: torch.device) -> Tensor:
    return (torch.arange(_COPY_ELEMENTS, device=device, dtype=torch.int32) * 7 + 4099 * sender + receiver + 1) % 65521


def exchange(sent: Tensor, to: int, source: int, group: dist.ProcessGroup) -> Tensor:
    received = torch.zeros_like(sent)
    transfers = [dist.P2POp(dist.isend, sent, to, group), dist.P2POp(dist.irecv, received, source, group)]
    for request in dist.batch_isend_irecv(transfers):
        request.wait()
    return received


def _check_copies(hardware: Hardware, device: torch.device) -> str | None:
    """Try a copy between every pair within a node, and from each rank to its like on the next node.

    NCCL keeps buffers for each peer as long as their group lives, up to 384 MiB each, so this has a group of its own.
    """
    rank, size, problem = dist.get_rank(), dist.get_world_size(), None
    if size == 1:
        return None
    group = cast(dist.ProcessGroup, dist.new_group())
    for shift in sorted({*range(1, min(hardware.per_node + 1, size)), *range(max(1, size - hardware.per_node), size)}):
        to, source = (rank + shift) % size, (rank - shift) % size
        wrong = exchange(_pattern(rank, to, device), to, source, group) != _pattern(source, rank, device)
        if wrong.any() and not problem:
            pair = f"from {hardware.devices[source].label} to {hardware.devices[rank].label}"
            problem = f"a copy {pair} arrived with {int(wrong.sum()):,} of {len(wrong):,} values wrong."
    barrier()  # No rank may close its end while another still reads from it.
    dist.destroy_process_group(group)
    return problem


def _check_sum(own: Device, device: torch.device) -> str | None:
    size = dist.get_world_size()
    total = _pattern(0, 0, device) + dist.get_rank()
    dist.all_reduce(total)
    is_right = torch.equal(total, _pattern(0, 0, device) * size + size * (size - 1) // 2)
    return None if is_right else f"a sum over all ranks came out wrong on {own.label}."
