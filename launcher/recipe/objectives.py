"""What each training objective needs, and the defaults of its recipe keys. The losses are in `launcher/objectives/`.

This module does not import torch, so a recipe and the first rows of its data can be checked without that slow import.
"""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ExampleKind:
    """The kind of example that an objective trains on: a single example, or a preference pair."""

    noun: str
    # The names of the token sequences that one example becomes. A preference pair becomes two, "chosen" and "rejected".
    # The sequences of one example always stay in the same micro-batch.
    sides: tuple[str, ...] = ("",)
    # The `data.format` that this kind of example requires, such as `preference`. None means that no format is
    # required: the user may set `data.format`, or leave it to be detected from the data's columns.
    format: str | None = None
    # Whether each row has a label that says if its reply is desirable. A preference pair then serves as two rows.
    is_rated: bool = False

    @property
    def group_size(self) -> int:
        return len(self.sides)

    @property
    def sums_replies(self) -> bool:
        """Whether the loss is computed from each reply's summed log-probability, and not from single tokens."""
        return self.group_size > 1 or self.is_rated


SINGLE = ExampleKind("example")
RATED = ExampleKind("row", is_rated=True)
PAIR = ExampleKind("pair", sides=("chosen", "rejected"), format="preference")
# A row that needs no reply, because the model writes its own.
PROMPT = ExampleKind("prompt")


@dataclass(frozen=True)
class Needs:
    """What a training objective requires of the data and of the run."""

    examples: ExampleKind = SINGLE
    # Whether a reference model must compute the log-probability of every reply before training starts, as in DPO.
    reference_scores: bool = False
    # Whether the loss compares the log-probabilities of two replies. If so, dropout must be off, and prompt tokens
    # cannot be trained on.
    compares_replies: bool = False
    # Whether a teacher model must run over the data before training starts, as in distillation.
    teacher: bool = False

    @property
    def samples_replies(self) -> bool:
        """Whether each step trains on replies that the model has just written, as in GRPO."""
        return self.examples == PROMPT


@dataclass(frozen=True)
class ObjectiveKind:
    needs: Needs
    # The learning rates that `optimizer.lr=auto` chooses for full fine-tuning and for training an adapter.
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
    "kto": ObjectiveKind(
        Needs(examples=RATED, reference_scores=True, compares_replies=True),
        full_learning_rate=1e-6,
        adapter_learning_rate=1e-5,
        defaults={"beta": 0.1, "desirable_weight": 1, "undesirable_weight": 1, "reference": None},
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
    "distill": ObjectiveKind(
        Needs(teacher=True),
        full_learning_rate=2e-5,
        adapter_learning_rate=2e-4,
        defaults={
            "teacher": None,
            "divergence": "forward",
            "temperature": 1,
            "sft_weight": 0,
            "teacher_strategy": "auto",
            "store": None,
        },
    ),
    "grpo": ObjectiveKind(
        Needs(examples=PROMPT, compares_replies=True),
        full_learning_rate=1e-6,
        adapter_learning_rate=1e-5,
        defaults={"reward": {}, "group_size": 8, "temperature": 1, "max_new_tokens": 256, "server": None},
    ),
}
