"""What `shardfit evaluate` has found out about a model, and the form in which `--json` prints it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from launcher.results.generation.decoding import Reply
from launcher.results.judging.scores import Difference, Scores, compare


@dataclass(frozen=True)
class Losses:
    """The outcome of the job that measures a model's loss."""

    # The means, such as `loss`, and the sizes of the data. The base model's names begin with `base_`.
    summary: dict[str, Any]
    # A hash of the target tokens. Two models' losses can be compared only if they predicted the same tokens.
    tokens: str
    # Each example's summed loss, by its number in the data.
    by_example: dict[int, float]
    base_by_example: dict[int, float] | None
    # In distillation, the teacher, its inputs and the loss's settings. Losses with the same terms can be compared.
    teaching_terms: tuple[object, ...] | None = None


@dataclass
class Assessment:
    """One model's losses, and the scores of its replies. Either may be missing."""

    place: str
    losses: Losses | None = None
    scores: Scores | None = None
    base_scores: Scores | None = None
    # The number of replies, and how many of them reached the token limit.
    counts: dict[str, int] = field(default_factory=dict)

    @property
    def has_base(self) -> bool:
        return bool(self.losses and self.losses.base_by_example)

    def add_replies(self, replies: list[Reply], scores: Scores, of_base: bool = False) -> None:
        cut = sum(reply.is_cut for reply in replies)
        if of_base:
            self.base_scores = scores
            self.counts["base_replies_cut"] = cut
        else:
            self.scores = scores
            self.counts |= {"replies": len(replies), "replies_cut": cut}

    def as_json(self) -> dict[str, Any]:
        differences: dict[str, Difference] = {}
        if self.losses and self.losses.base_by_example:
            differences |= _loss_difference(self.losses.by_example, self.losses.base_by_example)
        if self.scores and self.base_scores:
            differences |= compare(self.scores, self.base_scores)
        return {
            "run": self.place,
            **(self.losses.summary if self.losses else {}),
            **self.counts,
            "metrics": self.scores.means() if self.scores else {},
            "base_metrics": self.base_scores.means() if self.base_scores else {},
            "intervals": self.scores.intervals() if self.scores else {},
            "base_intervals": self.base_scores.intervals() if self.base_scores else {},
            "differences": {name: asdict(difference) for name, difference in differences.items()},
        }


def side_by_side(assessments: list[Assessment]) -> dict[str, Any]:
    """Return several models' results. Each model's `differences` compare it with the first model."""
    first = assessments[0]
    models = [first.as_json()]
    for other in assessments[1:]:
        differences: dict[str, Difference] = {}
        if other.losses and first.losses and _are_comparable(other.losses, first.losses):
            differences |= _loss_difference(other.losses.by_example, first.losses.by_example)
        if other.scores and first.scores:
            differences |= compare(other.scores, first.scores)
        models.append(other.as_json() | {"differences": {name: asdict(one) for name, one in differences.items()}})
    return {"models": models}


def _are_comparable(losses: Losses, other: Losses) -> bool:
    """Return whether two losses measure the same on the same tokens. A loss on pairs depends on its reference."""
    are_cross_entropies = "perplexity" in losses.summary and "perplexity" in other.summary
    share_a_teacher = losses.teaching_terms is not None and losses.teaching_terms == other.teaching_terms
    has_same_data = losses.tokens == other.tokens and losses.by_example.keys() == other.by_example.keys()
    return (are_cross_entropies or share_a_teacher) and has_same_data


def _loss_difference(losses: dict[int, float], baseline: dict[int, float]) -> dict[str, Difference]:
    """Compare two models' losses, example by example. The difference is how much lower an example's summed loss is."""
    ours = Scores({"loss": [-losses[number] for number in losses]})
    theirs = Scores({"loss": [-baseline[number] for number in losses]})
    return compare(ours, theirs)
