"""Proof of use: what each rank really held and did, against what the plan gave it."""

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

INTERVAL = 50
_STRAGGLING = 1.5
_SECONDS_TO_JUDGE_BY = 2.0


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
    # That its experts computed: a token counts once for each layer and each expert that it goes to.
    routed_tokens: int


@dataclass(frozen=True)
class _Report:
    audit: RankAudit
    # Of the last step.
    token_ranges: list[DocumentRange]
    # Since the last audit.
    busy_seconds: float
    tokens: int
    # The tokens that it has sent to each expert, by layer.
    routed: dict[int, list[int]]


def bytes_held(tensors: Iterable[torch.Tensor], device_type: str) -> int:
    """Sum the tensors' storages, so that a shard which is a view of a whole tensor counts as whole."""
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.device.type == device_type]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class Auditor:
    """Checks each rank's share of the weights and tokens. It sees the micro-batches as they enter the model."""

    def __init__(self, engine: Engine, device: Device, memory: MemoryMeter, folder: RunFolder) -> None:
        self._engine, self._device, self._memory, self._folder = engine, device, memory, folder
        self._plan: Plan = engine.setup.plan
        self._entered: list[MicroBatch] = []
        self._token_ranges: list[DocumentRange] = []
        self._tokens = self._audited_tokens = 0
        self._seconds = self._busy_seconds = self._audited_busy_seconds = 0.0
        self._reports: list[_Report] = []
        self._has_warned = False
        self._load = ExpertLoad(engine.training_model)
        engine.training_model.register_forward_pre_hook(self._note)

    def _note(self, training_model: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled():
            self._entered.append(args[0])

    def count_step(self, seconds: float, busy_seconds: float) -> None:
        self._token_ranges = [stretch for batch in self._entered for stretch in batch.token_ranges]
        self._tokens += sum(batch.tokens for batch in self._entered)
        self._entered.clear()
        self._seconds += seconds
        self._busy_seconds += busy_seconds

    def check(self, step: int, sequences: SequenceSet, batch: Batch) -> None:
        """Audit the step just counted. Every rank raises the same failure."""
        self._collect()
        corpus = sequences.corpus
        positions = {
            one: range(corpus.shared_prefix_lengths[one], corpus.lengths[one]) for sequence in batch for one in sequence
        }
        problem = self._wrong_weights() or self._wrong_work(positions, batch, sequences) or self._lost_tokens()
        self._write(problem)
        if problem:
            raise RunFailed(f"the audit of step {step} failed: {problem}.\n{self.table()}")
        self._warn_of_stragglers()

    def finish(self) -> None:
        """Write the last audit, whose peak includes saving."""
        self._collect()
        self._write(None)

    def _collect(self) -> None:
        rank = dist.get_rank()
        held, planned = bytes_held(self._engine.resident_weights(), self._device.type), self._plan.devices[rank]
        busy = self._busy_seconds / self._seconds
        measured = held, self._memory.peak_bytes(), self._tokens, busy
        audit = RankAudit(
            rank, self._device.label, *measured, planned.weights_bytes, planned.peak_bytes, self._load.computed
        )
        since_last = self._busy_seconds - self._audited_busy_seconds, self._tokens - self._audited_tokens
        self._reports = gather_from_ranks(_Report(audit, self._token_ranges, *since_last, self._load.routed()))
        self._audited_busy_seconds, self._audited_tokens = self._busy_seconds, self._tokens

    def _write(self, problem: str | None) -> None:
        if dist.get_rank() == 0:
            ranks = [asdict(report.audit) for report in self._reports]
            audit = {"ok": problem is None, "problem": problem, "ranks": ranks, "expert_load": self._expert_load()}
            self._folder.write_json("audit.json", audit)
        barrier()  # A rank that failed first would have this one ended before it has written.

    def _expert_load(self) -> dict[int, list[int]]:
        by_layer = defaultdict(list)
        for report in self._reports:
            for layer, counts in report.routed.items():
                by_layer[layer].append(counts)
        return {layer: list(map(sum, zip(*by_layer[layer], strict=True))) for layer in sorted(by_layer)}

    def _lost_tokens(self) -> str | None:
        routed = sum(map(sum, self._expert_load().values()))
        computed = sum(report.audit.routed_tokens for report in self._reports)
        return (
            f"the routers chose {routed:,} tokens for experts, which computed {computed:,}"
            if routed != computed
            else None
        )

    def _wrong_weights(self) -> str | None:
        layout = self._plan.layout
        for audit in (report.audit for report in self._reports if layout.shard * layout.pipeline > 1):
            if audit.weights_bytes > 1.25 * audit.planned_weights_bytes + self._kept_gathered():
                held, share = format_bytes(audit.weights_bytes), format_bytes(audit.planned_weights_bytes)
                found = f"Rank {audit.rank} holds {held} of weights, and its share is {share}"
                return f"the model is not sharded as planned. {found}"
        return None

    def _kept_gathered(self) -> int:
        """Bound the bytes of small weights that a user's DeepSpeed file asks to keep whole."""
        threshold = (
            (self._plan.deepspeed or {}).get("zero_optimization", {}).get("stage3_param_persistence_threshold", 0)
        )
        return int(4 * threshold * sum(1 for _ in self._engine.model.parameters()))

    def _wrong_work(self, positions: dict[int, range], batch: Batch, sequences: SequenceSet) -> str | None:
        layout, copies = self._plan.layout, Counter(document for sequence in batch for document in sequence)
        # A short last step, or a sequence of fewer tokens than ranks, need not reach every rank.
        reaches_all = len(batch) >= layout.data and min(map(len, positions.values())) >= layout.context**2
        for report in self._reports:
            if (reaches_all and not report.token_ranges) or (report.token_ranges and not report.busy_seconds):
                return f"rank {report.audit.rank} ({report.audit.device}) did none of its planned work"
        for stage in range(layout.pipeline):
            done: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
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
        # Longer sequences take longer, and that is no fault of the device.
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


def _by_copy(token_ranges: list[tuple[int, int, int]], copies: int, start: int) -> list[list[tuple[int, int, int]]]:
    """Deal sorted ranges to the copies of a document, of which a source with a weight can put several in a step."""
    dealt: list[list[tuple[int, int, int]]] = [[] for _ in range(copies)]
    for token_range in token_ranges:
        min(dealt, key=lambda one: one[-1][1] if one else start).append(token_range)
    return dealt


def _gap_or_overlap(token_ranges: list[tuple[int, int, int]], positions: range) -> str | None:
    """Find positions that no rank or two ranks worked on. `token_ranges` is sorted, and gives each one's rank last."""
    reached, length, last_rank = positions.start, positions.stop, None
    for start, stop, rank in token_ranges:
        if start < reached:
            repeated = f"positions {start} to {min(stop, reached) - 1}"
            return f"ranks {last_rank} and {rank} repeated each other's work, on {repeated}"
        if stop > length:
            return f"rank {rank} did work that is not in this step, on positions {start} to {stop - 1}"
        if start > reached:
            return f"no rank worked on positions {reached} to {start - 1}"
        reached, last_rank = stop, rank
    return f"no rank worked on positions {reached} to {length - 1}" if reached < length else None
