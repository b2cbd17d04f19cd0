"""Generating replies to prompts with a trained model, and optionally with its base model for comparison."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from launcher.errors import BadInput
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.reporting.replies import ReplyPrinter
from launcher.results.generation.decoding import Decoding, EncodedPrompt, Reply
from launcher.results.generation.encoding import PromptEncoder
from launcher.results.generation.prompt_images import images_of, with_images_named
from launcher.results.generation.prompts import Prompt, as_plain
from launcher.results.generation.responder import Responder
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
    # Whether prompts that have not arrived yet will have images.
    expects_images: bool = False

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
    has_images = options.expects_images or (isinstance(prompts, list) and any(map(images_of, prompts)))
    encoder = _encoder_for(trained, options, has_images)
    encoded = list(map(encoder.encode, prompts)) if isinstance(prompts, list) else []
    room = max((len(one.ids) for one in encoded), default=_TYPED_TOKENS) + options.decoding.max_new_tokens
    responder = Responder(trained, find_hardware(flags, to_run=True), room, has_images)
    log.info("Answering with %s.", trained.title)

    def reply_to(prompt: Prompt, ids: EncodedPrompt, of_base: bool, show: Callable[[str], None] | None = None) -> Reply:
        return responder.reply(ids, options.decoding, of_base, show)

    # Generate all the base model's replies first, so that the weights are not swapped for every prompt. For a fully
    # fine-tuned model, each swap between base and trained weights takes as long as loading the model.
    of_base = []
    if options.with_base and encoded:
        of_base = [reply_to(prompt, ids, of_base=True) for prompt, ids in zip(prompts, encoded, strict=True)]
    results = []
    for number, prompt in enumerate(prompts):
        if images_of(prompt) and not has_images:
            raise BadInput("a prompt has images, and the model was loaded without them. Give the prompts as a list.")
        ids = encoded[number] if encoded else encoder.encode(prompt)
        base = None
        if options.with_base:
            base = of_base[number] if of_base else reply_to(prompt, ids, of_base=True)
        show = printer.begin(as_plain(with_images_named(prompt)), base.text if base else None) if printer else None
        reply = reply_to(prompt, ids, of_base=False, show=show)
        if printer:
            printer.end(reply.is_cut)
        result: dict[str, Any] = {"prompt": as_plain(prompt)}
        if images := images_of(prompt):
            result["images"] = [str(image.path) for image in images]
        results.append(result | _fields("", reply) | (_fields("base_", base) if base else {}))
    return results


def _encoder_for(trained: TrainedModel, options: PromptOptions, has_images: bool) -> PromptEncoder:
    was_run_on_images = bool(trained.record.images and trained.record.images.backend)
    return PromptEncoder.for_model(
        trained.spec,
        trained.recipe.data,
        has_images=has_images or was_run_on_images,
        has_conversations=trained.record.has_conversations,
        is_raw=options.is_raw,
        system=options.system,
    )


def _fields(prefix: str, reply: Reply) -> dict[str, Any]:
    return {f"{prefix}reply": reply.text, f"{prefix}tokens": reply.tokens, f"{prefix}is_cut": reply.is_cut}
