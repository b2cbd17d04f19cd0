"""Small runs on conversations, and their results as plain transformers and PEFT load them."""

import base64
import re
from pathlib import Path

import torch

import launcher
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.preparation.job import prepare_job
from launcher.preparation.request import Request
from launcher.runs.lock import RunLock
from tests.support import reference, tiny
from tests.support.tokenizer import TEMPLATE, chat, make_tokenizer

CHATS = [chat("a b", "one"), chat("c", "two three"), chat("d e f", "four")]
PAIRS = [{"prompt": f"q {n}", "chosen": f"yes {n}", "rejected": "no, never"} for n in range(3)]
OWN_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}> {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a> {% endif %}"
)
CHATML_TOKENS = "model.special_tokens.additional_special_tokens=['<|im_start|>','<|im_end|>']"
# One step holds all of the data, so its loss is that of an evaluation before it.
SMALL = ["data.max_length=256", "train.batch_size=3", "data.packing=false", "train.steps=2", "optimizer.warmup=0"]


def save_base(folder, template=TEMPLATE, architecture="llama", **changes):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "head_dim": 16}
    sizes |= {"num_hidden_layers": 2, "max_position_embeddings": 256, "rope_parameters": {"rope_theta": 1e4}}
    tiny.save_model(folder, architecture, **sizes | changes)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def tekken():
    """The smallest tokenizer in Mistral's own format."""
    pieces = [{"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)]
    special = [{"rank": n, "token_str": text, "is_control": True} for n, text in enumerate(["<unk>", "<s>", "</s>"])]
    config = {"pattern": r"\s+|\S+", "default_vocab_size": 259, "default_num_special_tokens": 3, "version": "v7"}
    return {"config": config | {"num_vocab_tokens": 256}, "vocab": pieces, "special_tokens": special}


def on_chats(chats="chats.jsonl"):
    """Every token is a target, so the reference needs to know nothing of replies."""
    return [*SMALL, f"data.path={chats}", f"data.eval_path={chats}", "data.train_on=all", "optimizer.lr=0.01"]


def on_pairs():
    return [*SMALL, "data.path=pairs.jsonl", "objective=dpo", "optimizer.lr=0.003"]


def train(*overrides, chats="chats.jsonl", **options):
    data = on_pairs() if "objective=dpo" in overrides else on_chats(chats)
    return launcher.train(None, [*data, *overrides], cpu_ranks=1, **options)


def prepare(*overrides, recipe=None, restart=False):
    """Begin a run, and take no step."""
    return begin(launcher.load_recipe(recipe, overrides), restart)


def begin(recipe, restart=False):
    flags = HardwareFlags(1)
    with RunLock() as lock:
        return prepare_job(Request(recipe, flags, restart=restart), find_hardware(flags, to_run=True), lock)


def reported_loss(run):
    return tiny.read_jsonl(Path(run) / "metrics.jsonl")[-1]["eval_loss"]


def first_loss(run):
    return tiny.read_jsonl(Path(run) / "metrics.jsonl")[0]["loss"]


def evaluated(place, *overrides):
    scoring = ["objective=sft", "data.path=chats.jsonl", "data.train_on=all", *overrides]
    return launcher.evaluate(place, scoring, cpu_ranks=1)


def load_by_card(folder):
    """Run the code in a result's model card. Returns the model and the tokenizer."""
    code = re.search(r"```python\n(.*?)```", (Path(folder) / "README.md").read_text(), re.DOTALL)[1]
    names = {}
    with reference.taking_targets_as_named():
        exec(code.replace("path/to/this/folder", str(folder)), names)
    reference.dequantize_plainly(names["model"], torch.float32)
    return names["model"], names.get("tokenizer")


@torch.no_grad()
def loss_of(model, tokenizer):
    total, count = 0.0, 0
    for row in CHATS:
        ids = tokenizer.apply_chat_template(row["messages"], return_tensors="pt")["input_ids"]
        total += model(input_ids=ids, labels=ids).loss.item() * (ids.shape[1] - 1)
        count += ids.shape[1] - 1
    return total / count


def files_of(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}
