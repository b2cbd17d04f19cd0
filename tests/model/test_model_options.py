"""Added tokens, trained embeddings, rotary scaling, dropout, routers and 4-bit checkpoints, on real ranks."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from tests.support import reference, tiny
from tests.support.cases import in_whole_matrix, sampled_cases, slow_cases
from tests.support.outcomes import LEARNING_RATE, Case

IDS = torch.arange(3, 30)[None]


def train_like(outcome, model):
    lines = reference.train(model, outcome.steps(), torch.optim.SGD(model.parameters(), LEARNING_RATE))
    assert [line["loss"] for line in outcome.metrics] == pytest.approx([line["loss"] for line in lines], abs=1e-5)
    return model


def assert_same_logits(found, expected):
    torch.testing.assert_close(found(IDS).logits, expected(IDS).logits, atol=1e-4, rtol=0)


@sampled_cases(
    *(
        Case(2, f"strategy={strategy} method.embeddings=true", architecture, "lora")
        for strategy in ("ddp", "pipeline", "fsdp", "zero3", *in_whole_matrix("ring", "ulysses"))
        for architecture in ("bigcode", "gemma2")
    ),
    Case(2, "strategy=zero3 method.embeddings=true", "qwen", "lora"),
)
def test_embeddings_train_beside_lora_and_survive_saving_and_merging(outcome, tmp_path):
    model = outcome.start()
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        module.requires_grad_(True)
    train_like(outcome, model)
    assert all(tensor.any() for tensor in load_file(outcome.run / "model" / "adapter_model.safetensors").values())
    assert_same_logits(outcome.result(), model)
    outcome.result().merge_and_unload().save_pretrained(tmp_path)
    assert_same_logits(reference.load(tmp_path), model)


def with_mean_rows(model, count):
    old = [module.weight.detach().clone() for module in (model.get_input_embeddings(), model.get_output_embeddings())]
    model.resize_token_embeddings(tiny.VOCABULARY + count, mean_resizing=False)
    for module, weight in zip((model.get_input_embeddings(), model.get_output_embeddings()), old, strict=True):
        module.weight.data[tiny.VOCABULARY :] = weight.mean(0)
    return model


ADDED = "model.special_tokens.pad_token=<pad> model.special_tokens.additional_special_tokens=['<a>','<b>']"


@slow_cases(*(Case(3, f"strategy={strategy} {ADDED}", "qwen", has_tokenizer=True) for strategy in ("fsdp", "pipeline")))
def test_added_tokens_grow_the_model_and_the_tokenizer(outcome):
    assert_same_logits(outcome.result(), train_like(outcome, with_mean_rows(outcome.start(), 3)))
    tokenizer = AutoTokenizer.from_pretrained(outcome.run / "model")
    assert tokenizer("<pad><b>", add_special_tokens=False)["input_ids"] == [101, 103]
    assert outcome.result().config.pad_token_id == tokenizer.pad_token_id == 101


@slow_cases(Case(2, "strategy=zero3 model.special_tokens.pad_token=<pad>", "qwen", "lora", has_tokenizer=True))
def test_a_pad_token_alone_trains_no_embedding_and_the_adapter_still_loads(outcome):
    model = PeftModel.from_pretrained(
        with_mean_rows(reference.load(outcome.model), 1), outcome.adapter, is_trainable=True
    )
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(outcome.run / "model"), train_like(outcome, model))
    assert outcome.json("plan.json")["trainable_parameters"] == sum(
        map(torch.numel, reference.trainable(model).values())
    )


def scaled(outcome, **scaling):
    config = AutoConfig.from_pretrained(outcome.model)
    config.rope_parameters |= scaling
    return config


@slow_cases(Case(2, "strategy=ring model.rope_scaling={type:yarn,factor:4}", "short-rope", "lora"))
def test_rope_scaling_is_applied_and_saved_beside_the_adapter(outcome):
    config = scaled(outcome, rope_type="yarn", factor=4.0, original_max_position_embeddings=16)
    config.max_position_embeddings = 64
    model = train_like(outcome, reference.load(outcome.model, outcome.adapter, config=config))
    saved = AutoConfig.from_pretrained(outcome.run / "model" / "base_config")
    assert_same_logits(reference.load(outcome.model, outcome.run / "model", config=saved), model)


@slow_cases(
    *(
        Case(2, f"strategy={strategy} model.rope_scaling={{rope_type:dynamic,factor:3}}", "short-rope")
        for strategy in ("ring", "ulysses", "pipeline")
    )
)
def test_dynamic_scaling_follows_the_whole_row_and_no_other(outcome):
    model = reference.load(outcome.model, config=scaled(outcome, rope_type="dynamic", factor=3.0))
    rotary = model.model.rotary_emb
    # A new module for each row, since transformers' own remembers the longest row that it has seen.
    model.register_forward_pre_hook(lambda *_: setattr(model.model, "rotary_emb", type(rotary)(model.config)))
    train_like(outcome, model)


@slow_cases(Case(2, "strategy=ring", "short-rope", steps=1))
def test_rows_past_the_trained_length_get_a_warning_that_names_the_option(outcome):
    (note,) = outcome.json("plan.json")["notes"]
    assert "past the 16 " in note
    assert "model.rope_scaling={rope_type:yarn,factor:3}" in note


def with_dropout(strategy, recompute):
    return Case(2, f"strategy={strategy} model.dropout=0.2 train.recompute={recompute}", packing=True)


@slow_cases(
    *(with_dropout(strategy, "full") for strategy in ("ring", "ulysses")),
    with_dropout("ring", "none"),
    with_dropout("ulysses", "none"),
)
def test_attention_dropout_trains_and_is_replayed_exactly_when_recomputing(outcome, launches):
    """Llama has no other dropout."""
    kept = launches.outcome(with_dropout(outcome.json("plan.json")["strategy"], "none"))
    torch.testing.assert_close(
        reference.trainable(outcome.result()), reference.trainable(kept.result()), atol=1e-6, rtol=0
    )
    without = reference.mean_loss(outcome.start(), outcome.steps()[0]).item()
    assert 1e-4 < abs(outcome.metrics[0]["loss"] - without) < 0.1


@sampled_cases(
    *(
        Case(2, f"strategy={s} train.router_loss=0.5", "mixtral", packing=True)
        for s in ("ddp", "pipeline", "zero3", "ulysses")
    ),
    Case(3, "strategy=ring train.router_loss=0.5 train.recompute=full", "qwen-moe"),
    Case(2, "strategy=fsdp train.router_loss=0.5", "dbrx", "qlora"),
    *(
        Case(2, f"strategy=fsdp strategy.expert_parallel=2 train.router_loss=0.5 train.micro_batch_size={n}", "mixtral")
        for n in (1, 2)
    ),
)
def test_the_routers_loss_is_that_of_the_whole_step(outcome):
    model = outcome.start()
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for line, documents in zip(outcome.metrics, outcome.steps(), strict=True):
        outputs = [model(torch.tensor([one["input_ids"]]), output_router_logits=True) for one in documents]
        logits = tuple(torch.cat(layer) for layer in zip(*(output.router_logits for output in outputs), strict=True))
        balance, loss = load_balancing_loss_func(logits, 4, 2), reference.mean_loss(model, documents)
        assert (line["loss"], line["router_loss"]) == pytest.approx((loss.item(), balance.item()), abs=1e-5)
        (loss + 0.5 * balance).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(reference.trainable(outcome.result()), reference.trainable(model), atol=1e-5, rtol=0)


@slow_cases(
    *(
        Case(2, f"strategy={s}", "rigged-router", sizes=(9, 9), batch_size=2, probe="experts_used")
        for s in ("ddp", "fsdp", "zero3")
    )
)
def test_ranks_whose_tokens_take_different_experts(outcome):
    outcome.assert_equals_one_process()
    assert sorted(outcome.probed) == [[0], [1]]


@slow_cases(*(Case(2, f"strategy={s}", name, "qlora") for s, name in [("fsdp", "stored-nf4"), ("zero3", "stored-fp4")]))
def test_a_checkpoint_already_in_4_bits_is_used_as_it_is(outcome):
    model = train_like(outcome, reference.load(outcome.model, outcome.adapter))
    if "nf4" in outcome.case.architecture:  # The other has no double quantization, so its scales are larger.
        outcome.assert_holds_its_share(model)


@slow_cases(
    *(
        Case(2, f"strategy={s} model.adapter=null", name, "qlora", steps=1)
        for s, name in [("fsdp", "qwen-moe"), ("ddp", "dbrx")]
    )
)
def test_new_adapters_on_a_mixture_spare_routers_and_experts_and_load_with_peft(outcome):
    assert len(outcome.metrics) == 1
    saved = load_file(outcome.run / "model" / "adapter_model.safetensors")
    assert not [key for key in saved if ".experts." in key or "router" in key or "gate." in key]
    assert any("shared_expert." in key for key in saved) == (outcome.case.architecture == "qwen-moe")
    assert {name.replace(".default", "") for name in reference.trainable(outcome.result())} == saved.keys()


@slow_cases(Case(2, "strategy=fsdp", "mixtral", steps=1))
def test_a_mixture_is_saved_under_its_published_keys(outcome):
    assert len(outcome.metrics) == 1
    keys = [load_file(folder / "model.safetensors").keys() for folder in (outcome.model, outcome.run / "model")]
    assert keys[0] == keys[1]
    assert any("experts.3.w1" in key for key in keys[0])


@sampled_cases(
    *(
        Case(2, f"strategy={strategy} train.precision={precision}", "qwen", method, probe=probe)
        for strategy in ("pipeline", "zero3")
        for precision, method, probe in [
            ("bf16", "full", ""),
            ("bf16", "qlora", ""),
            ("fp16", "lora", "overflow_on_one_rank"),
        ]
    ),
    Case(2, "strategy=ulysses train.precision=bf16", "mixtral", "qlora"),
)
def test_16_bit_training_follows_fp32(outcome):
    skipped = [line.get("skipped", False) for line in outcome.metrics]
    assert sum(skipped) == bool(outcome.case.probe)
    outcome.assert_follows_fp32()
    model, steps = outcome.start(), [step for step, skip in zip(outcome.steps(), skipped, strict=True) if not skip]
    expected = reference.train(model, steps, torch.optim.SGD(model.parameters(), LEARNING_RATE))
    for found, right in zip((line for line in outcome.metrics if "skipped" not in line), expected, strict=True):
        assert found["grad_norm"] == pytest.approx(right["grad_norm"], rel=2**-3)
    if outcome.adapter and "pipeline" in outcome.case.overrides:  # Frozen weights are in 16 bits or 4, never in fp32.
        whole = sum(parameter.nbytes for parameter in model.parameters())
        assert sum(rank["weights_bytes"] for rank in outcome.json("audit.json")["ranks"]) < whole


@slow_cases(
    Case(
        2,
        "strategy=zero3 optimizer.name=adamw optimizer.lr=0.003 optimizer.eps=1e-3",
        eval_sizes=(9, 20, 4),
        batch_size=6,
    ),
    Case(
        3, "strategy=pipeline optimizer.name=adamw optimizer.lr=0.003 optimizer.eps=1e-3", eval_sizes=(9,), batch_size=6
    ),
)
def test_adamw_with_evaluation_between_steps(outcome):
    model = outcome.assert_equals_one_process(
        lambda model: torch.optim.AdamW(model.parameters(), 0.003, eps=1e-3, weight_decay=0)
    )
    held_out = tiny.documents(*outcome.case.eval_sizes, seed=1)
    assert ["eval_loss" in line for line in outcome.metrics] == [False, True, True]
    assert outcome.metrics[-1]["eval_loss"] == pytest.approx(reference.mean_loss(model, held_out).item(), abs=1e-5)
