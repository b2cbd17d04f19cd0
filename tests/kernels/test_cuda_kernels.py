"""The kernels that need a GPU: how they are called, as far as the CPU can show, and which one a job gets."""

import sys
import types
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import flex_attention

from launcher import BadInput, Refusal
from launcher.kernels.attention.backends import KernelNeeds, candidate_kernels, flex, make_kernel, obstacle
from launcher.kernels.attention.backends.aten import cudnn_part
from launcher.kernels.attention.backends.base import Scoring, Sequences
from launcher.kernels.attention.backends.packages import PACKAGES, is_installed
from launcher.planning.kernels import usable_kernels
from tests.support.attention import dense, in_two_pieces, inputs, unsplit, visible, with_gradients
from tests.support.planning import answer, comparison
from tests.support.simulated.kernels import varlen_backward, varlen_forward

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", ["torch-flash", "torch-efficient", "cudnn"])
@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 7), (False, None)])
def test_the_private_cuda_operators_take_our_arguments(name, causal, window):
    """On the meta device, PyTorch checks the call and gives the shapes that the CUDA kernel would."""
    meta = torch.device("meta")
    sequences = Sequences((5, 1024, 45), (5, 1024, 45) if causal else (9, 2048, 3), causal, meta, window)
    q = torch.empty(1074, 4, 16, device=meta, dtype=torch.bfloat16)
    k = torch.empty(sum(sequences.key_lengths), 2, 16, device=meta, dtype=torch.bfloat16)
    kernel, scoring = make_kernel(name, "cuda"), Scoring(0.25, dropout=0.0 if name == "cudnn" else 0.1)
    out, lse, state = kernel.forward(q, k, k, sequences, scoring)
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, (1074, 4), torch.float32)
    gradients = kernel.backward(out, q, k, k, (out, lse, state), sequences, scoring)
    assert [gradient.shape for gradient in gradients] == [q.shape, k.shape, k.shape]


def test_cudnn_gets_long_blocks_whose_shape_recurs_or_pays_for_its_plan():
    lengths = [512, 1024, 4096, 4097, 16383, 16385]
    assert [part[0] for length in lengths if (part := cudnn_part(length, length))] == [1024, 4096, 16384]
    assert (cudnn_part(4096, 4095), cudnn_part(21000, 16896)) == (None, (20480, 16384))


def flash_attn_stand_ins(name):
    """The packages need a GPU. These have their parameters, their values for no window, and their results' shapes."""

    def options(causal, left, right, scale, softcap):
        no_limit = None if name == "flash4" else -1
        assert (left, right) == (no_limit, no_limit) or (causal and left >= 0 and right == 0)
        return causal, left, scale, softcap

    def into(targets, gradients):
        for target, gradient in zip(targets, gradients, strict=True):
            target.copy_(gradient)

    # fmt: off
    def forward_2(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
        window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None, return_softmax=False,
    ):
        given = options(causal, window_size_left, window_size_right, softmax_scale, softcap)
        return *varlen_forward(q, k, v, (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), *given), None, "seed"

    def backward_2(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
        softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes, deterministic,
        rng_state=None,
    ):
        assert rng_state == "seed"
        varlen = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        given = options(causal, window_size_left, window_size_right, softmax_scale, softcap)
        into((dq, dk, dv), varlen_backward(dout, q, k, v, out, softmax_lse, varlen, *given))

    def forward_3(
        q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size_left,
        window_size_right, softcap,
    ):
        given = options(causal, window_size_left, window_size_right, softmax_scale, softcap)
        return *varlen_forward(q, k, v, (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), *given), None, None

    def backward_3(dout, q, k, v, out, softmax_lse, *, dq, dk, dv, is_causal, **rest):
        into((dq, dk, dv), backward_4(q, k, v, out, dout, softmax_lse, causal=is_causal, **rest))

    def forward_4(q, k, v, *, return_lse, **rest):
        assert return_lse
        return *forward_3(q, k, v, **rest), None

    def backward_4(
        q, k, v, out, dout, lse, *, softmax_scale, causal, softcap, window_size_left, window_size_right, cu_seqlens_q,
        cu_seqlens_k, max_seqlen_q, max_seqlen_k, deterministic,
    ):
        given = options(causal, window_size_left, window_size_right, softmax_scale, softcap)
        varlen = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return varlen_backward(dout, q, k, v, out, lse, varlen, *given)
    # fmt: on

    return {
        "flash": {"_flash_attn_varlen_forward": forward_2, "_flash_attn_varlen_backward": backward_2},
        "flash3": {"_flash_attn_forward": forward_3, "_flash_attn_backward": backward_3},
        "flash4": {"_flash_attn_fwd": forward_4, "_flash_attn_bwd": backward_4},
    }[name]


@pytest.mark.parametrize("name", PACKAGES)
@pytest.mark.parametrize("window", [None, 8])
def test_each_flash_attention_package_is_called_by_its_conventions(monkeypatch, name, window):
    monkeypatch.setitem(sys.modules, PACKAGES[name].kernel.module, types.SimpleNamespace(**flash_attn_stand_ins(name)))
    leaves, scoring = inputs(30, 2), Scoring(0.4, softcap=2.0)
    torch.testing.assert_close(
        with_gradients(in_two_pieces([21, 9], make_kernel(name, "cuda"))(*leaves, scoring, window), leaves),
        with_gradients(dense(*leaves, visible([21, 9], window), scoring), leaves),
    )


@pytest.fixture
def flex_kernel(monkeypatch):
    """Traced and differentiated as on a GPU, and then run in plain arithmetic where Triton would compile it."""
    compiled = torch.compile(flex._flex, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(flex, "_compiled", lambda: compiled)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    return make_kernel("flex", "cuda")


@pytest.mark.slow
def test_flex_attention_equals_dense_attention_with_a_cap_a_window_and_sinks(flex_kernel):
    for lengths, window in (([150, 1, 70], None), ([333, 41], 50)):
        leaves, scoring = [*inputs(sum(lengths), 2), torch.randn(4, requires_grad=True)], Scoring(0.4, softcap=1.5)
        q, k, v, sinks = leaves
        torch.testing.assert_close(
            with_gradients(in_two_pieces(lengths, flex_kernel)(q, k, v, scoring, window, sinks), leaves),
            with_gradients(dense(q, k, v, visible(lengths, window), scoring, sinks), leaves),
            atol=2e-5,
            rtol=1e-5,
        )


@pytest.mark.slow
def test_flex_attentions_dropout_drops_at_its_rate_and_backward_uses_the_same_mask(flex_kernel):
    q, k, _ = inputs(48, 4, width=48)
    v = torch.eye(48)[:, None].repeat(1, 4, 1).requires_grad_()  # The output is then the attention weights.
    found, mask = in_two_pieces([48], flex_kernel)(q, k, v, Scoring(0.1, 2.0, dropout=0.25)), visible([48], None)
    kept = (found > 0).transpose(0, 1)
    assert kept[:, mask].float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert (kept[0] == kept[1])[mask].float().mean().item() == pytest.approx(0.75**2 + 0.25**2, abs=0.05)
    scores = 2 * torch.tanh(torch.einsum("qhd,khd->hqk", q, k) * 0.05)
    expected = torch.einsum("hqk,khd->qhd", scores.masked_fill(~mask, -torch.inf).softmax(-1) * kept / 0.75, v)
    torch.testing.assert_close(with_gradients(found, [q, k, v]), with_gradients(expected, [q, k, v]))


@given(st.lists(st.tuples(st.integers(1, 500), st.integers(1, 500)), min_size=1, max_size=3), st.integers(-1, 400))
def test_flex_attention_is_given_every_tile_that_has_a_visible_pair(blocks, window):
    """Only the compiled kernel reads these lists. A window of -1 stands for rectangles, and 0 for none."""
    queries, keys = zip(*blocks, strict=True)
    sequences = Sequences(queries, keys if window < 0 else queries, window >= 0, CPU, max(window, 0) or None)
    mask = flex.block_mask(sequences)
    seen = mask.mask_mod(0, 0, torch.arange(mask.shape[-2])[:, None], torch.arange(mask.shape[-1]))
    expected = (
        torch.block_diag(*(torch.ones(block) for block in blocks)).bool() if window < 0 else visible(queries, window)
    )
    assert torch.equal(seen[: len(expected), : expected.shape[1]], expected)
    assert seen.any(1).all() and not seen[:, expected.shape[1] :].any()
    by_tile = seen.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).transpose(1, 2).flatten(2)
    lists = [(mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices)]
    for row, tiles in enumerate(by_tile):
        partial, whole = (set(order[0, 0, row, : counts[0, 0, row]].tolist()) for counts, order in lists)
        assert whole == set(tiles.all(1).nonzero().flatten().tolist())
        assert partial == set(tiles.any(1).nonzero().flatten().tolist()) - whole


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*PACKAGES, "cudnn", "torch-flash", "torch-efficient", "flex", "tiled"])
@pytest.mark.parametrize("window", [None, 100])
def test_cuda_kernels_equal_dense_attention(name, window):
    if reason := obstacle(name, needs(torch.cuda.get_device_capability(), head_dim=64)):
        pytest.skip(reason)
    if name in PACKAGES and not is_installed(name):
        pytest.skip(f"needs {PACKAGES[name].title}")
    lengths, scoring = [333, 1, 1024, 70], Scoring(0.125)
    leaves = inputs(sum(lengths), 2, width=64, device="cuda", dtype=torch.float16)
    exact = [leaf.detach().float().requires_grad_() for leaf in leaves]
    found = with_gradients(unsplit(lengths, make_kernel(name, "cuda"))(*leaves, scoring, window), leaves)
    expected = with_gradients(dense(*exact, visible(lengths, window), scoring), exact)
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2, check_dtype=False)


def needs(capability, is_16_bit=True, head_dim=128, softcap=False, dropout=False):
    return KernelNeeds(capability, is_16_bit, head_dim, softcap, dropout)


@pytest.mark.parametrize(
    ("job", "with_packages", "without"),
    [
        (needs((8, 0)), "flash", "torch-flash"),
        (needs((9, 0)), "flash3", "cudnn"),
        (needs((9, 0), dropout=True), "flash", "torch-flash"),
        (needs((9, 0), head_dim=256, softcap=True), "flash3", "flex"),
        (needs((10, 0)), "flash4", "cudnn"),
        (needs((12, 0)), "flash", "torch-flash"),
        (needs((7, 5)), "torch-efficient", "torch-efficient"),
        (needs((9, 0), is_16_bit=False), "torch-efficient", "torch-efficient"),
        (needs((8, 6), head_dim=256, dropout=True), "torch-efficient", "torch-efficient"),
        (needs((8, 9), head_dim=256, softcap=True), "flash", "flex"),
        (needs((8, 0), softcap=True, dropout=True), "flex", "flex"),
        (needs(None), "torch-cpu", "torch-cpu"),
        (needs(None, dropout=True), "tiled", "tiled"),
    ],
)
def test_auto_plans_for_the_fastest_kernel_that_can_do_the_job(job, with_packages, without):
    assert [candidate_kernels("auto", job, packaged)[0] for packaged in (PACKAGES, [])] == [with_packages, without]


@given(st.sampled_from([(7, 0), (8, 0), (8, 6), (9, 0), (10, 0), (12, 0)]), st.integers(1, 64), st.data())
def test_no_job_on_a_gpu_is_planned_for_the_tiled_kernel(capability, eighths, data):
    is_16_bit, softcap, dropout = (data.draw(st.booleans()) for _ in range(3))
    assert candidate_kernels("auto", needs(capability, is_16_bit, 8 * eighths, softcap, dropout), [])[0] != "tiled"


def test_a_named_kernel_is_used_or_refused(monkeypatch):
    assert candidate_kernels("cudnn", needs((8, 0)), []) == ["cudnn"]
    with pytest.raises(Refusal, match="Ampere"):
        candidate_kernels("flash", needs((7, 5)), PACKAGES)
    with pytest.raises(Refusal, match="soft-cap"):
        candidate_kernels("torch", needs((8, 0), softcap=True), PACKAGES)
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    with pytest.raises(BadInput, match="pip install"):
        usable_kernels("flash", needs((8, 0)))


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Installs files as a package would."""
    if any(map(is_installed, PACKAGES)):
        pytest.skip("a real FlashAttention is installed")

    def install(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    for name in [name for name in sys.modules if name.startswith("flash_attn")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "files",
    [
        {"flash_attn/__init__.py": "raise OSError('undefined symbol')"},
        {"flash_attn/__init__.py": ""},
        {"flash_attn/flash_attn_interface.py": "_flash_attn_varlen_forward = None"},
    ],
    ids=["another torch's", "no interface", "another interface"],
)
def test_a_flash_attn_that_cannot_be_imported_is_left_out_under_auto_and_refused_by_name(site, files):
    site(files)
    kernels, (note,) = usable_kernels("auto", needs((8, 0)))
    assert kernels[0] == "torch-flash" and "flash-attn is installed but cannot be imported" in note
    with pytest.raises(BadInput, match=r"cannot be imported .* model\.attention=auto"):
        usable_kernels("flash", needs((8, 0)))


def test_flash_attention_4_is_not_taken_for_a_broken_version_2(site):
    site(
        {
            "flash_attn/cute/interface.py": "_flash_attn_fwd = _flash_attn_bwd = None",
            "flash_attn_4-4.0.dist-info/METADATA": "Name: flash-attn-4\nVersion: 4.0",
        }
    )
    kernels, notes = usable_kernels("auto", needs((10, 0)))
    assert (kernels[:2], notes) == (["flash4", "cudnn"], [])


def test_the_planned_time_follows_the_kernel():
    def seconds(kernel, *more):
        return answer("long-context-64k", [f"model.attention={kernel}", *more], gpus="1xH100").step_seconds

    assert seconds("flash3") < seconds("auto") == seconds("cudnn") < 0.8 * seconds("torch")
    # No shape of this length recurs, so PyTorch's flash kernel gets its blocks.
    assert seconds("cudnn", "data.max_length=5001") == seconds("torch", "data.max_length=5001")


def test_the_plan_counts_the_rows_that_flash_kernels_add_for_each_document():
    def peak(documents):
        asked = comparison("long-context-64k", ["train.tile=true", "train.batch_size=1"], gpus="1xH100")
        asked.search.workload = replace(asked.search.workload, documents_per_sequence=documents)
        return asked.best.needs[0].peak

    # 128 rows of 32 heads of 128 floats, and the plan's margin of 1%.
    assert peak(3000) - peak(2000) == pytest.approx(1000 * 2**21 * 1.01, rel=1e-3)
