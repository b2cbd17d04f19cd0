"""`shardfit submit`: plan and prepare a job, copy its recipe into the run folder, and submit a script with sbatch."""

import hashlib
import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from launcher.errors import BadInput, Refusal, RunFailed
from launcher.hardware.devices import Hardware
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.launch.slurm import environment
from launcher.launch.slurm.queue import JobStatus, SlurmFailed, ask
from launcher.launch.slurm.script import Entry, job_script, log_pattern
from launcher.launch.slurm.site import Site
from launcher.preparation.disk_space import check_room
from launcher.preparation.inputs import Inputs, read_inputs
from launcher.preparation.model import fetch_model
from launcher.preparation.plan import check_before_the_data, plan_job, revised_for_the_weights
from launcher.preparation.request import Request
from launcher.preparation.rescoring import check_best_by_is_given
from launcher.preparation.stored_run import claim
from launcher.recipe.interpolation import escape
from launcher.recipe.saved import command_line_layout, portable_yaml
from launcher.recipe.schema import Recipe
from launcher.reporting.machine_plan import MachinePlan
from launcher.reporting.plan import describe_plan
from launcher.reporting.trackers import check_installed
from launcher.runs.folder import RunFolder
from launcher.runs.lock import RunLock
from launcher.runs.record import scoring_of
from launcher.utils.disk import explaining_no_room, replace_file

log = logging.getLogger(__name__)

# Recipe keys whose value may be the path of a small file. Such a file is copied into the run folder along with the
# recipe.
_FROZEN_TOO = ("data.chat_template", "strategy.config", "strategy.device_map")
_QUEUED = ("PENDING", "CONFIGURING", "RUNNING", "REQUEUED", "EXPEDITING", "SUSPENDED")


@dataclass(frozen=True)
class Submission:
    """The outcome of submitting a run.

    If the run was already finished, `plan`, `script` and `job` are None. In a dry run, only `job` is None.
    """

    run: Path
    plan: MachinePlan | None = None
    script: str | None = None
    job: str | None = None

    def as_json(self) -> dict[str, Any]:
        plan = self.plan and self.plan.as_json()
        return {"version": 1, "ok": True, "run": str(self.run), "job": self.job, "script": self.script, "plan": plan}


def hardware_flags(site: Site, cpu_ranks: int | None, memory_limit: str | None, has_gpus_flag: bool) -> HardwareFlags:
    """Return the hardware to plan for.

    `site.gpus` comes from the --gpus flag if `has_gpus_flag` is true, and otherwise from the cluster's settings file.
    --cpu-ranks overrides a value from the file. If the user gives both --cpu-ranks and --gpus, both values are
    returned, so that planning can report the conflict.
    """
    if not site.gpus and cpu_ranks is None:
        raise BadInput("the cards are not named. Add --gpus, as in --gpus 4xA100-80GB, or set gpus in the site file.")
    gpus = site.gpus if cpu_ranks is None or has_gpus_flag else None
    return HardwareFlags(cpu_ranks, memory_limit, site.host_memory, gpus, site.nodes, site.link)


@dataclass(frozen=True)
class _Planned:
    """A run that is ready to submit.

    `files` lists the files to write into the run folder, as a dict from path to content.
    """

    entry: Entry
    inputs: Inputs
    files: dict[Path, bytes]


def submit_jobs(requests: list[Request], site: Site, tokenize: bool, is_dry_run: bool) -> list[Submission]:
    """Submit one job, or several as a SLURM job array. If planning fails for any job, none is submitted."""
    if not is_dry_run and not shutil.which("sbatch"):
        raise BadInput("sbatch is not on PATH. Run this on the cluster's login node, or add --dry-run.")
    hardware = find_hardware(requests[0].hardware, to_run=False)
    outcomes = [_plan(request, hardware, tokenize, is_dry_run) for request in requests]
    # Two values in a sweep, such as 1e-4 and 0.0001, may lead to the same run folder. Submit such a run only once.
    pending = list({outcome.entry.run: outcome for outcome in outcomes if isinstance(outcome, _Planned)}.values())
    entries = [planned.entry for planned in pending]
    script = job_script(entries, site, hardware) if entries else ""
    jobs = _submit(pending, script) if pending and not is_dry_run else {}
    submitted = {}
    for entry in entries:
        plan = MachinePlan.of(entry.plan, requests[0].hardware.gpus, hardware.nodes)
        submitted[entry.run] = Submission(entry.run, plan, script, jobs.get(entry.run))
    return [
        submitted[outcome.entry.run] if isinstance(outcome, _Planned) else Submission(outcome) for outcome in outcomes
    ]


def _plan(request: Request, hardware: Hardware, tokenize: bool, is_dry_run: bool) -> _Planned | Path:
    """Plan a job, or return just its folder if that run is already finished."""
    check_installed(request.recipe.output.trackers)
    inputs = read_inputs(request, tokenize, check_model=partial(check_before_the_data, request, hardware))
    if inputs.run.record and not request.restart:  # The job's own recipe will list every key, so it cannot check this.
        check_best_by_is_given(scoring_of(inputs.run.record), request.recipe)
    recipe = inputs.model.recipe
    folder = inputs.run.folder
    folder.check_inputs_are_safe(recipe)
    if not request.restart and folder.is_finished(inputs.run.settings, inputs.steps, recipe):
        log.info("%s is already finished. To train it again, add --restart.", folder.path)
        return folder.path
    plan = plan_job(request, hardware, inputs)
    if not is_dry_run:
        inputs, plan = revised_for_the_weights(request, hardware, inputs, plan)
    log.info("%s", describe_plan(plan))
    files, arguments = _frozen(recipe, folder.path)
    entry = Entry(request, plan, folder.path, arguments, checkpoint_bytes=inputs.model.spec.published_bytes())
    return _Planned(entry, inputs, files)


def _submit(pending: list[_Planned], script: str) -> dict[Path, str]:
    """Set up the run folders, submit the script with sbatch, and return the SLURM job id for each run folder."""
    for planned in pending:
        _set_up_folder(planned, script)
    entries = [planned.entry for planned in pending]
    file = entries[0].run / "job.sbatch"
    variables, overriding = environment.for_sbatch(script)
    if overriding:
        log.info("Not passed to sbatch, which would put them before the script: %s.", ", ".join(overriding))
    try:
        job = ask("sbatch", "--parsable", str(file), variables=variables).splitlines()[-1].partition(";")[0]
    except SlurmFailed as failure:
        raise RunFailed(f"{failure}\n  The script is in {file}. Check the site's settings.") from None
    jobs = {entry.run: f"{job}_{index}" if len(entries) > 1 else job for index, entry in enumerate(entries)}
    for run, name in jobs.items():
        (run / ".job").write_text(name)
    log.info("Submitted job %s. Its log will be %s.", job, log_pattern(entries, job))
    return jobs


def _set_up_folder(planned: _Planned, script: str) -> None:
    """Download the model, and write a copy of the recipe and the sbatch script into the run folder."""
    request = planned.entry.request
    inputs = planned.inputs
    folder = RunFolder(planned.entry.run)
    is_new = folder.record() is None
    saved_step = max(folder.checkpoints.by_step(), default=0)
    check_room(planned.entry.plan, request.recipe, folder, 0 if request.restart else saved_step, request.restart)
    fetch_model(inputs.model)
    with RunLock() as lock, explaining_no_room(folder.path, "Make room there, or choose another output.dir."):
        lock.acquire(folder.path)
        _check_not_queued(folder.path / ".job")
        if is_new:  # Record the data's fingerprint now, so that the job stops if the data changes while it waits.
            claim(inputs.run, request, inputs.model.recipe, inputs.steps)
        for file, content in planned.files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        replace_file(folder.path / "job.sbatch", script)


def _frozen(recipe: Recipe, run: Path) -> tuple[dict[Path, bytes], list[str]]:
    """Snapshot the recipe and the small files it refers to, such as a chat template, for a job that starts later.

    Returns a dict from each copy's path to its content, and the `shardfit train` arguments that use those copies. Each
    copy is named by a hash of its content, so a later submission cannot change what a waiting job will read.
    """

    def place(content: bytes, suffix: str) -> Path:
        return run / "submitted" / f"{hashlib.sha256(content).hexdigest()[:12]}{suffix}"

    text = portable_yaml(recipe).encode()
    files = {place(text, ".yaml"): text}
    moved = []
    for key in _FROZEN_TOO:
        section, name = key.split(".")
        value = getattr(getattr(recipe, section), name)
        if isinstance(value, str) and value.startswith("/"):
            content = Path(value).read_bytes()
            copy = place(content, Path(value).suffix)
            files[copy] = content
            moved.append(f"{key}={escape(str(copy))}")
    overrides = {override.partition("=")[0]: override for override in [*command_line_layout(recipe), *moved]}
    return files, [str(place(text, ".yaml")), f"output.dir={escape(str(run))}", *overrides.values()]


def _check_not_queued(file: Path) -> None:
    with suppress(OSError, SlurmFailed):
        job = file.read_text().strip()
        if JobStatus.of(job).state in _QUEUED:
            raise Refusal(
                "duplicate-job", f"job {job} is already in the queue for {file.parent}. To replace it: scancel {job}"
            )
