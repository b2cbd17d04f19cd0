"""Running the scans and convolutions of recurrent layers, such as Mamba's, on one rank or under context parallelism.

A scan carries a state from token to token through a whole document, so it cannot be split by token. Its heads are
independent, though, so it is split by head, as in Ulysses attention. An all-to-all gives each rank all the tokens for
its share of the heads. The rank scans those heads with the matching slice of the parameters, and a second all-to-all
restores the sequence shards. If each rank holds `tokens` tokens, the shapes are:

    [tokens, heads, ...] -> [ranks * tokens, heads / ranks, ...] -> [tokens, heads, ...]

A rank's shard consists of contiguous parts of documents. A causal convolution needs only the few tokens that precede
each part, so the ranks exchange just those tokens.
"""

import math
from collections.abc import Collection, Sequence
from functools import cache

import torch
from torch import Tensor

from launcher.hardware.transfers import to_device
from launcher.kernels.recurrent.operations import Convolution, RecurrentSite, Scan
from launcher.kernels.recurrent.segments import scan_in_segments
from launcher.kernels.recurrent.stream import TokenStream


def assign_head_groups(heads: int, groups: int, ranks: int) -> list[int]:
    """Say which groups of a scan's input to send to each rank, when the scan's heads are divided among the ranks.

    Some inputs, such as Mamba-2's B and C, have `groups` groups, each shared by several heads, like KV heads in
    grouped-query attention. A rank needs the groups that its own heads use.

    The result lists rank 0's group indices, then rank 1's, and so on, with equally many for each rank. For example, 8
    heads in 2 groups on 4 ranks give [0, 0, 1, 1]: ranks 0 and 1 need group 0, and ranks 2 and 3 need group 1. If
    `ranks` does not divide `heads`, the last head is repeated as padding.
    """
    heads_per_rank = -(-heads // ranks)
    step = heads_per_rank if groups == 1 else math.gcd(heads // groups, heads_per_rank)
    return [min(head, heads - 1) * groups // heads for head in range(0, heads_per_rank * ranks, step)]


@cache
def all_to_all_elements(site: RecurrentSite, ranks: int) -> int:
    """Return the total elements per token in the tensors that a scan exchanges by all-to-all: its inputs and output.

    For a convolution, return 0.
    """
    scan = site.operation
    if not isinstance(scan, Scan):
        return 0
    output_shape = site.shapes[scan.value]
    heads = output_shape[0]
    shapes = (*site.shapes[: scan.token_inputs], output_shape)
    return sum(len(assign_head_groups(heads, groups, ranks)) * math.prod(rest) for groups, *rest in shapes)


class Recurrence:
    """Runs the scans and convolutions of recurrent layers, such as Mamba's, for one micro-batch.

    `fused` has the titles, such as "Mamba-2 scan", of the operations to run on a fused kernel. The other operations run
    in plain PyTorch.
    """

    def __init__(self, stream: TokenStream, fused: Collection[str] = ()) -> None:
        self.stream = stream
        self.fused = fused

    def __call__(self, site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
        operation = site.operation
        if isinstance(operation, Scan):
            return self._head_parallel_scan(operation, site, inputs)
        hidden, weight, *bias = inputs
        hidden, token_rows = self.stream.with_history(hidden, (weight.shape[1] - 1) * site.dilation)
        out = self.convolve(site, [hidden, weight, *bias])
        return out if token_rows is None else out.index_select(0, token_rows)

    def convolve(self, site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
        operation = site.operation
        assert isinstance(operation, Convolution)
        return operation.fused(site, inputs) if operation.title in self.fused else operation.plain(site, inputs)

    def scan(self, operation: Scan, site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
        if operation.title in self.fused:
            return operation.fused(inputs, self.stream)
        return scan_in_segments(site, inputs, self.stream.lengths)

    def _head_parallel_scan(self, operation: Scan, site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
        """All-to-all from sequence shards to head shards, scan this rank's heads, and all-to-all back."""
        stream = self.stream
        group = stream.group
        heads = inputs[operation.value].shape[1]

        def by_rank(tensor: Tensor, dim: int) -> Tensor:
            """Repeat heads, or groups of heads, along `dim` until that dimension divides evenly among the ranks."""
            index = _head_index(heads, tensor.shape[dim], group.size, tensor.device)
            return tensor if index is None else tensor.index_select(dim, index)

        by_token = [stream.gather(by_rank(tensor, 1)) for tensor in inputs[: operation.token_inputs]]
        parameters = [by_rank(tensor, 0).chunk(group.size)[group.rank] for tensor in inputs[operation.token_inputs :]]
        out = self.scan(operation, site, [*by_token, *parameters])
        del by_token
        out = stream.scatter(out)
        return out if out.shape[1] == heads else out[:, :heads].contiguous()


@cache
def _head_index(heads: int, groups: int, ranks: int, device: torch.device) -> Tensor | None:
    """Return the result of `assign_head_groups` as an index tensor.

    Return None if the result is just 0, 1, 2, ..., since indexing with it would change nothing.
    """
    assigned = assign_head_groups(heads, groups, ranks)
    return None if assigned == list(range(groups)) else to_device(torch.tensor(assigned), device)
