import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from launcher.kernels.attention.backends import make_kernel
from launcher.kernels.attention.backends.base import Scoring, Sequences
from launcher.kernels.attention.backends.tiled import TiledKernel
from launcher.kernels.attention.blocks import TwoWayRuns, find_blocks
from launcher.kernels.attention.ring import RingAttention
from launcher.parallel.sequence_shards import contiguous_shards, shard_length, zigzag_shards
from launcher.planning.costs.tracing.stand_ins import FakeGroup
from tests.support.attention import dense, inputs, unsplit, visible, with_gradients

CPU = torch.device("cpu")
lengths = st.lists(st.integers(1, 40), min_size=1, max_size=6)
windows = st.none() | st.integers(1, 30)
splits = st.sampled_from([zigzag_shards, contiguous_shards])


def work(calls):
    return sum(
        q * (q + 1) // 2 if blocks.sequences.causal else q * k
        for blocks in calls
        for q, k in zip(blocks.sequences.query_lengths, blocks.sequences.key_lengths, strict=True)
    )


@pytest.mark.parametrize("kernel_has_window", [False, True])
@given(lengths, st.integers(1, 5), windows, splits, st.sets(st.integers(0, 40)), st.booleans())
def test_blocks_cover_each_visible_pair_once_and_nothing_else(
    kernel_has_window, lengths, ranks, window, split, bounds, needs_window
):
    """In every document, every other stretch between `bounds` is an image whose tokens also see later ones."""
    stretches = list(itertools.pairwise(sorted(bounds)))[::2]
    runs = {number: [range(a, b) for a, b in stretches if b <= length] for number, length in enumerate(lengths)}
    expected = visible(lengths, window)
    for number in runs if window or not needs_window else ():
        for run in runs[number]:
            image = slice(sum(lengths[:number]) + run.start, sum(lengths[:number]) + run.stop)
            expected[image, image] |= torch.ones(len(run), len(run), dtype=bool).triu()
    shares = split(lengths, ranks)
    tokens = [
        torch.tensor([sum(lengths[: p.document]) + at for p in share for at in range(p.start, p.stop)], dtype=int)
        for share in shares
    ]
    assert sorted(torch.cat(tokens).tolist()) == list(range(sum(lengths)))
    assert max(map(shard_length, shares)) == -(-sum(lengths) // ranks)
    covered = torch.zeros(sum(lengths), sum(lengths), dtype=int)
    for asking, queries in zip(shares, tokens, strict=True):
        for answering, keys in zip(shares, tokens, strict=True):
            for blocks in find_blocks(
                asking, answering, window, CPU, kernel_has_window, TwoWayRuns(runs, needs_window)
            ):
                rows, columns = blocks.queries.take(queries), blocks.keys.take(keys)
                assert len(set(rows.tolist())) == len(rows)
                for i, j in blocks.sequences.slices():
                    block = torch.ones(len(rows[i]), len(columns[j]), dtype=int)
                    assert not blocks.sequences.causal or block.shape[0] == block.shape[1]
                    if blocks.sequences.causal:
                        block = block.tril().triu(1 - (blocks.sequences.window or len(block)))
                    covered[rows[i][:, None], columns[j]] += block
    assert torch.equal(covered, expected.long())


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize("lengths", [[8191], [20000, 300, 9001, 40]], ids=["one", "packed"])
def test_every_round_of_the_ring_is_balanced(lengths, ranks):
    shares = zigzag_shards(lengths, ranks)
    for turn in range(ranks):
        loads = [work(find_blocks(shares[rank], shares[rank - turn], None, CPU)) for rank in range(ranks)]
        assert max(loads) <= 1.04 * min(loads)


def test_a_kernel_with_its_own_window_is_called_once_for_a_whole_row():
    (share,) = contiguous_shards([100, 7, 60], 1)
    (blocks,) = find_blocks(share, share, 20, CPU, kernel_has_window=True)
    assert blocks.sequences == Sequences((100, 7, 60), (100, 7, 60), True, CPU, window=20)
    assert find_blocks(share, share, 100, CPU, kernel_has_window=True)[0].sequences.window is None


def test_a_long_ring_reuses_its_buffers():
    received = []

    class Group(FakeGroup):
        def send_to_next(self, *tensors, into=()):
            transfer = super().send_to_next(*tensors, into=into)
            received.extend(tensor.zero_() for tensor in transfer.received)
            return transfer

    leaves = inputs(8, 2)
    out = RingAttention(zigzag_shards([64], 8), Group(ranks=8), make_kernel("torch-cpu", "cpu"))(*leaves, Scoring(0.4))
    assert (len(received), len({tensor.data_ptr() for tensor in received})) == (2 * 7, 2 * 2)
    received.clear()
    out.sum().backward()
    assert len(received) == 2 * 7 + 8
    assert len({tensor.data_ptr() for tensor in received}) <= 2 * 2 + 3


def test_short_documents_need_no_other_ranks_keys():
    shares = zigzag_shards([100] * 40, 4)
    assert [bool(find_blocks(shares[1], share, None, CPU)) for share in shares] == [False, True, False, False]


@pytest.mark.parametrize("kernel", ["torch-cpu", "tiled", "tiled with a cap"])
@given(lengths=lengths, window=windows, num_kv_heads=st.sampled_from([1, 2, 4]), has_sinks=st.booleans())
def test_kernels_equal_dense_attention(kernel, lengths, window, num_kv_heads, has_sinks):
    scoring = Scoring(0.4, softcap=1.5 if "cap" in kernel else None)
    leaves = inputs(sum(lengths), num_kv_heads)
    sinks = [torch.randn(4, requires_grad=True)] * has_sinks
    attention = unsplit(lengths, TiledKernel(16) if "tiled" in kernel else make_kernel(kernel, "cpu"))
    torch.testing.assert_close(
        with_gradients(attention(*leaves, scoring, window, *sinks), leaves + sinks),
        with_gradients(dense(*leaves, visible(lengths, window), scoring, *sinks), leaves + sinks),
        atol=1e-5,
        rtol=1e-5,
    )


def test_dropout_drops_at_its_rate_and_backward_uses_the_same_mask():
    q, k, _ = inputs(48, 4, width=48)
    v = torch.eye(48)[:, None].repeat(1, 4, 1).requires_grad_()  # The output is then the attention weights.
    found = unsplit([48], TiledKernel(16))(q, k, v, Scoring(0.1, dropout=0.25), 20)
    mask = visible([48], 20)
    kept = (found > 0).transpose(0, 1)
    assert kept[:, mask].float().mean().item() == pytest.approx(0.75, abs=0.03)
    weights = (torch.einsum("qhd,khd->hqk", q, k) * 0.1).masked_fill(~mask, -torch.inf).softmax(-1) * kept / 0.75
    expected = torch.einsum("hqk,khd->qhd", weights, v)
    torch.testing.assert_close(with_gradients(found, [q, k, v]), with_gradients(expected, [q, k, v]))
