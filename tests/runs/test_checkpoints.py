"""Which checkpoint a run resumes from, and what it reports. Each test starts from a copy of a stored run."""

import errno
import json
import os
import pickle
import shutil
from collections import namedtuple
from functools import partial
from unittest.mock import patch

import pytest

import launcher
from launcher import BadInput
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.launch.training_task import on_this_node
from launcher.preparation.job import prepare_job
from launcher.preparation.request import Attempt, Request
from launcher.runs.checkpoints.choosing import CheckpointChoice, held_checkpoint
from launcher.runs.checkpoints.manifest import read_manifest
from launcher.runs.checkpoints.store import CheckpointStore
from launcher.runs.folder import RunFolder
from launcher.runs.lock import RunLock
from launcher.utils import disk
from tests.support import tiny
from tests.support.resuming import FIXTURES


@pytest.fixture
def run(tmp_path):
    """Copy the stored run of format 1. It is 5 steps long, and has checkpoints of steps 1 and 2."""
    return shutil.copytree(FIXTURES / "format-1", tmp_path / "copy") / "run"


def prepare(run, *overrides, ranks=2, lock=None, **options):
    recipe = launcher.load_recipe(FIXTURES / "format-1/run/recipe.yaml", [f"output.dir={run}", *overrides])
    flags = HardwareFlags(ranks)
    with RunLock() as new_lock:
        return prepare_job(Request(recipe, flags, **options), find_hardware(flags, to_run=True), lock or new_lock)


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "damage", "reason"),
    [
        ("rank1.safetensors", lambda file: os.truncate(file, 5000), "rank1.safetensors has 5,000 of its"),
        ("rank0.safetensors", os.remove, "rank0.safetensors is missing"),
        ("rank0.safetensors", flip_a_bit, "rank0.safetensors has changed"),
        ("checkpoint.json", lambda file: os.truncate(file, 50), "checkpoint.json cannot be read"),
        ("checkpoint.json", os.remove, "checkpoint.json is missing"),
        ("checkpoint.json", lambda file: edit(file, step=3), "it holds step 3"),
        ("checkpoint.json", lambda file: edit(file, files={"../run.json": {"bytes": 1, "crc32": 1}}), "no valid files"),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(run, messages, name, damage, reason):
    damage(run / "checkpoints/step-00000002" / name)
    assert prepare(run).steps_done == 1
    assert reason in messages.text
    assert [line["step"] for line in tiny.read_jsonl(run / "metrics.jsonl")] == [1]
    assert len(list(run.glob("damaged/step-00000002-*/recipe.yaml"))) == 1


def test_a_reader_passes_over_a_checkpoint_that_holds_another_step(run, messages):
    edit(run / "checkpoints/step-00000002/checkpoint.json", step=3)
    with held_checkpoint(run, CheckpointChoice()) as checkpoint:
        assert checkpoint.manifest.step == 1
    assert "it holds step 3" in messages.text


def test_with_no_whole_checkpoint_it_says_that_it_starts_again(run, messages):
    shutil.rmtree(run / "checkpoints")
    assert prepare(run).steps_done == 0
    assert "starts again from its first step" in messages.text


def test_what_came_after_the_checkpoint_is_dropped(run):
    kept = (run / "metrics.jsonl").read_text()
    (run / "metrics.jsonl").write_text(kept + '{"step": 3, "loss": 1}\n{"step": 4, "lo')
    shutil.copytree(run / "checkpoints/step-00000002", run / ".checkpoint-3-x.new")
    assert prepare(run).steps_done == 2
    assert (run / "metrics.jsonl").read_text() == kept
    assert not list(run.glob(".*.new"))


def test_the_drafts_of_a_killed_process_are_deleted_and_the_users_files_are_not(run):
    (run / "reference").mkdir()
    drafts = [
        run / name for name in (".run.json.0123abcd.new", "..owner.0123abcd.new", "reference/.a.npz.0123abcd.new")
    ]
    users = [run / name for name in (".notes.0123abcd.new", "run.json.new", ".run.json.mine.new")]
    for file in (*drafts, *users):
        file.write_text("{")
    assert prepare(run).steps_done == 2
    assert [file for file in (*drafts, *users) if file.exists()] == users


def test_a_draft_that_lacks_a_ranks_file_replaces_nothing(run):
    store = CheckpointStore(run)
    newest = store.newest_whole(set_aside=False)
    draft = shutil.copytree(newest.path, store.draft(3, "token"))
    (draft / "rank1.safetensors").unlink()
    with pytest.raises(launcher.RunFailed, match="step 3 was not saved"):
        store.adopt(draft, newest.manifest.model_copy(update={"step": 3}), keep=1)
    assert list(store.by_step()) == [2, 1]


def test_a_later_format_is_refused_and_left_alone(run):
    edit(run / "checkpoints/step-00000002/checkpoint.json", version=3)
    with pytest.raises(BadInput, match=r"has version 3.*Upgrade"):
        prepare(run)
    assert not (run / "damaged").exists()


def test_reading_a_checkpoint_unpickles_nothing(run, tmp_path):
    assert {file.suffix for file in run.glob("checkpoints/*/*")} == {".json", ".yaml", ".safetensors"}
    with patch.multiple(pickle, load=None, loads=None, Unpickler=None), patch("torch.load", None):
        assert (launcher.export(run, tmp_path / "out") / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("optimizer.lr=0.1", r"optimizer\.lr: 0\.002 there, 0\.1 now"),
        ("train.seed=1", r"train\.seed: 0 there, 1 now"),
        ("data.limit=9", "data content: "),
        ("train.steps=1", "is at step 2, past the 1 now asked for"),
    ],
)
def test_changed_settings_are_refused_with_the_difference(run, override, complaint):
    with pytest.raises(BadInput, match=complaint):
        prepare(run, override)
    assert len(list(run.glob("checkpoints/*"))) == 2


def test_other_tokens_from_the_same_data_are_refused(run):
    file = run / "checkpoints/step-00000002/checkpoint.json"
    edit(file, data=json.loads(file.read_text())["data"] | {"tokens": "other"})
    with pytest.raises(BadInput, match="gives other tokens"):
        prepare(run)


def test_it_says_how_a_longer_schedule_moves_the_learning_rate(run, messages):
    prepare(run, "train.steps=100")
    assert "spans 100 steps and not 5, so the learning rate goes from 0.00181 at step 2 to 0.002 at" in messages.text


def test_the_last_layout_is_kept_unless_another_is_asked_for(run, messages):
    assert prepare(run).plan.strategy == "fsdp"
    assert "layout has changed" not in messages.text
    assert prepare(run.with_name("new")).plan.strategy != "fsdp"
    assert prepare(run, "strategy=ring").plan.strategy == "ring"
    assert "from strategy=fsdp on 2. The result is the same up to rounding." in messages.text


def test_it_says_what_another_layout_cannot_repeat(run, messages):
    changes = {"model.dropout": 0.1, "optimizer.name": "adamw8bit"}
    for file in (run / "run.json", run / "checkpoints/step-00000002/checkpoint.json"):
        edit(file, settings=json.loads(file.read_text())["settings"] | changes)
    prepare(run, *(f"{key}={value}" for key, value in changes.items()), ranks=3)
    assert "the 8-bit optimizer state is rounded again and dropout draws other masks" in messages.text


def test_restart_in_a_job_script_acts_once_however_often_the_job_is_requeued(run):
    # A restart takes today's defaults, so name the stored run's: its checkpoints stand in for the restarted run's.
    restart = partial(prepare, run, "data.hold_out=by_seed", "data.start_each_piece=false", restart=True)
    shutil.copytree(run / "checkpoints", run.with_name("saved"))
    assert restart(attempt=Attempt("41", is_repeat=True)).steps_done == 0
    assert not list(run.glob("checkpoints/*"))
    run.with_name("saved").rename(run / "checkpoints")
    assert restart(attempt=Attempt("41", is_repeat=True)).steps_done == 2
    assert restart(attempt=Attempt("42")).steps_done == 0


def test_a_finished_run_without_checkpoints_is_not_silently_trained_again(run):
    shutil.rmtree(run / "checkpoints")
    edit(run / "run.json", finished=True)
    with pytest.raises(BadInput, match="ended at step 5, and has no checkpoint to go on to 9"):
        prepare(run, "train.steps=9")


def test_too_little_disk_is_refused_before_training_and_leaves_no_folder(run):
    checkpoint = 12 * json.loads((run / "plan.json").read_text())["trainable_parameters"]
    usage, new = namedtuple("usage", "free")(int(2.5 * checkpoint)), run.with_name("new")
    with patch.object(shutil, "disk_usage", return_value=usage):
        with pytest.raises(BadInput, match=rf"(?s)the run needs .* in {new}, which has .*output\.keep=1"):
            prepare(new)
        assert not new.exists()
        assert prepare(new, "output.keep=1").steps == 5
        assert prepare(run).steps_done == 2  # Deleting its old checkpoints frees the room for new ones.


def test_another_node_has_to_see_the_same_folder_and_data(run, monkeypatch):
    monkeypatch.setattr("launcher.launch.training_task.VISIBLE_SECONDS", 0)
    data = run.parent / "data.jsonl"
    with RunLock() as lock:
        job = prepare(run, f"data.path={data}", lock=lock)
        assert on_this_node(job, "n2").corpus.digest == job.corpus.digest
        tiny.write_jsonl(data, tiny.read_jsonl(data)[::-1])
        with pytest.raises(BadInput, match="gives other tokens on n2"):
            on_this_node(job, "n2")
    with pytest.raises(BadInput, match="n2 does not see the run folder"):
        on_this_node(job, "n2")


def test_a_model_is_written_whole_or_not_at_all_and_the_one_before_is_kept(run):
    folder = RunFolder(run)
    for content in ("first", "second", "third"):
        with folder.new_model() as draft:
            (draft / content).touch()
    with (
        pytest.raises(launcher.RunFailed, match=f"cannot write to {run}: Disk quota exceeded"),
        disk.explaining_no_room(run, ""),
        folder.new_model() as draft,
    ):
        (draft / "fourth").touch()
        raise OSError(errno.EDQUOT, "")
    found = {str(path.relative_to(run)) for path in run.glob("*model*/*")}
    assert found == {"model-earlier/first", "model-earlier.2/second", "model/third"}


def test_the_flags_of_format_1_are_read_as_savings(run):
    file = run / "checkpoints/step-00000002/checkpoint.json"
    flags = {"keep_attention": True, "tile": False, "pair_layers": True, "keep_gathered": "none"}
    edit(file, choice=json.loads(file.read_text())["choice"] | flags)
    assert read_manifest(file.parent).choice.optimizations == ("keep_attention", "pair_layers")


def test_a_finished_run_without_checkpoints_is_not_trained_again_for_its_prompts(run):
    shutil.rmtree(run / "checkpoints")
    (run / "model").mkdir()
    edit(run / "run.json", finished=True)
    with pytest.raises(BadInput, match="is finished, and has no checkpoint left"):
        prepare(run, "output.prompts=[Hello]")
    assert (run / "metrics.jsonl").exists()
