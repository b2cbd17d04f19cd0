from typing import Any

from launcher.cli import common


def doctor(cpu_ranks: common.CpuRanks = None, as_json: common.Json = False) -> None:
    """Check this machine: devices, the links between them, kernels and versions."""
    from launcher import api

    def say(text: str) -> None:
        if not as_json:
            print(text, flush=True)

    findings: dict[str, Any] = {}
    with common.exiting_on_error(as_json, found_so_far=findings):
        api.doctor(findings, say, cpu_ranks=cpu_ranks)
    if as_json:
        common.print_json({"version": 1, "ok": True, **findings, "refusal": None})
