"""shardfit beside TRL's SFTTrainer on conversations with images, with the same model, adapter and arithmetic."""

import json
import os
import random
import string
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from PIL import Image

from scripts.benchmarks.against_trl import NO_RECOMPUTATION, Work, alternate, step_times
from scripts.benchmarks.harness import Bench, torchvision_environment
from tests.support.image_data import noise
from tests.support.images import image_config, make_image_tokenizer

_PUBLISHED_CONFIG = Path(__file__).parents[2] / "recipes" / "shapes" / "qwen3-vl-8b" / "config.json"
_EXAMPLES = 16
# The widths and heights of common photographs and scans, rounded to whole image tokens. They cost 80 to 768 tokens.
_SIZES = ((320, 256), (448, 448), (512, 384), (640, 480), (480, 640), (800, 608), (1024, 768))
_PIXELS_PER_TOKEN = 32 * 32
_PATCHES_PER_TOKEN = 4
_TEMPLATE_TOKENS = 20
# LoRA adapts the language model alone, as shardfit does by default. TRL's "all-linear" would adapt the tower too.
_TARGETS = {"target_modules": r".*language_model.*_proj"}


class Example(NamedTuple):
    sizes: list[tuple[int, int]]  # Each image's width and height.
    prompt: int  # The number of text tokens.
    reply: int

    @property
    def image_tokens(self) -> list[int]:
        return [width * height // _PIXELS_PER_TOKEN for width, height in self.sizes]

    @property
    def length(self) -> int:
        return sum(self.image_tokens) + self.prompt + self.reply + _TEMPLATE_TOKENS


def speed(bench: Bench) -> None:
    with patch.dict(os.environ, torchvision_environment()):  # Both sides resize images with it, if it is there.
        _compare(bench)


def _compare(bench: Bench) -> None:
    """TRL's fastest setting is found first, and then timed in turn with shardfit's defaults."""
    examples = _examples(bench)
    published = json.loads(_PUBLISHED_CONFIG.read_text())
    config = _scaled_down(published, examples, layers=2 if bench.is_tiny else 6)
    shares = f"{_tower_share(config, examples):.1%} here, and {_tower_share(published, examples):.1%} in Qwen3-VL-8B"
    tokens = sum(example.length for example in examples)
    image_tokens = sum(sum(example.image_tokens) for example in examples)
    print(f"    A step has {_EXAMPLES} examples with {tokens:,} tokens, of which {image_tokens:,} are image tokens.")
    print(f"    The tower's share of its FLOPs, modelled: {shares}.", flush=True)
    # `Bench.run` shortens `data.max_length` in a tiny run, and no example may be cut.
    work = Work(_save_model(bench, config), _write_data(bench, examples), _EXAMPLES, 2**15 if bench.is_tiny else 4096)

    def in_passes(rows: int, order: str = "random") -> dict[str, Any]:
        passes = _EXAMPLES // bench.usual_ranks // rows
        batches = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": passes}
        return NO_RECOMPUTATION | batches | {"train_sampling_strategy": order}

    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    settings = {
        "an example at a time, balanced over the ranks": in_passes(1, "batch_rebalance"),
        "an example at a time, with a loading worker": in_passes(1, "sequential") | workers,
        "two examples, balanced over the ranks": in_passes(2, "batch_rebalance"),
        "two examples, by length": in_passes(2, "group_by_length"),
        "four examples, by length": in_passes(4, "group_by_length"),
    }
    settings = dict(bench.some(settings.items()))

    def theirs(name: str, steps: int = 3) -> dict[str, Any]:
        return work.theirs(settings[name], steps) | {"targets": _TARGETS, "lengths": [one.length for one in examples]}

    tried = bench.run_peer(bench.usual_ranks, "with_cached_memory", *(theirs(name, 2) for name in settings))
    seconds = {name: result["seconds"][-1] for name, result in zip(settings, tried, strict=True)}
    print("    TRL: " + "; ".join(f"{name} {time:.2f} s" for name, time in seconds.items()), flush=True)
    name = min(seconds, key=seconds.__getitem__)
    ours, fastest = alternate(bench, work.ours(), [theirs(name)])
    figures = f"{_EXAMPLES / ours:.2f} against {_EXAMPLES / fastest:.2f}; {step_times(ours, fastest)}"
    bench.judge(f"examples a second over TRL's fastest ({name})", fastest / ours, figures, at_least=1.5)


def _examples(bench: Bench) -> list[Example]:
    """Most examples have one image, and a few have two or none. The text is as long as in the chat benchmark."""
    chance = random.Random(0)
    examples = []
    for number in range(_EXAMPLES):
        sizes = chance.choices(_SIZES, k={3: 2, 7: 0}.get(number % 8, 1))
        sizes = [(64, 64 + 32 * (width % 3)) for width, _ in sizes] if bench.is_tiny else sizes
        text = bench.scaled(min(1024, int(chance.lognormvariate(5.0, 0.8)) + 10))
        prompt = max(1, int(text * chance.uniform(0.1, 0.6)))
        examples.append(Example(sizes, prompt, text - prompt))
    return examples


def _scaled_down(published: dict[str, Any], examples: list[Example], layers: int) -> dict[str, Any]:
    """Return Qwen3-VL-8B's config at an eighth of its width, with `layers` layers and a vocabulary cut in proportion.

    The tower has one attention head. It gets the depth and the feed-forward width at which its share of the work is
    nearest the published tower's.
    """
    text = published["text_config"]
    narrower = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    text = text | {name: text[name] // 8 for name in narrower} | {"num_hidden_layers": layers}
    text["vocab_size"] = text["vocab_size"] // 8 * layers // published["text_config"]["num_hidden_layers"]
    vision = published["vision_config"]
    vision = vision | {name: vision[name] // 16 for name in ("hidden_size", "num_heads")}
    vision["out_hidden_size"] = text["hidden_size"]
    towers = [
        vision | {"depth": depth, "intermediate_size": width, "deepstack_visual_indexes": list(range(depth - 1))[:3]}
        for depth in range(2, 9)
        for width in range(144, 577, 16)
    ]
    configs = [{"text_config": text, "vision_config": tower} for tower in towers]
    return min(configs, key=lambda config: abs(_tower_share(config, examples) - _tower_share(published, examples)))


def _tower_share(config: dict[str, Any], examples: list[Example]) -> float:
    """Return the frozen tower's share of the FLOPs of a LoRA step without activation checkpointing."""
    tower = sum(_tower_flops(config["vision_config"], tokens) for one in examples for tokens in one.image_tokens)
    return tower / (tower + sum(_language_flops(config["text_config"], example) for example in examples))


def _tower_flops(vision: dict[str, Any], image_tokens: int) -> float:
    """Count the forward pass on one image. A matmul takes 2 FLOPs for each weight and each row of its input."""
    hidden = vision["hidden_size"]
    patches = _PATCHES_PER_TOKEN * image_tokens
    embedding = 2 * patches * 3 * vision["temporal_patch_size"] * vision["patch_size"] ** 2 * hidden
    block = 2 * patches * hidden * (4 * hidden + 2 * vision["intermediate_size"]) + 4 * patches**2 * hidden
    merged = _PATCHES_PER_TOKEN * hidden
    merger = 2 * image_tokens * merged * (merged + vision["out_hidden_size"])
    return embedding + vision["depth"] * block + (1 + len(vision["deepstack_visual_indexes"])) * merger


def _language_flops(text: dict[str, Any], example: Example) -> float:
    """Count both passes. A frozen weight takes 4 FLOPs a token, and attention's backward pass 2.5 times its forward."""
    queries = text["num_attention_heads"] * text["head_dim"]
    keys = text["num_key_value_heads"] * text["head_dim"]
    weights = text["hidden_size"] * (2 * queries + 2 * keys + 3 * text["intermediate_size"])
    layer = 4 * example.length * weights + 3.5 * 2 * example.length**2 * queries
    return text["num_hidden_layers"] * layer + 4 * example.reply * text["hidden_size"] * text["vocab_size"]


def _save_model(bench: Bench, config: dict[str, Any]) -> Path:
    """Save a random model with Qwen3-VL's processor, and a tokenizer that has a token for each character."""
    token_ids = {name: value for name, value in vars(image_config("qwen3_vl")).items() if name.endswith("_token_id")}
    folder = bench.model("qwen3_vl", **config, **token_ids)
    tokenizer = make_image_tokenizer("qwen3_vl")
    # TRL would train on the newline after a reply's last token, and shardfit would not.
    tokenizer.chat_template = tokenizer.chat_template.replace("<|im_end|>\n", "<|im_end|>")
    tokenizer.save_pretrained(folder)
    settings = {"processor_class": "Qwen3VLProcessor", "image_processor_type": "Qwen2VLImageProcessor"}
    sizes = {"patch_size": 16, "size": {"shortest_edge": 2**12, "longest_edge": 2**24}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | sizes))
    return folder


def _write_data(bench: Bench, examples: list[Example]) -> Path:
    """Write prompts and completions of random letters, with a different blurred JPEG for every image."""
    chance = random.Random(0)
    folder = bench.folder / "images"
    folder.mkdir(exist_ok=True)

    def turn(role: str, letters: int, images: int = 0) -> list[dict[str, Any]]:
        text = "".join(chance.choices(string.ascii_letters, k=letters))
        return [{"role": role, "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}]

    records = []
    for sizes, prompt, reply in examples:
        paths = [folder / f"{chance.getrandbits(32)}.jpg" for _ in sizes]
        for path, size in zip(paths, sizes, strict=True):
            noise((64, 64), int(path.stem)).resize(size, Image.Resampling.BICUBIC).save(path)
        turns = {"prompt": turn("user", prompt, len(sizes)), "completion": turn("assistant", reply)}
        records.append(turns | {"images": list(map(str, paths))})
    (folder / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "data.jsonl"
