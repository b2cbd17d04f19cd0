"""Small runs on images, and what plain transformers makes of their results."""

import re
from pathlib import Path

import torch
from PIL import Image

import launcher
from tests.support import image_data, images, reference, results, tiny

SIZES = {"wide.png": image_data.WIDE, "tall.png": image_data.TALL, "large.png": image_data.LARGE}
NEW_TOKENS = 8
# One step holds all of the data, so its loss is that of an evaluation before it.
_SMALL = ["train.batch_size=3", "data.packing=false", "data.max_length=256", "train.steps=2", "optimizer.warmup=0"]


def turn(role, *parts):
    """Each part is a text, or None for an image."""
    content = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]
    return {"role": role, "content": content}


CHATS = [
    {"messages": [turn("user", None, "What?"), turn("assistant", "one")], "images": ["large.png"]},
    {"messages": [turn("user", "a", None, "b", None), turn("assistant", "two")], "images": ["wide.png", "tall.png"]},
    {"messages": [turn("user", "No image."), turn("assistant", "none")], "images": []},
]


def write_inputs(folder, family):
    """Save a base model, some images, and conversations and pairs about them."""
    images.save_image_model(folder / "base", family)
    for seed, (name, size) in enumerate(SIZES.items()):
        image_data.noise(size, seed).save(folder / name)
    tiny.write_jsonl(folder / "chats.jsonl", CHATS)
    tiny.write_jsonl(folder / "text.jsonl", [{"messages": [turn("user", n), turn("assistant", "x")]} for n in "abc"])
    image_data.write_pairs(folder / "pairs.jsonl", [(3, 4, 2), (2, 2, 5), (4, 3, 3)])
    return folder


def train(folder, name, *overrides):
    """Train on the inputs in `folder`, into its subfolder `name`."""
    data = [f"data.path={folder / 'chats.jsonl'}", "optimizer.lr=0.02", f"output.dir={folder / name}"]
    return launcher.train(None, [*_SMALL, *data, *overrides], cpu_ranks=1)


@torch.no_grad()
def loss_of(model, processor_folder, file):
    documents = image_data.read_documents(Path(file), images.load_processor(processor_folder))
    return reference.mean_loss(model.eval(), documents).item()


def greedy(model, processor_folder, parts):
    """Return the tokens of a reply. Each of the prompt's parts is a text, an image's `Path` or a PIL image."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": Image.open(part) if isinstance(part, Path) else part}
        for part in parts
    ]
    inputs = images.load_processor(processor_folder).apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    output = model.eval().generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


def run_card(folder, image):
    """Run all the code in a result's model card. Returns its variables."""
    blocks = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    model, _ = results.load_by_card(folder)
    names = {"model": model, "folder": folder}
    exec(blocks[1].replace("path/to/image.png", str(image)), names)
    return names
