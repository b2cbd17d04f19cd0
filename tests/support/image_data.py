"""Conversations and pairs with images, and the stock processor's inputs for them. Nothing here uses shardfit."""

import itertools
import random
import statistics
import string

from PIL import Image

from tests.support import tiny
from tests.support.pairs import SIDES

# Widths and heights, in pixels.
WIDE, TALL, SMALL, LARGE = (20, 8), (12, 24), (8, 8), (45, 37)
# A conversation is a list of turns, which alternate between the user and the assistant. A turn is a list of parts.
# A part is the size of an image, a number of random letters, or literal text.
_TWO_IMAGES = [[WIDE, 3, TALL, 2], [6]]
_IMAGE_FIRST = [[SMALL, 4], [9]]
_IMAGE_IN_TEXT = [[5, " \n", TALL, "\n", 3], [4]]
_IMAGE_IN_SECOND_TURN = [[3], [4], [2, WIDE], [5]]
_IMAGE_IN_THE_MIDDLE = [[1], [2], [2, LARGE, 2], [3]]
# Each row is the conversations that one packed row holds. Without packing, a row is its first conversation alone.
# With four rows a step, the first step has several images, the second has none, and the third has only one.
_ROWS = [
    [_TWO_IMAGES],
    [_IMAGE_IN_TEXT, _IMAGE_FIRST],
    [[[7], [12]], _IMAGE_FIRST],
    [_IMAGE_IN_SECOND_TURN],
    [[[11], [3]]],
    [[[2], [19]]],
    [[[4], [2], [3], [6]]],
    [[[6], [8]]],
    [_IMAGE_IN_THE_MIDDLE],
    [[[3], [5]]],
]
# The images in the prompts of successive pairs. With four pairs a step, the second step has none.
_PAIR_IMAGES = [(WIDE, SMALL), (), (TALL,), (), (), (), (), ()]


def noise(size, seed=0):
    """Return an RGB image of random pixels. `size` is its width and height."""
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


class _Writer:
    """Makes records in TRL's form, and saves their images in `folder`."""

    def __init__(self, folder, seed):
        self._folder = folder
        self._chance = random.Random(seed)

    def record(self, turns):
        messages, images = [], []
        for role, parts in zip(itertools.cycle(["user", "assistant"]), turns):
            content = []
            for is_image, run in itertools.groupby(parts, lambda part: isinstance(part, tuple)):
                if is_image:
                    names = [self._save_image(size) for size in run]
                    images += names
                    content += [{"type": "image"} for _ in names]
                else:
                    content.append({"type": "text", "text": "".join(map(self.text, run))})
            messages.append({"role": role, "content": content})
        return {"messages": messages, "images": images}

    def text(self, part):
        return part if isinstance(part, str) else "".join(self._chance.choices(string.ascii_letters, k=part))

    def _save_image(self, size):
        seed = self._chance.getrandbits(32)
        noise(size, seed).save(self._folder / f"{seed}.png")
        return f"{seed}.png"


def write_conversations(path, processor, max_length, packing=False, seed=0):
    """Write conversations to the JSON Lines file `path`, and their images beside it. Returns `path`.

    Text is added to fit the family's token counts, which `processor` gives. With `packing`, every row but the last is
    filled to two tokens short of `max_length`, so that the steps have the same images in every family. The third
    step's image is placed so that cutting that step's tokens in half cuts through it.
    """
    writer = _Writer(path.parent, seed)
    rows = [[writer.record(turns) for turns in (row if packing else row[:1])] for row in _ROWS]
    full_length = max_length - 2

    def ids_of(row):
        return [token for record in row for token in document(processor, record, path.parent)["input_ids"]]

    row_with_image, last_row = rows[-2:]
    middle = (full_length + len(ids_of(last_row)) + 1) // 2
    prompt = row_with_image[0]["messages"][0]["content"][0]
    prompt["text"] += writer.text(middle - _position_inside_image(ids_of(row_with_image)))
    for row in rows[:-1] if packing else [row_with_image]:
        length = len(ids_of(row))
        assert length <= max_length, f"A row has {length} tokens, so max_length={max_length} is too short."
        row[-1]["messages"][-1]["content"][-1]["text"] += writer.text(full_length - length)
    return tiny.write_jsonl(path, itertools.chain(*rows))


def _position_inside_image(ids):
    """Return the position of an image token that follows another, near the middle of the document's only image."""
    image_token = statistics.mode(ids)
    return statistics.median_low(at for at in range(1, len(ids)) if ids[at - 1] == ids[at] == image_token)


def write_pairs(path, sizes, seed=0):
    """Write preference pairs to `path`. Each size is the number of letters in a prompt and in its two replies."""
    writer, records = _Writer(path.parent, seed), []
    for (prompt_length, *reply_lengths), images in zip(sizes, itertools.cycle(_PAIR_IMAGES)):
        prompt = writer.record([[*images[1:], prompt_length, *images[:1]]])
        record = {"prompt": prompt["messages"], "images": prompt["images"]}
        for side, length in zip(SIDES, reply_lengths, strict=True):
            record[side] = [{"role": "assistant", "content": [{"type": "text", "text": writer.text(length)}]}]
        records.append(record)
    return tiny.write_jsonl(path, records)


def process(processor, messages, images, **options):
    """Run the stock processor on messages whose image parts take `images` in order."""
    unused = iter(images)
    messages = [
        message
        | {
            "content": [
                part | {"image": next(unused)} if part["type"] == "image" else part for part in message["content"]
            ]
        }
        for message in messages
    ]
    return dict(
        processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **options)
    )


def document(processor, record, folder):
    """Return a conversation's `input_ids` and `labels`, and as `image_inputs` the model's other arguments.

    The targets of a reply begin after the generation prompt, and end with the first end-of-turn token.
    """
    messages = record["messages"]
    images = [Image.open(folder / name).convert("RGB") for name in record["images"]]
    inputs = process(processor, messages, images)
    ids = inputs.pop("input_ids")[0].tolist()
    labels = [-100] * len(ids)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            prompt = process(processor, messages[:index], images, add_generation_prompt=True)["input_ids"][0].tolist()
            assert ids[: len(prompt)] == prompt
            reply = slice(len(prompt), ids.index(processor.tokenizer.eos_token_id, len(prompt)) + 1)
            labels[reply] = ids[reply]
    return {"input_ids": ids, "labels": labels, "image_inputs": inputs}


def read_documents(path, processor):
    return [document(processor, record, path.parent) for record in tiny.read_jsonl(path)]


def read_pairs(path, processor):
    """Return each pair with the keys of `document` for both sides, such as `chosen_input_ids`."""
    listed = []
    for record in tiny.read_jsonl(path):
        pair = {}
        for side in SIDES:
            conversation = {"messages": record["prompt"] + record[side], "images": record["images"]}
            pair |= {f"{side}_{key}": value for key, value in document(processor, conversation, path.parent).items()}
        listed.append(pair)
    return listed
