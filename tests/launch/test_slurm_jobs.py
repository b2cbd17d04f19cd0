"""Real jobs on two nodes."""

import json
import shlex
import shutil
import sys

import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.support import command, reference, slurm, teaching, tiny
from tests.support.cases import ROOT, in_whole_matrix
from tests.support.outcomes import MIXED

pytestmark = pytest.mark.slow

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M"
DOCUMENTS = tiny.documents(*MIXED)
SGD = "optimizer.name=sgd optimizer.lr=0.2 optimizer.schedule=constant optimizer.warmup=0 train.clip=null"
TWO_NODES = "--nodes=2 --gpus-per-node=2"


@pytest.fixture(scope="module")
def cluster():
    with slurm.cluster("linuxproc") as started:
        yield started


@pytest.fixture
def job(chat_model, tmp_path):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", DOCUMENTS)
    settings = f"method=full data.packing=false data.shuffle=false train.batch_size=4 train.steps=3 {SGD}".split()
    return [f"model.name={chat_model}", f"data.path={data}", *settings, f"output.dir={tmp_path / 'run'}"]


def metrics(run):
    return tiny.read_jsonl(run / "metrics.jsonl") if (run / "metrics.jsonl").exists() else []


def steps_done(run):
    return (run / "metrics.jsonl").read_text().count("\n") if (run / "metrics.jsonl").exists() else 0


def assert_first_losses_are_one_processs(run, model_folder, hosts):
    model, batches = reference.load(model_folder), reference.batches(DOCUMENTS, 4)
    expected = reference.train(model, [next(batches) for _ in range(3)], torch.optim.SGD(model.parameters(), 0.2))
    assert [line["loss"] for line in metrics(run)[:3]] == pytest.approx([line["loss"] for line in expected], abs=1e-5)
    ranks = json.loads((run / "audit.json").read_text())["ranks"]
    assert [rank["device"].partition("/")[0] for rank in ranks] == hosts


@pytest.mark.parametrize(
    ("flags", "line", "ranks"),
    [
        (f"{TWO_NODES} --ntasks-per-node=2", "srun --distribution=cyclic shardfit train strategy=ring", 2),
        (
            "--nodes=2 --ntasks-per-node=2 --gpus-per-task=1",
            "srun shardfit train strategy=pipeline strategy.stages=2",
            2,
        ),
        (
            f"{TWO_NODES} --ntasks-per-node=1",
            "srun torchrun --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=n1:29400 --no-python shardfit train",
            1,
        ),
    ],
    ids=["a task per device", "bound tasks", "srun torchrun"],
)
def test_each_launch_style_is_one_job_with_one_processs_losses(cluster, job, chat_model, tmp_path, flags, line, ranks):
    states = cluster.wait(cluster.sbatch(tmp_path, flags, line, [*job, "--cpu-ranks", ranks]))
    log = (tmp_path / "log").read_text()
    assert states == ["COMPLETED"], log
    assert (log.count("Plan: "), log.count("step 3/3"), log.splitlines().count(str(tmp_path / "run"))) == (1, 1, 1)
    assert_first_losses_are_one_processs(tmp_path / "run", chat_model, ["n1"] * ranks + ["n2"] * ranks)


def test_from_sallocs_shell_it_reaches_the_nodes_and_prints_only_json(cluster, job, chat_model, tmp_path):
    words = ["shardfit", "train", *job, "strategy=fsdp", "--cpu-ranks", 2, "--json"]
    finished = cluster.run("salloc", *TWO_NODES.split(), *words)
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout)["run"] == str(tmp_path / "run")
    assert_first_losses_are_one_processs(tmp_path / "run", chat_model, ["n1", "n1", "n2", "n2"])


@pytest.mark.parametrize(
    ("srun", "code"), [("--nodes=2 --ntasks=3", "duplicate-job"), ("--nodes=1 --ntasks=1", "idle-gpu")]
)
def test_wrong_task_counts_are_refused_once(cluster, job, srun, code):
    words = ["srun", *srun.split(), "shardfit", "train", *job, "--cpu-ranks", 1]
    finished = cluster.run("salloc", "--nodes=2", "--ntasks-per-node=2", *words)
    assert (finished.returncode, finished.stderr.count(f"Refused ({code})")) == (3, 1), finished.stderr
    assert "#SBATCH --ntasks-per-node=1" in finished.stderr


def test_a_sweep_is_submitted_as_an_array(cluster, job, tmp_path):
    words = [*job, "output.dir=auto", "train.steps=2,3", "--multirun", "--cpu-ranks", 1, "--json"]
    submitted = cluster.run("shardfit", "submit", *words, env={"SHARDFIT_RUNS": str(tmp_path / "runs")})
    assert submitted.returncode == 0, submitted.stderr
    runs = json.loads(submitted.stdout)["runs"]
    array = runs[0]["job"].removesuffix("_0")
    assert cluster.wait(array) == ["COMPLETED"] * 2, (tmp_path / f"runs/slurm-{array}_0.log").read_text()
    assert [steps_done(tmp_path / run["run"]) for run in runs] == [2, 3]


SUBMITTING = """
import json, launcher, sys
for overrides in json.loads(sys.argv[1]):
    print(launcher.submit(None, overrides, cpu_ranks=1, directives=["--hold"]).job)
"""


def test_runs_tells_a_live_a_killed_a_queued_and_a_finished_run_apart(cluster, job, chat_model, tmp_path):
    def listed():
        return {run["name"]: run for run in json.loads(cluster.ask("shardfit", "runs", tmp_path, "--json"))["runs"]}

    steps = {"queued": 1000000, "killed": 1000000, "live": 1000000, "finished": 3}
    overrides = [[*job, f"output.dir={tmp_path / name}", f"train.steps={count}"] for name, count in steps.items()]
    numbers = cluster.ask(sys.executable, "-c", SUBMITTING, json.dumps(overrides)).split()
    jobs = dict(zip(steps, numbers, strict=True))
    try:
        for name in ("finished", "killed", "live"):
            cluster.ask("scontrol", "release", jobs[name])
            command.wait_until(lambda name=name: steps_done(tmp_path / name) >= 3, seconds=900, pause=0.2)
            if name == "killed":
                cluster.ask("scancel", "--signal=KILL", f"{jobs[name]}.0")  # A whole job would get SIGTERM first.
            if name != "live":
                cluster.wait(jobs[name])
        runs = listed()
    finally:
        cluster.ask("scancel", jobs["live"], jobs["queued"])
    states = {"queued": "queued", "killed": "failed", "live": "running", "finished": "done"}
    assert {name: (run["state"], run["job"]) for name, run in runs.items()} == {
        name: (states[name], jobs[name]) for name in jobs
    }
    assert runs["killed"]["reason"].startswith("killed") and runs["live"]["seconds_left"] > 0 < runs["live"]["loss"]
    cluster.wait(jobs["live"])
    runs = listed()
    assert [runs[name]["state"] for name in ("live", "queued")] == ["stopped", "stopped"]

    words = ["evaluate", tmp_path / "finished", job[1], "strategy=ring", "--cpu-ranks", 1, "--json"]
    assert cluster.wait(cluster.sbatch(tmp_path, "--nodes=2 --ntasks-per-node=1", "shardfit", words)) == ["COMPLETED"]
    scores = json.loads("{" + (tmp_path / "log").read_text().partition("{\n")[2])
    for key, folder in (("loss", tmp_path / "finished" / "model"), ("base_loss", chat_model)):
        assert scores[key] == pytest.approx(reference.mean_loss(reference.load(folder), DOCUMENTS).item(), abs=1e-5)


PROBE = f"env PYTHONPATH={ROOT} {sys.executable} -m tests.support.slurm_probe"
# As the manuals from 24.05 on give it.
AS_NEWER = "unset SLURM_GPUS_PER_TASK; export SLURM_TRES_PER_TASK=cpu=1,gres/gpu=1;"


def test_gpus_asked_for_each_task_as_newer_versions_say_it_all_get_a_task(cluster, job, chat_model, tmp_path):
    shim = tmp_path / "srun"  # It reads the variable as the newer srun does.
    shim.write_text(
        '#!/bin/bash\necho "$SLURM_TRES_PER_TASK $*" >"$0.asked"\n'
        f'exec {shutil.which("srun")} --gpus-per-task="${{SLURM_TRES_PER_TASK##*gpu=}}" "$@"\n'
    )
    shim.chmod(0o755)
    line = f"{AS_NEWER} PATH={tmp_path}:$PATH shardfit train strategy=fsdp --cpu-ranks 2"
    states = cluster.wait(cluster.sbatch(tmp_path, "--nodes=2 --ntasks-per-node=2 --gpus-per-task=1", line, job))
    assert states == ["COMPLETED"], (tmp_path / "log").read_text()
    asked = (tmp_path / "srun.asked").read_text()
    assert "gres/gpu=1" in asked and "--ntasks" not in asked
    assert_first_losses_are_one_processs(tmp_path / "run", chat_model, ["n1", "n1", "n2", "n2"])


@pytest.mark.parametrize(
    ("asking", "step", "expected"),
    [
        ("--nodes=2 --gres=gpu:2", "--ntasks-per-node=1", "4 ranks"),
        ("--nodes=2 --gres=gpu:2", "--ntasks-per-node=1 --gres=gpu:1", "granted 4 GPUs, and this run would use 2"),
        ("--nodes=2 --ntasks-per-node=2 --gpus-per-task=1", "--ntasks=2 --ntasks-per-node=1", "granted 4 GPUs"),
        ("--nodes=1 --gpus=2", "--ntasks=1 --gpus=1", "granted 2 GPUs, and this run would use 1"),
    ],
)
def test_the_gpus_in_use_are_compared_with_the_jobs_however_they_were_asked_for(cluster, asking, step, expected):
    printed = cluster.ask("salloc", *asking.split(), "srun", *step.split(), *PROBE.split(), "seat")
    assert expected in printed
    assert ("Refused (idle-gpu)" in printed) == ("granted" in expected)


def in_a_shell(cluster, asking, line, **options):
    """Run a line in the shell of a real `srun --pty`. Its other tasks have no terminal, and end at once."""
    srun = ["srun", *asking.split(), "--pty", "bash", "-c", f"test -t 0 || exit 0; {line}"]
    return cluster.run(sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])", *srun, input="", **options)


INHERITED = "export SLURM_CPU_BIND=quiet,mask_cpu:0x8000000000 SLURM_MEM_PER_NODE=9000;"
PROFILE = {"SBATCH_GRES": "gpu:9", "SBATCH_OUTPUT": "/dev/null", "SBATCH_TIMELIMIT": "1", "SQUEUE_PARTITION": "none"}


@pytest.mark.whole_matrix
def test_from_an_interactive_shell_it_reaches_the_nodes(cluster, job, chat_model, tmp_path):
    line = f"{INHERITED} shardfit train {shlex.join(job)} strategy=fsdp --cpu-ranks 1"
    finished = in_a_shell(cluster, f"{TWO_NODES} --mem-per-cpu=2000", line)
    assert steps_done(tmp_path / "run") == 3, finished.stdout
    assert_first_losses_are_one_processs(tmp_path / "run", chat_model, ["n1", "n2"])


def test_jobs_submitted_from_an_interactive_shell_are_as_they_were_written(cluster, job, chat_model, tmp_path):
    words = f"{shlex.join(job)} strategy=fsdp --cpu-ranks 1"
    script = tmp_path / "own.sh"
    script.write_text(f"#!/bin/bash\nshardfit train {words} output.dir={tmp_path / 'own'}\n")
    own = f"sbatch --parsable --nodes=2 --ntasks=2 --mem=9000 --output={tmp_path}/log {script} >{tmp_path}/own.job"
    submit = f"env {' '.join(map('='.join, PROFILE.items()))} shardfit submit {words} --nodes 2 --time 30"
    finished = in_a_shell(cluster, "--mem-per-cpu=2000", f"{own}; {submit} --directive=--hold; {submit}")
    assert "is already in the queue" in finished.stdout, finished.stdout
    number = (tmp_path / "run" / ".job").read_text()
    assert cluster.field(number, "TimeLimit") == ["30:00"]
    cluster.ask("scontrol", "release", number)
    assert cluster.wait(number) == ["COMPLETED"], (tmp_path / "run" / f"slurm-{number}.log").read_text()
    assert cluster.wait((tmp_path / "own.job").read_text().strip()) == ["COMPLETED"], (tmp_path / "log").read_text()
    for run in ("run", "own"):
        assert_first_losses_are_one_processs(tmp_path / run, chat_model, ["n1", "n2"])


SERVER = f"{sys.executable} -c 'import subprocess, sys; subprocess.run(sys.argv[1:])'"


@pytest.mark.parametrize(
    ("line", "restarts"),
    [
        (f"JPY_PARENT_PID=1 timeout 600 {PROBE}", "1"),  # Submitted from a notebook.
        (f"{SERVER} {PROBE}", "0"),
        (f"{SERVER} srun {PROBE}", "0"),
        (f"SHARDFIT_REQUEUE=$SLURM_JOB_ID {SERVER} {PROBE}", "1"),
    ],
    ids=["its own", "under a server", "srun under a server", "told so"],
)
def test_only_a_job_that_exists_to_run_it_is_requeued(cluster, tmp_path, line, restarts):
    number = cluster.sbatch(tmp_path, "--ntasks=1", line, ["stop"])
    assert (cluster.wait(number), cluster.field(number, "RestartCnt")) == (["COMPLETED"], [restarts])
    assert ("runs more than this command" in (tmp_path / "log").read_text()) == (restarts == "0")


def test_a_submitted_hub_model_trains_with_no_network(cluster, tmp_path):
    try:
        hf_hub_download(HUB_MODEL, "config.json")
    except OSError:
        pytest.skip("needs the hub")
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [{"text": "The ring goes round."}, {"text": "Nodes share a run."}])
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(
        f"model: {{name: {HUB_MODEL}}}\ndata: {{path: data.jsonl, packing: false}}\ntrain: {{batch_size: 2}}"
    )
    prepared = command.run("prepare", recipe, "--json")
    assert prepared.returncode == 0, prepared.stderr

    run = tmp_path / "a run's 100%j $(folder)"
    flags = ["--nodes", 2, "--cpu-ranks", 1, "--time", 30, "--directive=--hold", "--json"]
    submitted = cluster.run("shardfit", "submit", recipe, "strategy=fsdp", f"output.dir={run}", *flags)
    assert submitted.returncode == 0, submitted.stderr
    assert "The hub cannot be reached" in submitted.stderr
    job = json.loads(submitted.stdout)["job"]
    recipe.write_text("no longer a recipe")
    cluster.ask("scontrol", "release", job)
    assert cluster.wait(job) == ["COMPLETED"], (run / f"slurm-{job}.log").read_text()
    assert (run / f"slurm-{job}.log").exists()
    assert json.loads((run / "plan.json").read_text())["layout"]["shard"] == 2

    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    ids = [[*tokenizer(line["text"])["input_ids"], tokenizer.eos_token_id] for line in tiny.read_jsonl(data)]
    expected = reference.mean_loss(reference.load(HUB_MODEL), [{"input_ids": one, "labels": one} for one in ids])
    assert [line["loss"] for line in metrics(run)] == pytest.approx([expected.item()], abs=1e-5)


@pytest.mark.whole_matrix
def test_a_submitted_job_distils_on_two_nodes_from_a_hub_teacher_with_no_network(cluster, tmp_path):
    teacher = f"{HUB_MODEL}-Instruct"
    documents = tiny.documents(7, 5)
    job = [f"model.name={HUB_MODEL}", "objective=distill", f"objective.teacher={teacher}", "method.embeddings=false"]
    job += [f"data.path={tiny.write_jsonl(tmp_path / 'data.jsonl', documents)}", "data.packing=false"]
    job += ["train.batch_size=2", "strategy=fsdp", "objective.teacher_strategy=pipeline"]
    prepared = command.run("prepare", *job, env={"HF_HUB_CACHE": str(tmp_path / "hub")})
    assert prepared.returncode == 0, prepared.stderr
    assert len(list(tmp_path.glob("hub/*/snapshots/*/model.safetensors"))) == 2

    run = tmp_path / "run"
    words = ["submit", *job, f"output.dir={run}", "--nodes", 2, "--cpu-ranks", 1, "--time", 30, "--json"]
    submitted = cluster.run("shardfit", *words, env={"HF_HUB_CACHE": str(tmp_path / "hub")})
    assert submitted.returncode == 0, submitted.stderr
    number = json.loads(submitted.stdout)["job"]
    assert cluster.wait(number) == ["COMPLETED"], (run / f"slurm-{number}.log").read_text()
    expected = teaching.mean_loss(reference.load(HUB_MODEL), documents, teacher=reference.load(teacher).eval())
    assert [line["loss"] for line in metrics(run)] == pytest.approx([expected.item()], abs=1e-5)


LONG = ["strategy=fsdp", "train.steps=80"]


@pytest.fixture(scope="module")
def unbroken():
    return {}


@pytest.mark.parametrize("tracking", ["pgid", *in_whole_matrix("linuxproc")])
def test_a_signalled_job_requeues_and_ends_as_if_unbroken(job, chat_model, tmp_path, unbroken, tracking):
    """The script has no srun, and --restart in it must not undo the first start."""
    run, example = tmp_path / "run", ROOT / "scripts" / "example.sbatch"
    with slurm.cluster(tracking) as cluster:
        if not unbroken:
            finished = command.run("train", *job, f"output.dir={tmp_path / 'unbroken'}", *LONG, "--cpu-ranks", 2)
            assert finished.returncode == 0, finished.stderr
            unbroken |= load_file(tmp_path / "unbroken/model/model.safetensors")
        words = [*job, *LONG, "--cpu-ranks", 1, "--restart"]
        number = cluster.ask("sbatch", "--parsable", f"--output={tmp_path}/log", example, *words)
        command.wait_until(lambda: steps_done(run))
        cluster.ask("scancel", "--signal=USR1", *["--batch"] * (tracking == "pgid"), number)
        states, log = cluster.wait(number), (tmp_path / "log").read_text()
        assert (states, cluster.field(number, "RestartCnt")) == (["COMPLETED"], ["1"]), log
    assert (log.count("Stopped by SIGUSR1"), log.count("Resuming after step"), log.count("step 1/80")) == (1, 1, 1), log
    assert [line["step"] for line in metrics(run)] == list(range(1, 81))
    assert_first_losses_are_one_processs(run, chat_model, ["n1", "n2"])
    torch.testing.assert_close(load_file(run / "model/model.safetensors"), unbroken, atol=0, rtol=0)


@pytest.mark.timed
def test_a_job_stops_ahead_of_its_limit_and_requeues_but_not_when_cancelled(cluster, job, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    arguments = [*job, "optimizer.lr=0.001", "train.steps=1000000", "--cpu-ranks", 1]
    number = cluster.sbatch(tmp_path, f"{TWO_NODES} --time=1", "srun shardfit train", arguments)
    command.wait_until(lambda: log.exists() and "Resuming" in log.read_text(), pause=0.5)
    cluster.ask("scontrol", "update", f"JobId={number}", "TimeLimit=10")
    assert f"Job {number} is requeued" in log.read_text().partition("Stopped ahead of the time limit.")[2]
    command.wait_until(lambda: "\nstep " in log.read_text().partition("Resuming")[2])
    cluster.ask("scancel", number)
    assert (cluster.wait(number), cluster.field(number, "RestartCnt")) == (["CANCELLED"], ["1"])
    assert f"Stopped by SIGTERM. Step {steps_done(run)} is saved in {run}. Run the same command" in log.read_text()
    assert "DUE TO TIME LIMIT" not in log.read_text()
