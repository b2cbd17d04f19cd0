"""Generating replies to prompts with a trained model, and optionally with its base model for comparison."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from launcher.errors import BadInput
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.reporting.replies import ReplyPrinter
from launcher.results.generation.prompts import Prompt, PromptEncoder, as_plain
from launcher.results.generation.responder import Decoding, Reply, Responder
from launcher.results.trained_model import TrainedModel

log = logging.getLogger(__name__)

# The prompt length, in tokens, for which memory is reserved when prompts are typed interactively and so are not known
# in advance.
_TYPED_TOKENS = 2048


@dataclass(frozen=True)
class PromptOptions:
    """The options for answering prompts.

    They say how a prompt is formatted, how a reply's tokens are chosen, and whether the base model also answers.
    """

    decoding: Decoding
    with_base: bool = False
    is_raw: bool = False
    system: str | None = None

    def __post_init__(self) -> None:
        if self.is_raw and self.system:
            raise BadInput("--raw leaves a prompt as it is, so it takes no --system.")


def answer(
    trained: TrainedModel,
    flags: HardwareFlags,
    prompts: Iterable[Prompt],
    options: PromptOptions,
    printer: ReplyPrinter | None = None,
) -> list[dict[str, Any]]:
    """Generate a reply to each prompt, and return one dict per prompt, with the prompt and its reply.

    If `prompts` is an iterator and not a list, as with interactive input, each prompt is answered when it arrives.
    """
    spec, recipe = trained.spec, trained.recipe
    tokenizer = spec.tokenizer(recipe.data.chat_template)
    is_chat = trained.record.has_conversations or tokenizer.chat_template or options.system
    # A prompt must be shorter than `limit` tokens. That is the context length in the model's config, or the run's
    # `data.max_length` if the run trained on longer sequences.
    limit = spec.trained_length and max(spec.trained_length, recipe.data.length_limit(spec.trained_length))
    encoder = PromptEncoder(tokenizer, recipe.data, options.is_raw or not is_chat, options.system, limit)
    encoded = list(map(encoder.encode, prompts)) if isinstance(prompts, list) else []
    room = max(map(len, encoded), default=_TYPED_TOKENS) + options.decoding.max_new_tokens
    responder = Responder(trained, find_hardware(flags, to_run=True), room)
    log.info("Answering with %s.", trained.title)
    # Generate all the base model's replies first, so that the weights are not swapped for every prompt. For a fully
    # fine-tuned model, each swap between base and trained weights takes as long as loading the model.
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
