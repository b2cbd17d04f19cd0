"""Rated replies, and KTO's right result: plain transformers in one process, a row at a time. No shardfit is used."""

import itertools
import random

import torch

from tests.support import reference, tiny

# The lengths of a prompt and of its reply, and the label. One prompt and one reply have a single token. The longest
# prompt follows the longest reply, so its mismatch is longer than any row, and is cut at 48 tokens.
MIXED = ((14, 9, True), (3, 24, True), (27, 12, False), (1, 6, True), (9, 1, False), (19, 17, True), (6, 6, True))
DEFAULTS = {"beta": 0.1, "desirable_weight": 1, "undesirable_weight": 1}


def rows(*sizes, seed=0, vocabulary=tiny.VOCABULARY):
    chance, made = random.Random(seed), []
    for prompt_length, reply_length, desirable in sizes:
        prompt = chance.choices(range(3, vocabulary), k=prompt_length)
        reply = chance.choices(range(3, vocabulary), k=reply_length)
        made.append({"input_ids": prompt + reply, "labels": [-100] * prompt_length + reply, "desirable": desirable})
    return made


def unpaired(pairs):
    """Two rows for each preference pair."""
    return [
        {key.removeprefix(f"{side}_"): value for key, value in pair.items() if key.startswith(side)}
        | {"desirable": side == "chosen"}
        for pair in pairs
        for side in ("chosen", "rejected")
    ]


def prompt_length(row):
    return next(at for at, label in enumerate(row["labels"]) if label != -100)


def with_mismatches(listed, max_length, back=1):
    """Give each row its `mismatch`: its prompt with the reply of the row that is `back` rows earlier."""
    made = []
    for number, row in enumerate(listed):
        donor = listed[number - back]
        own, other = prompt_length(row), prompt_length(donor)
        mismatch = {key: (row[key][:own] + donor[key][other:])[:max_length] for key in ("input_ids", "labels")}
        # A processor's inputs that have a value for each token, which is 0 outside the images.
        inputs = {name: value for name, value in row.get("image_inputs", {}).items() if name != "attention_mask"}
        for name in [name for name in inputs if name.endswith("token_type_ids")]:
            inputs[name] = torch.nn.functional.pad(inputs[name][:, :own], (0, len(mismatch["labels"]) - own))
        made.append(row | {"mismatch": mismatch | {"image_inputs": inputs}})
    return made


def log_prob(model, row):
    logits = reference.logits_of(model, row["input_ids"], row.get("image_inputs"))[:-1]
    labels = torch.tensor(row["labels"][1:])
    return logits.log_softmax(-1)[labels != -100].gather(1, labels[labels != -100, None]).double().sum()


def mean_metrics(model, frozen, listed, **settings):
    settings = DEFAULTS | settings
    beta = settings["beta"]
    with torch.no_grad():
        mismatched = [log_prob(model, row["mismatch"]) - log_prob(frozen, row["mismatch"]) for row in listed]
        baseline = torch.stack(mismatched).mean().clamp(min=0)
        references = [log_prob(frozen, row) for row in listed]
    losses, by_label = [], {}
    for row, of_reference in zip(listed, references, strict=True):
        found = log_prob(model, row)
        ratio = found - of_reference
        label = "desirable" if row["desirable"] else "undesirable"
        value = torch.sigmoid(beta * (ratio - baseline if row["desirable"] else baseline - ratio))
        losses.append(settings[f"{label}_weight"] * (1 - value))
        by_label.setdefault(f"{label}_reward", []).append(beta * ratio)
        by_label.setdefault(f"{label}_logp", []).append(found)
    means = {name: torch.stack(values).mean() for name, values in by_label.items()}
    return means | {"loss": torch.stack(losses).mean(), "kl_baseline": baseline}


def settings_of(case):
    given = dict(word.split("=", 1) for word in case.overrides.split())
    return {key: float(given[f"objective.{key}"]) for key in DEFAULTS if f"objective.{key}" in given}


def rows_of(outcome):
    """The case's rows with their mismatches. The two rows of a pair take the replies of the pair before."""
    case = outcome.case
    if case.pairs:
        return with_mismatches(unpaired(outcome.examples()), case.max_length, back=2)
    return with_mismatches(rows(*case.rated), case.max_length)


def assert_same_metrics(found, expected, prefix=""):
    """A reward is beta times a log-ratio, so the baseline is compared as the loss sees it, times the default beta."""
    assert {name for name in found if name.startswith((f"{prefix}desirable_", f"{prefix}undesirable_"))} == {
        prefix + name for name in ("desirable_share", *expected) if "desirable_" in name
    }
    for name, right in expected.items():
        scale = abs(float(right)) if name.endswith(("_logp", "grad_norm")) else 10 if name == "kl_baseline" else 1
        assert abs(found[prefix + name] - float(right)) <= 1e-5 * scale, (name, found, expected)


def assert_equals_one_process(outcome, frozen=None):
    """Returns the reference model, trained."""
    case, metrics, model = outcome.case, outcome.metrics, outcome.start().eval()
    frozen, before = (frozen or outcome.start()).eval(), reference.trainable(model)
    optimizer = torch.optim.SGD(model.parameters(), case.learning_rate)
    steps = reference.batches(rows_of(outcome), case.batch_size, case.packing and case.max_length)
    assert [line["step"] for line in metrics] == list(range(1, case.steps + 1))
    for found, listed in zip(metrics, itertools.islice(steps, case.steps), strict=True):
        means = mean_metrics(model, frozen, listed, **settings_of(case))
        means["loss"].backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        assert_same_metrics(found, {name: value.item() for name, value in means.items()} | {"grad_norm": norm.item()})
    after = reference.trainable(model)
    assert max((after[key] - before[key]).abs().max() for key in after) > 1e-3
    torch.testing.assert_close(reference.trainable(outcome.result()), after, atol=1e-5, rtol=0)
    assert outcome.json("audit.json")["ok"]
    return model
