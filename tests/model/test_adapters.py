"""Our LoRA forward pass is PEFT's, however PEFT is told to use its adapters."""

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel
from peft.tuners.lora import LoraLayer

from launcher import BadInput
from launcher.model.adapters.lora import use_lean_forward
from tests.support import reference, tiny
from tests.support.in_process import prepare

IDS = torch.tensor([[5, 9, 30, 7]])


def with_another_adapter(model):
    torch.manual_seed(0)
    model.add_adapter("other", LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    model.set_adapter("other")


@pytest.fixture
def models(tmp_path):
    """The base model, and its adapter under PEFT's own forward pass and under ours."""
    base = tiny.save_model(tmp_path / "model", "llama")
    adapter = tiny.save_adapter(tmp_path / "adapter", base)
    stock, ours = (PeftModel.from_pretrained(reference.load(base), adapter) for _ in range(2))
    for layer in ours.modules():
        if isinstance(layer, LoraLayer):
            use_lean_forward(layer)
    return reference.load(base), stock, ours


def test_a_disabled_adapter_leaves_the_base_model(models):
    base, stock, ours = models
    with ours.disable_adapter():
        torch.testing.assert_close(ours(IDS).logits, base(IDS).logits, atol=0, rtol=0)
    torch.testing.assert_close(ours(IDS).logits, stock(IDS).logits)
    assert (ours(IDS).logits - base(IDS).logits).abs().max() > 0.01


@pytest.mark.parametrize("change", [lambda model: model.merge_adapter(), with_another_adapter], ids=["merged", "other"])
def test_a_merged_or_inactive_adapter_is_not_added(models, change):
    _, stock, ours = models
    change(stock)
    change(ours)
    torch.testing.assert_close(ours(IDS).logits, stock(IDS).logits)


def test_a_regular_expression_adapts_the_modules_that_peft_would(tmp_path):
    folder, pattern = (
        tiny.save_model(tmp_path / "model", "llama"),
        r"model\.layers\.[01]{1,2}\.(self_attn\.[qv]|mlp\.up)_proj",
    )
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(9))
    model = reference.load(folder)
    names = [name for name, _ in model.named_modules()]
    expected = peft.get_peft_model(model, peft.LoraConfig(target_modules=pattern)).base_model.targeted_module_names
    adapter = prepare(folder, data, f"method.targets={pattern}").spec.adapter
    assert len(expected) == 6 and list(filter(adapter.targets, names)) == expected
    for wrong, complaint in [("[qv]_proj$", "has to match a whole name"), ("(q_proj", "not a valid regular")]:
        with pytest.raises(BadInput, match=complaint):
            prepare(folder, data, f"method.targets={wrong}")
