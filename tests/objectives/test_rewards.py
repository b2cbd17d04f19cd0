"""Given its rollouts, GRPO equals plain transformers in one process, on every layout."""

import itertools

import pytest
import torch

from tests.support import reference, rollouts, tiny
from tests.support.cases import WHOLE_MATRIX, in_whole_matrix, slow_cases
from tests.support.outcomes import Case

STRATEGIES = ("ddp", "pipeline", "fsdp", "zero3", "ring", "ulysses")
# Tied, windowed and hybrid.
MODELS = ("qwen", "mistral", "granite4")
IMAGE_MODELS = ("qwen3_vl", "gemma3", "qwen3_5")
METHODS = ("full", "lora", "qlora")


def sampled(ranks, overrides, architecture="llama", method="full", **options):
    options = {"prompts": rollouts.MIXED, "batch_size": 4, "steps": 2, "learning_rate": 0.1} | options
    return Case(ranks, overrides, architecture, method, **options)


def matrix():
    """Each strategy with each model. The models take turns, except with WHOLE_MATRIX."""
    for (column, strategy), (place, model) in itertools.product(enumerate(STRATEGIES), enumerate(MODELS)):
        if WHOLE_MATRIX or place == column % 3:
            # A micro-batch of one reply's room splits the longer groups.
            size = ("auto", 1)[(column // 3 + place) % 2]
            overrides = (
                f"strategy={strategy} train.micro_batch_size={size} objective.temperature={(1, 0.7, 1.3)[place]}"
            )
            yield sampled(2, overrides, model, METHODS[(column // 2 + place) % 3], core=strategy == "ring")


@slow_cases(*matrix())
def test_grpo_equals_one_process(outcome):
    rollouts.assert_equals_one_process(outcome)


def with_images():
    for column, strategy in enumerate(STRATEGIES):
        if WHOLE_MATRIX or strategy == "ring":
            overrides = f"strategy={strategy} method.vision={('all', 'frozen')[column % 2]}"
            method = METHODS[column // 2 % 2]
            yield sampled(2, overrides, IMAGE_MODELS[column % 3], method, images=True, prompts=(9, 3, 12, 5, 7, 4))


@slow_cases(*with_images())
def test_grpo_with_images_equals_one_process(outcome):
    rollouts.assert_equals_one_process(outcome)


@slow_cases(
    sampled(2, "strategy=ddp objective.temperature=0.5 objective.group_size=7", "gemma2", batch_size=1, steps=3),
    *in_whole_matrix(
        sampled(2, "strategy=fsdp", "bloom"),
        sampled(2, "strategy=ring train.recompute=full train.tile=true train.keep_attention=true", "gpt-oss", "lora"),
        sampled(2, "strategy=fsdp strategy.expert_parallel=2", "mixtral", batch_size=1, steps=3),
        sampled(3, "strategy=ring objective.group_size=5", "mistral"),
        sampled(4, "strategy=ring strategy.context_parallel=2"),
    ),
)
def test_other_models_and_layouts(outcome):
    rollouts.assert_equals_one_process(outcome)


ADAM = "optimizer.name=adamw optimizer.eps=1e-3 optimizer.weight_decay=0"


@slow_cases(
    *(
        sampled(2, f"strategy={strategy} {ADAM}", batch_size=1, learning_rate=0.002)
        for strategy in ("zero3", *in_whole_matrix("ddp", "fsdp", "pipeline", "ring"))
    )
)
def test_a_step_with_no_signal_computes_nothing_and_still_steps_the_optimizer(outcome):
    rollouts.assert_equals_one_process(outcome, lambda model: torch.optim.Adam(model.parameters(), 0.002, eps=1e-3))
    line = outcome.metrics[1]
    assert (line["tokens"], line["grad_norm"], line["no_signal_share"], "entropy" in line) == (0, 0, 1, False)


@slow_cases(
    *(sampled(2, "strategy=ring", model, steps=1, batch_size=7) for model in ("llama", *in_whole_matrix("lfm2")))
)
def test_a_prompt_is_computed_once_where_the_model_allows(outcome):
    lines = [line for line in rollouts.read_replies(outcome.run, 1) if line["group"] != 1]
    tokens = sum(len(line["prompt_ids"]) + len(line["reply_ids"]) for line in lines)
    if outcome.case.architecture == "llama":
        tokens -= sum(len(line["prompt_ids"]) - 1 for number, line in enumerate(lines) if number % rollouts.GROUP_SIZE)
    assert outcome.metrics[0]["tokens"] == sum(rank["tokens"] for rank in outcome.json("audit.json")["ranks"]) == tokens
    assert outcome.metrics[0]["no_signal_share"] == 1 / 7


@slow_cases(sampled(2, "strategy=fsdp objective.temperature=0.7", method="lora", batch_size=7))
def test_on_fixed_replies_grpo_equals_trls_trainer(outcome, tmp_path):
    trl = pytest.importorskip("trl")
    from tests.support.trl_pairs import reward_trainer

    def lines():
        return rollouts.read_replies(outcome.run, trainer.state.global_step + 1)

    def replay(prompts, trainer):
        ids = {"prompt_ids": [line["prompt_ids"] for line in lines()]}
        return ids | {"completion_ids": [line["reply_ids"] for line in lines()], "logprobs": None}

    def recorded(**_):
        return [line["reward"] for line in lines()]

    case = outcome.case
    config = trl.GRPOConfig(
        tmp_path,
        per_device_train_batch_size=rollouts.GROUP_SIZE,
        gradient_accumulation_steps=case.batch_size,
        num_generations=rollouts.GROUP_SIZE,
        temperature=0.7,
        max_steps=case.steps,
        learning_rate=case.learning_rate,
        **{"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 1e9, "logging_steps": 1},
        **{"use_cpu": True, "bf16": False, "report_to": "none", "save_strategy": "no", "disable_tqdm": True},
    )
    model, prompts = outcome.start(), [row["prompt_ids"] for row in tiny.read_jsonl(outcome.run.parent / "data.jsonl")]
    with pytest.warns(UserWarning, match="experimental"):
        trainer = reward_trainer(model, config, prompts, recorded, tiny.VOCABULARY, rollout_func=replay)
    trainer.train()
    for found, theirs in zip(outcome.metrics, trainer.state.log_history, strict=False):
        assert found["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-5)
        assert found["no_signal_share"] == pytest.approx(theirs["frac_reward_zero_std"])
    torch.testing.assert_close(reference.trainable(outcome.result()), reference.trainable(model), atol=1e-5, rtol=0)
