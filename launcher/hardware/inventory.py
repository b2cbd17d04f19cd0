"""Finds a job's hardware: either this machine's devices, or the devices that flags such as `--gpus` describe."""

import itertools
import logging
import os
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from launcher.errors import BadInput, Refusal, did_you_mean
from launcher.hardware import nvml, support
from launcher.hardware.allocator import is_wsl
from launcher.hardware.catalogue import CARDS, CPU_RANK, UNNAMED, Card, card_named, sizes_of, speed_of
from launcher.hardware.devices import Device, Hardware
from launcher.hardware.host import usable_host_bytes
from launcher.hardware.visibility import VARIABLE, misspelling, visible_gpus
from launcher.utils.units import counted, format_bytes

log = logging.getLogger(__name__)

MAX_PER_NODE = 128
MAX_DEVICES = 4096
# When the planner looks for hardware that fits, it fills a node with up to this many GPUs, and then adds such nodes.
USUAL_PER_NODE = 8
MOST_NODES_TRIED = 64
# The bytes left free on a GPU that drives a display, since the desktop takes more GPU memory whenever a window opens.
DISPLAY_RESERVE = 2**30
# On a machine whose GPU and host share unified memory, at most this many bytes are set aside for the host. The rest
# counts as GPU memory.
UNIFIED_HOST_BYTES = 16 * 2**30


@dataclass(frozen=True)
class HardwareFlags:
    """The command-line flags that describe hardware. A size is text such as "20GiB", or a number of bytes."""

    cpu_ranks: int | None = None
    memory_limit: str | int | None = None
    host_memory: str | int | None = None
    gpus: str | None = None
    nodes: int = 1
    link: str | None = None


def find_hardware(flags: HardwareFlags, to_run: bool) -> Hardware:
    """Return this machine's hardware, or the hardware that `flags` describe.

    `to_run` is true if the job is about to run, and torch must then be able to use the GPUs. If the job is only being
    planned, it is enough that the NVIDIA driver lists the GPUs.
    """
    if flags.gpus and flags.cpu_ranks is not None:
        raise BadInput("--gpus and --cpu-ranks describe different hardware. Give one of them.")
    if flags.link not in (None, "nvlink", "pcie"):
        raise BadInput(f"--link {flags.link} should be nvlink or pcie.")
    if mistake := misspelling():
        if not flags.gpus and flags.cpu_ranks is None:
            raise Refusal("devices", mistake)
        log.warning("%s", mistake)
    if flags.gpus:
        node = _described_node(flags.gpus)
    else:
        node = _this_machine(to_run) if flags.cpu_ranks is None else _cpu_ranks(flags.cpu_ranks)
    if flags.memory_limit is not None:
        node = _limited(node, str(flags.memory_limit))
    if flags.host_memory is not None:
        node = replace(node, host_bytes=parse_bytes(str(flags.host_memory), "--host-memory"))
    if not 1 <= flags.nodes <= MAX_DEVICES // len(node.devices):
        raise BadInput(f"--nodes {flags.nodes} should be from 1 up, for at most {MAX_DEVICES:,} devices in all.")
    if flags.nodes > 1:
        devices = [replace(device, host=f"node{number}") for number in range(flags.nodes) for device in node.devices]
        node = replace(node, devices=tuple(devices), is_real=False)
    return replace(node, link=flags.link or node.link)


def on_the_cpu_without_gpus(flags: HardwareFlags) -> HardwareFlags:
    """Return `flags`, changed to ask for a single CPU rank if the machine has no usable GPU.

    Only commands that do not train use this fallback.
    """
    if flags.cpu_ranks is not None or misspelling() or "SLURM_JOB_ID" in os.environ:
        return flags
    gpus, problem = _usable_gpus()
    if gpus:
        return flags
    log.info("This runs on the CPU, since %s.", problem)
    return replace(flags, cpu_ranks=1)


def parse_bytes(written: str, flag: str) -> int:
    """Parse a size into bytes. Memory is sold in powers of two, so 24GB and 24G mean 24GiB. A bare number is bytes."""
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d{1,18})?)\s*(?:([kmgt])i?)?b?\s*", written.lower())
    size = int(float(match[1]) * 1024 ** (" kmgt".index(match[2] or " "))) if match else 0
    if not 1024 <= size < 2**60:
        raise BadInput(f"{flag} has {written!r}, which should be a size with its unit, such as 20GiB.")
    return size


def _limited(node: Hardware, written: str) -> Hardware:
    """Apply `--memory-limit`, which has either one size for all devices or a size for each."""
    limits = [parse_bytes(part, "--memory-limit") for part in written.strip("[]").split(",")]
    if len(limits) not in (1, len(node.devices)):
        raise BadInput(f"--memory-limit has {len(limits)} sizes for {counted(len(node.devices), 'device')}.")
    # `--memory-limit` cannot raise the memory of a real GPU: a 24 GiB GPU with a limit of 40GiB still has 24 GiB.
    devices = [
        replace(device, memory_bytes=min(limit, device.memory_bytes) if node.is_real and node.on_gpus else limit)
        for device, limit in zip(node.devices, limits * len(node.devices), strict=False)
    ]
    return replace(node, devices=tuple(devices))


def _cpu_ranks(count: int) -> Hardware:
    if not 1 <= count <= MAX_PER_NODE:
        raise BadInput(f"--cpu-ranks {count} should be from 1 to {MAX_PER_NODE}.")
    memory, host = usable_host_bytes()[0], socket.gethostname()
    devices = [Device("cpu", index, "CPU rank", host, memory // count, CPU_RANK) for index in range(count)]
    return Hardware(tuple(devices), "cpu", memory, is_real=True)


def parse_gpus(written: str) -> list[tuple[int, str, Card]]:
    """Parse `--gpus`, such as "2xA100-40GB,1xT4", into a (count, name, card) for each comma-separated part."""
    groups = []
    for part in written.split(","):
        match = re.fullmatch(r"\s*(?:(\d{1,6})\s*[x×*]\s*)?(\S.*?)\s*", part, re.IGNORECASE)
        if not match or not 1 <= int(match[1] or 1) <= MAX_PER_NODE:
            raise BadInput(
                f"--gpus {written} should be like 6xA100-40GB or 4x24GiB, with 1 to {MAX_PER_NODE} per node."
            )
        name = match[2]
        if re.fullmatch(r"[\d.]+\s*[kmgt]i?b", name, re.IGNORECASE):
            card = replace(UNNAMED, gibibytes=parse_bytes(name, "--gpus") / 2**30)
        else:
            if not (known := card_named(name)):
                sizes = sizes_of(name)
                hint = f"Say which: {' or '.join(sizes)}." if sizes else did_you_mean(name.upper(), CARDS)
                raise BadInput(f"--gpus names {name}, which is not a known card. {hint} Or give a size, as in 4x24GiB.")
            name, card = known
        groups.append((int(match[1] or 1), name, card))
    if sum(count for count, _, _ in groups) > MAX_PER_NODE:
        raise BadInput(f"--gpus {written} has more than the limit of {MAX_PER_NODE} per node. Use --nodes.")
    return groups


def describe_gpus(devices: Sequence[Device]) -> str:
    """Format devices as a `--gpus` value, such as "2xA100-40GB".

    A GPU is written by name if the catalogue has that model with that much memory. Any other GPU is written as its
    memory size, such as "24GiB".
    """

    def name(device: Device) -> str:
        gibibytes = device.memory_bytes / 2**30
        alike = {name: card for name, card in CARDS.items() if card.speed == device.speed}
        known = [name for name, card in alike.items() if abs(card.gibibytes - gibibytes) < 0.5]
        if device.name in CARDS:
            return device.name
        return known[0] if known else f"{gibibytes:.4g}GiB"

    return ",".join(f"{len(list(same))}x{card}" for card, same in itertools.groupby(devices, name))


def _described_node(written: str) -> Hardware:
    groups = parse_gpus(written)
    cards = [(name, card) for count, name, card in groups for _ in range(count)]
    devices = [
        Device("cuda", index, name, "node0", int(card.gibibytes * 2**30), card.speed, card.capability)
        for index, (name, card) in enumerate(cards)
    ]
    notes = ["Assumed: the cards are empty and drive no display, and no FlashAttention package is installed."]
    if any(name not in CARDS for _, name, _ in groups):
        notes.append(f"Assumed: a card given by its size is an Ampere card of {UNNAMED.half_teraflops} TFLOPS.")
    notes += support.old_card_warnings([(name, card.capability) for _, name, card in groups])
    link = "nvlink" if len(groups) == 1 and groups[0][2].has_nvlink else "pcie"
    return Hardware(tuple(devices), link, None, is_real=False, notes=tuple(notes))


def _this_machine(to_run: bool) -> Hardware:
    support.check_platform()
    gpus, problem = _usable_gpus()
    if to_run and gpus and not torch.cuda.is_available():
        gpus = []
        problem = "CUDA does not start, though the driver lists cards; it may be too old for this torch"
    if not gpus:
        if not torch.backends.cuda.is_built():
            cpu_build = f"torch {torch.__version__} is a CPU build, so install a CUDA build"
            problem = cpu_build if problem.startswith("CUDA does not") else f"{problem}; also, {cpu_build}"
        problem += support.other_accelerator()
        more_advice = "" if to_run else "\n  To plan for another machine, add --gpus, as in --gpus 2xA100-80GB."
        if "SLURM_JOB_ID" in os.environ:
            more_advice += "\n  In a SLURM job, ask for them with `#SBATCH --gpus-per-node=N`."
        raise Refusal("devices", f"no GPU can be used: {problem}.\n  To use the CPU, add --cpu-ranks 2.{more_advice}")
    host_bytes, source = usable_host_bytes()
    devices = []
    notes = [f"Host memory is {source}."] if "limit" in source else []
    if not all(gpu.total_bytes for gpu in gpus):
        for_host = min(host_bytes // 3, UNIFIED_HOST_BYTES)
        gpus = [replace(gpu, total_bytes=(host_bytes - for_host) // len(gpus)) for gpu in gpus]
        host_bytes = for_host
        notes.append(f"The GPU and the host share unified memory, of which the host is left {format_bytes(for_host)}.")
    for index, gpu in enumerate(gpus):
        support.check_kernels_exist(gpu.name, gpu.capability)
        reserve = DISPLAY_RESERVE if gpu.has_display else 0
        taken = []
        if gpu.used_bytes > 2**28:
            taken.append(f"others use {format_bytes(gpu.used_bytes)}")
        if reserve:
            taken.append(f"{format_bytes(reserve)} is left for its display")
        if taken:
            notes.append(f"On GPU {index}, {' and '.join(taken)}.")
        memory = max(0, gpu.total_bytes - gpu.used_bytes - reserve)
        speed = speed_of(gpu.name, gpu.capability)
        devices.append(Device("cuda", index, gpu.name, socket.gethostname(), memory, speed, gpu.capability, gpu.uuid))
    if not torch.cuda.is_available():
        notes += support.old_card_warnings([(gpu.name, gpu.capability) for gpu in gpus])
    if is_wsl():
        notes.append("Under WSL2, Windows limits pinned memory, which offloading needs, and a full GPU only gets slow.")
    return Hardware(tuple(devices), _link_between(gpus), host_bytes, is_real=True, notes=tuple(notes))


def _link_between(gpus: list[nvml.Gpu]) -> str:
    if not all(gpu.has_nvlink for gpu in gpus):
        return "pcie"
    if (is_joined := nvml.all_joined_by_nvlink(gpus)) is None:
        known = card_named(gpus[0].name)
        is_joined = len(gpus) <= 2 or not known or known[1].has_nvlink
    return "nvlink" if is_joined else "pcie"


def _usable_gpus() -> tuple[list[nvml.Gpu], str]:
    """Return the usable GPUs in CUDA's order, and the reason to show the user if that list is empty."""
    try:
        listed = nvml.list_gpus()
    except nvml.NoDriver as error:
        # Some systems have CUDA without NVML, so ask CUDA for the GPUs. Without NVML, the GPU memory that other
        # processes use is unknown, and is taken to be 0.
        return _cuda_gpus(), f"there is no working NVIDIA driver ({error})"
    visible = visible_gpus(listed) if listed else []
    if not visible:
        return [], f"{VARIABLE}={os.environ[VARIABLE]!r} hides them all" if listed else "the driver lists no card"
    if torch.cuda.is_available():
        visible = in_cudas_order(visible, listed, _cuda_gpus())
    return visible, ""


def _cuda_gpus() -> list[nvml.Gpu]:
    """List the GPUs that CUDA reports. Reading their properties creates no CUDA context, so it takes no GPU memory."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    cards = [torch.cuda.get_device_properties(index) for index in range(count)]
    return [
        nvml.Gpu(
            index=index,
            uuid=f"GPU-{card.uuid}",
            name=card.name,
            capability=(card.major, card.minor),
            total_bytes=0 if card.is_integrated else card.total_memory,
            used_bytes=0,
            has_display=False,
            has_nvlink=False,
        )
        for index, card in enumerate(cards)
    ]


def in_cudas_order(visible: list[nvml.Gpu], listed: list[nvml.Gpu], seen: list[nvml.Gpu]) -> list[nvml.Gpu]:
    """Return the visible GPUs in CUDA's order. Raise an error if CUDA would use other GPUs than the user meant.

    CUDA and nvidia-smi can number the GPUs differently, because by default CUDA gives index 0 to the fastest GPU. The
    user is assumed to have written CUDA_VISIBLE_DEVICES with nvidia-smi's numbers.

    visible: the GPUs that CUDA_VISIBLE_DEVICES selects by nvidia-smi's numbers.
    listed: every GPU in the machine, from NVML.
    seen: the GPUs that CUDA really uses.
    """
    if len(seen) == len(visible) == 1 and visible[0].uuid.startswith("MIG-"):
        return visible
    by_uuid = {gpu.uuid: gpu for gpu in listed}
    ordered = [by_uuid.get(gpu.uuid, gpu) for gpu in seen]
    is_deliberate = os.environ.get("CUDA_DEVICE_ORDER") == "FASTEST_FIRST" and len(ordered) == len(visible)
    if set(ordered) != set(visible) and not is_deliberate:
        meant, used = (", ".join(f"{gpu.index} ({gpu.name})" for gpu in gpus) for gpus in (visible, ordered))
        raise Refusal(
            "devices",
            f"by nvidia-smi's numbers the visible cards are {meant}, but CUDA will use {used}.\n"
            f"  Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or put UUIDs in {VARIABLE}.",
        )
    return ordered
