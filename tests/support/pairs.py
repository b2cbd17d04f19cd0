"""Pairs, and what is right for them: plain transformers in one process, a reply at a time. No shardfit is used."""

import itertools
import random

import torch
from torch.nn.functional import logsigmoid

from tests.support import reference, tiny

# The lengths of a prompt and of its two replies. One has a prompt of a single token, and one a reply of one.
MIXED = ((14, 9, 5), (3, 4, 17), (26, 12, 20), (1, 6, 3), (9, 1, 7), (19, 22, 8), (6, 6, 6))
DEFAULTS = {
    "dpo": {"beta": 0.1, "loss": "sigmoid", "label_smoothing": 0, "sft_weight": 0},
    "simpo": {"beta": 2.0, "margin": 0.5},
    "orpo": {"beta": 0.1},
}
SIDES = ("chosen", "rejected")


def pairs(*sizes, seed=0, vocabulary=tiny.VOCABULARY):
    chance, made = random.Random(seed), []
    for prompt_length, *lengths in sizes:
        prompt, pair = chance.choices(range(3, vocabulary), k=prompt_length), {}
        for side, length in zip(SIDES, lengths, strict=True):
            reply = chance.choices(range(3, vocabulary), k=length)
            pair |= {f"{side}_input_ids": prompt + reply, f"{side}_labels": [-100] * prompt_length + reply}
        made.append(pair)
    return made


def batches(listed, batch_size, pack_to=None, shares_prompts=True):
    """The pairs of each step, in file order, epoch after epoch."""

    def size(pair):
        prompt_length = next(at for at, label in enumerate(pair["chosen_labels"]) if label != -100)
        shared = prompt_length - 1 if shares_prompts else 0
        return len(pair["chosen_labels"]) + len(pair["rejected_labels"]) - shared

    rows = []
    for pair in listed:
        if rows and pack_to and sum(map(size, [*rows[-1], pair])) <= pack_to:
            rows[-1].append(pair)
        else:
            rows.append([pair])
    return itertools.cycle(
        [list(itertools.chain(*rows[start : start + batch_size])) for start in range(0, len(rows), batch_size)]
    )


def log_probs(model, pair):
    """Each reply's summed log-probability, and its number of targets."""
    sums, counts = [], []
    for side in SIDES:
        logits = reference.logits_of(model, pair[f"{side}_input_ids"], pair.get(f"{side}_image_inputs"))
        labels = torch.tensor(pair[f"{side}_labels"][1:])
        each = logits[:-1].log_softmax(-1)[labels != -100]
        sums.append(each.gather(1, labels[labels != -100, None]).double().sum())
        counts.append(len(each))
    return sums, counts


def pair_metrics(model, frozen, pair, name, **settings):
    settings = DEFAULTS[name] | settings
    (c, r), (c_count, r_count), beta = *log_probs(model, pair), settings["beta"]
    margin = beta * (c / c_count - r / r_count)
    if name == "simpo":
        loss = -logsigmoid(margin - settings["margin"])
    elif name == "orpo":
        odds = [(mean.exp() / (1 - mean.exp())) for mean in (c / c_count, r / r_count)]
        loss = -c / c_count - beta * logsigmoid((odds[0] / odds[1]).log())
    else:
        with torch.no_grad():
            c_ref, r_ref = log_probs(frozen, pair)[0]
        margin, doubt = beta * ((c - c_ref) - (r - r_ref)), settings["label_smoothing"]
        loss = {
            "sigmoid": -(1 - doubt) * logsigmoid(margin) - doubt * logsigmoid(-margin),
            "hinge": torch.clamp(1 - margin, min=0),
            "ipo": ((c - c_ref) / c_count - (r - r_ref) / r_count - 1 / (2 * beta)) ** 2,
        }[settings["loss"]] - settings["sft_weight"] * c / c_count
    return {
        "loss": loss,
        "reward_margin": margin,
        "reward_accuracy": (margin > 0).double(),
        "chosen_logp": c,
        "rejected_logp": r,
    }


def mean_metrics(model, frozen, listed, name, **settings):
    each = [pair_metrics(model, frozen, pair, name, **settings) for pair in listed]
    return {key: sum(one[key] for one in each) / len(each) for key in each[0]}


def train(model, frozen, steps, learning_rate, name, **settings):
    """Returns a line of metrics per step."""
    optimizer, lines = torch.optim.SGD(model.parameters(), learning_rate), []
    for listed in steps:
        means = mean_metrics(model, frozen, listed, name, **settings)
        means["loss"].backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        lines.append({key: value.item() for key, value in means.items()} | {"grad_norm": norm.item()})
    return lines


def settings_of(case):
    """The objective's name, and those of its keys that a case sets."""
    given = dict(word.split("=", 1) for word in case.overrides.split())
    own = {key.partition(".")[2]: value for key, value in given.items() if key.startswith("objective.")}
    return given["objective"], {key: value if key == "loss" else float(value) for key, value in own.items()}


def assert_equals_one_process(outcome, frozen=None):
    """Returns the reference model, trained."""
    case, metrics, model = outcome.case, outcome.metrics, outcome.start().eval()
    name, settings = settings_of(case)
    frozen, before = (frozen or outcome.start()).eval(), reference.trainable(model)
    shares_prompts = "once for both" in " ".join(outcome.json("plan.json")["notes"])
    steps = batches(outcome.examples(), case.batch_size, case.packing and case.max_length, shares_prompts)
    expected = train(model, frozen, itertools.islice(steps, case.steps), case.learning_rate, name, **settings)
    assert [line["step"] for line in metrics] == list(range(1, case.steps + 1))
    for found, right in zip(metrics, expected, strict=True):
        assert abs(found["loss"] - right["loss"]) <= 1e-5, (found, right)
        for key in ("grad_norm", "chosen_logp", "rejected_logp"):
            assert abs(found[key] - right[key]) <= 1e-5 * abs(right[key]), (key, found, right)
        assert abs(found["reward_margin"] - right["reward_margin"]) <= 1e-5, (found, right)
        # Until the model has moved from its reference, rounding decides which reply is ahead.
        assert right["reward_margin"] == 0 or abs(found["reward_accuracy"] - right["reward_accuracy"]) < 1e-9
    after = reference.trainable(model)
    assert max((after[key] - before[key]).abs().max() for key in after) > 1e-3
    torch.testing.assert_close(reference.trainable(outcome.result()), after, atol=1e-5, rtol=0)
    assert outcome.json("audit.json")["ok"]
    return model
