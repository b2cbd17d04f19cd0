"""`export` gives the trained model's logits with plain transformers."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

import launcher
from launcher import BadInput
from tests.support import command, reference
from tests.support.cases import sampled_cases, slow_cases
from tests.support.outcomes import Case
from tests.support.probes import peak_meter
from tests.support.resuming import FIXTURES

IDS = torch.arange(3, 20)[None]


@sampled_cases(
    *(
        Case(3, f"strategy={s}", method=m, packing=m != "lora")
        for s in ("zero3", "pipeline")
        for m in ("full", "qlora")
    ),
    Case(3, "strategy=fsdp", method="lora"),
    Case(2, "strategy=ring", "mixtral", "qlora"),
    Case(2, "strategy=fsdp", "gpt2", "qlora", core=True),
    Case(2, "strategy=fsdp", "stored-nf4", "qlora"),
)
def test_an_export_is_the_result_and_a_merge_gives_its_logits(outcome, tmp_path):
    assert len(outcome.metrics) == 3
    plain, merged = (launcher.export(outcome.run, tmp_path / str(merge), merge=merge) for merge in (False, True))
    (file,) = plain.glob("*.safetensors")
    torch.testing.assert_close(load_file(file), load_file(outcome.run / "model" / file.name), atol=0, rtol=0)
    assert not (merged / "adapter_config.json").exists()
    assert not hasattr(AutoConfig.from_pretrained(merged), "quantization_config")
    base = outcome.model if outcome.adapter else outcome.run / "model"
    is_packed = outcome.case.method == "qlora" and not outcome.case.architecture.startswith("stored")
    trained = reference.load(base, outcome.adapter and outcome.run / "model", is_packed)
    torch.testing.assert_close(reference.load(merged)(IDS).logits, trained(IDS).logits, atol=1e-4, rtol=0)


@slow_cases(
    Case(
        2,
        "strategy=zero3 model.special_tokens.additional_special_tokens=['<a>','<b>']",
        method="lora",
        has_tokenizer=True,
    )
)
def test_a_merge_keeps_trained_embeddings_tied_with_their_new_tokens(outcome, tmp_path):
    assert len(outcome.metrics) == 3
    merged = reference.load(launcher.export(outcome.run, tmp_path / "merged", merge=True))
    saved = load_file(outcome.run / "model" / "adapter_model.safetensors")["base_model.model.model.embed_tokens.weight"]
    assert len(saved) == 103
    assert torch.equal(merged.lm_head.weight, saved)
    assert merged.lm_head.weight is merged.get_input_embeddings().weight


def growth_of_a_merge(run, merged):
    launcher.export(FIXTURES / "format-1" / "run", merged.with_name("imports"))
    meter = peak_meter()
    launcher.export(run, merged, merge=True)
    return meter()


@slow_cases(Case(2, "strategy=fsdp", "heavy", "lora", steps=1, probe="loading_peak"))
def test_a_merge_holds_about_a_layer_at_a_time(outcome, tmp_path):
    # In a new process: here, tensors would fall into the holes that earlier tests have left, and stay resident.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        growth = fresh.submit(growth_of_a_merge, outcome.run, merged := tmp_path / "merged").result()
    assert growth < 5 / 24 * (merged / "model.safetensors").stat().st_size
    shutil.rmtree(merged)


def test_a_step_a_precision_and_a_moved_model_can_be_named(tmp_path):
    copy = shutil.copytree(FIXTURES / "format-1", tmp_path / "copy")
    moved = f"model.name={(copy / 'model').rename(tmp_path / 'moved')}"
    first = launcher.export(copy / "run", tmp_path / "first", [moved], step=1, precision="bf16")
    same = launcher.export(copy / "run/checkpoints/step-00000001", tmp_path / "same", [moved])
    newest = launcher.export(copy / "run", tmp_path / "newest", [moved])
    first, same, newest = (load_file(one / "model.safetensors")["model.norm.weight"] for one in (first, same, newest))
    assert torch.equal(first, same.bfloat16())
    assert not torch.equal(same, newest)


def test_what_cannot_be_exported_is_named(tmp_path, chat_model):
    run = FIXTURES / "format-1" / "run"
    for source, target, options, complaint in [
        (tmp_path, tmp_path / "out", {}, "has no whole checkpoint"),
        (tmp_path / "rnu", tmp_path / "out", {}, "there is no folder"),
        (chat_model, tmp_path / "out", {"step": 1}, "is one model"),
        (run, tmp_path / "out", {"overrides": ["data.chat_template=chatml"]}, "was trained with data.chat_template"),
        (run, chat_model, {}, "is not empty"),
        (run, tmp_path / "out", {"step": 4}, "no checkpoint of step 4; it has 1, 2"),
        (run, tmp_path / "out", {"precision": "fp8"}, "--precision fp8 does not exist"),
        (run, tmp_path / "out", {"overrides": [f"model.name={chat_model}"]}, "is not what this run was trained with"),
    ]:
        with pytest.raises(BadInput, match=complaint):
            launcher.export(source, target, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_prints_the_folder(tmp_path):
    finished = command.run("export", FIXTURES / "format-1" / "run", "--to", "out", "--merge", cwd=tmp_path)
    assert (finished.returncode, finished.stdout) == (0, f"{tmp_path / 'out'}\n"), finished.stderr
    assert "Exported step 2 of 5" in finished.stderr
