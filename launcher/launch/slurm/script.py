"""Writing a job's sbatch script.

Every value in the script is quoted. Only the `setup` lines from the cluster's site file are inserted as shell code.
"""

import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from launcher.data.tokenizing import MOST_WORKERS
from launcher.errors import BadInput
from launcher.hardware.devices import Hardware
from launcher.launch.slurm.environment import MEMORY, OF_A_STEP
from launcher.launch.slurm.lineage import REQUEUE_VARIABLE
from launcher.launch.slurm.site import Site
from launcher.parallel.plans import Plan
from launcher.preparation.request import Request
from launcher.preparation.sampling_server import server_override
from launcher.recipe.trust import named_code

# The job requests its predicted host memory times this factor. The extra is for the page cache and for errors in the
# prediction.
_SPARE_MEMORY = 1.25
# Bytes of host memory for the ranks' parent process, which reads the data, plans and supervises. A GPU job needs more,
# because a CUDA build of torch is larger.
_LAUNCHER_BYTES = {"gpu": 3 * 2**30, "cpu": 2**30}
_TOKENIZING_BYTES_PER_CORE = 2**28
# The assumed size of the largest weight file. The job requests extra host memory for two such files, one being read and
# one being written. SLURM counts both memory-mapped files and unflushed writes towards the job's memory limit.
_LARGEST_FILE_BYTES = 5 * 10**9
# Variables that the script exports, so that the job finds what `submit` has downloaded and tokenized.
_PASSED_ON = ("SHARDFIT_CACHE", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE")


@dataclass(frozen=True)
class Entry:
    """One run in an sbatch script.

    `arguments` are passed to `shardfit train`. The first is the path of the recipe file that was copied into the run
    folder, and the rest are `key=value` overrides.
    """

    request: Request
    plan: Plan
    run: Path
    arguments: list[str]
    checkpoint_bytes: int


def log_pattern(entries: list[Entry], job: str | None = None) -> str:
    """Return the path of the job's log file.

    A single job logs into its run folder. A job array logs into the parent of its run folders.

    If the job id `job` is given, the path contains that id, for showing to the user. Otherwise the path contains
    sbatch's placeholders, for passing to --output.
    """
    folder = str(entries[0].run if len(entries) == 1 else entries[0].run.parent)
    if job:
        return f"{folder}/slurm-{job}{'_*' if len(entries) > 1 else ''}.log"
    if re.search(r"[\x00-\x1f\\]", folder):
        raise BadInput(f"sbatch cannot take the line break or backslash in {folder!r}. Choose another output.dir.")
    return f"{folder.replace('%', '%%')}/slurm-{'%j' if len(entries) == 1 else '%A_%a'}.log"


def job_script(entries: list[Entry], site: Site, hardware: Hardware) -> str:
    """Return the text of the sbatch script. Several entries make a job array."""
    flags = _sbatch_flags(entries, site, hardware)
    lines = ["#!/bin/bash", *(f"#SBATCH {_quoted(flag)}" for flag in flags), ""]
    lines += ["# Written by `shardfit submit`. Submitted again with sbatch, it resumes.", *site.setup]
    lines += _environment_lines(flags)
    if entries[0].request.restart:
        lines.append("# --restart discards the earlier run; take it out before submitting this file again.")

    commands = [_command(entry) for entry in entries]
    if len(entries) > 1:
        cases = [f"{index}) {command} ;;" for index, command in enumerate(commands)]
        commands = ["case $SLURM_ARRAY_TASK_ID in", *cases, "esac"]
    return "\n".join([*lines, "", *commands, ""])


def _sbatch_flags(entries: list[Entry], site: Site, hardware: Hardware) -> list[str]:
    """List the script's #SBATCH flags.

    `site.directives` holds extra flags from the cluster's config file. Each replaces a generated flag of the same name.
    """
    request = entries[0].request
    is_array = len(entries) > 1
    cores = hardware.per_node * (site.cpus_per_gpu if hardware.on_gpus else 1)
    needs = max(_host_bytes(entry, hardware, cores) for entry in entries)
    memory = hardware.host_bytes if site.host_memory else _SPARE_MEMORY * needs
    cards = ":".join(filter(None, [site.gpu_type, str(hardware.per_node)]))
    directives = {
        "job-name": re.sub(r"[^\w.-]", "_", request.recipe.name if is_array else entries[0].run.name, flags=re.ASCII),
        "partition": site.partition,
        "account": site.account,
        "qos": site.qos,
        "time": site.time,
        "array": f"0-{len(entries) - 1}" if is_array else None,
        "nodes": hardware.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": cards if hardware.on_gpus else None,
        "cpus-per-task": cores,
        "mem": f"{-int(-(memory or 0) // 2**20)}M",
        "output": log_pattern(entries),
        "open-mode": "append",
    }
    site_names = _flag_names(site.directives)
    # sbatch accepts only one memory flag, so leave out our --mem if the cluster's config file sets another one.
    if site_names & {"mem-per-gpu", "mem-per-cpu"}:
        site_names.add("mem")
    flags = [f"--{name}={value}" for name, value in directives.items() if value is not None and name not in site_names]
    if not site_names & {"requeue", "no-requeue"}:
        flags.append("--requeue")
    return flags + site.directives


def _flag_names(flags: list[str]) -> set[str]:
    return {flag.partition("=")[0].removeprefix("--") for flag in flags}


def _environment_lines(flags: list[str]) -> list[str]:
    """Return the script's `export` and `unset` lines, given its #SBATCH flags."""
    lines = []
    for name in _PASSED_ON:
        if os.environ.get(name):
            folder = Path(os.environ[name]).expanduser().absolute()
            lines.append(f"export {name}={shlex.quote(str(folder))}")
    lines.append("export HF_HUB_OFFLINE=1  # The model is in the cache, and a compute node may have no network.")
    lines.append(f"export {REQUEUE_VARIABLE}=$SLURM_JOB_ID")
    inherited = [f"${{!{prefix}*}}" for prefix in OF_A_STEP]
    inherited += [variable for flag, variable in MEMORY.items() if flag not in _flag_names(flags)]
    lines.append(f"unset {' '.join(inherited)}  # What an interactive job passes on.")
    return lines


def _host_bytes(entry: Entry, hardware: Hardware, cores: int) -> int:
    """Return the bytes of host memory that one node needs.

    This covers the node's ranks, their parent process, the tokenizing workers, and weight files being read or written.
    """
    # When the ranks run on the CPU, their tensors take host memory too, so add those.
    # A teacher runs before its student, so the larger of their needs counts.
    plans = filter(None, (entry.plan, entry.plan.teacher.plan if entry.plan.teacher else None))
    ranks = max(
        plan.host_bytes + (0 if hardware.on_gpus else hardware.per_node * plan.tightest.needed_bytes) for plan in plans
    )
    tokenizing = min(cores, MOST_WORKERS) * _TOKENIZING_BYTES_PER_CORE
    files = 2 * min(entry.checkpoint_bytes, _LARGEST_FILE_BYTES)
    return ranks + _LAUNCHER_BYTES["gpu" if hardware.on_gpus else "cpu"] + tokenizing + files


def _command(entry: Entry) -> str:
    program = shlex.join([sys.executable, "-P", "-m", "launcher", "train"])
    srun = 'exec srun --export=ALL --cpus-per-task="$SLURM_CPUS_PER_TASK"'
    return " \\\n    ".join([srun, program, *map(shlex.quote, entry.arguments), *_flags(entry.request)])


def _quoted(flag: str) -> str:
    name, equals, value = flag.partition("=")
    return f"{name}={shlex.quote(value)}" if equals else name


def _flags(request: Request) -> list[str]:
    """List the flags to pass to `shardfit train`. The GPUs are not listed, because the job detects them itself."""
    values = {
        "--cpu-ranks": request.hardware.cpu_ranks,
        "--memory-limit": request.hardware.memory_limit,
        "--stall-timeout": None if request.stall_timeout == Request.stall_timeout else request.stall_timeout,
    }
    switches = {"--force": request.force, "--restart": request.restart, "--profile": request.profile}
    switches["--trust-remote-code"] = request.trust_remote_code
    # The job reads its recipe from a file, even the code that was allowed by naming it on the command line.
    switches["--trust-recipe-code"] = any(named_code(request.recipe))
    given = [shlex.join([name, str(value)]) for name, value in values.items() if value is not None]
    # Likewise for the server, which was allowed when the job was submitted.
    if server := request.recipe.objective.server:
        given.insert(0, shlex.quote(server_override(server)))
    return given + [name for name, is_on in switches.items() if is_on]
