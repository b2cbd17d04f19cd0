"""The kernels of hybrids against the plain scans, and how tokens and heads are dealt to them."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from launcher.data.batches import padded_batches
from launcher.kernels.recurrent import operations
from launcher.kernels.recurrent.operations import RecurrentSite
from launcher.kernels.recurrent.recurrence import assign_head_groups
from launcher.training.checks.recurrent_choice import recurrent_error
from tests.support import scan_kernels
from tests.support.cases import ROOT

CPU = torch.device("cpu")


def site(function, model, *shapes, **settings):
    return RecurrentSite(function, f"transformers.models.{model}.modeling_{model}", shapes, **settings)


SITES = [
    site("causal_conv1d_fn", "bamba", (16,), (16, 4), (16,), activation="silu"),
    site("causal_conv1d_fn", "lfm2", (8,), (8, 3)),
    site("torch_chunk_gated_delta_rule", "qwen3_5", (2, 8), (2, 8), (4, 6), (4,), (4,)),
    site("chunk_kimi_delta_attention", "kimi_linear", (2, 8), (2, 8), (2, 8), (2, 8), (2,)),
    site("mamba2_chunk_scan", "nemotron_h", (4, 8), (4,), (2, 6), (2, 6), (4,), (4,)),
    site("mamba_selective_scan", "jamba", (8,), (8,), (1, 4), (1, 4), (8, 4), (8,), (8,)),
]


@pytest.mark.parametrize("site", SITES, ids=lambda site: site.function)
def test_the_plain_code_is_transformers_own_and_equals_the_recurrence_token_by_token(site):
    assert site.stock.__code__.co_filename == sys.modules[site.source].__file__
    torch.manual_seed(0)
    with scan_kernels.installed():
        assert recurrent_error(site, torch.float32, CPU) < 1e-5


@pytest.mark.parametrize("most_heads", [1, 2])
def test_a_mamba_2_scan_too_long_for_32_bit_offsets_goes_a_few_heads_at_a_time(monkeypatch, most_heads):
    limit, sizes, kernel = 384 * 8 * most_heads + 1, [], scan_kernels.mamba_chunk_scan_combined
    monkeypatch.setattr(operations, "_OFFSET_LIMIT", limit)
    monkeypatch.setattr(
        scan_kernels, "mamba_chunk_scan_combined", lambda x, *a, **k: sizes.append(x.shape[2]) or kernel(x, *a, **k)
    )
    torch.manual_seed(0)
    with scan_kernels.installed():
        assert recurrent_error(SITES[4], torch.float32, CPU) < 1e-5
    assert sizes == [most_heads] * (4 // most_heads)


def test_a_convolution_too_long_for_32_bit_offsets_goes_some_channels_at_a_time(monkeypatch):
    sizes, kernel = [], scan_kernels.causal_conv1d_fn
    monkeypatch.setattr(operations, "_OFFSET_LIMIT", 400 * 8)
    monkeypatch.setattr(
        scan_kernels, "causal_conv1d_fn", lambda x, *a, **k: sizes.append(x.shape[1]) or kernel(x, *a, **k)
    )
    torch.manual_seed(0)
    with scan_kernels.installed():
        assert recurrent_error(SITES[0], torch.float32, CPU) < 1e-5
    assert sizes == [8, 8]


def test_the_check_sees_a_kernel_that_runs_on_into_the_next_document():
    with scan_kernels.installed(scan_kernels.blind_to_documents):
        assert recurrent_error(SITES[2], torch.bfloat16, CPU) > 4 * torch.finfo(torch.bfloat16).eps


@pytest.mark.slow
def test_flash_linear_attentions_real_kernel_equals_the_plain_scan():
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TRITON_INTERPRET": "1"}
    printed = subprocess.check_output([sys.executable, "-m", "tests.support.interpreted_fla"], env=environment)
    assert float(printed.split()[-1]) < 1e-5


@given(st.integers(1, 6), st.integers(1, 8), st.integers(1, 20))
def test_every_head_finds_its_group_on_its_own_rank(groups, per_group, ranks):
    heads = groups * per_group
    own_heads, own_groups = (
        np.reshape(assign_head_groups(heads, count, ranks), (ranks, -1)) for count in (heads, groups)
    )
    assert own_heads.flatten()[:heads].tolist() == list(range(heads))
    found = own_groups.repeat(own_heads.shape[1] // own_groups.shape[1], axis=1)
    assert (found == own_heads // per_group).all()
    assert groups > 1 or own_groups.shape == (ranks, 1)


@given(st.lists(st.integers(2, 50), min_size=1, max_size=30), st.integers(0, 200), st.integers(1, 4), st.integers(1, 3))
def test_padded_batches_hold_each_document_once_within_the_planned_tokens(lengths, room, ranks, each):
    batches = padded_batches([[number] for number in range(len(lengths))], np.array(lengths), room, ranks * each, ranks)
    assert sorted(number for batch in batches for number in batch) == list(range(len(lengths)))
    assert all(len(batch) == 1 or len(batch) * max(lengths[number] for number in batch) <= room for batch in batches)
    assert len(batches) == len(lengths) or (len(batches) >= ranks * each and len(batches) % ranks == 0)


def test_documents_of_like_length_share_a_padded_batch():
    lengths = np.array([10, 40, 9, 38, 11, 12])
    assert padded_batches([[number] for number in range(6)], lengths, 80, 2, 2) == [[1, 3], [5, 4, 0, 2]]
