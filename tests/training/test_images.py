"""Training on images equals the stock class, fed by its own processor a document at a time."""

import itertools

import pytest
import torch
from safetensors.torch import load_file

import launcher
from tests.support import images, pairs, reference
from tests.support.cases import sampled_cases, slow_cases
from tests.support.outcomes import Case

STRATEGIES = ("ddp", "fsdp", "zero3", "pipeline", "ring", "ulysses")
PROMISED = ("qwen3_vl", "qwen3_5", "gemma3", "gemma4", "mistral3", "smolvlm")
_TRAINED = [("full", "all"), ("lora", "frozen"), ("lora", "all"), ("full", "projector"), ("qlora", "projector")]
_CORE = {("qwen3_vl", "pipeline"), ("gemma3", "ring"), ("smolvlm", "fsdp")}
_ADAMW = "optimizer.name=adamw optimizer.lr=0.01 optimizer.eps=1e-3"


def _adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0)


def image_case(family, strategy, method="full", vision="all", more="", ranks=2, **options):
    overrides = f"strategy={strategy} method.vision={vision} {more}".strip()
    return Case(ranks, overrides, family, method, **{"packing": True, "images": True} | options)


@sampled_cases(
    *(
        image_case(family, strategy, *trained, core=(family, strategy) in _CORE and trained == _TRAINED[0])
        for family, strategy, trained in itertools.product(PROMISED, STRATEGIES, _TRAINED)
    ),
)
def test_every_strategy_trains_as_the_stock_class_does(outcome):
    outcome.assert_equals_one_process()
    for rank in outcome.json("audit.json")["ranks"]:
        assert rank["weights_bytes"] == pytest.approx(rank["planned_weights_bytes"], rel=0.02)


@slow_cases(
    image_case("qwen3_vl_moe", "fsdp", "lora", more="strategy.expert_parallel=2"),
    image_case("gemma4-small", "pipeline"),
    image_case("qwen2_5_vl", "ring", "lora"),
    image_case("llava", "ddp", packing=False),
    image_case("gemma3", "ring", ranks=3),
    image_case("qwen3_vl", "ring", more="train.recompute=full train.pair_layers=true train.keep_attention=true"),
    image_case("gemma4", "ulysses", "lora", more="train.recompute=full train.tile=true strategy.offload=all"),
)
def test_other_families_and_layouts(outcome):
    outcome.assert_equals_one_process()


@slow_cases(
    image_case("qwen3_vl", "fsdp", more="train.precision=bf16"),
    image_case("gemma3", "zero3", "lora", more="train.precision=fp16"),
    image_case("smolvlm", "ring", more="train.precision=bf16-pure"),
)
def test_in_16_bits(outcome):
    outcome.assert_follows_fp32()


@slow_cases(
    image_case("qwen3_vl", "fsdp", "lora", more="model.adapter=null"),
    image_case("gemma3", "pipeline", "lora", "projector", more="model.adapter=null"),
)
def test_a_new_adapter_covers_what_trains_and_merges_into_the_published_class(outcome, tmp_path):
    assert outcome.metrics
    adapted = outcome.result().eval()
    merged = reference.load(launcher.export(outcome.run, tmp_path / "merged", merge=True)).eval()
    documents = outcome.examples()
    torch.testing.assert_close(*(reference.mean_loss(model, documents) for model in (merged, adapted)))
    before = reference.load(outcome.model).state_dict()
    changed = {name for name, value in merged.state_dict().items() if not torch.equal(value, before[name])}
    in_projector = {name for name in before if images.PROJECTOR.search(name)}
    in_encoder = {name for name in changed - in_projector if not images.LANGUAGE_MODEL.search(name)}
    assert in_projector and in_projector <= changed
    assert bool(in_encoder) == (outcome.case.vision == "all")


@slow_cases(
    *(
        image_case(
            family, strategy, method, more=f"objective={objective}", pairs=pairs.MIXED, learning_rate=0.02, steps=2
        )
        for family, strategy, method, objective in [
            ("gemma3", "ring", "lora", "dpo"),
            ("qwen3_vl", "pipeline", "full", "dpo"),
            ("qwen3_5", "ulysses", "full", "simpo"),
        ]
    )
)
def test_preference_pairs_with_images(outcome):
    pairs.assert_equals_one_process(outcome)


@slow_cases(
    image_case(
        "smolvlm", "fsdp", "lora", more="optimizer.name=adamw8bit optimizer.lr=0.01", steps=6, probe="broken_once"
    )
)
def test_a_stopped_run_resumes_bit_for_bit(outcome):
    assert outcome.probed == [[(4, "SIGTERM", 75)]] * 2
    resumed, unbroken = (
        load_file(run / "model/adapter_model.safetensors") for run in (outcome.run, outcome.run.with_name("unbroken"))
    )
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)


@slow_cases(image_case("qwen3_vl", "pipeline", more=f"{_ADAMW} train.clip=0.3", steps=4, probe="lengthened_on_zero3"))
def test_the_tower_is_clipped_with_the_model_and_its_optimizer_state_moves_to_another_layout(outcome):
    """The second step has no image, so AdamW must leave the tower alone in it."""
    assert min(line["grad_norm"] for line in outcome.metrics) > 0.3
    outcome.assert_equals_one_process(_adamw, clip=0.3)


@slow_cases(
    image_case(
        "gemma4-small", "zero3", "lora", "projector", more="train.micro_batch_size=1", probe="collectives_in_steps"
    ),
    image_case("qwen3_vl", "fsdp", more="train.recompute=full train.pair_layers=true", probe="collectives_in_steps"),
)
def test_ranks_with_and_without_images_issue_the_same_collectives(outcome):
    outcome.assert_equals_one_process()
    assert len(outcome.probed[0]) > 10
    assert outcome.probed[0] == outcome.probed[1]
