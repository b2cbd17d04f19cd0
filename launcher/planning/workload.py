"""The sequences that a plan is made for: those in the data, or else the longest that the recipe allows."""

from dataclasses import dataclass, field

from launcher.recipe.schema import USUAL_BATCH_SIZE


@dataclass(frozen=True)
class Workload:
    """The lengths, in tokens, of a job's sequences. A sequence is one or more documents that are packed together."""

    # The lengths of the longest sequences, in decreasing order. All other sequences are taken to equal the last.
    longest: tuple[int, ...]
    mean_tokens: float
    # The length of the document that an average token is in, which decides the cost of attention.
    document_tokens: float
    longest_document: int
    # How many sequences the data has, if that is known.
    sequences: int | None = None
    # The most documents in any sequence.
    documents_per_sequence: int = 1
    # The sequences in a step under `train.batch_size=auto`, which depends on the data.
    batch_size: int = USUAL_BATCH_SIZE
    # A histogram of the examples' lengths before truncation, as (length, count) pairs.
    example_lengths: tuple[tuple[int, int], ...] = field(default=(), compare=False)

    @classmethod
    def of_length(cls, length: int, sequences: int | None = None, documents: int = 1) -> "Workload":
        """Assume that every sequence has `documents` documents of `length` tokens, with no shared prefix."""
        return cls(
            longest=(documents * length,),
            mean_tokens=documents * length,
            document_tokens=length,
            longest_document=length,
            sequences=sequences,
            documents_per_sequence=documents,
        )

    def examples_past(self, length: int) -> int:
        """Count the examples that are longer than `length`."""
        return sum(count for example_length, count in self.example_lengths if example_length > length)

    def most_tokens(self, sequences: int) -> int:
        """Return the most tokens that any `sequences` sequences can have together."""
        return sum(self.longest[:sequences]) + self.longest[-1] * max(0, sequences - len(self.longest))
