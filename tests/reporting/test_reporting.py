"""What is shown of data and of runs: `data`, `report`, trackers, the model card, help and completion."""

import html.parser
import json
import os
import shutil
import socket
import sys
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from typer.testing import CliRunner

from launcher import BadInput, load_recipe
from launcher.cli.main import app
from launcher.reporting import trackers
from tests.support import command, tiny
from tests.support.cases import slow_cases
from tests.support.corpora import corpus_of
from tests.support.in_process import prepare
from tests.support.outcomes import Case
from tests.support.resuming import FIXTURES
from tests.support.tokenizer import chat


def shardfit(*words, **options):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False, **options)


def test_data_marks_the_targets_and_its_json_is_input(chat_model, tmp_path):
    file = tiny.write_jsonl(tmp_path / "a.jsonl", [chat("[red]hi", "x" * n) for n in (5, 40, 40, 70)])
    words = ["data", f"model.name={chat_model}", f"data.path={file}", "data.max_length=128", "train.batch_size=16"]
    shown = shardfit(*words, "--rows", 1).stdout
    assert shown.startswith(f"{file}:1: 36 tokens, 6 targets\n<s>[user]\n[red]hi</s>\n[assistant]\n⟦xxxxx</s>⟧\n")
    assert [line.split()[1::2] for line in shown.splitlines() if "█" in line] == [["64", "1"], ["128", "3"]]
    assert "Packed into 3 sequences of up to 128 tokens, 72.7% full." in shown
    assert "\x1b[1;32mxxxxx</s>" in shardfit(*words, env={"FORCE_COLOR": "1", "TERM": "xterm", "NO_COLOR": None}).stdout
    (tmp_path / "ids.jsonl").write_text(shardfit(*words, "--json").stdout)
    assert corpus_of(tmp_path / "ids.jsonl").digest == corpus_of(file).digest


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_a_report_overlays_runs_and_keeps_their_text_as_text(tmp_path):
    name = '<img src=x onerror="alert(1)">&{{7}}'
    first, second = (shutil.copytree(FIXTURES / "format-1/run", tmp_path / one) for one in ("plain", name))
    (second / "recipe.yaml").write_text("</pre><script>alert(1)</script>")
    lines = [
        {"step": n, "loss": 5 - n / 4000, "lr": 1e-4, "tokens": 10, "seconds": 2, "grad_norm": None}
        for n in range(1, 9001)
    ]
    with tiny.write_jsonl(second / "metrics.jsonl", lines).open("a") as live:
        live.write('{"step": 9001, "lo')
    (second / "audit.json").unlink()
    assert shardfit("report", first, second, "--to", tmp_path / "both.html").stdout == f"{tmp_path / 'both.html'}\n"
    page = Page((tmp_path / "both.html").read_text())
    assert not [
        tag for tag, attributes in page.tags if tag in ("script", "img", "link") or {"src", "href"} & set(attributes)
    ]
    assert {name, "</pre><script>alert(1)</script>", "2.7500", "not measured yet"} <= set(page.texts)
    short, long = _loss_lines(page)
    assert (len(short), len(long)) == (2, 300)
    assert [float(y) for _, y in long] == sorted(float(y) for _, y in long)  # A falling loss goes down the page.
    for line in tiny.read_jsonl(first / "metrics.jsonl"):
        assert f"plain, step {line['step']}: {line['loss']:.5g}" in page.texts
    planned, measured = (json.loads((first / file).read_text()) for file in ("plan.json", "audit.json"))
    for device in (planned["devices"][0], measured["ranks"][1]):
        assert f"{device['peak_bytes'] / 1024:.0f} KiB" in page.texts
    assert shardfit("report", first / "checkpoints").exit_code == 2


def _loss_lines(page):
    lines = [attributes["points"].split() for tag, attributes in page.tags if tag == "polyline"]
    return [[point.split(",") for point in line] for line in lines[:2]]


@slow_cases(Case(3, "strategy=fsdp", method="lora"))
def test_the_result_has_a_card_with_its_recipe(outcome, tmp_path):
    card = ModelCard.load(outcome.run / "model" / "README.md")
    assert (card.data.library_name, card.data.tags) == ("peft", ["shardfit"])
    (tmp_path / "recipe.yaml").write_text(card.text.partition("```yaml\n")[2].removesuffix("```\n"))
    in_run = load_recipe(outcome.run / "recipe.yaml")
    local = {"model.name": in_run.model.name, "model.adapter": in_run.model.adapter, "data.path": in_run.data.path}
    assert all(f" {Path(path).name}\n" in card.text and path not in card.text for path in local.values())
    in_card = load_recipe(tmp_path / "recipe.yaml", [f"{key}={path}" for key, path in local.items()])
    assert in_card.model_dump() == in_run.model_dump()


@slow_cases(Case(1, "strategy=ddp output.trackers=[tensorboard,wandb,mlflow]", steps=5, probe="tracked_with_a_stop"))
def test_each_tracker_gets_every_step_of_one_run_across_a_stop(outcome):
    from mlflow import MlflowClient
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from wandb.proto.wandb_internal_pb2 import Record

    losses = {line["step"]: pytest.approx(line["loss"]) for line in outcome.metrics}
    events = EventAccumulator(str(outcome.run / "tensorboard")).Reload()
    assert {event.step: event.value for event in events.Scalars("loss")} == losses

    client = MlflowClient(f"sqlite:///{outcome.run.parent / 'mlflow.db'}")
    (run,) = client.search_runs([client.get_experiment_by_name("shardfit").experiment_id])
    assert {point.step: point.value for point in client.get_metric_history(run.info.run_id, "loss")} == losses
    assert (run.info.status, run.data.params["optimizer.lr"]) == ("FINISHED", "0.2")

    files, logged = list(outcome.run.glob("wandb/offline-run-*/*.wandb")), {}
    for file in files:
        for record in map(Record.FromString, _wandb_records(file.read_bytes())):
            row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
            logged |= {row["step"]: row["loss"]} if row else {}
    assert (logged, len({file.name for file in files})) == (losses, 1)


def _wandb_records(content):
    """LevelDB's log format: blocks of 32 KiB, and in them parts with a header of 7 bytes."""
    at, record = 7, b""
    while at + 7 <= len(content):
        if (left := -at % 2**15) < 7:
            at += left
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield record
            record = b""


def test_a_missing_tracker_is_named_before_any_work(chat_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(BadInput, match="pip install wandb"):
        prepare(chat_model, "/not/read", "output.trackers=wandb")


def test_a_tracker_that_fails_does_not_end_the_run(tmp_path, messages):
    (tmp_path / "tensorboard").write_text("a file where its folder would be")
    with trackers.tracking(["tensorboard"], trackers.TrackedRun(tmp_path, "id", {}, 0)) as track:
        track({"step": 1, "tokens": 1, "seconds": 1})
    assert "tensorboard failed, and gets no more of this run" in messages.text


def test_a_server_that_never_answers_holds_up_no_step_and_not_the_end(tmp_path, monkeypatch, messages):
    monkeypatch.setitem(trackers.PATIENCE_SECONDS, "finished", 1)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    beats = []
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(300)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with trackers.tracking(
            ["mlflow"], trackers.TrackedRun(tmp_path, "id", {}, 0), lambda: beats.append(1)
        ) as track:
            request = silent.accept()[0]
            for step in range(1, 1000):
                track({"step": step, "tokens": 1, "seconds": 1})
        assert beats and "mlflow did not answer in 1 s" in messages.text and "failed" not in messages.text
        request.close()


@pytest.mark.parametrize("words", ["", "train", "recipes import"])
def test_help_imports_nothing_slow(words):
    finished = command.run(*words.split(), "--help", program=[command.SHARDFIT], env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "hydra"}


def test_the_shell_completes_commands_recipes_and_keys():
    def offers(line):
        words = line.split(" ")
        asking = {"_SHARDFIT_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(len(words) - 1)}
        return command.run(program=[command.SHARDFIT], env=asking, cwd=os.path.sep).stdout.split()

    assert offers("shardfit pr") == ["prepare"]
    assert offers("shardfit train quickstart-d") == ["quickstart-distill", "quickstart-dpo"]
    assert offers("shardfit plan quickstart method.r") == ["method.rank=", "method.rslora="]
