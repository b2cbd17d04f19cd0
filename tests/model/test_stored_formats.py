"""FP8 and MXFP4 checkpoints, against their dequantized twins."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import launcher
from launcher import BadInput
from launcher.model.weights.formats.mxfp4 import PackedBlocks
from tests.support import quantized, reference, tiny
from tests.support.cases import sampled_cases, slow_cases
from tests.support.in_process import model_and_batch, prepare
from tests.support.outcomes import Case
from tests.support.planning import answer, assert_sound


@sampled_cases(
    *(Case(2, "strategy=fsdp", name, "lora", packing=True) for name in tiny.QUANTIZED),
    *(Case(2, "strategy=ring", name, "full", packing=True) for name in ("deepseek-fp8", "gpt-oss-mxfp4")),
    *(Case(2, "strategy=pipeline", name, "qlora") for name in ("deepseek-fp8", "gpt-oss-mxfp4")),
    *(Case(2, "strategy=zero3", name, "lora") for name in ("deepseek-fp8", "gpt-oss-mxfp4")),
    Case(2, "strategy=pipeline train.recompute=full", "gpt-oss-mxfp4", "lora"),
    Case(2, "strategy=ddp", "qwen3_vl_moe-fp8", "full"),
)
def test_a_quantized_checkpoint_trains_as_its_twin_and_the_whole_result_is_plain(outcome, tmp_path):
    trained = outcome.assert_equals_one_process()
    whole = launcher.export(outcome.run, tmp_path / "merged", merge=True) if outcome.adapter else outcome.run / "model"
    found, twin = (load_file(one / "model.safetensors") for one in (whole, outcome.model / quantized.TWIN))
    assert {key: (one.shape, one.dtype) for key, one in found.items()} == {
        key: (one.shape, one.dtype) for key, one in twin.items()
    }
    assert "quantization_config" not in (whole / "config.json").read_text()
    assert "These weights are not quantized" in (whole / "README.md").read_text()
    losses = [reference.mean_loss(one, tiny.documents(20, 9)).item() for one in (reference.load(whole), trained)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    if outcome.case.method == "lora" and outcome.case.architecture != "qwen3_5-fp8":
        stored = load_file(outcome.model / "model.safetensors")
        text = sum(tensor.nbytes for key, tensor in stored.items() if not tiny.BESIDE_THE_TEXT.search(key))
        adapter = 4 * outcome.json("plan.json")["trainable_parameters"]
        assert sum(rank["weights_bytes"] for rank in outcome.json("audit.json")["ranks"]) < 1.1 * (text + adapter)


@slow_cases(
    *(Case(2, "strategy=fsdp train.precision=bf16", name, "lora", steps=2) for name in ("qwen3-fp8", "gpt-oss-mxfp4"))
)
def test_in_16_bits_it_is_as_close_as_plain_transformers(outcome):
    outcome.assert_follows_fp32()


def test_every_mxfp4_byte_means_what_transformers_takes_it_for():
    blocks = torch.arange(256, dtype=torch.uint8).view(2, 4, 2, 16)
    exponents = torch.arange(118, 134, dtype=torch.uint8).view(2, 4, 2)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        expected = convert_moe_packed_tensors(blocks, exponents, dtype=dtype)
        assert torch.equal(PackedBlocks(blocks, exponents).dequantize(dtype), expected)


def test_the_tests_own_fp8_files_are_what_transformers_reads(tmp_path):
    folder = quantized.store_quantized(tiny.save_model(tmp_path / "model", "mixtral"), "fp8", (8, 16), keeps="^$")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu")
    torch.testing.assert_close(model.state_dict(), reference.load(folder).state_dict(), atol=0, rtol=0)
    documents = tiny.documents(20, 9)
    ours, batch = model_and_batch(folder, documents)
    torch.testing.assert_close(ours(batch) / reference.count_targets(documents), reference.mean_loss(model, documents))


def _changed(folder, change):
    stored = load_file(folder / "model.safetensors")
    change(stored)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("method", ["lora", "full"])
def test_fp8_values_are_never_read_without_their_scales(tmp_path, method):
    folder, data = tiny.save_model(tmp_path / "model", "qwen3-fp8"), tmp_path / "data.jsonl"
    tiny.write_jsonl(data, tiny.documents(9))
    config = json.loads((folder / "config.json").read_text())
    for settings, message in [
        (config["quantization_config"] | {"weight_block_size": [16, 16]}, "weight_block_size .* does not explain"),
        (config["quantization_config"] | {"weight_block_size": "128"}, "should be two sizes"),
        (None, "is in FP8, without"),
    ]:
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
        with pytest.raises(BadInput, match=message):
            prepare(folder, data, f"method={method}")
    (folder / "config.json").write_text(json.dumps(config))
    _changed(folder, lambda stored: stored.pop("model.layers.0.mlp.up_proj.weight_scale_inv"))
    with pytest.raises(BadInput, match=r"layers\.0\.mlp\.up_proj\.weight in .* is in FP8, without"):
        prepare(folder, data, f"method={method}")


@slow_cases(Case(2, "strategy=fsdp train.precision=bf16", "mamba", "lora", steps=1, probe="with_a_draft_layer"))
def test_a_merge_keeps_fp32_tensors_and_carries_a_draft_layer_but_no_old_masks(outcome, tmp_path):
    assert outcome.metrics
    published = load_file(outcome.run.with_name("base") / "model.safetensors")
    merged = load_file(launcher.export(outcome.run, tmp_path / "merged", merge=True) / "model.safetensors")
    assert published.keys() - merged.keys() == {"backbone.layers.0.mixer.mask"}
    for key in ("backbone.layers.0.mixer.A_log", "backbone.layers.3.draft.weight", "backbone.norm_f.weight"):
        torch.testing.assert_close(merged[key], published[key], atol=0, rtol=0)


def test_gpt_oss_120b_fits_one_h100_as_it_is_stored():
    job = ["model.name=openai/gpt-oss-120b", "method=lora", "data.max_length=4096", "train.batch_size=1"]
    plan = assert_sound(answer(None, job, gpus="1xH100"))
    assert plan.parameters - plan.trainable_parameters == 116_829_156_672
    assert 60 < plan.devices[0].weights_bytes / 2**30 < 62
    assert 60 < plan.disk[0].bytes / 2**30 < 62
    assert not any("rough guess" in note for note in plan.notes)
