"""Turning one step's sampled replies into documents to train on, and packing those into micro-batches.

A *rollout* is one sampled reply with its reward, and a *group* is the rollouts of one prompt. Each rollout becomes a
document: the prompt, and then the reply as targets. Documents of a group that are in the same micro-batch share one
copy of their prompt. The packing depends on the plan, but the step's gradient does not.
"""

import heapq
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property

import numpy as np

from launcher.data.batches import Batch, PackedSequence, SequenceSet
from launcher.data.corpus import Corpus
from launcher.data.examples import NO_TARGET
from launcher.data.images.expanding import cut_outside_images
from launcher.data.images.table import ImageTable

# Added to a group's standard deviation, so that rewards which barely differ do not get huge advantages.
_EPSILON = 1e-4


@dataclass(frozen=True)
class Rollout:
    reply_ids: list[int]
    reply: str
    # None if no metric applies to the reply.
    reward: float | None
    # Each metric's own value, if the reward has several.
    rewards: dict[str, float | None] = field(default_factory=dict)
    # The log-probability of each token according to the server that sampled it, if a server did.
    log_probs: list[float] | None = None


@dataclass(frozen=True)
class Group:
    # The prompt's index among the documents of the prompts' corpus.
    prompt: int
    rollouts: list[Rollout]

    @property
    def rewards(self) -> list[float]:
        return [rollout.reward for rollout in self.rollouts if rollout.reward is not None]

    @property
    def has_signal(self) -> bool:
        """Whether the rewards differ. If they do not, every advantage is 0, and the group gives no gradient."""
        return len(set(self.rewards)) > 1

    def with_advantages(self) -> list[tuple[Rollout, float]]:
        """List the rollouts to train on, each with (its reward - the mean) / (the sample standard deviation + 1e-4)."""
        if not self.has_signal:
            return []
        mean = statistics.mean(self.rewards)
        scale = statistics.stdev(self.rewards) + _EPSILON
        return [(rollout, (rollout.reward - mean) / scale) for rollout in self.rollouts if rollout.reward is not None]


@dataclass(frozen=True)
class Room:
    """What one micro-batch may hold, and how many micro-batches keep all ranks busy."""

    tokens: int
    documents: int
    # The number of data-parallel ranks, and of pipeline stages.
    ranks: int
    stages: int


@dataclass(frozen=True)
class _Run:
    """Rollouts of one group that share a micro-batch, each with its advantage."""

    prompt: int
    prompt_length: int
    # The number of the prompt's tokens that every document but the first takes from the first.
    shared: int
    rollouts: list[tuple[Rollout, float]]

    @cached_property
    def tokens(self) -> int:
        own = (self.prompt_length - self.shared + len(rollout.reply_ids) for rollout, _ in self.rollouts)
        return self.shared + sum(own)

    def part(self, start: int, stop: int | None) -> "_Run":
        return _Run(self.prompt, self.prompt_length, self.shared, self.rollouts[start:stop])


@dataclass(frozen=True, kw_only=True)
class _RolloutCorpus(Corpus):
    """A corpus that is held in memory. Its examples, and so its files and lines, are those of the prompts' corpus."""

    tokens: np.ndarray
    index: np.ndarray
    image_table: ImageTable | None

    @cached_property
    def _tokens(self) -> np.ndarray:
        return self.tokens

    @cached_property
    def _index(self) -> np.ndarray:
        return self.index

    @cached_property
    def images(self) -> ImageTable | None:
        return self.image_table


@dataclass(frozen=True, kw_only=True)
class RolloutSet(SequenceSet):
    """One step's rollouts. Each of its sequences is a whole micro-batch, and together they are the step's batch."""

    # For each document, its rollout and its advantage.
    rollouts: list[tuple[Rollout, float]]
    # The number of tokens in all the step's replies, including the replies that are not trained on.
    reply_tokens: int
    # Whether any of the step's prompts has an image, including the prompts whose groups are not trained on.
    prompts_have_images: bool

    @classmethod
    def of(cls, prompts: Corpus, groups: Sequence[Group], room: Room) -> "RolloutSet":
        """Pack the groups that have a signal. `prompts.shares_prompts` says whether the model can share a prompt."""
        return cls._of_runs(prompts, groups, [_run(prompts, one.prompt, one.with_advantages()) for one in groups], room)

    @classmethod
    def unweighted(cls, prompts: Corpus, groups: Sequence[Group], room: Room) -> "RolloutSet":
        """Pack every rollout with an advantage of 1, which makes GRPO's loss the replies' mean cross-entropy."""
        runs = [
            _run(prompts, group.prompt, [(Rollout(one.reply_ids, one.reply, one.reward), 1) for one in group.rollouts])
            for group in groups
        ]
        return cls._of_runs(prompts, groups, runs, room)

    @classmethod
    def _of_runs(cls, prompts: Corpus, groups: Sequence[Group], runs: list[_Run], room: Room) -> "RolloutSet":
        micro_batches = _pack([run for run in runs if run.rollouts], room)
        in_order = list(itertools.chain(*micro_batches))
        numbers = itertools.count()
        sequences: list[PackedSequence] = [
            [next(numbers) for run in micro_batch for _ in run.rollouts] for micro_batch in micro_batches
        ]
        return cls(
            corpus=_corpus_of(prompts, in_order),
            sequences=sequences,
            batch_size=len(sequences),
            rollouts=[pair for run in in_order for pair in run.rollouts],
            reply_tokens=sum(len(rollout.reply_ids) for group in groups for rollout in group.rollouts),
            prompts_have_images=bool(prompts.image_tokens[[group.prompt for group in groups]].any()),
        )

    def has_images(self, batch: Batch) -> bool:
        return self.prompts_have_images

    def of_targets(self, token_ranges: Iterable[tuple[int, int, int]]) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the advantage of each target that some tokens predict, and its sampler's log-probability if known.

        `token_ranges` gives those tokens as (document, start, stop). Both results have shape [targets].
        """
        advantages: list[float] = []
        log_probs: list[float] = []
        for document, start, stop in token_ranges:
            rollout, advantage = self.rollouts[document]
            # The prompt's last token predicts the reply's first.
            last_of_prompt = int(self.corpus.lengths[document]) - len(rollout.reply_ids) - 1
            predicted = slice(max(0, start - last_of_prompt), max(0, stop - last_of_prompt))
            advantages += [advantage] * len(rollout.reply_ids[predicted])
            log_probs += (rollout.log_probs or [])[predicted]
        return np.array(advantages, np.float32), np.array(log_probs, np.float32) if log_probs else None


def _run(prompts: Corpus, prompt: int, rollouts: list[tuple[Rollout, float]]) -> _Run:
    length = int(prompts.lengths[prompt])
    images = prompts.images.placements(prompt) if prompts.images else []
    # Each document keeps its own copy of the prompt's last token, whose label is the first token of its own reply.
    shared = cut_outside_images(length - 1, images) if prompts.shares_prompts else 0
    return _Run(prompt, length, shared, rollouts)


def _pack(groups: list[_Run], room: Room) -> list[list[_Run]]:
    """Divide the groups among the fewest micro-batches that hold them and that give every rank equally many.

    Splitting a group means computing its prompt again. So a group is split only if it is larger than a micro-batch, or
    if a rank would otherwise have no work.
    """
    runs = [run for group in groups for run in _cut_to_fit(group, room)]
    fewest = room.ranks * room.stages
    while len(runs) < fewest and (divisible := [run for run in runs if len(run.rollouts) > 1]):
        largest = max(divisible, key=lambda run: run.tokens)
        half = len(largest.rollouts) // 2
        runs = [run for run in runs if run is not largest] + [largest.part(0, half), largest.part(half, None)]
    runs.sort(key=lambda run: -run.tokens)

    tokens = sum(min(run.tokens, room.tokens) for run in runs)
    count = max(fewest, room.ranks * math.ceil(tokens / room.tokens / room.ranks))
    while (micro_batches := _spread(runs, count, room)) is None:
        count += room.ranks
    return micro_batches


def _cut_to_fit(group: _Run, room: Room) -> list[_Run]:
    if not group.shared:
        return [group.part(index, index + 1) for index in range(len(group.rollouts))]
    starts = [0]
    for index in range(1, len(group.rollouts)):
        if index - starts[-1] == room.documents or group.part(starts[-1], index + 1).tokens > room.tokens:
            starts.append(index)
    return [group.part(start, stop) for start, stop in itertools.zip_longest(starts, starts[1:])]


def _spread(runs: list[_Run], count: int, room: Room) -> list[list[_Run]] | None:
    """Put each run, in order, into the lightest of `count` micro-batches. Return None if one then overflows."""
    micro_batches: list[list[_Run]] = [[] for _ in range(count)]
    lightest = [(0, 0, index) for index in range(count)]
    for run in runs:
        tokens, documents, index = heapq.heappop(lightest)
        tokens += run.tokens
        documents += len(run.rollouts)
        if micro_batches[index] and (tokens > room.tokens or documents > room.documents):
            return None
        micro_batches[index].append(run)
        heapq.heappush(lightest, (tokens, documents, index))
    return [micro_batch for micro_batch in micro_batches if micro_batch]


def _corpus_of(prompts: Corpus, runs: list[_Run]) -> Corpus:
    """Return a corpus with a document for each rollout of `runs`, in order."""
    contents = [np.zeros((0, 2), np.int32)]
    index = []
    offset = 0
    for run in runs:
        prompt = np.column_stack([prompts.document(run.prompt)[:, 0], np.full(run.prompt_length, NO_TARGET)])
        example = prompts.example_numbers[run.prompt]
        for position, (rollout, _) in enumerate(run.rollouts):
            targets = len(rollout.reply_ids)
            contents += [prompt, np.column_stack([rollout.reply_ids, rollout.reply_ids])]
            index.append((offset, run.prompt_length + targets, example, targets, run.shared if position else 0))
            offset += run.prompt_length + targets
    sources = [run.prompt for run in runs for _ in run.rollouts]
    return _RolloutCorpus(
        **{part.name: getattr(prompts, part.name) for part in fields(Corpus)},
        tokens=np.concatenate(contents, dtype=np.int32),
        index=np.array(index, np.int64).reshape(-1, 5),
        image_table=prompts.images and prompts.images.of_copies(sources),
    )
