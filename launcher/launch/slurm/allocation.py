"""This process's SLURM job and step, read from its environment without asking SLURM."""

import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from launcher.errors import BadInput, Refusal
from launcher.launch.slurm.lineage import has_terminal, is_in_batch_script
from launcher.utils.units import counted

# SLURM gives the batch script and salloc's shell special step ids, from this value up. A step that srun starts has a
# lower id.
_LAST_REAL_STEP = 0xFFFFFFF0
# The ports that the job's rendezvous TCPStore may use. They are below Linux's ephemeral range, and exclude torchrun's
# default port.
_PORTS = range(19000, 29000)


def host_names(written: str) -> Iterator[str]:
    """Expand a list of hosts: `n[08-10,15],m3` is n08, n09, n10, n15 and m3."""
    for group in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", written):
        parts = [_numbers(part) if index % 2 else [part] for index, part in enumerate(re.split(r"[\[\]]", group))]
        yield from map("".join, itertools.product(*parts))


def _numbers(ranges: str) -> list[str]:
    """Expand `08-10,15` to 08, 09, 10 and 15, keeping the leading zeros."""
    ends = [(part.split("-")[0], part.split("-")[-1]) for part in ranges.split(",")]
    return [f"{number:0{len(first)}}" for first, last in ends for number in range(int(first), int(last) + 1)]


def number(name: str, default: int = 0) -> int:
    """Read an environment variable as a whole number, or return `default` if it is not one."""
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else default


def gpu_count(written: str) -> int:
    """Count the GPUs in a SLURM request such as `4`, `a100:2,v100:1` or `gres/gpu:a100=2`."""
    return sum(int(count) for count in re.findall(r"(?:^|[:=,])(\d+)(?=,|$)", written))


def gpus_per_task() -> int:
    """Return the number of GPUs that the job requested per task.

    Newer versions of SLURM give this number only in SLURM_TRES_PER_TASK.
    """
    resources = re.findall(r"\bgres[/:]gpu[:=][^,]*", os.environ.get("SLURM_TRES_PER_TASK", ""))
    return gpu_count(",".join(resources)) or gpu_count(os.environ.get("SLURM_GPUS_PER_TASK", ""))


def sbatch_lines(nodes: int, devices: int | None = None) -> str:
    """Return #SBATCH lines that ask for one task on each node, for use as advice in an error message."""
    lines = [f"--nodes={nodes}", "--ntasks-per-node=1", *([f"--gpus-per-node={devices}"] if devices else [])]
    return "".join(f"\n    #SBATCH {line}" for line in lines)


@dataclass(frozen=True)
class Step:
    """A SLURM job step (one srun call), and this task's position within that step."""

    id: int
    nodes: tuple[str, ...]
    tasks: int
    task: int  # This task's index among all tasks.
    node: int  # The index in `nodes` of the node that this task runs on.
    local_task: int  # This task's index among the tasks on the same node.


@dataclass(frozen=True)
class Allocation:
    """The SLURM job that this process runs in."""

    id: int
    # The id to pass to squeue and scontrol, such as "12", or "12_3" for task 3 of a job array. Do not pass the `id`
    # field. For an array's last task, `id` equals the array's own id, so the command would act on the whole array.
    name: str
    array_task: str | None
    nodes: int
    restarts: int
    # Whether this process runs on one of the job's compute nodes. It is False in salloc's shell, which runs on a login
    # node.
    is_on_a_node: bool
    # Whether this process runs in the interactive shell of an `srun --pty`. That shell already holds the job's
    # resources, so a further srun needs --overlap.
    is_shell: bool
    # The SLURM job step that this process is a task of. None if srun did not start this process.
    step: Step | None

    @classmethod
    def here(cls) -> "Allocation | None":
        """Describe this process's job, or return None outside SLURM."""
        if not (job := number("SLURM_JOB_ID")):
            return None
        array = os.environ.get("SLURM_ARRAY_JOB_ID")
        task = os.environ.get("SLURM_ARRAY_TASK_ID")
        # Work out whether srun started this process. Environment variables alone cannot tell: a batch script has
        # SLURM_NTASKS and SLURM_PROCID too, and may inherit SLURM_STEP_ID from the job step that submitted it.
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
        """Whether this process has to run srun to reach some of the job's devices."""
        is_bound = self.is_shell and gpus_per_task() > 0 and number("SLURM_NTASKS") > 1
        return not self.step and (self.nodes > 1 or not self.is_on_a_node or is_bound)

    def meeting_point(self) -> tuple[str, int]:
        """Return the host and port of the job's rendezvous TCPStore. Every task computes the same values on its own.

        Unless MASTER_PORT is set, the port is derived from the job id, the step id and the restart count, so that jobs
        which share a node rarely pick the same port.
        """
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
        """Raise `Refusal` if the job runs on fewer nodes than SLURM allocated.

        `working` is the number of nodes in use. `launcher` names the program that started the job, for the message.
        """
        if working < self.nodes:
            raise Refusal(
                "idle-gpu",
                f"the job has {self.nodes} nodes, and {launcher} runs on {counted(working, 'node')}.\n"
                f"  Write `shardfit train ...` alone, which reaches them all, or ask for fewer:{sbatch_lines(working)}",
            )

    def check_torchrun(self, launchers: int) -> None:
        """Raise `Refusal` unless all the torchrun processes joined one rendezvous, and they use every allocated node.

        srun starts one torchrun process per task. `launchers` is the number of them in this process's rendezvous.
        """
        if self.step and self.step.tasks > launchers:
            raise Refusal(
                "duplicate-job",
                f"srun started {self.step.tasks} torchruns, and a job is made of {launchers}, so it would run "
                "more than once.\n"
                f"  Leave torchrun out, or give it --nnodes={self.nodes} with:{sbatch_lines(self.nodes)}",
            )
        self.check_every_node_works(launchers, "torchrun")


def _is_shell_of_a_step() -> bool:
    """Return whether this process runs in the interactive shell of an `srun --pty`.

    SLURM_PTY_PORT alone does not prove it, because any srun task or batch job started from that shell inherits the
    variable.
    """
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
