"""Generating replies to prompts with a trained model, and optionally with its base model for comparison."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from launcher.errors import BadInput
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.reporting.replies import ReplyPrinter
from launcher.results.generation.prompt_images import images_of, with_images_named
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
    room = max(map(len, encoded), default=_TYPED_TOKENS) + options.decoding.max_new_tokens
    responder = Responder(trained, find_hardware(flags, to_run=True), room, has_images)
    log.info("Answering with %s.", trained.title)

    def reply_to(prompt: Prompt, ids: list[int], of_base: bool, show: Callable[[str], None] | None = None) -> Reply:
        return responder.reply(ids, options.decoding, of_base, show, encoder.image_inputs(prompt))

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
    spec = trained.spec
    data = trained.recipe.data
    if has_images and not spec.traits.vision.towers:
        raise BadInput(
            f"a prompt has images, and {spec.source.repository.name} takes only text. Leave --image out, or for a "
            "file of prompts add data.ignore_columns=<the column of images>."
        )
    # A run on images rendered all its examples with the processor's chat template, even those without an image.
    was_run_on_images = trained.record.images and trained.record.images.backend
    processor = spec.processor(data) if has_images or was_run_on_images else None
    if processor:
        # A very narrow image can exceed `data.image_tokens` even after resizing. Accept it here, as an inference server
        # would.
        processor.budget = None
    tokenizer = processor.tokenizer if processor else spec.tokenizer(data.chat_template)
    is_chat = trained.record.has_conversations or tokenizer.chat_template or options.system
    # A prompt must be shorter than `limit` tokens. That is the context length in the model's config, or the run's
    # `data.max_length` if the run trained on longer sequences.
    limit = spec.trained_length and max(spec.trained_length, data.length_limit(spec.trained_length))
    return PromptEncoder(tokenizer, data, options.is_raw or not is_chat, options.system, limit, processor)


def _fields(prefix: str, reply: Reply) -> dict[str, Any]:
    return {f"{prefix}reply": reply.text, f"{prefix}tokens": reply.tokens, f"{prefix}is_cut": reply.is_cut}
