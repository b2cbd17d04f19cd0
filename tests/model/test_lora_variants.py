"""rsLoRA and DoRA equal PEFT's own."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

import launcher
from launcher import BadInput, load_recipe
from tests.support import reference, tiny
from tests.support.cases import sampled_cases, slow_cases
from tests.support.in_process import model_and_batch
from tests.support.outcomes import Case

DORA, RSLORA = "method.dora=true", "method.rslora=true"
STRATEGIES = ("ddp", "fsdp", "zero3", "pipeline", "ring", "ulysses")
IDS = torch.arange(3, 20)[None]


@sampled_cases(
    *(
        Case(2, f"strategy={s} {DORA}", ("qwen", "gpt2")[at % 2], "lora", packing=True)
        for at, s in enumerate(STRATEGIES)
    ),
    *(Case(2, f"strategy={s} {DORA} {RSLORA} train.recompute=full", method="qlora") for s in STRATEGIES),
    Case(2, f"strategy=ring {DORA} train.tile=true train.recompute=full", method="lora"),
    Case(2, f"strategy=fsdp {RSLORA} method.experts=true strategy.expert_parallel=2", "mixtral", "lora"),
)
def test_they_train_and_merge_as_in_one_process(outcome, tmp_path):
    model = outcome.assert_equals_one_process()
    assert not [note for note in outcome.json("plan.json")["notes"] if "rough guess" in note]
    assert any("magnitude" in name for name in reference.trainable(model)) == (DORA in outcome.case.overrides)
    merged = reference.load(launcher.export(outcome.run, tmp_path / "merged", merge=True))
    torch.testing.assert_close(merged(IDS).logits, model(IDS).logits, atol=1e-4, rtol=0)


@slow_cases(*(Case(2, f"strategy={s} {DORA} train.precision=bf16", method="lora") for s in ("ddp", "fsdp")))
def test_dora_in_bf16_follows_fp32(outcome):
    outcome.assert_follows_fp32()


@slow_cases(Case(2, f"strategy=fsdp {DORA} model.adapter=null", method="qlora", steps=6, probe="lengthened_on_zero3"))
def test_a_new_dora_adapter_starts_as_its_base_and_resumes_on_another_layout(outcome):
    base = reference.load(outcome.model, in_4_bits=True)
    assert outcome.metrics[0]["loss"] == pytest.approx(reference.mean_loss(base, outcome.steps()[0]).item(), abs=1e-5)
    halfway = reference.load(outcome.model, outcome.run.with_name("first model"), in_4_bits=True)
    reference.train(halfway, outcome.steps()[3:], torch.optim.SGD(halfway.parameters(), 0.2))
    torch.testing.assert_close(reference.trainable(outcome.result()), reference.trainable(halfway), atol=1e-5, rtol=0)
    assert "vLLM has no DoRA" in (outcome.run / "model" / "README.md").read_text()


@pytest.mark.parametrize("architecture", ["qwen", "gpt2"])
def test_a_new_adapter_has_pefts_magnitudes_its_scaling_and_its_dropout(tmp_path, architecture):
    folder, documents = tiny.save_model(tmp_path / "model", architecture), tiny.documents(17)
    ours, batch = model_and_batch(folder, documents, DORA, RSLORA, "method.dropout=0.5")
    config = LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", use_dora=True, use_rslora=True, lora_dropout=0.5
    )
    theirs = get_peft_model(reference.load(folder), config).train()
    for name, parameter in ours.model.named_parameters():
        if "magnitude" in name:
            torch.testing.assert_close(parameter, theirs.base_model.model.get_parameter(name))
        if "lora_" in name:
            parameter.data += 0.05 * torch.randn_like(parameter)
            theirs.base_model.model.get_parameter(name).data.copy_(parameter)
    torch.manual_seed(0)
    found = ours(batch) / reference.count_targets(documents)
    torch.manual_seed(0)
    assert found.item() == pytest.approx(reference.mean_loss(theirs, documents).item(), abs=1e-5)


def test_dora_on_experts_is_refused_by_name():
    with pytest.raises(BadInput, match="no DoRA for fused experts"):
        load_recipe(None, ["model.name=any", DORA, "method.experts=true"])
