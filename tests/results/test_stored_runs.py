"""Runs that each format stored resume by their own commands, and export. The fixtures are never made again.

Each stopped after step 2 of 4. `commands.json` has its overrides, and the losses of the same run left unbroken.
"""

import json
import shutil

import pytest
import torch

import launcher
from tests.support import reference, results, tiny
from tests.support.resuming import FIXTURES

pytestmark = pytest.mark.slow
STORED = [(release, name) for release in ("format-1-b669aee", "format-2") for name in ("chat", "dpo", "mixture")]
IDS = torch.arange(3, 20)[None]


@pytest.mark.parametrize(("release", "name"), STORED)
def test_it_exports_and_goes_on_as_if_unbroken(here, monkeypatch, messages, release, name):
    monkeypatch.chdir(stored := shutil.copytree(FIXTURES / release, here / "stored"))
    monkeypatch.setenv("SHARDFIT_RUNS", str(stored / "runs"))
    case = json.loads((stored / "commands.json").read_text())[name]
    run = stored / case["run"]
    halfway = launcher.export(run, "halfway", merge=True)
    assert reference.load(halfway)(IDS).logits[0, -1, :8].tolist() == pytest.approx(case["logits"], abs=1e-4)

    assert launcher.train(None, case["overrides"], cpu_ranks=1) == run
    assert "Resuming after step 2" in messages.text and "earlier release" not in messages.text
    losses = [line["loss"] for line in tiny.read_jsonl(run / "metrics.jsonl")]
    assert losses == pytest.approx(case["losses"], abs=1e-5)
    merged = reference.load(launcher.export(run, "merged", merge=True))
    torch.testing.assert_close(
        merged(IDS).logits, results.load_by_card(run / "model")[0](IDS).logits, atol=1e-4, rtol=0
    )


def test_a_run_that_never_read_its_image_column_goes_on_without_it(here, monkeypatch, messages):
    monkeypatch.chdir(stored := shutil.copytree(FIXTURES / "format-1", here / "stored"))
    tiny.write_jsonl(
        stored / "data.jsonl", [row | {"image": "a.png"} for row in tiny.read_jsonl(stored / "data.jsonl")]
    )
    for steps in (3, 4):
        launcher.train("run/recipe.yaml", ["output.dir=run", f"train.steps={steps}"], cpu_ranks=1)
        assert f"Resuming after step {steps - 1}" in messages.text
    assert "began without the data's images" in messages.text


def test_a_finished_adapter_of_format_1_is_continued_whole_and_merged_without_its_checkpoints(here, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1-b669aee", here / "stored"))
    launcher.clean("first")
    expected = results.reported_loss("first")
    merged = launcher.export("first", "merged", merge=True)
    assert results.loss_of(*results.load_by_card(merged)) == pytest.approx(expected, abs=1e-5)
    assert "dict(" not in (merged / "chat_template.jinja").read_text()
    exported = launcher.export("first", "exported")
    assert results.prepare(*results.on_chats(), f"model.adapter={exported}").spec.grown_vocabulary == 103
    second = results.train("model.name=base", "model.adapter=first", "output.dir=second")
    assert results.first_loss(second) == pytest.approx(expected, abs=1e-5)


def test_an_adapter_of_format_1_is_not_continued_on_a_base_that_has_changed(here, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1-b669aee", here / "stored"))
    assert results.prepare(*results.on_chats(), "model.name=first").spec.is_qlora
    shutil.copy("moe/model.safetensors", "base")
    with pytest.raises(launcher.BadInput, match="was trained on"):
        results.prepare(*results.on_chats(), "model.name=base", "model.adapter=first")


def test_an_unfinished_run_of_format_1_is_written_out_once_to_start_from(here, monkeypatch):
    monkeypatch.chdir(stored := shutil.copytree(FIXTURES / "format-1-b669aee", here / "stored"))
    for _ in range(2):
        results.prepare(*results.on_chats(), "model.name=mixture")
    assert [folder.name for folder in stored.glob("mixture/model*")] == ["model-step-2"]
