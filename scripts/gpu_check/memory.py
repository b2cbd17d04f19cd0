"""Planned against measured peak memory, with what the planner only allows for: fragmentation, CUDA and NCCL."""

from functools import partial
from importlib.util import find_spec

import torch
import transformers

from scripts.gpu_check.rig import Checks, Figures, Missed, Rig, Skipped, planned

_SETTINGS = {
    "ddp, full": "strategy=ddp method=full train.recompute=none",
    "fsdp, lora": "strategy=fsdp method=lora train.recompute=none",
    "fsdp, qlora in tiles": "strategy=fsdp method=qlora train.recompute=full train.tile=true",
    "offloaded activations": "strategy=ddp method=lora strategy.offload=activations",
    "fsdp, all offloaded": "strategy=fsdp method=full strategy.offload=all",
    "zero3, offloaded optimizer": "strategy=zero3 method=full strategy.offload=optimizer",
}
# The measured peak includes cuBLAS's workspaces, which the plan has among its overheads.
_WORKSPACE_BYTES = 2**27


def memory(rig: Rig) -> Checks:
    return {name: partial(_peak, rig, overrides.split()) for name, overrides in _SETTINGS.items()}


def _peak(rig: Rig, overrides: list[str]) -> Figures:
    if "strategy=zero3" in overrides and not find_spec("deepspeed"):
        raise Skipped("DeepSpeed is not installed")
    hidden, layers, length, vocabulary = (64, 2, 32, 256) if rig.is_rehearsal else (1024, 8, 16384, 32768)
    shape = {"intermediate_size": hidden * 7 // 2, "num_attention_heads": 8, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        hidden_size=hidden, num_hidden_layers=layers, vocab_size=vocabulary, max_position_embeddings=length, **shape
    )
    job = [f"model.name={rig.random_model('small', config)}", f"data.path={rig.random_data([length] * 2, vocabulary)}"]
    job += [f"data.max_length={length}", "train.batch_size=1", "train.steps=2"]
    left_over, pinned_before = torch.cuda.memory_allocated(), 0
    if not rig.is_rehearsal:
        pinned_before = torch.cuda.host_memory_stats().get("active_bytes.current", 0)
        torch.cuda.reset_peak_host_memory_stats()
    run = rig.train([*job, *overrides])
    (audit,), (device,) = run["audit"]["ranks"], run["plan"]["devices"]
    expected, found = device["peak_bytes"], audit["peak_bytes"] - left_over
    figures = {"planned_bytes": expected, "measured_bytes": found, "planned_over_measured": round(expected / found, 3)}
    figures |= {"planned_overhead_bytes": device["overhead_bytes"], "planned_host_bytes": run["plan"]["host_bytes"]}
    figures |= {"plan": planned(run["plan"])} | ({} if rig.is_rehearsal else _overheads(pinned_before))
    # A CPU rank's peak is a sample of its heap, which at this size says nothing. `scripts/bench prediction` counts it.
    if not rig.is_rehearsal and not 0.92 * expected <= found <= 1.03 * expected + _WORKSPACE_BYTES:
        raise Missed(f"the plan is {expected / found - 1:+.1%} off the measured peak", figures)
    return figures


def _overheads(pinned_before: int) -> Figures:
    free, total = torch.cuda.mem_get_info()
    return {
        "reserved_bytes": torch.cuda.max_memory_reserved(),
        "outside_torch_bytes": total - free - torch.cuda.memory_reserved(),
        "pinned_bytes": torch.cuda.host_memory_stats().get("active_bytes.peak", 0) - pinned_before,
    }
