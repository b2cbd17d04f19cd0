"""Tokenizing prompts in the format that the model was trained on."""

import copy
from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

from launcher.data.chat.encoder import ChatEncoder, start_added_by_processor
from launcher.data.chat.literals import Literals
from launcher.data.chat.rendering import Rendering
from launcher.data.chat.stops import find_stops
from launcher.data.chat.system_prompt import with_system_prompt
from launcher.data.chat.template import ChatTemplate
from launcher.data.examples import Conversation, Tokens
from launcher.data.images.expanding import ExpandedText, Placement
from launcher.data.images.files import IMAGE_MARK, ImageFile
from launcher.data.messages import as_text
from launcher.errors import BadInput
from launcher.recipe.schema import DataSection
from launcher.results.generation.decoding import EncodedPrompt
from launcher.results.generation.prompt_images import images_of
from launcher.results.generation.prompts import Prompt, is_one_question

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase

    from launcher.data.images.processor import Processor
    from launcher.model.spec import ModelSpec

# To reject a huge prompt quickly, only a prefix of each prompt is tokenized at first. The prefix's length in characters
# is this number times the model's context length in tokens.
_MOST_CHARACTERS_PER_TOKEN = 16


class PromptEncoder:
    """Tokenizes prompts with the run's chat template. With `is_raw`, a text prompt is tokenized with no template."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        data: DataSection,
        is_raw: bool,
        system: str | None,
        limit: int | None,
        processor: "Processor | None" = None,
    ) -> None:
        """`system` overrides the run's system prompt. `limit` is the model's context length in tokens, if any.

        `processor` is needed for prompts with images, and `tokenizer` must then be the processor's tokenizer.
        """
        self._processor = processor
        self._data = data
        self.tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer, data)
        self._is_raw = is_raw
        self._system = data.system_prompt if system is None else system
        self._limit = limit

    @classmethod
    def for_model(
        cls,
        spec: "ModelSpec",
        data: DataSection,
        *,
        has_images: bool,
        has_conversations: bool,
        is_raw: bool = False,
        system: str | None = None,
    ) -> Self:
        """Return the encoder for a model that was trained with the settings `data`.

        `has_images` and `has_conversations` say whether the prompts or the model's training data have those.
        """
        if has_images and not spec.traits.vision.towers:
            raise BadInput(
                f"a prompt has images, and {spec.source.repository.name} takes only text. Leave --image out, or for a "
                "file of prompts add data.ignore_columns=<the column of images>."
            )
        # A run on images rendered all its examples with the processor's chat template, even those without an image.
        processor = spec.processor(data) if has_images else None
        if processor:
            # A very narrow image can exceed `data.image_tokens` even after resizing. Accept it here, as an inference
            # server would.
            processor.budget = None
        tokenizer = processor.tokenizer if processor else spec.tokenizer(data.chat_template)
        is_chat = has_conversations or tokenizer.chat_template or system
        # A prompt must be shorter than `limit` tokens. That is the context length in the model's config, or the run's
        # `data.max_length` if the run trained on longer sequences.
        limit = spec.trained_length and max(spec.trained_length, data.length_limit(spec.trained_length))
        return cls(tokenizer, data, is_raw or not is_chat, system, limit, processor)

    def encode(self, prompt: Prompt) -> EncodedPrompt:
        if not (prompt.strip() if isinstance(prompt, str) else prompt.messages):
            raise BadInput("a prompt is empty.")
        images = images_of(prompt)
        try:
            if isinstance(prompt, str) and self._is_raw:
                text = as_text(prompt, "a prompt")
                return EncodedPrompt(self._tokenize(text, self.tokenizer, add_special_tokens=True))
            text = self._render(prompt)
            expanded = self._expand(text, images, self._processor) if self._processor else text
            tokenizer = self._literals.tokenizer_for(expanded)
            ids = self._tokenize(expanded, tokenizer, add_special_tokens=False)
        except ValueError as error:
            raise BadInput(f"{error}.") from None
        tools = None if isinstance(prompt, str) else prompt.tools
        if not images:
            return EncodedPrompt(ids, tools=tools)
        assert self._processor
        return EncodedPrompt(ids, images, partial(_image_inputs, self._processor, tokenizer, text, images), tools=tools)

    def without_limit(self) -> Self:
        """Return an encoder that also takes prompts which are longer than the model's context."""
        encoder = copy.copy(self)
        encoder._limit = None
        return encoder

    def placements(self, prompt: Prompt, ids: Sequence[int]) -> tuple[Placement, ...]:
        """Locate a prompt's images among `ids`, which `encode` gave for that prompt."""
        if not (images := images_of(prompt)):
            return ()
        assert self._processor
        return ExpandedText(self._render(prompt), images, self._processor).with_placements(Tokens(ids)).images

    def _render(self, prompt: Prompt) -> str:
        """Return the text that the model continues. It has the processor's placeholder for each image."""
        if isinstance(prompt, str):
            prompt = Conversation([{"role": "user", "content": as_text(prompt, "a prompt")}], None, [])
        if self._is_raw and prompt.images and is_one_question(prompt):
            image_text = ChatEncoder(self.tokenizer, self._data, (), self._processor).image_text()
            text = prompt.messages[0]["content"].replace(IMAGE_MARK, image_text)
        else:
            conversation = self._literals.hidden(with_system_prompt(prompt, self._system))
            text = Rendering.of(self._template, conversation, set()).asking()
        return start_added_by_processor(self.tokenizer, text) + text if self._processor else text

    @staticmethod
    def _expand(text: str, images: Sequence[ImageFile], processor: "Processor") -> str:
        try:
            return ExpandedText(text, images, processor).text
        except ValueError as error:
            raise ValueError(f"a prompt cannot be used: {error}") from None

    @cached_property
    def _literals(self) -> Literals:
        return Literals(self.tokenizer, find_stops(self._template, (), has_tools=False))

    def _tokenize(self, text: str, tokenizer: "PreTrainedTokenizerBase", add_special_tokens: bool) -> list[int]:
        """Return a prompt's token ids. Raise `BadInput` if their number reaches the model's context length.

        A prefix of the text is tokenized first, and is lengthened until it reaches that limit or is the whole text. A
        huge prompt is thus rejected without tokenizing all of it.
        """
        limit = self._limit
        characters = _MOST_CHARACTERS_PER_TOKEN * limit if limit else len(text)
        while True:
            ids = tokenizer(text[:characters], add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
            is_whole = characters >= len(text)
            if limit and len(ids) >= limit:
                count = f"{len(ids):,}" if is_whole else f"about {round(len(ids) * len(text) / characters, -3):,.0f}"
                raise BadInput(
                    f"a prompt has {count} tokens, and this model's positions end at {limit:,}. Shorten it; in a "
                    "text file, each line is one prompt."
                )
            if is_whole:
                return list(ids)
            characters *= 4


def _image_inputs(
    processor: "Processor", tokenizer: "PreTrainedTokenizerBase", text: str, images: Sequence[ImageFile]
) -> dict[str, "Tensor"]:
    """Return the model's arguments for a prompt's images. `text` has the processor's placeholder for each image."""
    from launcher.data.images.decoding import decode_image

    # Some of the processor's outputs, such as `token_type_ids`, have one value per token. They must line up with the
    # prompt's token ids, so the processor must use the same tokenizer.
    processor = copy.copy(processor)
    processor.stock = copy.copy(processor.stock)
    processor.stock.tokenizer = tokenizer
    inputs = processor.model_inputs([decode_image(image.path) for image in images], text)
    del inputs["input_ids"]
    return inputs
