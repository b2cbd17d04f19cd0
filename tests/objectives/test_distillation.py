"""Distillation equals plain transformers in one process, whichever layouts run the teacher and the student."""

import itertools

import pytest
import torch
from torch import nn

import launcher
from launcher.model.forward.logits import LogitRule
from launcher.objectives.divergence import Divergence, summed_divergence
from launcher.objectives.head import Head
from launcher.reporting.report import render_report
from launcher.reporting.run_files import RunFiles
from launcher.reporting.scores import describe_scores
from tests.support import reference, teaching, tiny
from tests.support.cases import WHOLE_MATRIX, sampled_cases, slow_cases
from tests.support.outcomes import Case

STRATEGIES = ("ddp", "pipeline", "fsdp", "zero3", "ring", "ulysses")
# Tied, windowed and hybrid.
MODELS = ("llama", "mistral", "granite4")
METHODS = ("full", "lora", "qlora")
# They soft-cap their logits, have a bias, and scale their logits.
TEACHERS = ("gemma2-wider", "phi-wider", "cohere-wider")
TEACHER_STRATEGIES = ("ring", "fsdp", "ulysses", "pipeline", "ddp")
PLAIN, CAPPED = LogitRule(), LogitRule(0.7, 3.0)
LOSSES = (
    "",
    "objective.divergence=reverse",
    "objective.temperature=2 objective.sft_weight=0.5",
    "objective.divergence=reverse objective.temperature=0.7 objective.sft_weight=0.25",
)


@pytest.mark.parametrize("is_reverse", [False, True])
@pytest.mark.parametrize(("temperature", "sft_weight"), [(1, 0), (1, 0.3), (2.5, 0.3)])
@pytest.mark.parametrize(("rule", "teacher_rule"), [(PLAIN, CAPPED), (CAPPED, PLAIN)])
def test_the_chunked_loss_equals_autograds(is_reverse, temperature, sft_weight, rule, teacher_rule):
    torch.manual_seed(0)
    head, teacher_head = nn.Linear(12, 40), nn.Linear(20, 37).requires_grad_(False)
    hidden, teacher_hidden = (4 * torch.randn(23, 12)).requires_grad_(), 4 * torch.randn(23, 20)
    targets = torch.randint(37, (23,))
    taught = Head(teacher_head.weight, teacher_head.bias, teacher_rule)
    divergence = Divergence(is_reverse, temperature, sft_weight)
    total, losses, kl = summed_divergence(hidden, head, rule, teacher_hidden, taught, targets, divergence, rows=10)

    def logits(outputs, rule):
        return rule.cap * (rule.scale * outputs / rule.cap).tanh() if rule.cap else rule.scale * outputs

    both = logits(head(hidden)[:, :37], rule), logits(teacher_head(teacher_hidden), teacher_rule)
    expected = teaching.target_losses(*both, targets, ["forward", "reverse"][is_reverse], temperature, sft_weight)
    torch.testing.assert_close((losses, kl), expected)
    leaves = hidden, head.weight, head.bias
    gradients = torch.autograd.grad(0.5 * total, leaves)
    torch.testing.assert_close(gradients, torch.autograd.grad(0.5 * expected[0].sum(), leaves))


def matrix():
    """Each model under each strategy. The teachers, their layouts, the methods and the losses take turns."""
    for number, ((row, model), (column, strategy)) in enumerate(
        itertools.product(enumerate(MODELS), enumerate(STRATEGIES))
    ):
        if WHOLE_MATRIX or row == column % 3:
            overrides = f"strategy={strategy} objective.teacher_strategy={TEACHER_STRATEGIES[number % 5]}"
            yield Case(
                2,
                f"{overrides} {LOSSES[(row + column // 2) % 4]}".strip(),
                model,
                METHODS[(row + column // 3) % 3],
                packing=bool(number % 2),
                teacher=TEACHERS[(row + column) % 3],
                core=(model, strategy) == ("mistral", "ring"),
            )


def with_images():
    families = ("qwen3_vl", "gemma3", "qwen3_5")
    for number, strategy in enumerate(STRATEGIES if WHOLE_MATRIX else STRATEGIES[:1]):
        overrides = f"strategy={strategy} objective.teacher_strategy={TEACHER_STRATEGIES[number % 5]}"
        vision = " method.vision=all" if number % 2 else ""
        yield Case(2, overrides + vision, families[number % 3], METHODS[number // 3], images=True, teacher="sibling")


def other_teachers():
    yield Case(2, "strategy=ddp objective.teacher_strategy=fsdp", teacher="adapter")
    if WHOLE_MATRIX:
        yield Case(2, "strategy=ring objective.teacher_strategy=fsdp", "gemma2", teacher="stored-nf4")
        yield Case(2, "strategy=fsdp objective.teacher_strategy=fsdp", "phi", teacher="qwen3-fp8")
        yield Case(2, "strategy=ring", packing=True, teacher="bloom")
        yield Case(2, "strategy=fsdp objective.teacher_strategy=ring", "bloom", packing=True, teacher="granite4")
        yield Case(2, "strategy=ddp objective.teacher_strategy=fsdp", "opt", teacher="mixtral")
        yield Case(2, "strategy=fsdp train.router_loss=0 train.recompute=full train.tile=true", teacher="opt")
        yield Case(3, "strategy=ring objective.teacher_strategy=pipeline", teacher="llama-wider")


@slow_cases(*matrix(), *with_images(), *other_teachers())
def test_distillation_equals_one_process(outcome):
    outcome.assert_equals_one_process()
    assert outcome.json("audit.json")["ok"]
    asked = dict(word.split("=") for word in outcome.case.overrides.split()).get("objective.teacher_strategy")
    assert asked in (None, outcome.json("plan.json")["teacher"]["plan"]["strategy"])


@sampled_cases(Case(2, "strategy=fsdp objective.teacher_strategy=fsdp train.precision=bf16", teacher="qwen-wider"))
def test_a_teacher_in_bf16_is_held_and_stored_in_bf16(outcome):
    outcome.assert_follows_fp32()
    teacher = outcome.json("plan.json")["teacher"]
    assert teacher["plan"]["devices"][0]["weights_bytes"] == pytest.approx(teacher["plan"]["parameters"], rel=0.01)
    stored = sum(file.stat().st_size for file in outcome.run.parent.glob("teacher-states/*/*.states"))
    assert stored == teacher["store_bytes"] == 2 * 72 * reference.count_targets(outcome.examples())


HELD_OUT = (19, 7, 33, 12, 4)


@slow_cases(Case(2, f"strategy=pipeline {LOSSES[2]}", eval_sizes=HELD_OUT, teacher="gemma2-wider", probe="evaluated"))
def test_the_held_out_kl_is_logged_and_evaluated(outcome):
    model = outcome.assert_equals_one_process()
    arguments = tiny.documents(*HELD_OUT, seed=1), teaching.load_teacher(outcome.teacher)
    after, before = (
        {name: mean.item() for name, mean in teaching.means(one, *arguments, temperature=2, sft_weight=0.5).items()}
        for one in (model, outcome.start())
    )
    scores = outcome.probed[0]
    for name in ("loss", "kl"):
        found = [outcome.metrics[-1][f"eval_{name}"], scores[name], scores[f"base_{name}"]]
        assert found == pytest.approx([after[name], after[name], before[name]], abs=1e-5)
    first = teaching.means(outcome.start(), outcome.steps()[0], arguments[1], temperature=2)
    assert outcome.metrics[0]["kl"] == pytest.approx(first["kl"].item(), abs=1e-5)
    assert "KL from the teacher" in describe_scores(scores)
    assert "KL from the teacher" in render_report([RunFiles.read(outcome.run)])


@slow_cases(
    Case(
        2,
        "strategy=ring objective.teacher_strategy=ring",
        sizes=tuple(range(5, 45)),
        batch_size=10,
        steps=5,
        teacher="gemma2-wider",
        probe="taught_in_parts",
    )
)
def test_a_run_that_is_broken_off_equals_the_unbroken_one_and_computes_each_state_once(outcome, tmp_path):
    outcome.assert_equals_one_process()
    weights = [(outcome.run.with_name(name) / "model/model.safetensors").read_bytes() for name in ("run", "unbroken")]
    assert weights[0] == weights[1]
    documents = outcome.examples()
    batches = [reference.count_targets(documents[start : start + 16]) for start in (0, 16, 32)]
    for seen in outcome.probed:
        assert seen["targets"] == [sum(batches), *batches, 0, 0]
        assert seen["alive"] == [False] * 4
    indices = outcome.run.parent.glob("teacher-states/*/*.index")
    stored = sum(file.stat().st_size for index in indices for file in index.parent.glob(f"{index.stem}.*.states"))
    assert stored == 4 * 72 * sum(batches)
    assert outcome.json("plan.json")["teacher"]["plan"] is None

    outcome.teacher.rename(outcome.teacher.with_name("gone"))
    try:
        card = (launcher.export(outcome.run, tmp_path / "export") / "README.md").read_text()
    finally:
        outcome.teacher.with_name("gone").rename(outcome.teacher)
    assert "distilled from a local teacher" in card
    assert str(outcome.teacher.parent) not in card
