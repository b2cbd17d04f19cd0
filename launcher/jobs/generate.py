"""`shardfit generate`: a checkpoint's replies to some prompts, and its base's."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.errors import BadInput
from launcher.generation.prompts import Prompt, PromptEncoder, as_plain, checked_prompts, read_prompts
from launcher.generation.responder import Decoding, Reply, Responder
from launcher.hardware.inventory import HardwareFlags, find_hardware, on_the_cpu_without_gpus
from launcher.jobs.trained import describes_the_model, trained_spec
from launcher.model.spec import ModelSpec
from launcher.recipe.compose import load_recipe
from launcher.recipe.schema import Recipe
from launcher.reporting.replies import ReplyPrinter
from launcher.runs.checkpoints.choosing import CheckpointChoice, held_checkpoint
from launcher.runs.checkpoints.store import Checkpoint

log = logging.getLogger(__name__)

# The room that is kept for prompts that have yet to be typed.
_TYPED_TOKENS = 2048


@dataclass(frozen=True)
class PromptOptions:
    """How prompts are templated and replies decoded, and whether the base model answers them too."""

    decoding: Decoding
    with_base: bool = False
    is_raw: bool = False
    system: str | None = None

    def __post_init__(self) -> None:
        if self.is_raw and self.system:
            raise BadInput("--raw leaves a prompt as it is, so it takes no --system.")


def generate_from(
    run: Path,
    wanted: CheckpointChoice,
    overrides: Iterable[str],
    trust: bool,
    flags: HardwareFlags,
    prompts: str | Path | Iterable[Any],
    options: PromptOptions,
    printer: ReplyPrinter | None = None,
) -> list[dict[str, Any]]:
    with held_checkpoint(run, wanted) as checkpoint:
        recipe = load_recipe(checkpoint.path / "recipe.yaml", overrides)
        if isinstance(prompts, Path):
            prompts = read_prompts(prompts, recipe.data)
        elif not isinstance(prompts, Iterator):
            prompts = checked_prompts(prompts)
        spec = trained_spec(run, checkpoint, recipe, trust, describes_the_model)
        return answer(spec, checkpoint, recipe, on_the_cpu_without_gpus(flags), prompts, options, printer)


def answer(
    spec: ModelSpec,
    checkpoint: Checkpoint,
    recipe: Recipe,
    flags: HardwareFlags,
    prompts: Iterable[Prompt],
    options: PromptOptions,
    printer: ReplyPrinter | None = None,
) -> list[dict[str, Any]]:
    """Answer a list of prompts, or each of an iterator's as it comes."""
    tokenizer = spec.tokenizer(recipe.data.chat_template)
    is_chat = checkpoint.manifest.data.has_conversations or tokenizer.chat_template or options.system
    encoder = PromptEncoder(tokenizer, recipe.data, options.is_raw or not is_chat, options.system)
    encoded = list(map(encoder.encode, prompts)) if isinstance(prompts, list) else []
    room = max(map(len, encoded), default=_TYPED_TOKENS) + options.decoding.max_new_tokens
    responder = Responder(spec, checkpoint, recipe, find_hardware(flags, to_run=True), room)
    log.info("Answering with step %d of %d.", checkpoint.manifest.step, checkpoint.manifest.steps)
    # All at once, since swapping the weights of a whole model takes as long as loading it.
    of_base = [responder.reply(ids, options.decoding, of_base=True) for ids in encoded if options.with_base]
    results = []
    for number, prompt in enumerate(prompts):
        ids, base = encoded[number] if encoded else encoder.encode(prompt), None
        if options.with_base:
            base = of_base[number] if of_base else responder.reply(ids, options.decoding, of_base=True)
        show: Callable[[str], None] | None = (
            printer.begin(as_plain(prompt), base.text if base else None) if printer else None
        )
        reply = responder.reply(ids, options.decoding, show=show)
        if printer:
            printer.end(reply.is_cut)
        results.append({"prompt": as_plain(prompt)} | _fields("", reply) | (_fields("base_", base) if base else {}))
    return results


def _fields(prefix: str, reply: Reply) -> dict[str, Any]:
    return {f"{prefix}reply": reply.text, f"{prefix}tokens": reply.tokens, f"{prefix}is_cut": reply.is_cut}
