"""The rows that a plan is made for: the data's own, or else the longest that the recipe allows."""

from dataclasses import dataclass

import numpy as np

from launcher.data.batches import Rows


@dataclass(frozen=True)
class Workload:
    # The longest rows, longest first; the last stands for all others.
    longest: tuple[int, ...]
    mean_tokens: float
    # The length of the document that an average token is in, which decides the cost of attention.
    document_tokens: float
    longest_document: int
    rows: int | None = None
    documents_per_row: int = 1  # At most.

    @classmethod
    def of_length(cls, length: int, rows: int | None = None) -> "Workload":
        return cls((length,), length, length, length, rows)

    @classmethod
    def of_rows(cls, training: Rows, held_out: Rows | None, batch_size: int) -> "Workload":
        sets = [training, held_out] if held_out else [training]
        sizes = [rows.sizes() for rows in sets]
        lengths = training.corpus.lengths.astype(float)
        return cls(
            longest=tuple(sorted((size for some in sizes for size in some), reverse=True)[:batch_size]),
            mean_tokens=float(np.mean(sizes[0])),
            document_tokens=float(lengths @ lengths / lengths.sum()),
            longest_document=max(int(rows.corpus.lengths.max()) for rows in sets),
            rows=len(training),
            documents_per_row=max(len(row) for rows in sets for row in rows.rows),
        )

    def most_tokens(self, rows: int) -> int:
        return sum(self.longest[:rows]) + self.longest[-1] * max(0, rows - len(self.longest))
