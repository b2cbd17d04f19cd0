from typing import Any

from launcher.cli import common
from launcher.utils.units import format_bytes, number_ranges


def doctor(cpu_ranks: common.CpuRanks = None, as_json: common.Json = False) -> None:
    """Check this machine: devices, the links between them, kernels and versions."""
    from launcher.commands.doctor import run_checks
    from launcher.hardware.inventory import HardwareFlags, find_hardware
    from launcher.training.checks.doctor import topology, versions

    def say(text: str) -> None:
        if not as_json:
            print(text, flush=True)

    report: dict[str, Any] = {"versions": versions()}
    say(", ".join(f"{name} {number or 'absent'}" for name, number in report["versions"].items()))
    with common.exiting_on_error(as_json, report):
        hardware = find_hardware(HardwareFlags(cpu_ranks), to_run=True)
        report |= topology(hardware)
        for device in report["devices"]:
            details = [f"{format_bytes(device['usable_bytes'])} usable"]
            if hardware.on_gpus:
                peers = number_ranges(device["peers"]) or "no card"
                major, minor = device["capability"]
                details += [f"capability {major}.{minor}", f"copies directly to {peers}", device["uuid"]]
            say(f"{device['index']}: {device['name']}, {', '.join(details)}")
        link = f"Link: {hardware.link}. Host memory: {format_bytes(hardware.host_bytes or 0)}."
        say("\n".join([link, *hardware.notes]))
        kernels = run_checks(hardware)
    say(f"Passed: distinct devices, copies between each pair, a sum over all, the loss, {', '.join(kernels)}.")
    if as_json:
        common.print_json({"version": 1, "ok": True, **report, "kernels": kernels, "refusal": None})
