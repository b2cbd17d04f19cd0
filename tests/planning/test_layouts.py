"""Device maps, DeepSpeed files, and the layouts that are refused."""

import json

import pytest
import torch

import launcher
from launcher import BadInput, Refusal
from launcher.model.builder import build_model
from launcher.model.source import ModelSource
from launcher.model.spec import ModelSpec
from launcher.planning.pipeline_stages import balance
from tests.support import tiny
from tests.support.in_process import prepare

WHOLE = {"model.embed_tokens": 0, "model.layers.0": 0, "model.layers.1": 0, "model.layers.2": 1, "model.norm": 1}


@pytest.fixture
def plan(chat_model):
    return lambda *overrides, ranks=2: launcher.plan(None, [f"model.name={chat_model}", *overrides], cpu_ranks=ranks)


def mapped(changes):
    entries = {name: device for name, device in (WHOLE | changes).items() if device is not None}
    return "strategy=pipeline", f"strategy.device_map={json.dumps(entries)}"


def test_a_map_is_read_inline_or_from_a_file_and_its_plan_can_be_given_back(plan, tmp_path):
    (tmp_path / "map.json").write_text(json.dumps(WHOLE | {"lm_head": 0, "model.rotary_emb": 1}, indent="\t"))
    from_file = plan("strategy=pipeline", f"strategy.device_map={tmp_path / 'map.json'}")
    assert (
        from_file.stage_boundaries
        == plan(*mapped({})).stage_boundaries
        == plan(*mapped(from_file.device_map)).stage_boundaries
        == (0, 2, 3)
    )


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model.layers.1": 1, "model.layers.2": 0}, '"model.layers.2": 0 is out of order'),
        ({"model.embed_tokens": 1}, '"model.embed_tokens": 1 is out of order'),
        ({"model.norm": 0}, '"model.norm": 0 is out of order'),
        ({"model.layers.1": None}, 'no entry for "model.layers.1"'),
        ({"model.norm": None}, 'no entry for "model.norm"'),
        ({"model.nrom": 1}, '"model.nrom": 1 is no part of LlamaForCausalLM. Did you mean model.norm'),
        ({"model.layers.1.mlp": 1}, '"model.layers.1.mlp": 1 splits model.layers.1'),
        ({"model.layers.2": "cpu"}, '"model.layers.2": cpu should name a GPU'),
    ],
)
def test_a_wrong_map_names_its_entry(plan, changes, complaint):
    with pytest.raises(BadInput) as raised:
        plan(*mapped(changes))
    assert complaint in str(raised.value)


@pytest.mark.parametrize(
    ("overrides", "ranks", "code", "advice"),
    [
        (mapped({}), 4, "idle-gpu", "strategy.stages=2"),
        (mapped({"model.layers.2": 2, "model.norm": 2}), 3, "idle-gpu", "device 1 no work"),
        (mapped({}), 1, "devices", "names device 1"),
        (("strategy=pipeline", "strategy.stages=4"), 4, "idle-gpu", "3 layers"),
        (("strategy=pipeline", "train.batch_size=1"), 2, "idle-gpu", "train.batch_size"),
        (("strategy=ulysses", "strategy.context_parallel=4"), 4, "unsupported", "strategy=ring"),
        (("strategy=ulysses",), 5, "unsupported", "strategy=ring"),
        (("strategy=fsdp", "strategy.shard=1"), 2, "replicates", "strategy.shard"),
        (("train.router_loss=0.1",), 1, "unsupported", "train.router_loss=0"),
    ],
)
def test_refusals(plan, overrides, ranks, code, advice):
    with pytest.raises(Refusal) as raised:
        plan(*overrides, ranks=ranks)
    assert raised.value.code == code
    assert advice in raised.value.describe()


def test_balancing_evens_out_time_and_respects_a_stages_limit():
    def cost(stage, layers):  # The last stage also has a head worth three layers.
        return len(layers) + 3 * (stage == 2)

    def cost_with_small_first_stage(stage, layers):
        return 1e9 if stage == 0 and len(layers) > 1 else cost(stage, layers)

    assert balance((0, 1, 2, 12), cost) == (0, 5, 10, 12)
    assert balance((0, 1, 2, 12), cost_with_small_first_stage) == (0, 1, 8, 12)


@pytest.fixture
def with_file(plan, tmp_path):
    def with_file(content, *overrides):
        (tmp_path / "ds.json").write_text(json.dumps(content))
        return plan("strategy=zero3", f"strategy.config={tmp_path / 'ds.json'}", *overrides)

    return with_file


def test_a_users_deepspeed_file_is_honoured(with_file):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 5e6, "sub_group_size": "auto"}
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "eps": 1e-8}}
    plan = with_file(
        {"zero_optimization": zero, "bf16": {"enabled": "auto"}, "train_batch_size": 16, "optimizer": optimizer}
    )
    assert (plan.offload, plan.deepspeed["zero_optimization"]["reduce_bucket_size"]) == ("optimizer", 5e6)
    assert "auto" not in json.dumps(plan.deepspeed)


def test_every_conflict_in_a_deepspeed_file_is_named(with_file):
    zero = {"zero_quantized_weights": True, "offload_param": {"device": "nvme"}}
    with pytest.raises(BadInput) as raised:
        with_file(
            {
                "train_batch_size": 8,
                "fp16": {"enabled": True},
                "scheduler": {"type": "WarmupLR"},
                "zero_optimization": zero,
            }
        )
    for part in (
        "train.batch_size makes it 16",
        "fp16.enabled",
        "optimizer.schedule",
        "zero_quantized_weights",
        "nvme",
    ):
        assert part in str(raised.value)


def test_a_deepspeed_file_below_stage_3_would_replicate(with_file):
    with pytest.raises(Refusal) as raised:
        with_file({"zero_optimization": {"stage": 2}})
    assert raised.value.code == "replicates"


def test_checkpoints_in_other_quantizations_are_refused_early(tmp_path):
    config = tiny.tiny_config("llama")
    for settings, error in [({"load_in_8bit": True}, Refusal), ({"load_in_4bit": True}, BadInput)]:
        config.quantization_config = {"quant_method": "bitsandbytes"} | settings
        config.save_pretrained(tmp_path)
        with pytest.raises(error, match=r"8 bits|method=qlora"):
            launcher.plan(None, [f"model.name={tmp_path}"], cpu_ranks=1)


def test_a_4_bit_checkpoint_is_refused_if_the_model_would_cast_an_input_to_uint8(tmp_path):
    config = tiny.tiny_config("deepseek_v32")
    config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    config.save_pretrained(tmp_path / "whole")
    with pytest.raises(Refusal, match=r"indexer\.weights_proj in 4 bits"):
        launcher.plan(None, [f"model.name={tmp_path / 'whole'}", "method=qlora", "data.max_length=32"], cpu_ranks=1)

    config.quantization_config["llm_int8_skip_modules"] = ["weights_proj"]
    config.save_pretrained(tmp_path / "skipped")
    overrides = [f"model.name={tmp_path / 'skipped'}", "method=qlora", "data.max_length=32"]
    assert launcher.plan(None, overrides, cpu_ranks=1).strategy == "ddp"


def test_the_rotary_base_of_dbrx_as_published_is_not_lost(tmp_path):
    written = json.loads(tiny.tiny_config("dbrx").to_json_string())
    del written["rope_parameters"]
    (tmp_path / "config.json").write_text(json.dumps(written))
    spec = ModelSpec.of(
        launcher.load_recipe(None, [f"model.name={tmp_path}"]), ModelSource.open(str(tmp_path), None, False)
    )
    assert build_model(spec, torch.float32).config.rope_parameters["rope_theta"] == 500000
    assert spec.changes_config()


def test_an_adapter_of_another_model_is_named(chat_model, tmp_path):
    adapter = tiny.save_adapter(tmp_path / "adapter", tiny.save_model(tmp_path / "other", "wide"))
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(9))
    with pytest.raises(BadInput, match=r"does not fit this model: for .*gate_proj.lora_B"):
        prepare(chat_model, data, f"model.adapter={adapter}", "model.other_base=true")
