"""Llama 3.1 8B's shape with random weights: its speed beside plain transformers, its longest sequence, a profile."""

import gc
import json
import math
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
import transformers
from peft import LoraConfig, get_peft_model

import launcher
from launcher.training.trainer import Trainer
from launcher.utils.places import bundled_folder
from scripts.gpu_check.rig import Checks, Figures, Missed, Rig, Skipped, planned

_TINY = {"hidden_size": 64, "intermediate_size": 224, "num_hidden_layers": 2, "num_attention_heads": 8, "head_dim": 8}
_TINY |= {"num_key_value_heads": 2, "vocab_size": 256, "bos_token_id": 1, "eos_token_id": 2}
_STEPS = 5
# Unless the run is patient, one sequence is only as long as is planned to train in this time.
_LONGEST_STEP_SECONDS = 40
# In a rehearsal, this stands for the card's memory and that for the step's time.
_REHEARSAL_BYTES, _REHEARSAL_STEP_SECONDS = 2**21, 0.02


def _config(rig: Rig) -> Any:
    published = json.loads((bundled_folder() / "shapes" / "llama-3.1-8b" / "config.json").read_text())
    return transformers.AutoConfig.for_model(**published | (_TINY if rig.is_rehearsal else {}))


def _model(rig: Rig) -> Path:
    return rig.random_model("llama", _config(rig))


def _two_sequences(rig: Rig) -> tuple[list[str], Path]:
    """The job of LoRA on two sequences of 4,096 tokens, and its data."""
    length = 32 if rig.is_rehearsal else 4096
    data = rig.random_data([length] * 2, _config(rig).vocab_size)
    job = [f"model.name={_model(rig)}", f"data.path={data}", f"data.max_length={length}", "train.batch_size=2"]
    return [*job, "method=lora", "method.rank=16", "method.alpha=32", "method.dropout=0"], data


def speed(rig: Rig) -> Checks:
    return {"LoRA at 2 × 4,096": partial(_speed, rig)}


def _speed(rig: Rig) -> Figures:
    job, data = _two_sequences(rig)
    run = rig.train([*job, f"train.steps={_STEPS}"])
    first, *later = run["metrics"]
    seconds = median(line["seconds"] for line in later)
    figures = {"tokens_per_second": round(first["tokens"] / seconds), "step_seconds": round(seconds, 3)}
    figures |= {"planned_step_seconds": round(run["plan"]["step_seconds"], 3), "plan": planned(run["plan"])}
    ids = torch.tensor([json.loads(line)["input_ids"] for line in data.read_text().splitlines()], device=rig.device)
    for checkpoints in (False, True):  # Its faster setting that fits.
        gc.collect()
        torch.cuda.empty_cache()
        try:
            loss, plain_seconds = _plain_transformers(rig, ids, checkpoints)
        except torch.OutOfMemoryError:
            continue
        figures |= {"plain_tokens_per_second": round(ids.numel() / plain_seconds), "plain_checkpoints": checkpoints}
        if not math.isclose(loss, first["loss"], rel_tol=1e-2):
            raise Missed(
                f"the two did not do the same work: their first losses are {first['loss']} and {loss}", figures
            )
        return figures | {"over_plain": round(plain_seconds / seconds, 2)}
    return figures | {"plain_tokens_per_second": "out of memory"}


def _plain_transformers(rig: Rig, ids: torch.Tensor, checkpoints: bool) -> tuple[float, float]:
    """Train the same adapter with nothing of shardfit. Returns the first loss, and the median time of later steps."""
    model = transformers.AutoModelForCausalLM.from_pretrained(_model(rig), dtype=rig.dtype, device_map=rig.device)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 2e-4, fused=True)
    losses, seconds = [], []
    for _ in range(_STEPS):
        started = time.perf_counter()
        with torch.autocast(rig.device.type, rig.dtype):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - started)
    return losses[0], median(seconds[1:])


def longest(rig: Rig) -> Checks:
    """At the longest length, attention takes minutes. As short documents, those tokens take only the same memory."""
    return {
        "one sequence": partial(_longest, rig, False),
        "as many tokens as fit, packed": partial(_longest, rig, True),
    }


def _longest(rig: Rig, is_packed: bool) -> Figures:
    if is_packed and rig.is_patient:
        raise Skipped("the one sequence was as long")
    job = [f"model.name={_model(rig)}", "method=qlora", "method.rank=32", "train.batch_size=1", "train.steps=1"]
    job += [f"train.precision={rig.precision}", f"strategy.offload={'auto' if rig.is_patient else 'none'}"]
    limit = _REHEARSAL_BYTES if rig.is_rehearsal else None

    def plan(length: int) -> Any:
        return launcher.plan(None, [*job, f"data.max_length={length}"], cpu_ranks=rig.cpu_ranks, memory_limit=limit)

    most = plan(2).max_context
    length = int(0.98 * most)  # Each packed document takes a little memory of its own.
    allowed = _REHEARSAL_STEP_SECONDS if rig.is_rehearsal else _LONGEST_STEP_SECONDS
    if not (is_packed or rig.is_patient) and (seconds := plan(length).step_seconds) > allowed:
        length = int(length * math.sqrt(allowed / seconds))  # Most of that time is attention's.
    document = min(length, 16 if rig.is_rehearsal else 4096) if is_packed else length
    lengths = [document] * (length // document)
    data = rig.random_data(lengths, _config(rig).vocab_size)
    try:
        run = rig.train([*job, f"data.path={data}", f"data.max_length={sum(lengths)}", "data.packing=true"], limit)
    except Skipped as refusal:
        raise Missed(f"the plan said that {most:,} tokens fit, but at {sum(lengths):,} {refusal}") from None
    (line,), (audit,) = run["metrics"], run["audit"]["ranks"]
    figures = {"trained_tokens": line["tokens"], "planned_max_context": most, "step_seconds": round(line["seconds"], 1)}
    figures |= {"planned_step_seconds": round(run["plan"]["step_seconds"], 1), "plan": planned(run["plan"])}
    return figures | {"planned_bytes": audit["planned_peak_bytes"], "measured_bytes": audit["peak_bytes"]}


def profile(rig: Rig) -> Checks:
    return {"LoRA at 2 × 4,096": partial(_profile, rig)}


def _profile(rig: Rig) -> Figures:
    """The third step's time, by the device's kernels; in a rehearsal, by the CPU's operators."""
    train, profiler = Trainer.train, torch.profiler.profile()

    def profiled(trainer: Trainer, step: int, *rest: Any) -> Any:
        if step < 3:
            return train(trainer, step, *rest)
        with profiler:
            return train(trainer, step, *rest)

    with patch.object(Trainer, "train", profiled):
        run = rig.train([*_two_sequences(rig)[0], "train.steps=3"])
    events = [event for event in profiler.key_averages() if event.device_type.name.lower() == rig.device.type]
    events = [event for event in events if not event.is_user_annotation]  # Those span other events.
    times = [(one.self_cpu_time_total if rig.is_rehearsal else one.self_device_time_total, one) for one in events]
    if not times:
        raise Missed("the profiler saw no kernel")
    slowest = [
        {"name": event.key[:120], "calls": event.count, "milliseconds": round(microseconds / 1000, 2)}
        for microseconds, event in sorted(times, key=lambda pair: -pair[0])[:30]
    ]
    busy = sum(microseconds for microseconds, _ in times) / 1e6
    return {
        "step_seconds": round(run["metrics"][1]["seconds"], 3),
        "kernel_seconds": round(busy, 3),
        "slowest": slowest,
    }
