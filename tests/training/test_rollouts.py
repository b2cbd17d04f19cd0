"""A run of GRPO: what it samples, what it replays, what it measures, and when it stops."""

import json
import math
import shutil

import pytest
import torch

import launcher
from launcher.reporting.report import render_report
from launcher.reporting.run_files import RunFiles
from tests.support import command, reference, rollouts, tiny
from tests.support.cases import in_whole_matrix, slow_cases
from tests.support.outcomes import Case
from tests.support.rollout_probes import GAP


def sampled(overrides, probe="", method="lora", **options):
    options = {"prompts": rollouts.MIXED, "batch_size": 3, "steps": 2, "learning_rate": 0.1} | options
    return Case(2, overrides, "llama", method, probe=probe, **options)


def files_of(run):
    return {file.name: file.read_text() for file in (run / "rollouts").iterdir()}


@slow_cases(
    sampled("strategy=fsdp optimizer.name=adamw output.save_every=2", "killed_in_step_4", steps=5, learning_rate=0.01)
)
def test_a_killed_run_replays_the_steps_that_it_lost_and_equals_the_unbroken_one(outcome):
    unbroken = outcome.run.with_name("unbroken")
    assert not any(outcome.errors), outcome.errors
    assert outcome.probed == [[1, 2, 3, 4, 5, 1, 2, 3, 4, 5]] * 2
    assert files_of(outcome.run) == files_of(unbroken)
    for name in ("loss", "reward", "entropy"):
        expected = [line[name] for line in tiny.read_jsonl(unbroken / "metrics.jsonl")]
        assert [line[name] for line in outcome.metrics] == expected
    weights = "model/adapter_model.safetensors"
    assert (outcome.run / weights).read_bytes() == (unbroken / weights).read_bytes()
    # Steps 1 and 4 have the same prompts, and every reply has noise of its own.
    replies = [tuple(line["reply_ids"]) for step in (1, 4) for line in rollouts.read_replies(outcome.run, step)]
    assert len(set(replies)) == len(replies)


@slow_cases(sampled("strategy=ring", "lengthened_on_zero3", steps=4))
def test_a_run_resumes_on_another_layout(outcome):
    rollouts.assert_equals_one_process(outcome)
    assert outcome.json("plan.json")["strategy"] == "zero3"


@slow_cases(
    sampled("strategy=ddp objective.temperature=0.05", "with_a_penalty", steps=1, batch_size=7, learning_rate=0)
)
def test_replies_follow_the_temperature_and_not_the_generation_config(outcome):
    assert not any(outcome.errors), outcome.errors
    model, lines = outcome.start().eval(), rollouts.read_replies(outcome.run, 1)
    # The generation config suppresses half the vocabulary.
    assert {token % 2 for line in lines for token in line["reply_ids"]} == {0, 1}
    with torch.no_grad():
        logits = [reference.logits_of(model, line["prompt_ids"] + line["reply_ids"]) for line in lines]
        each = [rows[len(line["prompt_ids"]) - 1 : -1] for rows, line in zip(logits, lines, strict=True)]
    tokens = torch.tensor([token for line in lines for token in line["reply_ids"]])

    def surprise(temperature):
        return float(torch.nn.functional.cross_entropy(torch.cat(each) / temperature, tokens))

    assert surprise(0.05) < min(surprise(0.02), surprise(0.125))


@slow_cases(
    *(sampled(f"strategy={one}", "with_a_servers_log_probs", steps=1) for one in ("ring", *in_whole_matrix("pipeline")))
)
def test_a_servers_log_probabilities_weight_each_token(outcome):
    rollouts.assert_equals_one_process(outcome)
    tokens = sum(len(line["reply_ids"]) for line in rollouts.read_replies(outcome.run, 1) if line["group"] != 1)
    assert outcome.metrics[0]["sampler_gap"] == pytest.approx((math.log(4) + GAP * (tokens - 1)) / tokens, abs=1e-5)


@slow_cases(sampled("strategy=ddp", "with_wrong_log_probs", steps=1))
def test_replies_of_other_weights_are_neither_trained_on_nor_replayed(outcome):
    assert all("is not running this job's weights" in error for error in outcome.errors)
    assert list(files_of(outcome.run)) == ["step-1.rejected"]
    assert not (outcome.run / "metrics.jsonl").exists()


@slow_cases(sampled("strategy=ddp", "with_each_failure", steps=2))
def test_a_run_that_cannot_learn_stops_and_says_why(outcome):
    raising, infinite, constant, ruined = outcome.probed[0]
    assert outcome.probed[0] == outcome.probed[1]
    assert (
        "raising raised an error on" in raising and "data.jsonl, line 2." in raising and "ZeroDivisionError" in raising
    )
    assert "infinite returned inf for" in infinite and "data.jsonl, line 2." in infinite
    assert "in 2 steps, no group's rewards have differed" in constant
    assert "Every reply got 0.5" in constant and "Raise objective.max_new_tokens=9" in constant
    assert "far worse than it began: its cross-entropy on its replies" in ruined
    assert not (outcome.run / "model").exists()
    # Each restart moved the rollouts aside, and the first two attempts wrote none.
    assert sorted(folder.name for folder in outcome.run.glob("rollouts*")) == ["rollouts", "rollouts-earlier"]


@slow_cases(sampled("strategy=pipeline train.best_by=reward train.eval_every=1", eval_sizes=(4, 2, 8), steps=3))
def test_the_held_out_reward_picks_the_result_and_the_report_shows_it(outcome):
    rewards = [line["eval_reward"] for line in outcome.metrics]
    assert outcome.json("run.json")["result_step"] == 1 + rewards.index(max(rewards))
    model, expected = outcome.result().eval(), []
    for row in tiny.read_jsonl(outcome.run.parent / "eval.jsonl"):
        ids = torch.tensor([row["prompt_ids"]])
        reply = model.generate(input_ids=ids, do_sample=False, max_new_tokens=rollouts.NEW_TOKENS)[0, ids.shape[1] :]
        expected.append(1 if row["flat"] else int(reply.sum()) % 97 / 97)
    assert max(rewards) == pytest.approx(sum(expected) / 3)
    page = render_report([RunFiles.read(outcome.run)])
    assert all(title in page for title in ("Reply length", "Replies cut off", "Groups with no signal", "on held-out"))
    for name in ("README.md", "shardfit.json"):
        assert str(outcome.run.parent / "rewards.py") not in (outcome.run / "model" / name).read_text()
    assert "rewards.py:spread: 1.0" in (outcome.run / "model" / "README.md").read_text()


@pytest.mark.slow
@pytest.mark.timed
def test_a_reward_that_hangs_ends_the_job_and_is_named(chat_model, tmp_path):
    (tmp_path / "judge.py").write_text("import time\ndef ask(completion_ids):\n    time.sleep(1000)\n")
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [{"prompt": "Why?"}, {"prompt": "How?"}])
    settings = [f"model.name={chat_model}", f"data.path={data}", f"output.dir={tmp_path / 'run'}", "train.steps=1"]
    settings += ["objective=grpo", f"objective.reward={tmp_path}/judge.py:ask", "objective.max_new_tokens=3"]
    finished = command.run("train", *settings, "--cpu-ranks=2", "--stall-timeout=6", timeout=200)
    said = " ".join(finished.stderr.split())
    assert finished.returncode == 1
    assert "rank 0 made no progress for 6 s during scoring the replies of step 1" in said
    assert "line 3, in ask" in said and "raise --stall-timeout" in said


@pytest.mark.slow
def test_a_run_ends_with_sample_replies(chat_model, tmp_path):
    (tmp_path / "reward.py").write_text("def total(completion_ids):\n    return list(map(sum, completion_ids))\n")
    data = tiny.write_jsonl(tmp_path / "data.jsonl", [{"prompt": "Why?"}, {"prompt": "How?"}])
    settings = [f"model.name={chat_model}", f"data.path={data}", f"output.dir={tmp_path / 'run'}", "train.steps=1"]
    settings += ["objective=grpo", f"objective.reward={tmp_path}/reward.py:total", "objective.max_new_tokens=3"]
    finished = command.run("train", *settings, "output.prompts=1", "--cpu-ranks=2")
    assert finished.returncode == 0, finished.stderr
    assert len(json.loads((tmp_path / "run" / "samples.json").read_text())["samples"]) == 1


@pytest.mark.whole_matrix
def test_the_quickstart_raises_the_held_out_reward_of_a_real_model(tmp_path):
    run = launcher.train("quickstart-grpo", [f"output.dir={tmp_path / 'run'}"], cpu_ranks=2)
    lines = tiny.read_jsonl(run / "metrics.jsonl")
    found = launcher.evaluate(run, cpu_ranks=1)
    assert found["metrics"]["reward"] == pytest.approx(lines[-1]["eval_reward"])
    assert found["base_metrics"]["reward"] == pytest.approx(lines[0]["base_eval_reward"])
    assert found["differences"]["reward"]["verdict"] == "better"
    shutil.rmtree(run)
