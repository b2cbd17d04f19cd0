"""Where this process stands in a SLURM job, from its environment alone."""

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from launcher.errors import BadInput, Refusal
from launcher.launch.slurm.lineage import has_terminal, is_in_batch_script
from launcher.utils.units import counted

# Higher numbers stand for the batch script and for salloc's shell.
_LAST_REAL_STEP = 0xFFFFFFF0
# Below the ports that Linux hands out by itself, and apart from torchrun's.
_PORTS = range(19000, 29000)


def host_names(written: str) -> Iterator[str]:
    """Expand a list of hosts: `n[08-10,15],m3` is n08, n09, n10, n15 and m3."""
    for group in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", written):
        parts = [_numbers(part) if index % 2 else [part] for index, part in enumerate(re.split(r"[\[\]]", group))]
        yield from map("".join, itertools.product(*parts))


def _numbers(ranges: str) -> list[str]:
    ends = [(part.split("-")[0], part.split("-")[-1]) for part in ranges.split(",")]
    return [f"{number:0{len(first)}}" for first, last in ends for number in range(int(first), int(last) + 1)]


def number(name: str, default: int = 0) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else default


def gpu_count(written: str) -> int:
    """Add up a request such as `4`, `a100:2,v100:1` or `gres/gpu:a100=2`."""
    return sum(int(count) for count in re.findall(r"(?:^|[:=,])(\d+)(?=,|$)", written))


def gpus_per_task() -> int:
    """Count the GPUs asked for each task. In newer versions of SLURM, only SLURM_TRES_PER_TASK says so."""
    resources = re.findall(r"\bgres[/:]gpu[:=][^,]*", os.environ.get("SLURM_TRES_PER_TASK", ""))
    return gpu_count(",".join(resources)) or gpu_count(os.environ.get("SLURM_GPUS_PER_TASK", ""))


def sbatch_lines(nodes: int, devices: int | None = None) -> str:
    lines = [f"--nodes={nodes}", "--ntasks-per-node=1", *([f"--gpus-per-node={devices}"] if devices else [])]
    return "".join(f"\n    #SBATCH {line}" for line in lines)


@dataclass(frozen=True)
class Step:
    """One task's view of the srun that started it."""

    id: int
    nodes: tuple[str, ...]
    tasks: int
    task: int
    node: int
    local_task: int


@dataclass(frozen=True)
class Allocation:
    id: int
    # What squeue and scontrol take. The last task of an array has the number of the whole array.
    name: str
    array_task: str | None
    nodes: int
    restarts: int
    # Not so in salloc's shell on a login node.
    is_on_a_node: bool
    # Whether this runs in the shell of an `srun --pty`, whose step holds the job's resources.
    is_shell: bool
    step: Step | None

    @classmethod
    def here(cls) -> "Allocation | None":
        if not (job := number("SLURM_JOB_ID")):
            return None
        array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
        # SLURM_NTASKS and SLURM_PROCID are set in a bare batch script too, and one may inherit a step's variables.
        in_step = number("SLURM_STEP_ID", _LAST_REAL_STEP) < _LAST_REAL_STEP and not is_in_batch_script()
        is_shell = in_step and _is_shell_of_a_step()
        return cls(
            id=job,
            name=f"{array}_{task}" if array and task else str(job),
            array_task=task,
            nodes=number("SLURM_JOB_NUM_NODES", number("SLURM_NNODES", 1)),
            restarts=number("SLURM_RESTART_COUNT"),
            is_on_a_node="SLURMD_NODENAME" in os.environ or "SLURM_PROCID" in os.environ,
            is_shell=is_shell,
            step=_step() if in_step and not is_shell else None,
        )

    @property
    def needs_srun(self) -> bool:
        """Whether some of the job's devices can be reached only by starting tasks."""
        is_bound = self.is_shell and gpus_per_task() > 0 and number("SLURM_NTASKS") > 1
        return not self.step and (self.nodes > 1 or not self.is_on_a_node or is_bound)

    def meeting_point(self) -> tuple[str, int]:
        """Give a host and port that all nodes agree on, apart from those of jobs that start near this one."""
        assert self.step
        nodes = self.step.nodes
        host = (os.environ.get("MASTER_ADDR") or nodes[0]) if len(nodes) > 1 else "127.0.0.1"
        if len(nodes) > 1 and host in ("localhost", "127.0.0.1", "::1"):
            raise BadInput(f"MASTER_ADDR={host} is a different machine on each of the {len(nodes)} nodes. Unset it.")
        port = number("MASTER_PORT", _PORTS[(self.id * 37 + self.step.id + 1009 * self.restarts) % len(_PORTS)])
        if not 0 < port < 2**16:
            raise BadInput(f"MASTER_PORT={port} should be from 1 to 65535, or unset.")
        return host, port

    def check_every_node_works(self, working: int, launcher: str) -> None:
        if working < self.nodes:
            raise Refusal(
                "idle-gpu",
                f"the job has {self.nodes} nodes, and {launcher} runs on {counted(working, 'node')}.\n"
                f"  Write `shardfit train ...` alone, which reaches them all, or ask for fewer:{sbatch_lines(working)}",
            )

    def check_torchrun(self, launchers: int) -> None:
        """Refuse unless the `launchers` torchruns that have met make one job on all the nodes."""
        if self.step and self.step.tasks > launchers:
            raise Refusal(
                "duplicate-job",
                f"srun started {self.step.tasks} torchruns, and a job is made of {launchers}, so it would run "
                "more than once.\n"
                f"  Leave torchrun out, or give it --nnodes={self.nodes} with:{sbatch_lines(self.nodes)}",
            )
        self.check_every_node_works(launchers, "torchrun")


def _is_shell_of_a_step() -> bool:
    """Tell the shell of an `srun --pty` from the tasks and jobs that it starts, which inherit its variables."""
    could_be_a_task = os.environ.get("ENVIRONMENT") == "BATCH" or number("SLURM_STEP_NUM_TASKS") > 1
    return "SLURM_PTY_PORT" in os.environ and (has_terminal() or not could_be_a_task)


def _step() -> Step:
    written = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "")
    return Step(
        id=number("SLURM_STEP_ID"),
        nodes=tuple(dict.fromkeys(host_names(written))) or ("localhost",),
        tasks=number("SLURM_STEP_NUM_TASKS", number("SLURM_NTASKS", 1)),
        task=number("SLURM_PROCID"),
        node=number("SLURM_NODEID"),
        local_task=number("SLURM_LOCALID"),
    )
