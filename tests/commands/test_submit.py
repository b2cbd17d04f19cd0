"""The site file, and the script that `submit` writes."""

import json
import os
import shlex
import subprocess
import sys

import pytest

import launcher
from launcher import BadInput, Refusal
from launcher.commands import submit as submission
from launcher.launch.slurm.queue import SlurmFailed
from launcher.launch.slurm.site import load_site
from launcher.preparation.request import Request
from launcher.recipe.saved import decisive_settings
from tests.support import command, tiny
from tests.support.cases import ROOT
from tests.support.fork_server import warm_starts
from tests.support.in_process import prepare
from tests.support.tokenizer import TEMPLATE, chat


@pytest.fixture
def site_of(tmp_path):
    def load(text, directives=(), **flags):
        (tmp_path / "site.yaml").write_text(text)
        return load_site(tmp_path / "site.yaml", flags, list(directives), [])

    return load


def test_a_site_file_means_what_it_looks_like_and_flags_win(site_of, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    text = "time: 12:00:00\naccount: 0123\npartition: gpu\nnodes: 2\nruns: $SCRATCH/runs\nqos:\n"
    text += "directives: --mail-type END"
    site = site_of(text, ["#SBATCH --comment='a b'"], partition="debug", time=None)
    assert (site.time, site.account, site.partition, site.nodes, site.qos) == ("12:00:00", "0123", "debug", 2, None)
    assert site.folders() == {"SHARDFIT_RUNS": "/scratch/me/runs"}
    assert site.directives == ["--mail-type=END", "--comment=a b"]
    assert load_site(ROOT / "scripts" / "site.example.yaml", {}, [], []).time == "4:00:00"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("partiton: gpu", "Did you mean partition"),
        ('account: "a\\n#SBATCH --exclusive"', "account=.*should be one word"),
        ("time: 4h", "a time as SLURM takes it"),
        ("runs: $NOT_SET/runs", r"any \$VARIABLE in it should be set"),
        ('directives: ["--comment=a\\nb"]', "on one line"),
        ("directives: [--nodes=3]", "follows from the plan"),
    ],
)
def test_a_wrong_site_setting_is_named(site_of, text, complaint):
    with pytest.raises(BadInput, match=complaint) as raised:
        site_of(text)
    assert "site.yaml" in str(raised.value)


@pytest.fixture
def submit(chat_model, tmp_path, site_of, monkeypatch):
    """With an sbatch and an squeue that only answer."""
    for name, answer in {"sbatch": "echo '41;cluster'", "squeue": "echo PENDING 1 1 5:00 Priority"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{answer}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SHARDFIT_RUNS", str(tmp_path / "runs"))
    data = tiny.write_jsonl(tmp_path / "chat.jsonl", [chat(f"say {n}", str(n) * n) for n in range(1, 9)])

    def run(*overrides, site="gpus: 2xH100\nnodes: 2", tokenize=True, dry_run=False, limit=None):
        settings = site_of(site)
        recipe = launcher.load_recipe(
            None, [f"model.name={chat_model}", f"data.path={data}", "data.packing=false", *overrides]
        )
        request = Request(recipe, submission.hardware_flags(settings, None, limit, has_gpus_flag=False))
        return recipe, submission.submit_jobs([request], settings, tokenize, dry_run)[0]

    return run


def test_a_dry_run_prints_the_directives_and_writes_nothing(submit, tmp_path):
    site = (
        "{gpus: 2xH100, nodes: 2, gpu_type: h100, time: 90, setup: module load cuda, directives: [--mem-per-gpu=80G]}"
    )
    lines = submit(site=site, dry_run=True)[1].script.splitlines()
    wanted = (
        "--nodes=2 --ntasks-per-node=1 --gpus-per-node=h100:2 --cpus-per-task=8 --time=90 --requeue --open-mode=append"
    )
    assert {*(f"#SBATCH {flag}" for flag in wanted.split()), "module load cuda"} <= set(lines)
    assert [line for line in lines if "--mem" in line] == ["#SBATCH --mem-per-gpu=80G"]
    assert not (tmp_path / "runs").exists()


def test_a_job_that_cannot_fit_never_reaches_the_queue(submit, tmp_path):
    with pytest.raises(Refusal, match="no layout that the recipe allows fits"):
        submit(limit="1MiB")
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_run_that_picks_its_best_step_by_a_metric_is_not_submitted_without_it(submit, tmp_path):
    job = [f"output.dir={tmp_path / 'run'}", "data.eval_fraction=0.25", "train.max_new_tokens=2", "train.batch_size=4"]
    recipe, _ = submit(*job, "train.best_by=contains", "train.steps=1", dry_run=True)
    with warm_starts():
        launcher.train(recipe, cpu_ranks=1)
    with pytest.raises(BadInput, match="picks its best step by contains, and the command no longer says so"):
        submit(*job, "train.steps=2")
    assert not (tmp_path / "run" / "job.sbatch").exists()


def test_the_script_passes_users_text_on_as_text_and_its_recipe_is_frozen(submit, tmp_path):
    template, run = tmp_path / "my template.jinja", tmp_path / 'it\'s "$(touch made)" `touch made`; ü #1'
    template.write_text(TEMPLATE)
    device_map = "strategy.device_map={model.embed_tokens:0,model.layers:1,model.layers.0:0,model.norm:1,lm_head:1}"
    layout = ["strategy=pipeline", "strategy.stages=2", device_map, "train.recompute=full"]
    recipe, submitted = submit(f"output.dir={run}", f"data.chat_template={template}", *layout)
    assert (submitted.job, (run / "job.sbatch").read_text()) == ("41", submitted.script)
    assert f"--output={run}/slurm-%j.log" in [
        word for line in submitted.script.splitlines()[1:12] for word in shlex.split(line[1:])
    ]
    settings = decisive_settings(recipe)
    template.write_text("changed")

    (tmp_path / "srun").write_text(f"#!{sys.executable}\nimport json, sys; print(json.dumps(sys.argv))")
    (tmp_path / "srun").chmod(0o755)
    words = json.loads(subprocess.run(["bash", run / "job.sbatch"], capture_output=True, cwd=tmp_path).stdout)
    file, *overrides = words[words.index("train") + 1 :]
    frozen = launcher.load_recipe(file, overrides)
    assert (frozen.strategy, frozen.train, frozen.output) == (recipe.strategy, recipe.train, recipe.output)
    assert decisive_settings(frozen) == settings
    assert frozen.portable_layout["strategy"]["name"] == "auto"
    assert not (tmp_path / "made").exists()


def test_the_job_gets_trains_own_folder_and_stops_if_its_data_changes_in_the_queue(
    submit, chat_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("SHARDFIT_CACHE", str(tmp_path / "cache"))
    run, data = submit(tokenize=False)[1].run, tmp_path / "chat.jsonl"
    assert not (tmp_path / "cache").exists()
    with pytest.raises(Refusal, match="job 41 is already in the queue"):
        submit()
    assert prepare(chat_model, data, "data.packing=false").folder.path == run
    tiny.write_jsonl(data, [chat("other", "data")])
    with pytest.raises(BadInput, match="data content"):
        prepare(chat_model, data, "data.packing=false", f"output.dir={run}")


def test_sbatchs_complaint_is_shown(submit, monkeypatch):
    def refuse(*command, variables):
        raise SlurmFailed("sbatch: error: invalid partition specified")

    monkeypatch.setattr(submission, "ask", refuse)
    with pytest.raises(launcher.RunFailed, match=r"invalid partition specified\n  The script is in .*job\.sbatch"):
        submit()


@pytest.mark.slow
def test_the_command_prints_only_the_script_and_uses_the_sites_folders(chat_model, tmp_path):
    (tmp_path / "site.yaml").write_text(
        f"gpus: 1xL4\nruns: {tmp_path}/runs\ncache: {tmp_path}/cache\nhf_home: {tmp_path}/hub"
    )
    words = ["quickstart", f"model.name={chat_model}", "--dry-run", "--partition", "debug"]
    # In a fresh process, since the fork server has imported huggingface_hub, which has then read HF_HOME.
    site = {"SHARDFIT_SITE": str(tmp_path / "site.yaml")}
    finished = command.run("submit", *words, program=[command.SHARDFIT], env=site)
    assert finished.stdout.startswith("#!/bin/bash\n#SBATCH --job-name=quickstart-"), finished.stderr
    assert all(
        part in finished.stdout
        for part in (f"HF_HOME={tmp_path}/hub\n", f"output.dir={tmp_path}/runs/", "--partition=debug")
    )
    assert (tmp_path / "cache" / "tokens").is_dir()


def test_a_sites_hf_home_leaves_the_user_their_token(site_of, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.delenv("HF_TOKEN_PATH", raising=False)
    (tmp_path / "token").write_text("hf_mine")
    variables = os.environ | site_of(f"hf_home: {tmp_path / 'shared'}").folders() | {"HF_TOKEN": ""}
    program = "import huggingface_hub as hub; print(hub.get_token(), hub.constants.HF_HOME)"
    assert subprocess.check_output([sys.executable, "-c", program], env=variables, text=True).split() == [
        "hf_mine",
        str(tmp_path / "shared"),
    ]


def test_the_memory_asked_for_covers_more_than_the_ranks(submit):
    submitted = submit(site="gpus: 1xL4", dry_run=True)[1]
    (asked,) = [line for line in submitted.script.splitlines() if line.startswith("#SBATCH --mem=")]
    assert int(asked.rpartition("=")[2].rstrip("M")) * 2**20 > submitted.plan.host_bytes + 4 * 2**30
