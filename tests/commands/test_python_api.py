"""Callbacks, data from memory, and `submit`, for Python callers."""

import json
import os

import datasets
import numpy as np
import pytest

import launcher
from launcher import BadInput
from tests.support import tiny
from tests.support.cases import slow_cases
from tests.support.fork_server import warm_starts
from tests.support.outcomes import Case
from tests.support.tokenizer import chat

CHATS = [chat(f"say {n}", str(n) * n) for n in range(1, 9)]


@slow_cases(Case(2, "strategy=fsdp train.eval_every=2", steps=4, eval_sizes=(9, 12), probe="stopped_by_a_callback"))
def test_under_torchrun_a_callback_stops_every_rank_and_the_run_goes_on_exactly(outcome):
    outcome.assert_equals_one_process()
    first, other = outcome.probed
    assert first["events"] == [("step", 1), ("step", 2), ("evaluation", 2), ("save", 2), ("step", 3), ("step", 4)]
    assert other["events"] == []
    between = first["between"]
    assert (between["state"], between["reason"], between["step"], between["has_model"]) == (
        "stopped",
        "by a callback",
        2,
        True,
    )


@pytest.mark.slow
@warm_starts()
def test_callbacks_run_in_the_callers_process_and_an_error_in_one_loses_nothing(chat_model, tmp_path):
    overrides = [
        f"model.name={chat_model}",
        "train.batch_size=2",
        "data.packing=false",
        f"output.dir={tmp_path / 'run'}",
    ]
    overrides += ["output.prompts=2"]
    seen, options = [], {"data": datasets.Dataset.from_list(CHATS), "eval_data": CHATS[:3], "cpu_ranks": 2}

    def on_step(event):
        seen.append((os.getpid(), event.metrics["loss"]))
        if event.step == 2:
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        launcher.train(None, overrides, **options, on_step=on_step)
    saves = []
    run = launcher.train(
        None, overrides, **options, on_step=on_step, on_save=lambda event: saves.append(event.checkpoint)
    )
    assert seen == [(os.getpid(), line["loss"]) for line in tiny.read_jsonl(run / "metrics.jsonl")]
    assert (len(seen), saves) == (3, [run / "checkpoints" / "step-00000003"])  # Five rows are not held out.

    replies = launcher.generate(run, ["say 1", "say 2"], max_new_tokens=128, base=True, cpu_ranks=1)
    assert json.loads((run / "samples.json").read_text())["samples"] == [
        {"prompt": one["prompt"], "before": one["base_reply"], "after": one["reply"], "expected": expected}
        for one, expected in zip(replies, ("1", "22"), strict=True)
    ]


def test_a_list_a_dataset_and_a_file_give_the_same_tokens(chat_model, tmp_path):
    def tokens(*overrides, **options):
        return launcher.prepare(None, [f"model.name={chat_model}", *overrides], **options)["tokens"]

    rows = [CHATS[0] | {"system": "Be brief."}, *CHATS[1:]]
    from_file = tokens(f"data.path={tiny.write_jsonl(tmp_path / 'chats.jsonl', rows)}")
    assert from_file == tokens(data=rows) == tokens(data=datasets.Dataset.from_list(rows).with_format("numpy"))
    assert tokens(data=["a b"]) == tokens(data=[{"text": "a b"}])
    assert tokens(data=[{"input_ids": np.array([5, 6])}]) == tokens(data=[{"input_ids": [5, 6]}])


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (datasets.DatasetDict(train=datasets.Dataset.from_list(CHATS)), "Choose a split"),
        ("chats.jsonl", "use the override data.path="),
        ([CHATS[0], 7], r"data\[1\] should be a text or a dict"),
        ([{"text": b"bytes"}], "should be text"),
        ([], "holds no examples"),
    ],
)
def test_other_data_is_refused_by_name(chat_model, data, complaint):
    with pytest.raises(BadInput, match=complaint):
        launcher.prepare(None, [f"model.name={chat_model}"], data=data)


def test_submit_takes_the_sites_settings_and_leaves_the_environment_as_it_was(chat_model, tmp_path):
    before, overrides = dict(os.environ), [f"model.name={chat_model}", "train.batch_size=16"]
    made = launcher.submit(None, overrides, data=CHATS, gpus="1xH100", time="1:00:00", runs=str(tmp_path), dry_run=True)
    assert "#SBATCH --time=1:00:00" in made.script and "#SBATCH --gpus-per-node=1" in made.script
    assert (made.run.parent, made.job, made.plan.steps, dict(os.environ)) == (tmp_path, None, 1, before)
    with pytest.raises(BadInput, match=r"Did you mean partition\?"):
        launcher.submit(None, overrides, data=CHATS, partitoin="gpu")
    with pytest.raises(BadInput, match="Set HF_HOME to that"):
        launcher.submit(None, overrides, data=CHATS, gpus="1xH100", hf_home=str(tmp_path))


@pytest.mark.parametrize("command", ["train", "submit"])
def test_a_stall_timeout_has_to_be_above_zero(command):
    with pytest.raises(launcher.BadInput, match="--stall-timeout 0 should be a number of seconds above 0"):
        getattr(launcher, command)("quickstart", cpu_ranks=1, stall_timeout=0)
