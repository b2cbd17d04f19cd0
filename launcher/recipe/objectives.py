"""What each objective needs, and the defaults of its recipe keys. The losses are in `launcher/objectives/`.

This table imports no torch, so that a recipe and the first rows of its data can be checked at once.
"""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ExampleKind:
    """What one row of training data has to be."""

    noun: str
    # The names of the documents that one example becomes. They always stay together in a micro-batch.
    sides: tuple[str, ...] = ("",)
    # The `data.format` that rows are read in. With None, the user's setting or the columns decide.
    format: str | None = None

    @property
    def group_size(self) -> int:
        return len(self.sides)


SINGLE = ExampleKind("example")
PAIR = ExampleKind("pair", sides=("chosen", "rejected"), format="preference")


@dataclass(frozen=True)
class Needs:
    """What an objective asks of the data and of the run."""

    examples: ExampleKind = SINGLE
    # Whether a reference model has to score every document before the first step.
    reference_scores: bool = False
    # Whether the loss compares replies' log-probabilities. Dropout is then off, and a prompt is never a target.
    compares_replies: bool = False


@dataclass(frozen=True)
class ObjectiveKind:
    needs: Needs
    # What `optimizer.lr=auto` means under `method=full`, and for an adapter.
    full_learning_rate: float
    adapter_learning_rate: float
    # The objective's keys in the recipe's `objective` section, with their defaults.
    defaults: dict[str, Any] = field(default_factory=dict)


OBJECTIVES = {
    "sft": ObjectiveKind(Needs(), full_learning_rate=2e-5, adapter_learning_rate=2e-4),
    "dpo": ObjectiveKind(
        Needs(examples=PAIR, reference_scores=True, compares_replies=True),
        full_learning_rate=1e-6,
        adapter_learning_rate=1e-5,
        defaults={"beta": 0.1, "loss": "sigmoid", "label_smoothing": 0, "sft_weight": 0, "reference": None},
    ),
    "simpo": ObjectiveKind(
        Needs(examples=PAIR, compares_replies=True),
        full_learning_rate=1e-6,
        adapter_learning_rate=1e-5,
        defaults={"beta": 2.0, "margin": 0.5},
    ),
    "orpo": ObjectiveKind(
        Needs(examples=PAIR, compares_replies=True),
        full_learning_rate=8e-6,
        adapter_learning_rate=5e-5,
        defaults={"beta": 0.1},
    ),
}
