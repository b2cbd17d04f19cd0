"""What probing finds in families that are unusual in some way, and that they then train as in one process."""

import torch
from peft import PeftModel
from safetensors.torch import load_file

import launcher
from launcher import load_recipe
from launcher.model.source import ModelSource
from launcher.model.spec import ModelSpec
from launcher.reporting.plan import describe_plan
from tests.support import reference, tiny
from tests.support.cases import slow_cases
from tests.support.in_process import model_and_batch
from tests.support.outcomes import Case
from tests.support.planning import answer, assert_sound


def traits_of(folder):
    return ModelSpec.of(load_recipe(None, [f"model.name={folder}"]), ModelSource.open(str(folder), None, False)).traits


@slow_cases(
    Case(2, "strategy=ring", "falcon", "lora", packing=True),
    Case(2, "strategy=ulysses", "afmoe", packing=True),
    # By a third step, plain transformers in fp32 is 7e-5 from itself in fp64 on this one.
    Case(2, "strategy=ring train.recompute=full", "gemma4-small", packing=True, steps=2),
    Case(2, "strategy=pipeline train.recompute=full", "gemma4-small", "lora", packing=True, steps=2),
    Case(3, "strategy=pipeline", "gemma4-small", steps=2),
)
def test_they_take_our_attention_and_equal_one_process(outcome):
    outcome.assert_equals_one_process()
    assert outcome.json("plan.json")["attention"] != "stock"


def test_layers_that_share_keys_stay_in_one_stage(tmp_path):
    tiny.tiny_config("gemma4-small").save_pretrained(tmp_path)
    job = [f"model.name={tmp_path}", "strategy=pipeline", "data.max_length=32"]
    assert assert_sound(answer(None, job, cpu_ranks=2)).stage_boundaries == (0, 2, 6)
    assert "layers from 2 on pass each other more" in answer(None, [*job, "strategy.stages=4"], cpu_ranks=4).message
    placed = ",".join(f"model.layers.{layer}:{int(layer > 2)}" for layer in range(6))
    written = f"strategy.device_map={{model:0,{placed},model.norm:1}}"
    assert "Put them on one device" in answer(None, [*job, written], cpu_ranks=2).message


@slow_cases(
    Case(
        2,
        "strategy=fsdp model.adapter=null model.special_tokens.additional_special_tokens=[TOOL]",
        "gemma4-small",
        "lora",
        steps=1,
        has_tokenizer=True,
    )
)
def test_added_tokens_grow_the_embeddings_of_each_layer_too(outcome, tmp_path):
    assert outcome.metrics
    merged = reference.load(launcher.export(outcome.run, tmp_path / "merged", merge=True))
    base = reference.load(outcome.model)
    base.resize_token_embeddings(tiny.VOCABULARY + 1)
    adapted, ids = PeftModel.from_pretrained(base, outcome.run / "model"), torch.tensor([[5, tiny.VOCABULARY, 9]])
    torch.testing.assert_close(adapted(input_ids=ids).logits, merged(input_ids=ids).logits)


@slow_cases(Case(2, "strategy=ddp model.adapter=null", "deepseek_v32", "qlora", steps=2))
def test_an_indexer_that_gets_no_gradient_is_neither_adapted_nor_quantized(outcome):
    assert len(outcome.metrics) == 2
    assert not any("indexer" in key for key in load_file(outcome.run / "model" / "adapter_model.safetensors"))
    flow = traits_of(outcome.model).flow
    assert {name.partition("indexer.")[2] for name in flow.cast_to_weight} == {"weights_proj"}


@slow_cases(Case(2, "strategy=ddp", "deepseek_v32", steps=2), Case(2, "strategy=ddp", "zamba", packing=True, steps=2))
def test_copies_train_though_some_weights_are_idle_or_shared(outcome):
    outcome.assert_equals_one_process()


def test_layers_that_share_weights_are_not_sharded_by_layer(tmp_path):
    tiny.tiny_config("zamba").save_pretrained(tmp_path)
    refusal = answer(None, [f"model.name={tmp_path}", "strategy=fsdp", "data.max_length=32"], cpu_ranks=2)
    assert (refusal.code, "layers share weights" in refusal.message) == ("unsupported", True)


@slow_cases(Case(2, "strategy=fsdp model.adapter=null", "laguna", "lora", steps=1))
def test_an_adapter_loads_where_peft_would_rename_its_right_keys(outcome):
    assert outcome.metrics
    adapted, documents = outcome.result(), tiny.documents(20, 9)
    learnt = {name: value for name, value in reference.trainable(adapted).items() if "lora_B" in name}
    assert any("shared_experts" in name for name in learnt)
    assert all(value.any() for value in learnt.values())
    again, batch = model_and_batch(outcome.model, documents, f"model.adapter={outcome.run / 'model'}")
    torch.testing.assert_close(
        again(batch) / reference.count_targets(documents), reference.mean_loss(adapted, documents)
    )


def test_the_faintest_leak_between_documents_is_found(tmp_path, monkeypatch):
    from transformers.models.llama.modeling_llama import LlamaMLP

    tiny.tiny_config("llama").save_pretrained(tmp_path)
    forward = LlamaMLP.forward

    def leaking(mlp, hidden):
        return forward(mlp, hidden) + 1e-7 * hidden.cumsum(1)

    monkeypatch.setattr(LlamaMLP, "forward", leaking)
    assert "its tokens meet" in traits_of(tmp_path).cannot_pack


def test_a_few_wide_layers_slow_only_themselves(tmp_path):
    shape = {"hidden_size": 2560, "num_attention_heads": 8, "head_dim": 256, "sliding_window": 512}
    shape |= {"num_hidden_layers": 12, "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 2}
    tiny.tiny_config("gemma4-small", **shape, global_head_dim=512, num_kv_shared_layers=0).save_pretrained(tmp_path)
    job = [f"model.name={tmp_path}", "data.max_length=8192"]
    plan = assert_sound(answer(None, job, gpus="1xH100"))
    assert {one.name: one.layers for one in plan.kernels if one.operation == "attention"} == {
        "cudnn": (0, 1, 2, 3, 4, 6, 7, 8, 9, 10),
        "torch-efficient": (5, 11),
    }
    assert "cudnn attention, torch-efficient attention in 2 layers" in describe_plan(plan)
    assert "cannot take heads 512 wide" in answer(None, [*job, "model.attention=cudnn"], gpus="1xH100").message


@slow_cases(Case(2, "strategy=ring train.recompute=full", "gemma4", packing=True, probe="narrow_cpu_kernel"))
def test_layers_on_two_kernels_train_as_in_one_process(outcome):
    outcome.assert_equals_one_process()
    assert [(one["name"], one["layers"]) for one in outcome.json("plan.json")["kernels"]] == [
        ("torch-cpu", [0, 1]),
        ("tiled", [2]),
    ]
    assert outcome.probed == [{("CpuKernel", 8), ("TiledKernel", 16)}] * 2
