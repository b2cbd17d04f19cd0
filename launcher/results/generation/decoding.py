"""What goes into generating one reply, and what comes out. This module does not import torch."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from launcher.data.images.files import ImageFile
from launcher.errors import BadInput

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Decoding:
    """The options for generating a reply. Decoding is greedy if `temperature` is 0, and otherwise samples."""

    max_new_tokens: int = 256
    temperature: float = 0
    top_p: float = 1
    seed: int = 0

    def __post_init__(self) -> None:
        if self.max_new_tokens < 1 or not 0 <= self.temperature < math.inf or not 0 < self.top_p <= 1:
            raise BadInput("--max-new-tokens should be 1 or more, --temperature 0 or more, and --top-p within (0, 1].")
        if self.top_p < 1 and not self.temperature:
            raise BadInput("--top-p is for sampling. Add --temperature 1, or another above 0.")
        if self.seed < 0:
            raise BadInput(f"--seed {self.seed} should be 0 or more.")


@dataclass(frozen=True)
class PromptOptions:
    """How prompts are formatted, how a reply's tokens are chosen, and whether the base model also answers."""

    decoding: Decoding
    with_base: bool = False
    is_raw: bool = False
    system: str | None = None

    def __post_init__(self) -> None:
        if self.is_raw and self.system:
            raise BadInput("--raw leaves a prompt as it is, so it takes no --system.")


@dataclass(frozen=True)
class EncodedPrompt:
    """A prompt's token ids, and its images."""

    ids: list[int]
    images: tuple[ImageFile, ...] = ()
    # Returns the model's arguments for the images, such as `pixel_values`. The pixels take far more memory than the
    # token ids, so they are made only when the prompt is answered.
    image_inputs: Callable[[], dict[str, "Tensor"]] | None = field(default=None, compare=False)
    # Which of this prompt's samples to draw. Copies of a prompt get different replies only if this number differs.
    sample: int = 0
    # The tools that the prompt offers, whose schemas give the types of a call's arguments.
    tools: list[Any] | None = field(default=None, compare=False)

    @cached_property
    def digest(self) -> bytes:
        """A hash of what the model sees. It is the same for every sample of a prompt."""
        return hashlib.sha256(repr((self.ids, [image.digest for image in self.images])).encode()).digest()


@dataclass(frozen=True)
class Reply:
    # The text without special tokens.
    text: str
    # The generated token ids, including the stop token.
    tokens: list[int]
    # Whether generation hit the token limit before it produced a stop token.
    is_cut: bool
    # The text with its special tokens, except for the stop token. Some models mark tool calls with special tokens.
    raw: str = ""
    # The reply with its reasoning and tool calls apart from its content, if a server or the tokenizer has parsed it.
    message: dict[str, Any] | None = None
    # Whether the chat template ended the prompt by opening a block of reasoning, as with `<think>`.
    begins_in_reasoning: bool = False
    # The log-probability with which each of `tokens` was sampled, at the sampling temperature. It is given only by a
    # server that samples for training, whose arithmetic differs from the trainer's.
    log_probs: list[float] | None = None


@dataclass
class Answers:
    """The replies so far, by the index of their prompt."""

    tuned: dict[int, Reply] = field(default_factory=dict)
    base: dict[int, Reply] = field(default_factory=dict)

    def add(self, index: int, of_base: bool, reply: Reply) -> None:
        (self.base if of_base else self.tuned)[index] = reply


# A function that is called with a prompt's index, whether the base model gave the reply, and the reply.
Deliver = Callable[[int, bool, Reply], None]
