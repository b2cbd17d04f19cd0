"""The "How do I add…" examples of docs/architecture.md, applied to a copy of the package and trained with."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from tests.support import reference, tiny
from tests.support.cases import ROOT
from tests.support.outcomes import LEARNING_RATE, Case, Inputs
from tests.support.tokenizer import chat

pytestmark = pytest.mark.slow
EXAMPLES = (ROOT / "docs/architecture.md").read_text().partition("## How do I add")[2].partition("\n## ")[0]
TRAIN_EACH = """
import json, sys, torch.distributed as dist, launcher
assert launcher.__file__.startswith(sys.argv[1])
dist.init_process_group("gloo")
for overrides in json.loads(sys.argv[2]):
    launcher.train(None, overrides, cpu_ranks=2)
"""


def new_files(text):
    return re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", text, re.DOTALL)


def edits(text):
    """Each edit's file, and its lines before and after."""
    for diff in re.findall(r"```diff\n(.*?)```", text, re.DOTALL):
        for name, *lines in (hunk.splitlines() for hunk in diff.split("--- ")[1:]):
            yield name, *("".join(f"\n{line[1:]}" for line in lines if line[0] != sign) + "\n" for sign in "+-")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    copy = tmp_path_factory.mktemp("copy")
    for folder in ("launcher", "recipes"):
        shutil.copytree(ROOT / folder, copy / folder)
    for name, content in new_files(EXAMPLES):
        (copy / name).write_text(content)
    for name, before, after in edits(EXAMPLES):
        source = (copy / name).read_text()
        assert source.count(before) == 1, (name, before)
        (copy / name).write_text(source.replace(before, after))

    rows = [(f"word {n}", f"mot {n}") for n in range(4)]
    translations = tiny.write_jsonl(copy / "a.jsonl", [{"original": word, "translated": mot} for word, mot in rows])
    chats = tiny.write_jsonl(copy / "b.jsonl", [chat(*row) for row in rows])
    cases = {
        "engine": Case(2, "strategy=summed"),
        "memory": Case(2, "strategy=fsdp train.checkpoint_blocks=true"),
        "objective": Case(2, "strategy=ring objective=focal"),
        "shape": Case(2, f"strategy=ddp data.path={translations}", has_tokenizer=True, steps=1),
        "chats": Case(2, f"strategy=ddp data.path={chats}", has_tokenizer=True, steps=1),
    }
    inputs = Inputs(copy)
    prepared = {name: inputs.prepare(case, copy / name) for name, case in cases.items()}
    (copy / "train_each.py").write_text(TRAIN_EACH)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    arguments = [
        "--nproc-per-node=2",
        "train_each.py",
        str(copy),
        json.dumps([words for _, words in prepared.values()]),
    ]
    environment = os.environ | {"PYTHONPATH": str(copy)}
    finished = subprocess.run([*torchrun, *arguments], cwd=copy, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr[-6000:]
    return {name: outcome for name, (outcome, _) in prepared.items()}


def test_the_engine_equals_one_process(outcomes):
    outcomes["engine"].assert_equals_one_process()
    assert outcomes["engine"].json("plan.json")["strategy"] == "summed"


def test_the_memory_optimization_equals_one_process(outcomes):
    outcomes["memory"].assert_equals_one_process()
    assert outcomes["memory"].json("plan.json")["checkpoint_blocks"] is True


def test_the_objective_equals_its_formula_and_has_an_identity_of_its_own(outcomes):
    outcome = outcomes["objective"]
    model = outcome.start()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for line, documents in zip(outcome.metrics, outcome.steps(), strict=True):
        of_documents = []
        for document in documents:
            logits = model(input_ids=torch.tensor([document["input_ids"]])).logits[0, :-1]
            labels = torch.tensor(document["labels"][1:])
            of_documents.append(logits.softmax(1)[labels >= 0, labels[labels >= 0]])
        probabilities = torch.cat(of_documents)
        loss = -((1 - probabilities) ** 2 * probabilities.log()).mean()
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert line["target_probability"] == pytest.approx(probabilities.mean().item(), abs=1e-6)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(reference.trainable(outcome.result()), reference.trainable(model), atol=1e-5, rtol=0)
    assert outcome.json("run.json")["settings"]["objective.name"] == "focal"


def test_the_objective_takes_one_new_file_and_at_most_three_edits():
    example = EXAMPLES.partition("### An objective")[2].partition("\n### ")[0]
    assert len(new_files(example)) == 1 and 0 < len(list(edits(example))) <= 3


def test_the_data_shape_trains_as_the_same_conversations_do(outcomes):
    ours, theirs = (outcomes[name].metrics[0] for name in ("shape", "chats"))
    assert (ours["loss"], ours["targets"]) == (theirs["loss"], theirs["targets"])
