"""`shardfit generate` beside transformers, on the same model, prompts, precision and cores. Loading is counted."""

import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
    PreTrainedModel,
)

import launcher
from scripts.benchmarks.harness import Bench

_PROMPTS = 64
_NEW_TOKENS = 128
# A CPU pays for every token of padding, and a GPU for every forward pass.
_CPU_BATCH_SIZES = (8, 16, 32)
_GPU_BATCH_SIZES = (32, 64)
_THINGS = ("saddle", "chain", "bell", "lamp", "pump", "helmet", "basket", "lock", "tyre", "brake")
_EVENTS = ("arrived late", "was scratched", "works well", "is the wrong size", "stopped working", "was missing")
_REQUESTS = (
    "Write a reply to this customer.",
    "Summarise this.",
    "Is this a complaint? Answer in one word.",
    "Explain what the shop should do next.",
)

Replies = list[list[int]]


def replies_a_second(bench: Bench) -> None:
    model = bench.smol if bench.is_tiny else "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts = list(_model_written_prompts(4 if bench.is_tiny else _PROMPTS))
    peer = _Transformers(model, prompts, bench.scaled(_NEW_TOKENS), bench.on_gpus)

    def ours() -> Replies:
        where = {} if bench.on_gpus else {"cpu_ranks": 1}
        return [reply["tokens"] for reply in launcher.generate(model, prompts, max_new_tokens=peer.new_tokens, **where)]

    # Import the libraries and fill the caches. This also tunes malloc, for transformers' runs in this process too.
    launcher.generate(model, prompts[0], max_new_tokens=1)
    own_seconds, replies = _timed(ours)
    lengths = sorted(map(len, peer.prompts))
    sizes = f"prompts of {lengths[0]} to {lengths[-1]} tokens, and {sum(map(len, replies)):,} new tokens"
    print(f"    shardfit: {own_seconds:.1f} s on {torch.get_num_threads()} threads, for {sizes}", flush=True)

    def seconds_of(name: str, run: Callable[[], Replies]) -> float:
        seconds, found = _timed(run)
        same = sum(one == other for one, other in zip(found, replies, strict=True))
        print(f"    {name}: {seconds:.1f} s, and {same} of {len(replies)} replies are ours", flush=True)
        # In 16 bits, rounding changes many replies with the shape of the batch.
        if not bench.on_gpus and same < 0.9 * len(replies):
            raise SystemExit("The two did not do the same work.")
        return seconds

    batch_sizes = bench.some(_GPU_BATCH_SIZES if bench.on_gpus else _CPU_BATCH_SIZES)
    settings = {f"sorted batches of {size}": partial(peer.in_batches, size) for size in batch_sizes}
    settings["generate_batch"] = peer.continuously
    batched = {name: seconds_of(name, run) for name, run in settings.items()}
    best = min(batched, key=batched.__getitem__)
    alone = seconds_of("one at a time", partial(peer.in_batches, 1))

    for what, seconds, target in (("one at a time", alone, 5), (f"its fastest ({best})", batched[best], 1)):
        figures = f"{len(prompts) / own_seconds:.2f} against {len(prompts) / seconds:.2f}"
        bench.judge(f"replies a second over transformers, {what}", seconds / own_seconds, figures, at_least=target)


def _model_written_prompts(count: int) -> Iterator[str]:
    """Yield requests about a customer's message. Most messages are short and a few are long, as in chat data."""
    chance = random.Random(0)
    for _ in range(count):
        sentences = min(30, 1 + int(chance.lognormvariate(1, 0.9)))
        message = " ".join(
            f"The {chance.choice(_THINGS)} from order {chance.randrange(100)} {chance.choice(_EVENTS)}."
            for _ in range(sentences)
        )
        yield f"{message}\n\n{chance.choice(_REQUESTS)}"


def _timed(run: Callable[[], Replies]) -> tuple[float, Replies]:
    started = time.perf_counter()
    replies = run()
    return time.perf_counter() - started, replies


class _Transformers:
    """Greedy replies from plain transformers, in fp32 on the CPU and in the model's own type on a GPU."""

    def __init__(self, name: str | Path, prompts: list[str], new_tokens: int, on_gpus: bool) -> None:
        self._name = name
        self._on_gpus = on_gpus
        self._tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        self._tokenizer.pad_token = self._tokenizer.eos_token
        self.new_tokens = new_tokens
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        self.prompts: list[list[int]] = self._tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids

    def in_batches(self, size: int) -> Replies:
        model = self._load()
        order = sorted(range(len(self.prompts)), key=lambda index: len(self.prompts[index]))
        replies: Replies = [[] for _ in order]
        for start in range(0, len(order), size):
            indices = order[start : start + size]
            batch = self._tokenizer.pad({"input_ids": [self.prompts[index] for index in indices]}, return_tensors="pt")
            output = model.generate(**batch.to(model.device), generation_config=self._greedy())
            for index, tokens in zip(indices, output[:, batch.input_ids.shape[1] :].tolist(), strict=True):
                stop = self._tokenizer.eos_token_id
                replies[index] = tokens[: tokens.index(stop) + 1] if stop in tokens else tokens
        return replies

    def continuously(self) -> Replies:
        # Give it room for all the replies at once. By default it fills the memory, which takes a minute on the CPU.
        page = ContinuousBatchingConfig().page_size
        pages = sum(-(-(len(prompt) + self.new_tokens) // page) for prompt in self.prompts)
        room = ContinuousBatchingConfig(num_blocks=2 * pages, max_batch_tokens=None if self._on_gpus else 512)
        outputs = self._load().generate_batch(self.prompts, self._greedy(), room)
        by_prompt = {tuple(output.prompt_ids): list(output.generated_tokens) for output in outputs.values()}
        return [by_prompt.get(tuple(prompt), []) for prompt in self.prompts]

    def _greedy(self) -> GenerationConfig:
        stop = self._tokenizer.eos_token_id
        return GenerationConfig(do_sample=False, max_new_tokens=self.new_tokens, eos_token_id=stop, pad_token_id=stop)

    def _load(self) -> PreTrainedModel:
        model = AutoModelForCausalLM.from_pretrained(self._name, dtype="auto" if self._on_gpus else torch.float32)
        return model.cuda() if self._on_gpus else model
