"""Fake attention kernels, process groups and data that the planner uses in place of real ones to trace memory use."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from launcher.kernels.attention.backends import has_own_window
from launcher.kernels.attention.backends.base import Gradients, Kernel, Result, Scoring, Sequences
from launcher.model.traits import Traits
from launcher.model.weights.formats.by_expert import ByExpert
from launcher.parallel.context_group import ContextGroup, Transfer
from launcher.parallel.expert_group import IMBALANCE, ExpertGroup
from launcher.planning.costs.tracing.recorder import DOCUMENT, TILE, TILE_ROW
from launcher.recipe.objectives import SINGLE

# Flash kernels pad their fp32 accumulator for the queries' gradient with this many rows per document.
_FLASH_PADDING_ROWS = 128


class KernelFootprint(Kernel):
    """A fake attention kernel that the planner runs in place of a real one, such as flash3, while it traces memory use.

    It allocates the same outputs and the same internal workspace as the real kernel, but computes nothing.
    """

    def __init__(self, name: str, note_workspace: Callable[[dict[int, int]], None]) -> None:
        """`note_workspace` is called to record temporary memory that does not scale with the number of tokens.

        Its argument says what the memory does scale with. For example, `{DOCUMENT: 512}` means 512 bytes per document.
        """
        self._name = name
        self._note_workspace = note_workspace
        self.has_window = has_own_window(name)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scoring: Scoring) -> Result:
        workspace: list[Tensor | None] = []
        if self._name == "torch-efficient":
            workspace = [_per_query_head(q, k) for _ in range(2)]
        elif self._name == "flex":  # The flex backend works on padded copies of its inputs.
            workspace = [torch.empty_like(tensor) for tensor in (q, k, v)]
        result = torch.empty_like(q), q.new_empty(q.shape[:2], dtype=torch.float32), None
        if self._name == "tiled":
            self._note_workspace({TILE_ROW: 2 * 4 * q.shape[1:].numel(), TILE: 2 * 4 * q.shape[1]})
        del workspace
        return result

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Result, sequences: Sequences, scoring: Scoring
    ) -> Gradients:
        workspace = self._backward_workspace(q, k)
        gradients = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
        if self._name == "tiled":
            # Record the fp32 workspace of `TiledKernel`, which computes attention one tile of scores at a time. For
            # each (query, key) pair of a tile, the workspace holds the score and the score's gradient, plus the soft
            # cap's derivative and the dropout mask if those are used. For each token of a tile (TILE_ROW), it holds the
            # query, the output and the gradients of both.
            per_pair = (2 + sum(map(bool, (scoring.softcap, scoring.dropout)))) * 4 * q.shape[1]
            self._note_workspace({TILE_ROW: 4 * 4 * q.shape[1:].numel(), TILE: per_pair})
        elif self._name not in ("torch-cpu", "torch-efficient", "flex"):
            self._note_workspace({DOCUMENT: _FLASH_PADDING_ROWS * 4 * q.shape[1:].numel()})
        del workspace
        return gradients

    def _backward_workspace(self, q: Tensor, k: Tensor) -> list[Tensor | None]:
        def in_fp32(*tensors: Tensor) -> list[Tensor | None]:
            return [tensor.new_empty(tensor.shape, dtype=torch.float32) for tensor in tensors]

        if self._name == "torch-cpu":
            return []
        if self._name == "tiled":
            return [] if k.dtype == torch.float32 else in_fp32(k, k)
        if self._name == "flex":
            # FlexAttention's backward pass allocates padded copies of q, k and v, the recomputed output, the output's
            # gradient, and a padded copy of that gradient.
            return [torch.empty_like(tensor) for tensor in (q, k, k, q, q, q)]
        if self._name in ("flash3", "flash4"):
            # FlashAttention 3 and 4 accumulate q's gradient in fp32. With grouped-query attention, they also accumulate
            # the gradients of k and v in fp32.
            return in_fp32(q, k, k) if q.shape[1] > k.shape[1] else in_fp32(q)
        # FlashAttention 2, cuDNN and PyTorch's memory-efficient kernel accumulate q's gradient in fp32. They also hold
        # the gradients of k and v separately for each query head, before summing them over the heads that share a key.
        return [*in_fp32(q), *(_per_query_head(q, k) for _ in range(4 if self._name == "torch-efficient" else 2))]


def _per_query_head(q: Tensor, k: Tensor) -> Tensor | None:
    """Allocate a copy of `k` with as many heads as `q`, if `k` has fewer."""
    return k.new_empty(len(k), *q.shape[1:]) if q.shape[1] > k.shape[1] else None


@dataclass(frozen=True)
class FakeGroup(ContextGroup):
    """A fake context-parallel group that the planner uses in place of the real one while it traces memory use.

    The traced process acts as the group's middle rank. The methods allocate the same receive buffers as the real ones,
    but do not communicate.
    """

    ranks: int = 1

    @property
    def size(self) -> int:
        return self.ranks

    @property
    def rank(self) -> int:
        return self.ranks // 2

    def send_to_next(self, *tensors: Tensor, into: Sequence[Tensor] = ()) -> Transfer:
        return Transfer(self, [], list(tensors), list(into) or [torch.empty_like(tensor) for tensor in tensors])

    def all_to_all(self, parts: Tensor) -> Tensor:
        return torch.empty_like(parts.contiguous())


@dataclass
class _TypicalRows:
    """How many token vectors the busiest rank would send in this MoE layer's all-to-all, if routing were random."""

    rows: float = 0


@dataclass(frozen=True, kw_only=True)
class FakeExpertGroup(ExpertGroup):
    """Stands in for an expert-parallel group while the planner traces a model.

    Memory is traced for the worst case. This rank receives `IMBALANCE` (1.25) times its even share of routed tokens,
    which is the limit for a single all-to-all. Those tokens are spread over all of this rank's experts, and each
    expert's token count is a multiple of `block`. The tracer sets `block` to the prime by which it recognises sizes
    that grow with the tokens. Each token's experts are on as many different ranks as possible.

    Time is estimated for a typical case. Each all-to-all is recorded with the bytes that the busiest rank would send if
    routing were random.
    """

    ranks: int
    block: int
    note_all_to_all: Callable[[float], None]
    typical: _TypicalRows = field(default_factory=_TypicalRows)

    @property
    def size(self) -> int:
        return self.ranks

    def exchange_counts(self, rows: Tensor, goes_to: Tensor) -> tuple[Tensor, Tensor]:
        """Return made-up counts of the token-expert pairs ("rows") and of the tokens that the ranks send each other.

        This rank is rank 0, and the counts are the worst case for its memory. Rank 1 sends all of its rows to rank 0.
        Rank 0 also keeps some of its own rows, so that it ends up with `IMBALANCE` times as many rows as each rank
        starts with.
        """
        total = int(rows.sum())
        tokens = goes_to.shape[1]
        top_k = total // tokens
        local_experts = len(rows) // self.ranks
        extra = int((IMBALANCE - 1) * total) // self.block
        # Rank i sends `blocks[i][j] * self.block` rows to rank j, where a row is one token routed to one expert. Only
        # ranks 0 and 1 send or receive rows.
        blocks = [[extra, total // self.block - extra], [total // self.block, 0]]
        row_counts = torch.zeros(self.ranks, self.ranks, local_experts, dtype=torch.int64)
        cumulative_blocks = torch.tensor(blocks)[..., None] * torch.arange(local_experts + 1) // local_experts
        row_counts[:2, :2] = cumulative_blocks.diff() * self.block
        token_counts = torch.zeros(self.ranks, self.ranks, dtype=torch.int64)
        token_counts[0, 1] = tokens * min(top_k, self.ranks)
        token_counts[1, 0] = min(tokens * self.ranks, total + extra * self.block)
        # The real group exchanges these token counts in an all-to-all of negligible size. Record it as 0 bytes.
        self.note_all_to_all(0)
        self.typical.rows = tokens * self.ranks * (1 - (1 - IMBALANCE / self.ranks) ** top_k)
        return row_counts.flatten(1), token_counts

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        self.note_all_to_all(self.typical.rows * rows.shape[1] * rows.element_size())
        return rows.new_empty(sum(received), *rows.shape[1:])


@dataclass(frozen=True)
class OneRunOfExperts(ByExpert):
    """Replaces quantized experts in a memory trace, so that only the first few experts are dequantized.

    The trace dequantizes only the first group of experts. It multiplies the recorded kernel launches and memory traffic
    by the number of groups.
    """

    repeating: Callable[[int], AbstractContextManager[None]]

    @property
    def at_once(self) -> int:
        return self.count

    def matrices(self, some: Tensor, in_one_pass: bool = False) -> Tensor:
        with self.repeating(-(-len(some) // super().at_once)):
            return super().matrices(some[: super().at_once])[:1].expand(len(some), -1, -1)


@dataclass(frozen=True)
class FakeCorpus:
    """Made-up documents that the planner uses in place of the tokenized data set while it traces memory use.

    Every token in them counts towards the loss.
    """

    lengths: list[int]
    shared_prefix_lengths: np.ndarray

    kind = SINGLE
    images = None

    @classmethod
    def of(cls, tokens: int, has_pairs: bool, traits: Traits) -> "FakeCorpus":
        """Make a corpus of `tokens` tokens: one document, or one preference pair.

        In a pair, the shared prompt and each of the two replies take a third of the tokens.
        """
        if has_pairs and traits.can_share_prompts:
            return cls([2 * tokens // 3] * 2, np.array([0, tokens // 3]))
        return cls([tokens], np.array([0]))

    def document(self, number: int) -> np.ndarray:
        return np.ones((self.lengths[number], 2), dtype=np.int32)
