"""One micro-batch's scans and convolutions.

A convolution needs only the few tokens before each of a rank's pieces. A scan needs a whole document, but its heads
are independent, so the ranks trade their share of the tokens for a share of the heads, and back.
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
    """List the groups of heads that the ranks take, in equal runs. Where ranks share a group, each takes a copy.

    If the ranks do not divide the heads, the last ranks repeat the last head to no effect.
    """
    own = -(-heads // ranks)
    step = own if groups == 1 else math.gcd(heads // groups, own)
    return [min(head, heads - 1) * groups // heads for head in range(0, own * ranks, step)]


@cache
def all_to_all_elements(site: RecurrentSite, ranks: int) -> int:
    """Count the numbers of one token that so many ranks trade for a scan, there and back. A convolution has none."""
    scan = site.operation
    if not isinstance(scan, Scan):
        return 0
    shapes, heads = (*site.shapes[: scan.token_inputs], site.shapes[scan.value]), site.shapes[scan.value][0]
    return sum(len(assign_head_groups(heads, groups, ranks)) * math.prod(rest) for groups, *rest in shapes)


class Recurrence:
    """Runs the operations of `fused`, by their titles, on their kernels, and the others in plain PyTorch."""

    def __init__(self, stream: TokenStream, fused: Collection[str] = ()) -> None:
        self.stream, self.fused = stream, fused

    def __call__(self, site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
        operation = site.operation
        if isinstance(operation, Scan):
            return self._traded_scan(operation, site, inputs)
        hidden, weight, *bias = inputs
        hidden, own_rows = self.stream.with_history(hidden, (weight.shape[1] - 1) * site.dilation)
        out = self.convolve(site, [hidden, weight, *bias])
        return out if own_rows is None else out.index_select(0, own_rows)

    def convolve(self, site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
        operation = site.operation
        assert isinstance(operation, Convolution)
        return operation.fused(site, inputs) if operation.title in self.fused else operation.plain(site, inputs)

    def scan(self, operation: Scan, site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
        if operation.title in self.fused:
            return operation.fused(inputs, self.stream)
        return scan_in_segments(site, inputs, self.stream.lengths)

    def _traded_scan(self, operation: Scan, site: RecurrentSite, inputs: Sequence[Tensor]) -> Tensor:
        stream, group, heads = self.stream, self.stream.group, inputs[operation.value].shape[1]

        def spread(tensor: Tensor, dim: int) -> Tensor:
            index = _head_index(heads, tensor.shape[dim], group.size, tensor.device)
            return tensor if index is None else tensor.index_select(dim, index)

        by_token = [stream.gather(spread(tensor, 1)) for tensor in inputs[: operation.token_inputs]]
        parameters = [spread(tensor, 0).chunk(group.size)[group.rank] for tensor in inputs[operation.token_inputs :]]
        out = self.scan(operation, site, [*by_token, *parameters])
        del by_token
        out = stream.scatter(out)
        return out if out.shape[1] == heads else out[:, :heads].contiguous()


@cache
def _head_index(heads: int, groups: int, ranks: int, device: torch.device) -> Tensor | None:
    taken = assign_head_groups(heads, groups, ranks)
    return None if taken == list(range(groups)) else to_device(torch.tensor(taken), device)
