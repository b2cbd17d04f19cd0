"""Prompts for GRPO, and what is right given a run's rollouts: plain transformers in one process, a reply at a time."""

import itertools
import random

import torch
from PIL import Image

from tests.support import image_data, images, reference, tiny

# The prompts' lengths. One is a single token, which leaves nothing to share.
MIXED = (14, 3, 26, 1, 9, 19, 6)
GROUP_SIZE = 3
NEW_TOKENS = 9
REWARDS = '''
import os


def spread(completion_ids, flat):
    """Differs between almost any two replies, except in the rows that are marked flat."""
    return [1.0 if is_flat else sum(ids) % 97 / 97 for ids, is_flat in zip(completion_ids, flat)]


assert os.environ.get("RANK", "0") == "0"
'''


def write_prompts(path, lengths, with_images=False, seed=0):
    """Write a row for each length. The second row's group never has a signal."""
    chance = random.Random(seed)
    if with_images:
        pairs = tiny.read_jsonl(image_data.write_pairs(path, [(length, 1, 1) for length in lengths], seed))
        rows = [{"prompt": pair["prompt"], "images": pair["images"]} for pair in pairs]
    else:
        rows = [{"prompt_ids": chance.choices(range(3, tiny.VOCABULARY), k=length)} for length in lengths]
    return tiny.write_jsonl(path, [row | {"flat": number == 1} for number, row in enumerate(rows)])


def overrides(outcome):
    """Write a case's reward, and return the settings for it.

    A tiny model hardly ever stops early. So without images, step 1 also gets replies of unequal lengths by hand.
    """
    case, folder = outcome.case, outcome.run.parent
    (folder / "rewards.py").write_text(REWARDS)
    if not case.images and not case.probe:
        prompts = [row["prompt_ids"] for row in tiny.read_jsonl(folder / "data.jsonl")[: case.batch_size]]
        write_replies(outcome.run, 1, fixed_replies(prompts, settings_of(case)["group_size"]))
    return {
        "objective": "grpo",
        "objective.reward": f"{folder}/rewards.py:spread",
        "objective.group_size": GROUP_SIZE,
        "objective.max_new_tokens": NEW_TOKENS,
    }


def fixed_replies(prompts, group_size=GROUP_SIZE, seed=0):
    """Return the lines of a step's file. The second group's rewards are equal."""
    chance = random.Random(seed)
    lengths = itertools.cycle((5, 1, NEW_TOKENS, 3, 7))
    return [
        {
            "group": group,
            "prompt_ids": prompt,
            "reply_ids": chance.choices(range(3, tiny.VOCABULARY), k=next(lengths)),
            "reply": "",
            "reward": 0.5 if group == 1 else chance.uniform(-1, 2),
        }
        for group, prompt in enumerate(prompts)
        for _ in range(group_size)
    ]


def write_replies(run, step, lines):
    (run / "rollouts").mkdir(parents=True, exist_ok=True)
    return tiny.write_jsonl(run / "rollouts" / f"step-{step}.jsonl", lines)


def read_replies(run, step):
    return tiny.read_jsonl(run / "rollouts" / f"step-{step}.jsonl")


def settings_of(case):
    given = dict(word.split("=", 1) for word in case.overrides.split())
    group_size = int(given.get("objective.group_size", GROUP_SIZE))
    return {"group_size": group_size, "temperature": float(given.get("objective.temperature", 1))}


def log_probs(model, line, temperature=1):
    """The log-probability of each of a reply's tokens. `image_inputs` is the processor's output for the prompt."""
    prompt, reply = line["prompt_ids"], line["reply_ids"]
    inputs = dict(line.get("image_inputs", {}))
    for name, value in inputs.items():
        if value.shape == (1, len(prompt)):  # It has a value for each token, such as the token's type.
            inputs[name] = torch.nn.functional.pad(value, (0, len(reply)), value=int(name == "attention_mask"))
    logits = reference.logits_of(model, prompt + reply, inputs)[len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1).gather(1, torch.tensor(reply)[:, None])[:, 0]


def loss_of(model, lines, temperature=1):
    """Every reply is computed, even one whose advantage is 0."""
    total = 0
    for line in lines:
        rewards = [other["reward"] for other in lines if other["group"] == line["group"]]
        given = torch.tensor([reward for reward in rewards if reward is not None], dtype=torch.float64)
        advantage = 0 if line["reward"] is None else float((line["reward"] - given.mean()) / (given.std() + 1e-4))
        each = log_probs(model, line, temperature)
        ratio = (each.detach() - torch.tensor(line["log_probs"])).exp().clamp(max=3) if "log_probs" in line else 1
        total = total - (advantage * ratio * each).sum()
    return total / sum(len(line["reply_ids"]) for line in lines)


def train(model, steps, optimizer, temperature=1):
    """Returns a line of metrics per step."""
    metrics = []
    for lines in steps:
        loss = loss_of(model, lines, temperature)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        metrics.append({"loss": loss.item(), "grad_norm": norm.item()})
    return metrics


def _steps_of(outcome):
    """Return each step's lines, after checking that their prompts are those of the step's rows."""
    case, folder = outcome.case, outcome.run.parent
    rows = tiny.read_jsonl(folder / "data.jsonl")
    if case.images:
        processor = images.load_processor(outcome.model)
        for row in rows:
            pictures = [Image.open(folder / name).convert("RGB") for name in row["images"]]
            row["image_inputs"] = image_data.process(processor, row["prompt"], pictures, add_generation_prompt=True)
            row["prompt_ids"] = row["image_inputs"].pop("input_ids")[0].tolist()
    batches = itertools.cycle(rows[start : start + case.batch_size] for start in range(0, len(rows), case.batch_size))
    steps = []
    for step, batch in zip(range(1, case.steps + 1), batches, strict=False):
        lines = read_replies(outcome.run, step)
        size = settings_of(case)["group_size"]
        assert [line["prompt_ids"] for line in lines] == [row["prompt_ids"] for row in batch for _ in range(size)]
        steps.append([line | {"image_inputs": batch[line["group"]].get("image_inputs", {})} for line in lines])
    return steps


def assert_equals_one_process(outcome, optimizer=None):
    """Returns the reference model, trained."""
    case, metrics, model = outcome.case, outcome.metrics, outcome.start().eval()
    before, steps = reference.trainable(model), _steps_of(outcome)
    made = optimizer(model) if optimizer else torch.optim.SGD(model.parameters(), case.learning_rate)
    expected = train(model, steps, made, settings_of(case)["temperature"])
    for found, right, lines in zip(metrics, expected, steps, strict=True):
        assert abs(found["loss"] - right["loss"]) <= 1e-5, (found, right)
        assert abs(found["grad_norm"] - right["grad_norm"]) <= 1e-5 * right["grad_norm"], (found, right)
        assert abs(found["reward"] - sum(line["reward"] for line in lines) / len(lines)) < 1e-12
        assert found["reply_length"] == sum(len(line["reply_ids"]) for line in lines) / len(lines)
    after = reference.trainable(model)
    assert max((after[key] - before[key]).abs().max() for key in after) > 1e-3
    torch.testing.assert_close(reference.trainable(outcome.result()), after, atol=1e-5, rtol=0)
    assert outcome.json("audit.json")["ok"]
    return model
