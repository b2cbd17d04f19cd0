"""What is right for images in the coverage benchmark: the stock class, fed by its processor a document at a time."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoProcessor

from tests.support.image_data import noise

DATA_FILE = "conversations.jsonl"
_TEXT_INPUTS = {"input_ids", "attention_mask", "mm_token_type_ids"}
# Each conversation's prompt and reply. A pair of numbers is an image's width and height, in patches.
_CONVERSATIONS: list[tuple[list[Any], str]] = [
    ([(12, 4), "Or", (6, 14), "Which?"], "The first one."),
    (["No image"], "None at all."),
    (["See", (17, 13), "What?"], "It is noise."),
    ([(3, 3), "And?"], "More of it."),
]


class Document(NamedTuple):
    inputs: dict[str, Any]  # The processor's outputs.
    targets: int  # How many of the last tokens are targets.


class Gradients(NamedTuple):
    loss: float
    of_language_model: dict[str, Tensor]
    of_tower: dict[str, Tensor]  # The projector counts as part of the tower.

    def errors(self, right: "Gradients") -> dict[str, float]:
        """Return the relative errors. The tower has its own, so that larger gradients elsewhere cannot hide it."""

        def error(found: dict[str, Tensor], wanted: dict[str, Tensor]) -> float:
            difference = torch.stack([(found[name] - value).norm() for name, value in wanted.items()]).norm()
            return (difference / torch.stack([value.norm() for value in wanted.values()]).norm()).item()

        return {
            "loss": abs(self.loss / right.loss - 1),
            "language model's gradient": error(self.of_language_model, right.of_language_model),
            "tower's gradient": error(self.of_tower, right.of_tower),
        }


def write_conversations(folder: Path, patch_size: int) -> None:
    with (folder / DATA_FILE).open("w") as stream:
        for prompt, reply in _CONVERSATIONS:
            sizes = [part for part in prompt if isinstance(part, tuple)]
            names = [f"{width}x{height}.png" for width, height in sizes]
            for name, (width, height) in zip(names, sizes, strict=True):
                noise((width * patch_size, height * patch_size), width).save(folder / name)
            parts = [{"type": "image"} if part in sizes else {"type": "text", "text": part} for part in prompt]
            messages = [{"role": "user", "content": parts}]
            messages += [{"role": "assistant", "content": [{"type": "text", "text": reply}]}]
            print(json.dumps({"messages": messages, "images": names}), file=stream)


def read_documents(folder: Path, processor: Any = None) -> list[Document]:
    """Return the conversations in a model's folder, as `processor` or else the saved processor encodes them."""
    processor = processor or AutoProcessor.from_pretrained(folder)
    documents = []
    for record in map(json.loads, (folder / DATA_FILE).read_text().splitlines()):
        text = processor.tokenizer.apply_chat_template(record["messages"], tokenize=False)
        if images := [Image.open(folder / name) for name in record["images"]]:
            inputs = processor(images=[images], text=[text], return_tensors="pt").to(torch.float32)
        else:
            inputs = processor.tokenizer([text], return_tensors="pt")
            if "mm_token_type_ids" in documents[0].inputs:  # Molmo 2 has to be told that there is no image.
                inputs["mm_token_type_ids"] = torch.zeros_like(inputs["input_ids"])
        # The targets are a token for each character of the reply, and the token that ends the turn.
        documents.append(Document(dict(inputs), len(record["messages"][-1]["content"][0]["text"]) + 1))
    return documents


def mean_loss(model: Any, documents: list[Document]) -> Tensor:
    predicted = [model(**inputs, use_cache=False).logits[0, -targets - 1 : -1] for inputs, targets in documents]
    wanted = [inputs["input_ids"][0, -targets:] for inputs, targets in documents]
    return torch.nn.functional.cross_entropy(torch.cat(predicted).float(), torch.cat(wanted))


def gradients(model: Any, documents: list[Document]) -> Gradients:
    """Return the gradients of the mean loss. A parameter counts as the tower's if the text alone gives it none."""
    model.zero_grad()
    mean_loss(model, [document for document in documents if document.inputs.keys() <= _TEXT_INPUTS]).backward()
    for_text = {name for name, parameter in model.named_parameters() if parameter.grad is not None}
    model.zero_grad()
    loss = mean_loss(model, documents)
    loss.backward()
    found = {name: torch.zeros_like(one) if one.grad is None else one.grad for name, one in model.named_parameters()}
    of_tower = {name: gradient for name, gradient in found.items() if name not in for_text}
    return Gradients(loss.item(), {name: found[name] for name in for_text}, of_tower)
