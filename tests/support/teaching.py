"""Teachers, and what is right for distillation: plain transformers in one process. Nothing here uses shardfit."""

import shutil

import peft
import torch
from safetensors.torch import load_file, save_file
from torch.distributions import Categorical, kl_divergence

from tests.support import reference, tiny

# With this after its architecture, a teacher is wider than the tiny students, and its head has rows of padding.
WIDER = "-wider"


def save_teacher(folder, kind, student, exact_in=torch.float32):
    """`kind` is an architecture, "sibling" for the student with other weights, or "adapter" for one on the student."""
    if kind == "adapter":
        return tiny.save_adapter(folder, student, exact_in, lora_dropout=0.5, use_rslora=True)
    if kind == "sibling":
        shutil.copytree(student, folder)
        torch.manual_seed(2)
        weights = load_file(folder / "model.safetensors")
        moved = {key: (one + 0.05 * torch.randn_like(one)).to(exact_in).to(one.dtype) for key, one in weights.items()}
        save_file(moved, folder / "model.safetensors", {"format": "pt"})
        return folder
    changes = {"hidden_size": 72, "vocab_size": tiny.VOCABULARY + 11} if kind.endswith(WIDER) else {}
    return tiny.save_model(folder, kind.removesuffix(WIDER), exact_in, **changes)


def load_teacher(folder, dtype=torch.float32):
    if (folder / "adapter_config.json").exists():
        base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
        return reference.load(base, folder, dtype=dtype).eval()
    return reference.load(folder, dtype=dtype).eval()


def settings_of(case):
    """The keys of the loss that a case sets."""
    given = dict(word.split("=", 1) for word in case.overrides.split())
    kinds = {"divergence": str, "temperature": float, "sft_weight": float}
    return {name: kind(given[f"objective.{name}"]) for name, kind in kinds.items() if f"objective.{name}" in given}


def target_losses(logits, teacher_logits, labels, divergence="forward", temperature=1, sft_weight=0):
    """Each target's loss and KL, from logits of shape [targets, vocabulary]."""
    student, teacher = (Categorical(logits=one / temperature) for one in (logits, teacher_logits))
    kl = kl_divergence(teacher, student) if divergence == "forward" else kl_divergence(student, teacher)
    cross_entropy = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    return temperature**2 * kl + sft_weight * cross_entropy, kl


def means(model, documents, teacher, vocabulary=None, **settings):
    """The mean loss and KL over the documents' targets. By default, the tokens of the smaller head are scored."""
    loss = kl = 0
    for document in documents:
        inputs = document["input_ids"], document.get("image_inputs")
        labels = torch.tensor(document["labels"][1:])
        logits = reference.logits_of(model, *inputs)
        with torch.no_grad():
            teacher_logits = reference.logits_of(teacher, *inputs)
        scored = vocabulary or min(logits.shape[1], teacher_logits.shape[1])
        at_targets = (one[:-1][labels != -100, :scored].float() for one in (logits, teacher_logits))
        losses, kls = target_losses(*at_targets, labels[labels != -100], **settings)
        loss, kl = loss + losses.sum(), kl + kls.sum()
    return {"loss": loss / reference.count_targets(documents), "kl": kl / reference.count_targets(documents)}


def mean_loss(model, documents, teacher, **settings):
    return means(model, documents, teacher, **settings)["loss"]
