"""Which run a command means, and which model a folder is."""

import json
import os
import shutil
from unittest.mock import patch

import pytest
from safetensors.torch import load_file, save_file

import launcher
from launcher import BadInput
from launcher.cli.common import recipes_from
from launcher.recipe import compose
from launcher.runs.sweeps import folder_name
from launcher.utils import digests
from tests.support import results, tiny
from tests.support.results import on_chats, on_pairs, prepare, train
from tests.support.tokenizer import chat


def test_two_models_that_differ_in_one_value_are_two_with_two_references(here):
    results.save_base(here / "first", vocab_size=20_000)
    weights = load_file(shutil.copytree(here / "first", here / "second") / "model.safetensors")
    weights["model.layers.1.self_attn.v_proj.weight"][5, 5] += 1
    save_file(weights, here / "second/model.safetensors", {"format": "pt"})
    first, second = (prepare(*on_pairs(), f"model.name={name}") for name in ("first", "second"))
    assert first.folder != second.folder and first.reference.identity != second.reference.identity
    with pytest.raises(BadInput, match=r"model\.name: 'content \w+' there"):
        prepare(*on_pairs(), "model.name=second", f"output.dir={first.folder.path}")


def test_only_a_models_own_files_count(here):
    before = digests.content_digest(here / "base")
    for name in ("eval_results.json", "training_args.bin", "optimizer.safetensors", "draft.jinja", "README.md"):
        (here / "base" / name).write_text("{}")
    assert digests.content_digest(here / "base") == before
    (here / "base/chat_template.jinja").write_text("other")
    assert digests.content_digest(here / "base") != before


def test_a_large_file_is_read_once_and_again_when_it_changes_under_its_old_time(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "SETTLED_SECONDS", -1)
    (file := tmp_path / "weights").write_bytes(bytes(2**21))
    with patch.object(digests, "_sha256", wraps=digests._sha256) as reads:
        first, times = digests.file_digest(file), file.stat()
        assert (digests.file_digest(file), reads.call_count) == (first, 1)
        while file.stat().st_ctime_ns == times.st_ctime_ns:
            file.write_bytes(bytes(2**21 - 1) + b"x")
            os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert digests.file_digest(file) != first


@pytest.mark.slow
def test_a_resumed_run_keeps_the_defaults_that_it_began_with_and_a_new_one_takes_todays(here, monkeypatch):
    words = ["model.name=base", "data.path=chats.jsonl", "data.packing=false", "train.batch_size=3"]
    run = launcher.train(None, [*words, "train.steps=1"], cpu_ranks=1)
    assert json.loads((run / "run.json").read_text())["settings"]["method.rank"] == 16
    stock = compose._hydra_defaults

    def changed(*choices):
        tree = stock(*choices)
        return tree | {"data": tree["data"] | {"max_length": 99}, "train": tree["train"] | {"seed": 5}}

    monkeypatch.setattr(compose, "_hydra_defaults", changed)
    for more in ([], [], [f"output.dir={run}"]):
        job = prepare(*words, "train.steps=2", *more)
        assert (job.folder.path, job.steps_done, job.recipe.data.max_length, job.recipe.train.seed) == (
            run,
            1,
            "auto",
            0,
        )
    assert prepare(*words, "data.limit=2", "train.batch_size=2").recipe.data.max_length == 99
    assert prepare(*words, "data.limit=2").recipe.data.max_length == 99
    assert prepare(*words, "data.max_length=99").folder.path != run
    assert prepare(*words, f"output.dir={run}", restart=True).recipe.data.max_length == 99


def test_a_value_that_the_user_wrote_is_not_taken_for_a_default(here):
    written = prepare(*on_chats(), "model.name=base", "train.seed=3").folder
    assert prepare(*on_chats(), "model.name=base").folder != written
    with pytest.raises(BadInput, match=r"train\.seed: 3 there, 0 now"):
        prepare(*on_chats(), "model.name=base", f"output.dir={written.path}")


def sweep_folders(*words):
    runs = recipes_from(["model.name=base", *words], None, multirun=True)
    return {" ".join(sorted(recipe.variant)): (recipe.name, recipe.output.dir) for recipe in runs}


@pytest.mark.parametrize("folder", ["sweep", "auto"])
def test_a_sweep_that_is_widened_or_reordered_keeps_its_folders(here, folder):
    narrow = sweep_folders(f"output.dir={folder}", "train.steps=2,4", "method=lora,full")
    wide = sweep_folders(f"output.dir={folder}", "method=full,qlora,lora", "train.steps=1,4,2")
    assert narrow.items() <= wide.items() and len(set(wide.values())) == (9 if folder == "sweep" else 3)


def test_a_sweep_finds_its_runs_again_when_another_key_is_swept_or_only_one_value_was(here):
    def begin(*words):
        runs = recipes_from([*on_chats(), "model.name=base", "output.dir=sweep", *words], None, multirun=True)
        return [results.begin(recipe).folder.path.name for recipe in runs]

    assert begin("train.seed=1") == ["sweep"]
    assert begin("train.seed=1,2") == ["sweep", "train.seed=2"]
    assert begin("train.seed=2") == ["train.seed=2"]
    assert begin("train.seed=2", "method.rank=16,2") == ["train.seed=2", "method.rank=2"]


def test_a_sweep_with_numbered_folders_goes_on_in_them(here):
    (here / "sweep/0").mkdir(parents=True)
    (here / "sweep/0/run.json").write_text(json.dumps({"variant": ["train.seed=7"]}))
    folders = sweep_folders("output.dir=sweep", "train.seed=6,7")
    assert [folder for _, folder in folders.values()] == [f"{here}/sweep/train.seed=6", f"{here}/sweep/0"]


def test_values_that_no_folder_can_be_named_for_still_get_one_each():
    names = {folder_name([f"data.path={value}"]) for value in ("../a", "..?a", "x" * 300, "x" * 301)}
    assert len(names) == 4 and all("/" not in name and len(name) < 120 for name in names)


@pytest.mark.slow
def test_a_run_that_ruins_its_model_fails_and_keeps_its_checkpoints(here):
    tiny.write_jsonl(here / "other.jsonl", [chat("g h", "five")])
    wild = ["model.name=base", "method=full", "optimizer.schedule=constant", "data.eval_path=other.jsonl"]
    for name, overrides, complaint in [
        ("last", ["optimizer.lr=5", "train.steps=1"], "far worse than it began"),
        ("best", ["optimizer.lr=5", "train.steps=4", "train.patience=1", "train.eval_every=1"], "far worse"),
        ("infinite", ["optimizer.lr=1e5", "train.steps=1", "train.precision=fp16", "data.eval_path=null"], "far worse"),
    ]:
        with pytest.raises(launcher.RunFailed, match=complaint):
            train(*wild, *overrides, f"output.dir={name}")
        assert any((here / name).glob("checkpoints/step-*")) and not (here / name / "model").exists()
    assert [run["state"] for run in launcher.list_runs(here)] == ["failed"] * 3
    with pytest.raises(launcher.RunFailed, match=r"not finite in torch\.float16"):
        launcher.export("infinite", "never")
    assert not (here / "never").exists()
