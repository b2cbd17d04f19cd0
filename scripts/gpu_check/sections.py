"""Running each section in processes of its own, so that a crash or a hang costs only the check that it came in."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scripts.gpu_check.results import Results


@dataclass(frozen=True)
class Section:
    # As module:function. Given a `Rig`, the function returns the checks by name.
    checks: str
    ranks: int = 1
    # A check that takes longer than this has hung.
    patience_seconds: float = 90


SECTIONS = {
    "kernels": Section("scripts.gpu_check.kernels:kernels"),
    "methods": Section("scripts.gpu_check.parity:methods"),
    "strategies": Section("scripts.gpu_check.parity:strategies", ranks=2, patience_seconds=60),
    "images": Section("scripts.gpu_check.parity:images", ranks=2, patience_seconds=60),
    "memory": Section("scripts.gpu_check.memory:memory"),
    "speed": Section("scripts.gpu_check.llama:speed", patience_seconds=120),
    "longest": Section("scripts.gpu_check.llama:longest", patience_seconds=200),
    "profile": Section("scripts.gpu_check.llama:profile"),
    "compiled": Section("scripts.gpu_check.kernels:compiled", patience_seconds=240),
}
# NCCL refuses two ranks on one card only if they are on one host. Under two host ids, they talk over a socket.
_AS_SEPARATE_HOSTS = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"} | {
    f"NCCL_{feature}_ENABLE": "0" for feature in ("MNNVL", "NVLS", "RAS")
}
_STARTING = "starting"
_SLOW_CPU_SECONDS = 900
_LOG_TAIL = 4000


@dataclass
class Session:
    """`cards` are UUIDs, and none means a rehearsal. `deadline` is on the monotonic clock."""

    results: Results
    cards: list[str]
    scratch: Path
    deadline: float
    is_patient: bool

    def run_section(self, name: str) -> None:
        record = self.results.section(name)
        print(f"{name}{': done before' if record['finished'] else ''}", flush=True)
        while not record["finished"] and time.monotonic() < self.deadline:
            started = time.monotonic()
            with self._workers(name) as workers:
                self._follow(name, workers)
            record["seconds"] += round(time.monotonic() - started)
            self.results.save()

    def _follow(self, name: str, workers: list[subprocess.Popen[bytes]]) -> None:
        """Record the first rank's reports until the section ends, a rank dies or hangs, or the time is up."""
        section, check, since = self.results.section(name), _STARTING, time.monotonic()
        patience = SECTIONS[name].patience_seconds if self.cards else _SLOW_CPU_SECONDS
        with (self.scratch / "events").open() as events:
            while time.monotonic() < self.deadline:
                time.sleep(0.1)
                codes = [code for worker in workers if (code := worker.poll())]
                for line in events.readlines():
                    event = json.loads(line, parse_constant=str)  # A broken kernel's error may be NaN.
                    if "versions" in event:
                        self.results.content["versions"] = event["versions"]
                    elif "begins" in event:
                        check, since = event["begins"], time.monotonic()
                    elif "result" in event:
                        self._record(name, check, event["result"], since)
                        if event["needs_new_process"]:
                            return
                    else:
                        section["finished"] = True
                        return
                has_hung = time.monotonic() - since > patience and not self.is_patient
                if codes or has_hung:
                    reason = f"a rank exited with code {codes[0]}" if codes else f"it hung for {patience:.0f} s"
                    self._record(name, check, {"status": "failed", "reason": reason}, since)
                    section["finished"] = check == _STARTING  # No other check would get further.
                    return

    def _record(self, name: str, check: str, result: dict[str, Any], since: float) -> None:
        if result["status"] == "failed":
            logs = sorted(self.scratch.glob("rank*.log"))[: SECTIONS[name].ranks]
            result["logs"] = [self._without_paths(log.read_text(errors="replace")[-_LOG_TAIL:]) for log in logs]
        if "reason" in result:
            result["reason"] = self._without_paths(result["reason"])
        self.results.record(name, check, result | {"seconds": round(time.monotonic() - since, 1)})

    def _without_paths(self, text: str) -> str:
        for folder in (self.scratch, sys.prefix, Path.cwd()):
            text = text.replace(f"{folder}/", "")
        return text

    @contextmanager
    def _workers(self, name: str) -> Iterator[list[subprocess.Popen[bytes]]]:
        section, workers = SECTIONS[name], []
        task = {
            "checks": section.checks,
            "done": list(self.results.section(name)["checks"]),
            "rig": {"folder": str(self.scratch), "is_rehearsal": not self.cards, "is_patient": self.is_patient},
            "shares_card": len(self.cards) < section.ranks,
        }
        (self.scratch / "events").write_text("")
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        try:
            for rank in range(section.ranks):
                with (self.scratch / f"rank{rank}.log").open("w") as log:
                    command = [sys.executable, "-m", "scripts.gpu_check.worker", json.dumps(task)]
                    environment = self._environment(rank, section.ranks, port)
                    workers.append(
                        subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
                    )
            yield workers
        finally:
            for worker in workers:
                with suppress(ProcessLookupError):
                    os.killpg(worker.pid, signal.SIGKILL)
                worker.wait()

    def _environment(self, rank: int, ranks: int, port: int) -> dict[str, str]:
        """With a card each, the ranks form one node. Otherwise each is a node of its own, on the same card."""
        # The checks are one job on this machine, whatever allocation they run in.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
        environment |= {
            "RANK": str(rank),
            "WORLD_SIZE": str(ranks),
            "CUDA_VISIBLE_DEVICES": ",".join(self.cards[:ranks]),
        }
        environment |= {"SHARDFIT_CACHE": str(self.scratch / "cache"), "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        if not self.cards:
            environment["OMP_NUM_THREADS"] = "1"
        if len(self.cards) >= ranks:
            return environment | {"LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(ranks)}
        own_node = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NCCL_HOSTID": f"rank{rank}"}
        return environment | own_node | _AS_SEPARATE_HOSTS
