"""No command deletes or overwrites a file that it did not write, one of its own inputs, or a finished result."""

import gc
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import launcher
from launcher import BadInput
from launcher.results.exporting import destination
from tests.support import command, results
from tests.support.results import files_of, on_chats, on_pairs, prepare, train

pytestmark = pytest.mark.slow


@pytest.fixture
def run(here, first_stage):
    return shutil.copytree(first_stage, here / "run")


@pytest.mark.parametrize("name", ["samples.json", "plan.json", "start", "reference", "model-step-3/notes.txt"])
def test_a_folder_with_a_file_that_a_run_would_take_is_refused(here, name):
    (here / name).parent.mkdir(exist_ok=True)
    (here / name).write_text("mine")
    before = files_of(here)
    with pytest.raises(BadInput, match=f"holds files that a run would overwrite: {name.partition('/')[0]}"):
        prepare(*on_chats(), "model.name=base", "output.dir=.")
    assert files_of(here) == before


@pytest.mark.parametrize("override", ["model.name=run", "model.adapter=run/model", "data.path=run/samples.json"])
def test_a_run_never_replaces_its_own_input(here, run, override):
    shutil.copy("pairs.jsonl", run / "samples.json")
    before, base = files_of(run), [] if override.startswith("model.name") else ["model.name=base"]
    with pytest.raises(BadInput, match="is an input, and this run would replace it"):
        prepare(*on_pairs(), *base, override, "output.dir=run", restart=True)
    assert files_of(run) == before


def test_results_are_kept_until_they_are_cleaned_and_the_users_files_for_ever(here, run):
    launcher.export(run, run / "model/merged", merge=True)
    with (run / "model/README.md").open("a") as card:
        card.write("My notes")
    (run / "checkpoints/step-00000002/notes.txt").write_text("mine")
    stops = run / "model/generation_config.json"
    stops.write_text(stops.read_text().replace("2", "3"))
    mine = files_of(launcher.export(run, run / "model-step-2-merged", merge=True))
    edited = files_of(run / "model")
    launcher.train(run, ["output.prompts=[hi]"], cpu_ranks=1)
    assert files_of(run / "model") == edited and (run / "samples.json").exists()
    launcher.train(run, ["train.steps=3", "output.prompts=[]"], cpu_ranks=1)
    third = files_of(run / "model")
    launcher.train(run, ["train.steps=1"], cpu_ranks=1, restart=True)
    assert (files_of(run / "model-step-2"), files_of(run / "model-step-3")) == (edited, third)

    def used():
        return sum({file.stat().st_ino: file.stat().st_size for file in run.rglob("*") if file.is_file()}.values())

    merged, size = files_of(launcher.export(run, "before", merge=True)), used()
    assert launcher.clean(run, dry_run=True)["freed_bytes"] and used() == size
    assert launcher.clean(run)["freed_bytes"] == size - used()
    assert files_of(run / "model-step-2") == {
        key: edited[key] for key in edited if key.startswith(("merged/", "READ", "generation"))
    }
    assert not (run / "model-step-3").exists() and list(files_of(run / "checkpoints").values()) == [b"mine"]
    assert files_of(run / "model-step-2-merged") == mine
    after = files_of(launcher.export(run, "after", merge=True))
    assert all(after[name] == merged[name] for name in ("model.safetensors", "config.json", "chat_template.jinja"))


def test_checkpoints_that_are_all_that_is_left_are_not_cleaned(here, run):
    (run / "model/adapter_model.safetensors").unlink()
    with pytest.raises(BadInput, match="gone or incomplete"):
        launcher.clean(run)
    prepare("train.steps=9", recipe=run)
    refused = command.run("clean", run)
    assert (refused.returncode, "is not finished" in refused.stderr) == (2, True)
    assert (run / "checkpoints/step-00000002").is_dir()


def test_checkpoints_may_be_linked_to_another_disk(here, run):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        if Path(other).stat().st_dev == run.stat().st_dev:
            pytest.skip("needs a second file system")
        (run / "checkpoints").symlink_to(shutil.move(run / "checkpoints", other))
        launcher.train(run, ["train.steps=3", "output.keep=1"], cpu_ranks=1)
        assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-00000003"]
        assert (launcher.export(run, "out", step=3) / "chat_template.jinja").exists()


def test_a_run_whose_folder_is_renamed_says_so(here):
    def rename(event):
        event.run.rename(here / "renamed")

    with pytest.raises(launcher.RunFailed, match="or the folder is gone") as failure:
        train("model.name=base", "output.dir=run", on_step=rename)
    assert not failure.value.is_crash and not (here / "run").exists()


def test_an_export_fills_the_working_folder_or_a_mount_point(here, run, monkeypatch):
    (volume := here / "volume").mkdir()
    is_mounted = subprocess.run(["mount", "-t", "tmpfs", "tmpfs", volume], capture_output=True).returncode == 0
    try:
        (volume / "lost+found").mkdir()
        monkeypatch.chdir(volume)
        launcher.export(run, ".")
        assert {path.name for path in Path().iterdir()} == {"lost+found", *(p.name for p in (run / "model").iterdir())}
    finally:
        monkeypatch.chdir(here)
        if is_mounted:
            subprocess.run(["umount", volume], check=True)


def test_exports_take_turns_and_leave_a_file_that_appears_meanwhile(here, run):
    with destination.locked(here / "out"), ThreadPoolExecutor(1) as other:
        with pytest.raises(BadInput, match="another export is writing"):
            other.submit(launcher.export, run, "out").result()
        with pytest.raises(BadInput, match="appeared during the export"), destination.filling(here / "out") as draft:
            (draft / "README.md").write_text("ours")
            (here / "out/README.md").write_text("mine")
    assert files_of(here / "out") == {"README.md": b"mine"}


def test_a_report_replaces_only_a_report(here, run):
    assert [command.run("report", run, "--to", "page.html").returncode for _ in range(2)] == [0, 0]
    refused = command.run("report", run, "--to", "chats.jsonl")
    assert refused.returncode == 2 and results.tiny.read_jsonl(here / "chats.jsonl") == results.CHATS


@pytest.mark.parametrize("purged", ["*", "tokens.bin", "index.bin"])
def test_a_purged_cache_is_rebuilt(here, monkeypatch, purged):
    monkeypatch.setenv("SHARDFIT_CACHE", str(here / "cache"))
    words = ["model.name=base", "data.path=chats.jsonl"]
    before = files_of(tokens := launcher.prepare(None, words)["tokens"])
    for file in filter(Path.is_file, (here / "cache").rglob(purged)):
        file.unlink()
    assert launcher.prepare(None, words)["tokens"] == tokens and files_of(tokens) == before


def test_a_sweep_holds_on_to_nothing_of_its_finished_runs(here):
    def objects(seed):
        prepare(*on_chats(), "model.name=base", f"train.seed={seed}")
        gc.collect()
        return len(gc.get_objects())

    counts = list(map(objects, range(5)))
    assert counts[-1] - counts[2] < 1000, counts
