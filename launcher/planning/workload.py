"""The sequences that a plan is made for: the data's own, or else the longest that the recipe allows."""

from dataclasses import dataclass, field

from launcher.recipe.schema import USUAL_BATCH_SIZE


@dataclass(frozen=True)
class Workload:
    # The longest sequences, longest first; the last stands for all others.
    longest: tuple[int, ...]
    mean_tokens: float
    # The length of the document that an average token is in, which decides the cost of attention.
    document_tokens: float
    longest_document: int
    sequences: int | None = None
    documents_per_sequence: int = 1  # At most.
    # What the data gives a step, where the recipe leaves that to it.
    batch_size: int = USUAL_BATCH_SIZE
    # Each length that an example has before it is cut, with how many have it.
    example_lengths: tuple[tuple[int, int], ...] = field(default=(), compare=False)

    @classmethod
    def of_length(cls, length: int, sequences: int | None = None, documents: int = 1) -> "Workload":
        """Assume sequences of so many documents of that length. For a pair, that is two replies with no prompt."""
        return cls((documents * length,), documents * length, length, length, sequences, documents)

    def examples_past(self, length: int) -> int:
        return sum(count for own, count in self.example_lengths if own > length)

    def most_tokens(self, sequences: int) -> int:
        return sum(self.longest[:sequences]) + self.longest[-1] * max(0, sequences - len(self.longest))
