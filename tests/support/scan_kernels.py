"""Stand-ins for the CUDA kernels of hybrids: each one's arguments and layouts, and its recurrence token by token."""

import itertools
import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import torch
from torch.nn import functional


def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, initial_states=None, activation=None):
    assert x.stride(1) == 1 and x.shape[1] % 8 == x.stride(2) % 8 == 0 and 2 <= weight.shape[1] <= 4
    assert bias is None or bias.dtype == weight.dtype
    padded = functional.pad(x.float(), (weight.shape[1] - 1, 0))
    out = sum(padded[..., tap : tap + x.shape[2]] * weight[:, tap, None] for tap in range(weight.shape[1]))
    out = out if bias is None else out + bias[:, None]
    return (functional.silu(out) if activation else out).to(x.dtype)


def chunk_gated_delta_rule(
    q, k, v, g, beta, *, use_qk_l2norm_in_kernel, cu_seqlens=None, cu_seqlens_cpu=None, chunk_indices=None
):
    assert len(q) == 1 and q.dtype == k.dtype == v.dtype and use_qk_l2norm_in_kernel
    assert cu_seqlens is None or (cu_seqlens.device == q.device and cu_seqlens_cpu.is_cpu)
    q, k = (x[0].float().repeat_interleave(v.shape[2] // x.shape[2], 1) for x in (q, k))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    decay = g[0].exp() if g.ndim == 4 else g[0].exp()[..., None]
    starts, outputs, state = {0} if cu_seqlens is None else set(cu_seqlens_cpu.tolist()), [], 0
    for at, (query, key, value, kept, rate) in enumerate(zip(q, k, v[0].float(), decay, beta[0].float(), strict=True)):
        state = (0 if at in starts else state) * kept[..., None]
        state = state + key[..., None] * (rate[:, None] * (value - (state * key[..., None]).sum(1)))[:, None]
        outputs.append((state * query[..., None]).sum(1) * q.shape[-1] ** -0.5)
    return torch.stack(outputs)[None].to(v.dtype), None


def mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, D=None, seq_idx=None):
    assert len(x) == 1 and A.shape == D.shape == x.shape[2:3] and (seq_idx is None or seq_idx.dtype == torch.int32)
    B, C = (one[0].float().repeat_interleave(x.shape[2] // one.shape[2], 1) for one in (B, C))
    goes_on = [0, *(1 if seq_idx is None else seq_idx[0, at] == seq_idx[0, at + 1] for at in range(len(B) - 1))]
    outputs, state = [], 0
    for value, step, b, c, kept in zip(x[0].float(), dt[0], B, C, goes_on, strict=True):
        state = state * kept * (step * A).exp()[:, None, None] + (step[:, None] * value)[..., None] * b[:, None]
        outputs.append((state * c[:, None]).sum(-1) + D[:, None] * value)
    return torch.stack(outputs)[None].to(x.dtype)


def selective_scan_fn(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False):
    assert u.dtype == delta.dtype == B.dtype == C.dtype and B.shape == (1, 1, A.shape[1], u.shape[2]) and delta_softplus
    steps, outputs, state = functional.softplus(delta[0] + delta_bias[:, None]), [], 0
    for value, step, b, c in zip(u[0].T.float(), steps.T, B[0, 0].T, C[0, 0].T, strict=True):
        state = state * (step[:, None] * A).exp() + (step * value)[:, None] * b
        outputs.append((state * c).sum(-1) + D * value)
    return torch.stack(outputs, 1)[None].to(u.dtype)


def blind_to_documents(*args, cu_seqlens, cu_seqlens_cpu, **options):
    return chunk_gated_delta_rule(*args, **options)


@contextmanager
def installed(delta_rule=chunk_gated_delta_rule):
    kernels = {
        "causal_conv1d": {"causal_conv1d_fn": causal_conv1d_fn},
        "fla.ops.gated_delta_rule": {"chunk_gated_delta_rule": delta_rule},
        "fla.ops.kda": {"chunk_kda": delta_rule},
        "mamba_ssm.ops.triton.ssd_combined": {"mamba_chunk_scan_combined": mamba_chunk_scan_combined},
        "mamba_ssm.ops.selective_scan_interface": {"selective_scan_fn": selective_scan_fn},
    }
    names = {name for path in kernels for name in itertools.accumulate(path.split("."), "{}.{}".format)}
    for name in names:
        sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(sys.modules[name]).update(kernels.get(name, {}))
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
