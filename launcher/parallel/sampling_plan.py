"""The part of a plan that says how the ranks generate replies between two training steps."""

from dataclasses import dataclass


def streamed_layers(layers: int, resident_layers: int) -> list[int]:
    """List the indices of the layers that are gathered anew for each forward pass, when the others stay resident.

    They are spread evenly over the model, so that every pipeline stage already holds about as many of them.
    """
    return [
        layer for layer in range(layers) if (layer + 1) * resident_layers // layers == layer * resident_layers // layers
    ]


@dataclass(frozen=True, kw_only=True)
class SamplingPlan:
    """How a *round* of replies is generated, and what it takes. Each rank decodes its share on a copy of the model."""

    # The fields in this section tell the ranks what to do.

    layers: int
    # How many layers of a rank's copy are gathered once, and stay for the whole round.
    resident_layers: int
    # The memory for the replies that a rank decodes at a time: their KV cache, and their temporary tensors.
    cache_bytes: int

    # The fields in this section are reported to the user.

    # The number of replies in a round, over all ranks.
    replies: int
    longest_prompt: int
    max_new_tokens: int
    # How many tokens of the longest prompts and their replies `cache_bytes` holds.
    cache_tokens: int
    # The memory that the fullest device needs during a round, with its overhead.
    needed_bytes: int
    # The time of a round, if no reply ends before `max_new_tokens`.
    seconds: float
    # The number of rounds in the run, or None if its number of steps is unknown.
    rounds: int | None
    # If the rounds above are those of GRPO's steps: the time of an evaluation's round, and the number of evaluations.
    evaluation_seconds: float = 0
    evaluations: int = 0

    @property
    def total_seconds(self) -> float:
        return self.seconds * (self.rounds or 0) + self.evaluation_seconds * self.evaluations
