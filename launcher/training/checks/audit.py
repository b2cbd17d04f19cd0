"""The audit, a periodic check during training that every device holds and computes its assigned share.

Each rank reports the bytes of its weights, and which tokens of which documents it processed. The run fails if a rank
holds too much of a sharded model, or if any token of the step was processed twice or not at all."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from launcher.data.batches import Batch, SequenceSet
from launcher.engines.base import Engine
from launcher.errors import RunFailed
from launcher.hardware.devices import Device
from launcher.hardware.meters import MemoryMeter
from launcher.model.forward.micro_batch import DocumentRange, MicroBatch
from launcher.parallel.collectives import barrier, gather_from_ranks
from launcher.parallel.plans import Plan
from launcher.runs.folder import RunFolder
from launcher.training.checks.expert_load import ExpertLoad
from launcher.utils.units import format_bytes

log = logging.getLogger(__name__)

# The number of steps between audits.
INTERVAL = 50
# A warning is logged if one rank's compute time is at least this many times the median of the other ranks.
_STRAGGLING = 1.5
# No warning about a slow rank is logged if that rank computed for fewer seconds than this. Shorter timings are too
# noisy to compare.
_SECONDS_TO_JUDGE_BY = 2.0
# A range of token positions within a document, and the rank that processed the range: (start, stop, rank).
_Work = tuple[int, int, int]


@dataclass(frozen=True)
class RankAudit:
    rank: int
    device: str
    weights_bytes: int
    peak_bytes: int
    tokens: int
    busy: float
    planned_weights_bytes: int
    planned_peak_bytes: int
    # The number of tokens that this rank's experts processed. A token is counted once for every expert that it is
    # routed to, in every layer.
    routed_tokens: int


@dataclass(frozen=True)
class _Report:
    audit: RankAudit
    # The ranges of tokens, within their documents, that the rank processed in the last step.
    token_ranges: list[DocumentRange]
    # The seconds that the rank spent computing, and the number of tokens that it processed, since the previous audit.
    busy_seconds: float
    tokens: int
    # The number of tokens that the rank has routed to each expert, by layer.
    routed: dict[int, list[int]]


def bytes_held(tensors: Iterable[torch.Tensor], device_type: str) -> int:
    """Return the total bytes of the storages behind the tensors that are on `device_type`.

    Storages are measured so that a shard which is only a view of a full tensor is counted at the full tensor's size.
    """
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.device.type == device_type]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class Auditor:
    """Checks that no rank holds much more than its share of the weights, and that each token is processed once.

    A forward hook records the micro-batches that ran.
    """

    def __init__(
        self,
        engine: Engine,
        device: Device,
        memory: MemoryMeter,
        folder: RunFolder,
        tower_weights: Iterable[torch.Tensor],
    ) -> None:
        self._engine = engine
        self._tower_weights = tower_weights
        self._device = device
        self._memory = memory
        self._folder = folder
        self._plan: Plan = engine.setup.plan
        self._entered: list[MicroBatch] = []
        self._token_ranges: list[DocumentRange] = []
        self._tokens = self._audited_tokens = 0
        self._seconds = self._busy_seconds = self._audited_busy_seconds = 0.0
        self._reports: list[_Report] = []
        self._has_warned = False
        self._load = ExpertLoad(engine.training_model)
        engine.training_model.register_forward_pre_hook(self._record_micro_batch)

    def _record_micro_batch(self, training_model: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled():
            self._entered.append(args[0])

    def count_step(self, seconds: float, busy_seconds: float) -> None:
        self._token_ranges = [token_range for batch in self._entered for token_range in batch.token_ranges]
        self._tokens += sum(batch.tokens for batch in self._entered)
        self._entered.clear()
        self._seconds += seconds
        self._busy_seconds += busy_seconds

    def check(self, step: int, sequences: SequenceSet, batch: Batch) -> None:
        """Audit the step that `count_step` last recorded. If the audit fails, every rank raises the same error."""
        self._collect()
        corpus = sequences.corpus
        positions = {
            document: range(corpus.shared_prefix_lengths[document], corpus.lengths[document])
            for sequence in batch
            for document in sequence
        }
        problem = self._wrong_weights() or self._wrong_work(positions, batch, sequences) or self._lost_tokens()
        self._write(problem)
        if problem:
            raise RunFailed(f"the audit of step {step} failed: {problem}.\n{self.table()}")
        self._warn_of_stragglers()

    def finish(self) -> None:
        """Write audit.json for the last time.

        The peak memory that it reports includes the memory used to save the model.
        """
        self._collect()
        self._write(None)

    def _collect(self) -> None:
        """Measure this rank's memory, tokens and compute time, and gather all ranks' measurements in `_reports`."""
        rank = dist.get_rank()
        planned = self._plan.devices[rank]
        audit = RankAudit(
            rank=rank,
            device=self._device.label,
            weights_bytes=bytes_held([*self._engine.resident_weights(), *self._tower_weights], self._device.type),
            peak_bytes=self._memory.peak_bytes(),
            tokens=self._tokens,
            busy=self._busy_seconds / self._seconds,
            planned_weights_bytes=planned.weights_bytes,
            planned_peak_bytes=planned.peak_bytes,
            routed_tokens=self._load.computed,
        )
        report = _Report(
            audit=audit,
            token_ranges=self._token_ranges,
            busy_seconds=self._busy_seconds - self._audited_busy_seconds,
            tokens=self._tokens - self._audited_tokens,
            routed=self._load.routed(),
        )
        self._reports = gather_from_ranks(report)
        self._audited_busy_seconds = self._busy_seconds
        self._audited_tokens = self._tokens

    def _write(self, problem: str | None) -> None:
        if dist.get_rank() == 0:
            ranks = [asdict(report.audit) for report in self._reports]
            audit = {"ok": problem is None, "problem": problem, "ranks": ranks, "expert_load": self._expert_load()}
            self._folder.write_json("audit.json", audit)
        # Wait until rank 0 has written the file. Otherwise another rank could raise the audit's error first, and rank 0
        # could be killed before the file exists.
        barrier()

    def _expert_load(self) -> dict[int, list[int]]:
        by_layer = defaultdict(list)
        for report in self._reports:
            for layer, counts in report.routed.items():
                by_layer[layer].append(counts)
        return {layer: list(map(sum, zip(*by_layer[layer], strict=True))) for layer in sorted(by_layer)}

    def _lost_tokens(self) -> str | None:
        routed = sum(map(sum, self._expert_load().values()))
        computed = sum(report.audit.routed_tokens for report in self._reports)
        if routed != computed:
            return f"the routers chose {routed:,} tokens for experts, which computed {computed:,}"
        return None

    def _wrong_weights(self) -> str | None:
        layout = self._plan.layout
        if layout.shard * layout.pipeline == 1:
            return None
        for report in self._reports:
            audit = report.audit
            if audit.weights_bytes > 1.25 * audit.planned_weights_bytes + self._unsharded_bytes():
                held = format_bytes(audit.weights_bytes)
                planned = format_bytes(audit.planned_weights_bytes)
                detail = f"Rank {audit.rank} holds {held} of weights, and its share is {planned}"
                return f"the model is not sharded as planned. {detail}"
        return None

    def _unsharded_bytes(self) -> int:
        """Return an upper bound on the bytes of weights that DeepSpeed leaves unsharded.

        A user's DeepSpeed config can set a size below which each weight is kept whole on every rank.
        """
        zero_config = (self._plan.deepspeed or {}).get("zero_optimization", {})
        threshold = zero_config.get("stage3_param_persistence_threshold", 0)
        return int(4 * threshold * sum(1 for _ in self._engine.model.parameters()))

    def _wrong_work(self, positions: dict[int, range], batch: Batch, sequences: SequenceSet) -> str | None:
        """Check which tokens the ranks processed in the step. Return a message about the first problem, or None.

        Each rank must have processed some tokens, unless the step has too few sequences, or too short a document, to
        split among all ranks. Each pipeline stage must have processed every token of the step exactly once.
        """
        layout = self._plan.layout
        copies = Counter(document for sequence in batch for document in sequence)
        # Whether every rank should have had tokens in this step. A rank may rightly have none if the step has fewer
        # sequences than data-parallel ranks, or if a document is too short to split among the context-parallel ranks.
        reaches_all = len(batch) >= layout.data and min(map(len, positions.values())) >= layout.context**2
        for report in self._reports:
            if (reaches_all and not report.token_ranges) or (report.token_ranges and not report.busy_seconds):
                return f"rank {report.audit.rank} ({report.audit.device}) did none of its planned work"
        for stage in range(layout.pipeline):
            done: dict[int, list[_Work]] = defaultdict(list)
            for report in self._reports[stage :: layout.pipeline]:
                for document, start, stop in report.token_ranges:
                    done[document].append((start, stop, report.audit.rank))
            for document in sorted(done.keys() | positions.keys(), key=lambda document: -len(done[document])):
                expected = positions.get(document, range(0))
                for one_copy in _by_copy(sorted(done[document]), copies[document] or 1, expected.start):
                    if problem := _gap_or_overlap(one_copy, expected):
                        return f"{problem} of {sequences.corpus.place(document)}"
        return None

    def _warn_of_stragglers(self) -> None:
        slowest = max(self._reports, key=lambda report: report.busy_seconds)
        others = [report for report in self._reports if report is not slowest and report.tokens]
        if self._has_warned or not others or slowest.busy_seconds < _SECONDS_TO_JUDGE_BY:
            return
        # Find the other ranks' median compute time. A rank that had fewer tokens than the slowest rank has its time
        # scaled up in proportion, so that a rank is not reported as slow just for having more tokens.
        usual = median(other.busy_seconds * max(1, slowest.tokens / other.tokens) for other in others)
        if slowest.busy_seconds < _STRAGGLING * usual:
            return
        self._has_warned = True
        message = "rank %d (%s) computed for %.1f times as long as the others, which wait for it. %s"
        advice = "Look for a slower or throttled card, or another job on it."
        log.warning(message, slowest.audit.rank, slowest.audit.device, slowest.busy_seconds / usual, advice)

    def table(self) -> str:
        def beside(measured: int, planned: int) -> str:
            return f"{format_bytes(measured)} ({format_bytes(planned)})"

        lines = [f"{'rank':>4}  {'weights (planned)':>22}  {'peak (predicted)':>22}  {'tokens':>12}  busy  device"]
        lines += [
            f"{audit.rank:>4}  {beside(audit.weights_bytes, audit.planned_weights_bytes):>22}  "
            f"{beside(audit.peak_bytes, audit.planned_peak_bytes):>22}  {audit.tokens:>12,}  "
            f"{audit.busy:>4.0%}  {audit.device}"
            for audit in (report.audit for report in self._reports)
        ]
        return "\n".join(lines)


def _by_copy(token_ranges: list[_Work], copies: int, start: int) -> list[list[_Work]]:
    """Split the token ranges that the ranks processed for one document into one list for each copy of the document.

    A step can contain several copies of a document, because a dataset may be oversampled to reach its weight in the
    data mixture. `token_ranges` must be sorted.
    """
    by_copy: list[list[_Work]] = [[] for _ in range(copies)]
    for token_range in token_ranges:
        furthest_behind = min(by_copy, key=lambda ranges: ranges[-1][1] if ranges else start)
        furthest_behind.append(token_range)
    return by_copy


def _gap_or_overlap(token_ranges: list[_Work], positions: range) -> str | None:
    """Return a message about the first positions that were skipped or computed twice, or None if there are none.

    `token_ranges` must be sorted.
    """
    reached = positions.start
    length = positions.stop
    last_rank = None
    for start, stop, rank in token_ranges:
        if start < reached:
            repeated = f"positions {start} to {min(stop, reached) - 1}"
            return f"ranks {last_rank} and {rank} repeated each other's work, on {repeated}"
        if stop > length:
            return f"rank {rank} did work that is not in this step, on positions {start} to {stop - 1}"
        if start > reached:
            return f"no rank worked on positions {reached} to {start - 1}"
        reached = stop
        last_rank = rank
    return f"no rank worked on positions {reached} to {length - 1}" if reached < length else None
