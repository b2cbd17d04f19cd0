"""A run whose loss and task metric disagree keeps the step that `train.best_by` names."""

import copy
import signal
import statistics
import sys

import pytest
import torch
from transformers import AutoTokenizer

import launcher
from tests.support import command, questions, reference, tiny
from tests.support.cases import WHOLE_MATRIX
from tests.support.outcomes import Case, Inputs

LEARNING_RATE = 0.5
CASE = Case(
    2,
    "train.best_by=token_code train.patience=3 train.eval_every=1 output.save_every=1 output.keep=2",
    steps=20,
    learning_rate=LEARNING_RATE,
    has_tokenizer=True,
    metric="token_code",
)
KILLED_AT_STEP_9 = """
import os, sys, launcher
launcher.train(None, sys.argv[1:], cpu_ranks=2, on_step=lambda event: event.step == 9 and os.kill(os.getpid(), 9))
"""


def held_out_documents(outcome):
    tokenizer = AutoTokenizer.from_pretrained(outcome.model)
    for row in tiny.read_jsonl(outcome.run.parent / "eval.jsonl"):
        *turns, reply = row["messages"]
        prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        answer = [*tokenizer.encode(reply["content"], add_special_tokens=False), tokenizer.eos_token_id]
        yield {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def in_one_process(outcome, steps):
    """Returns the evaluation loss, the metric and the weights of plain transformers, each by step."""
    model, held_out = outcome.start(), list(held_out_documents(outcome))
    losses, scores, weights = {}, {}, {}
    for step, documents in enumerate(outcome.steps()[:steps], 1):
        reference.train(model, [documents], torch.optim.SGD(model.parameters(), LEARNING_RATE))
        losses[step] = reference.mean_loss(model, held_out).item()
        replies = questions.greedy_replies(model, outcome)
        scores[step] = statistics.fmean(questions.token_code(ids) for ids, _, _ in replies)
        weights[step] = reference.trainable(model)
    return losses, scores, weights


@pytest.mark.slow
def test_also_after_a_kill_past_that_step_and_a_resume_on_another_layout(tmp_path):
    outcome, overrides = Inputs(tmp_path).prepare(CASE, tmp_path / "case")
    losses, scores, weights = in_one_process(outcome, steps=10)
    # The loss is lowest at step 3. The metric is highest at steps 4 and 7, of which step 7 has the lower loss.
    assert min(losses, key=losses.get) == 3 and losses[7] < losses[4]
    assert [step for step in scores if scores[step] == max(scores.values())] == [4, 7]

    def assert_holds(model, step):
        written = copy.copy(outcome)
        written.run = model.parent
        torch.testing.assert_close(reference.trainable(written.result()), weights[step], atol=1e-5, rtol=0)

    killed = command.run(KILLED_AT_STEP_9, *overrides, "strategy=fsdp", program=[sys.executable, "-c"])
    assert (killed.returncode, len(outcome.metrics)) == (-signal.SIGKILL, 8), killed.stderr
    assert_holds(launcher.export(outcome.run, tmp_path / "meanwhile" / "model"), 7)

    resumed = command.run("train", *overrides, "strategy=pipeline", "--cpu-ranks", 2)
    assert resumed.returncode == 0, resumed.stderr
    assert "Resuming after step 8" in resumed.stderr
    assert "after step 10 of 20: 3 evaluations in a row brought no higher token_code" in resumed.stderr
    assert "The result is step 7, which has the highest token_code" in resumed.stderr
    assert {line["step"]: line["eval_token_code"] for line in outcome.metrics} == scores
    assert {line["step"]: line["eval_loss"] for line in outcome.metrics} == pytest.approx(losses, abs=1e-5)
    assert sorted(int(path.name[5:]) for path in (outcome.run / "checkpoints").iterdir()) == [7, 9, 10]
    assert_holds(outcome.run / "model", 7)
    assert_holds(launcher.export(outcome.run, tmp_path / "best" / "model", best=True), 7)
    (listed,) = launcher.list_runs(outcome.run)
    assert (listed["best_step"], listed["result_step"], listed["score"]) == (7, 7, scores[7])
    assert "by token_code, at step 7" in launcher.report(outcome.run).read_text()
    assert str(tmp_path) not in (outcome.run / "model" / "README.md").read_text()

    if WHOLE_MATRIX:
        by_loss = command.run("train", *overrides, "train.best_by=loss", "--cpu-ranks", 1)
        assert min((7, 9, 10), key=losses.get) == 9
        assert "step 9, which has the least evaluation loss of those whose checkpoints were kept" in by_loss.stderr
        assert_holds(outcome.run / "model", 9)
        assert_holds(launcher.export(outcome.run, tmp_path / "by-loss" / "model", best=True), 9)
