"""Held-out questions for a run's task metrics, and plain transformers' replies to them. Nothing here uses shardfit."""

import statistics

import torch
from PIL import Image
from transformers import AutoTokenizer

from tests.support import image_data, images, tiny
from tests.support.tokenizer import chat

NEW_TOKENS = 4
# Unequal in length, with one prompt twice, and so many that no rank count gives all ranks the same number.
PROMPTS = ("Why?", "Name a river.", "2+2", "Why?", "Is it late now?")
_METRICS = '''
import os


def token_code(completion_ids, **_):
    """The reply's token ids, as the digits of one number."""
    return [sum(token * 1000**place for place, token in enumerate(ids)) for ids in completion_ids]


def broken(completions):
    return [1 / (index != 2) for index in range(len(completions))]


CALLS = []


def broken_after_training(completions):
    """The first call scores the untrained model."""
    CALLS.append(None)
    return [1 / (len(CALLS) == 1)] * len(completions)


assert os.environ["RANK"] == "0"
'''


def overrides(case, folder):
    """Write a case's metrics in `folder`, and its questions unless it has images. Returns the settings for them."""
    (folder / "metrics.py").write_text(_METRICS)
    settings = {
        "train.metrics": f"[contains,{folder}/metrics.py:{case.metric}]",
        "train.max_new_tokens": NEW_TOKENS,
        "train.eval_every": 2,
    }
    if case.images:
        return settings
    rows = [chat(prompt, answer) for prompt, answer in zip(PROMPTS, "aeiou", strict=True)]
    if case.pairs:
        rejected = [{"role": "assistant", "content": "No."}]
        rows = [{"prompt": row["messages"][:1], "chosen": row["messages"][1:], "rejected": rejected} for row in rows]
    return settings | {"data.eval_path": tiny.write_jsonl(folder / "eval.jsonl", rows)}


def token_code(ids):
    return sum(token * 1000**place for place, token in enumerate(ids))


def greedy_replies(model, outcome):
    """Return the token ids, the text and the expected answer of `model`'s reply to each question, one at a time."""
    folder = outcome.run.parent
    processor = images.load_processor(outcome.model) if outcome.case.images else None
    tokenizer = processor.tokenizer if processor else AutoTokenizer.from_pretrained(outcome.model)
    replies = []
    for row in tiny.read_jsonl(folder / "eval.jsonl"):
        *turns, expected = row.get("messages") or [*row["prompt"], *row["chosen"]]
        if processor:
            pictures = [Image.open(folder / name).convert("RGB") for name in row["images"]]
            inputs = image_data.process(processor, turns, pictures, add_generation_prompt=True)
        else:
            inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            output = model.eval().generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
        ids = output[0, inputs["input_ids"].shape[1] :].tolist()
        answer = expected["content"][0]["text"] if processor else expected["content"]
        replies.append((ids, tokenizer.decode(ids, skip_special_tokens=True), answer))
    model.train()
    return replies


def assert_replies_are_of(model, outcome, step):
    """Compare a step's replies and means with `model`'s greedy replies, and return their token ids."""
    expected = greedy_replies(model, outcome)
    found = tiny.read_jsonl(outcome.run / "replies" / f"step-{step}.jsonl")
    codes = [token_code(ids) for ids, _, _ in expected]
    assert [line["scores"]["token_code"] for line in found] == codes
    assert [(line["reply"], line["expected"]) for line in found] == [(text, answer) for _, text, answer in expected]
    line, prefix = (outcome.metrics[step - 1], "eval_") if step else (outcome.metrics[0], "base_eval_")
    assert line[f"{prefix}token_code"] == statistics.fmean(codes)
    assert line[f"{prefix}contains"] == statistics.fmean(line["scores"]["contains"] for line in found)
    return [ids for ids, _, _ in expected]
