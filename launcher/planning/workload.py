"""The sequence lengths that the planner plans for.

They are measured in the data if it is available. Otherwise every sequence is assumed to have the maximum length.
"""

import json
import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from launcher.data.batches import automatic_batch_size
from launcher.recipe.schema import USUAL_BATCH_SIZE

if TYPE_CHECKING:
    from launcher.data.images.processor import Processor

# The width and height in pixels that the planner assumes for an image if it has not measured the data.
_LARGE_PAGE = (4096, 4096)
# Do not suggest a `data.image_tokens` below this, unless a quarter of the largest image's tokens is lower still.
_LOWEST_BUDGET_WORTH_OFFERING = 256


def budgets_below(image_tokens: int) -> list[int]:
    """List the values of `data.image_tokens` that are worth suggesting if the largest image has `image_tokens`.

    They are powers of two, highest first. For example, 3,000 tokens give 2,048, 1,024, 512 and 256.
    """
    lowest = min(_LOWEST_BUDGET_WORTH_OFFERING, image_tokens // 4)
    powers = (2**exponent for exponent in reversed(range((image_tokens - 1).bit_length())))
    return [budget for budget in powers if budget >= lowest]


@dataclass(frozen=True)
class ImageLoad:
    """The images in a job's sequences. An *image token* is a token whose embedding comes from the vision tower."""

    # The image processor's settings, as JSON.
    settings: str
    # The width and height of the image that costs the most, and its number of image tokens.
    largest_size: tuple[int, int]
    largest_tokens: int
    mean_tokens: float
    # The mean, over all image tokens, of the size in tokens of the image that a token is in. The cost of the vision
    # tower's attention per token is proportional to this size.
    typical_tokens: float
    # The fraction of all tokens that are image tokens.
    mean_share: float = 1
    # The most image tokens in any sequence, divided by the length of the longest sequence.
    most_share: float = 1
    # Maps each lower value of `data.image_tokens` (see `budgets_below`) to the length in tokens that the longest
    # document would have with that value.
    longest_document_at: dict[int, int] = field(default_factory=dict, compare=False)

    @classmethod
    def assumed(cls, processor: "Processor") -> "ImageLoad":
        """Return a worst-case `ImageLoad`, in which sequences hold only images of the processor's maximum size."""
        tokens = processor.expansion(*_LARGE_PAGE).image_tokens
        settings = json.dumps(processor.settings)
        return cls(settings, _LARGE_PAGE, largest_tokens=tokens, mean_tokens=tokens, typical_tokens=tokens)

    def limited_to(self, largest: "ImageLoad") -> "ImageLoad":
        """Return a copy with the image sizes capped at that of the largest image in `largest`, and its settings."""
        return replace(
            self,
            settings=largest.settings,
            largest_size=largest.largest_size,
            largest_tokens=largest.largest_tokens,
            mean_tokens=min(self.mean_tokens, largest.largest_tokens),
            typical_tokens=min(self.typical_tokens, largest.largest_tokens),
        )


@dataclass(frozen=True)
class PromptLoad:
    """The prompts that a job replies to in each round of generation. Lengths are in tokens."""

    count: int
    longest: int
    mean: float
    # The most images in one prompt.
    most_images: int = 0


@dataclass(frozen=True)
class GroupLoad:
    """The prompts of a job that samples a group of replies to each. Lengths are in tokens."""

    size: int
    longest_prompt: int
    mean_prompt: float
    reply_tokens: int
    # Whether the replies of a group that are in one micro-batch share one copy of their prompt.
    shares_prompts: bool


@dataclass(frozen=True)
class Workload:
    """The lengths, in tokens, of a job's sequences. A sequence is one or more documents that are packed together."""

    # The lengths of the longest sequences, in decreasing order. Any other sequence is assumed to be as long as the last
    # one listed.
    longest: tuple[int, ...]
    mean_tokens: float
    # The mean, over all tokens, of the length of the document that a token is in. The cost of attention per token is
    # proportional to this length.
    document_tokens: float
    longest_document: int
    # How many sequences the data has, if that is known.
    sequences: int | None = None
    # The most documents in any sequence.
    documents_per_sequence: int = 1
    # The number of sequences per step if `train.batch_size` is `auto`. It is chosen from the data.
    batch_size: int = USUAL_BATCH_SIZE
    # A histogram of the examples' lengths before truncation, as (length, count) pairs.
    example_lengths: tuple[tuple[int, int], ...] = field(default=(), compare=False)
    # The images that were measured in the data, if it has any.
    images: ImageLoad | None = None
    # The held-out prompts that were measured in the data, if the job has task metrics.
    prompts: PromptLoad | None = None
    # The most images in any training document.
    most_images: int = 0
    # For GRPO, how each step's replies are sampled. `sequences` and `batch_size` then count prompts, and the other
    # fields describe a prompt with one reply.
    groups: GroupLoad | None = None

    @classmethod
    def of_length(
        cls, length: int, sequences: int | None = None, documents: int = 1, images: ImageLoad | None = None
    ) -> "Workload":
        """Return a workload in which every sequence has `documents` documents of `length` tokens each.

        Each document is counted in full, even if two documents could share one copy of a prompt, as in a DPO pair.
        """
        return cls(
            longest=(documents * length,),
            mean_tokens=documents * length,
            document_tokens=length,
            longest_document=length,
            sequences=sequences,
            documents_per_sequence=documents,
            images=images,
        )

    @classmethod
    def of_tokens(cls, tokens: int, length: int, documents: int = 1) -> "Workload":
        """Return the workload of data that has `tokens` tokens in all, in sequences like those of `of_length`."""
        sequences = math.ceil(tokens / (documents * length))
        return replace(cls.of_length(length, sequences, documents), batch_size=automatic_batch_size(sequences))

    def shortened(self, length: int, documents: int) -> "Workload":
        """Return the worst-case workload if this data's documents were truncated to `length` tokens.

        In that workload, every sequence has `documents` documents of exactly that length.
        """
        # Truncation may leave a document with nothing but image tokens.
        images = self.images and replace(self.images, most_share=1)
        shortened = Workload.of_length(length, self.sequences, documents, images)
        return replace(shortened, batch_size=self.batch_size, prompts=self.prompts, most_images=self.most_images)

    def with_replies(self, group_size: int, reply_tokens: int, limit: int | None, shares_prompts: bool) -> "Workload":
        """Treat this workload's sequences as prompts, and return the workload of training on full-length replies.

        `limit` is the number of the model's positions, if they end.
        """
        prompt = self.longest_document
        length = min(prompt + reply_tokens, limit or math.inf)
        mean = min(self.mean_tokens + reply_tokens, length)
        # Replies may be short, so a micro-batch may still be as full of images as the prompts are.
        images = self.images and replace(self.images, mean_share=self.images.mean_share * self.mean_tokens / mean)
        return replace(
            self,
            longest=(int(length),),
            mean_tokens=mean,
            document_tokens=mean,
            longest_document=int(length),
            documents_per_sequence=group_size,
            images=images,
            groups=GroupLoad(group_size, prompt, self.mean_tokens, reply_tokens, shares_prompts),
        )

    def mean_tokens_at(self, micro_batch_size: int) -> float:
        """Return the mean number of tokens computed for a sequence. A larger micro-batch repeats fewer prompts."""
        groups = self.groups
        if not (groups and groups.shares_prompts):
            return self.mean_tokens
        reply = max(1.0, self.mean_tokens - groups.mean_prompt)
        return reply + groups.mean_prompt * math.ceil(groups.size / micro_batch_size) / groups.size

    def examples_past(self, length: int) -> int:
        """Count the examples that are longer than `length`."""
        return sum(count for example_length, count in self.example_lengths if example_length > length)

    def most_tokens(self, sequences: int) -> int:
        """Return the largest total number of tokens that a batch of `sequences` sequences can have."""
        tokens = sum(self.longest[:sequences]) + self.longest[-1] * max(0, sequences - len(self.longest))
        groups = self.groups
        if not (groups and groups.shares_prompts):
            return tokens
        # Each reply has its own copy of the prompt's last token. The ranks pack replies into however many tokens the
        # plan allows, so this holds even if a micro-batch mixes more groups.
        shared = math.ceil(sequences / groups.size) * (groups.longest_prompt - 1)
        return min(tokens, shared + sequences * (groups.reply_tokens + 1))
