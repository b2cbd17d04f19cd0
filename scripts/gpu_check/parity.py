"""Tiny runs of each method and each strategy, against plain transformers in one process on the CPU."""

import time
import uuid
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

import launcher
from scripts.gpu_check.rig import Checks, Figures, Missed, Rig, Skipped
from tests.support import feedback, pairs, questions, reference, rollouts, tiny
from tests.support.outcomes import Case, Inputs
from tests.support.tokenizer import make_tokenizer

_STRATEGIES = ("ddp", "pipeline", "fsdp", "zero3", "ring", "ulysses")
_SAVINGS = "train.recompute=full train.tile=true train.keep_attention=true"
# The tiny models' products are then exact, whatever kernel the card would get.
_EXACT = "train.precision=fp32 model.attention=tiled train.liger=false train.triton=false"
_PAIRS = {"pairs": pairs.MIXED, "batch_size": 3, "learning_rate": 0.02, "steps": 2}
_PROMPTS = {"prompts": rollouts.MIXED, "learning_rate": 0.1, "steps": 2}
_RATED = {"rated": feedback.MIXED, "batch_size": 7, "learning_rate": 0.05, "steps": 2}


def methods(rig: Rig) -> Checks:
    listed = {
        **{method: Case(1, "strategy=ddp", "qwen3", method) for method in ("full", "lora", "qlora")},
        "mixture of experts": Case(1, "strategy=fsdp", "mixtral"),
        "window and every saving": Case(1, f"strategy=fsdp {_SAVINGS} strategy.offload=all", "mistral", packing=True),
        "own attention": Case(1, "strategy=ddp", "bloom", "lora"),
        "image-text hybrid in FP8": Case(1, "strategy=fsdp", "qwen3_5-fp8", "lora", packing=True),
        "Mamba-2 hybrid": Case(1, "strategy=ddp", "granite4", "lora", packing=True),
        "LoRA on 4-bit experts": Case(1, "strategy=ddp method.experts=true", "mixtral", "qlora"),
        "MXFP4 experts": Case(1, "strategy=ddp", "gpt-oss-mxfp4", "lora"),
        "pairs, on the fused loss": Case(
            1, "objective=orpo strategy=ddp train.precision=fp32 model.attention=tiled", "qwen3", **_PAIRS
        ),
        "DoRA": Case(1, "strategy=fsdp method.dora=true", "qwen3", "lora"),
    }
    one_step = checks(rig, {name: replace(case, steps=1) for name, case in listed.items()})
    return one_step | {"evaluate and generate": partial(_evaluate_and_generate, rig)}


def strategies(rig: Rig) -> Checks:
    # On a GPU, cuDNN gets the ring's blocks of a row this long.
    length, kernel = (64, "auto") if rig.is_rehearsal or rig.precision == "fp16" else (4096, "cudnn")
    long_row = {"sizes": ((length, range(length)),), "max_length": length, "batch_size": 1, "steps": 1}
    exact = {f"{name} in fp32": Case(2, f"strategy={name} {_EXACT}", packing=True) for name in _STRATEGIES}
    # Each of these engines gathers the weights for `train.metrics` with its own collectives.
    for name in ("pipeline", "fsdp", "zero3"):
        exact[f"{name} in fp32"] = replace(exact[f"{name} in fp32"], has_tokenizer=True, metric="token_code")
    training = checks(
        rig,
        {name: replace(case, steps=2) for name, case in exact.items()}
        | {
            "ring, qlora": Case(2, f"strategy=ring {_SAVINGS} strategy.offload=activations", "mistral", "qlora", True),
            "ring, a long sequence": Case(2, f"strategy=ring model.attention={kernel}", "qwen3", **long_row),
            "ulysses, lora": Case(2, "strategy=ulysses", "qwen3", "lora"),
            "ring, a hybrid": Case(2, "strategy=ring", "nemotron_h", "lora", packing=True),
            "spread experts": Case(
                2, "strategy=fsdp strategy.expert_parallel=2 method.experts=true", "mixtral", "lora"
            ),
            "spread experts in fp32": Case(2, f"strategy=fsdp strategy.expert_parallel=2 {_EXACT}", "mixtral", steps=2),
            "pairs on a ring": Case(2, f"objective=dpo strategy=ring {_EXACT}", **_PAIRS),
            "rated replies under FSDP": Case(2, f"objective=kto strategy=fsdp {_EXACT}", **_RATED),
            "a sharded teacher, and a student on a ring": Case(
                2, f"strategy=ring objective.teacher_strategy=fsdp {_EXACT}", steps=2, teacher="qwen-wider"
            ),
            "a teacher on a ring, in 16 bits": Case(
                2, "strategy=fsdp objective.teacher_strategy=ring", "qwen3", "lora", teacher="qwen-wider"
            ),
            "rewards under FSDP": Case(2, f"strategy=fsdp {_EXACT}", method="lora", **_PROMPTS),
            "rewards on a ring": Case(2, f"strategy=ring {_EXACT}", "mistral", **_PROMPTS),
            "pipeline, full": Case(2, "strategy=pipeline", "qwen3"),
            "fsdp, offloaded optimizer": Case(2, "strategy=fsdp strategy.offload=optimizer"),
            "zero3, offloaded optimizer": Case(2, "strategy=zero3 strategy.offload=optimizer"),
        },
    )
    return training | {"batched replies on both ranks": partial(_reply_in_batches, rig)}


def images(rig: Rig) -> Checks:
    """In the second step no rank has an image."""
    listed = {
        "Qwen3-VL in a pipeline, in fp32": ("qwen3_vl", "full", f"strategy=pipeline method.vision=all {_EXACT}"),
        "Qwen3-VL, LoRA on the tower too": ("qwen3_vl", "lora", "strategy=fsdp method.vision=all"),
        "Gemma 3's two-way attention on a ring": ("gemma3", "lora", "strategy=ring"),
    }
    cases = {
        name: Case(2, overrides, family, method, packing=True, steps=2, images=True)
        for name, (family, method, overrides) in listed.items()
    }
    return checks(rig, cases)


def checks(rig: Rig, cases: dict[str, Case]) -> Checks:
    inputs = Inputs(rig.folder / uuid.uuid4().hex)
    in_16_bits = {
        name: replace(one, overrides=f"train.precision={rig.precision} {one.overrides}") for name, one in cases.items()
    }
    return {name: partial(_compare, rig, inputs, case) for name, case in in_16_bits.items()}


def _compare(rig: Rig, inputs: Inputs, case: Case) -> Figures:
    """Only the first rank's recipe is read, but every rank needs one to call `train` with."""
    if "zero3" in case.overrides and not find_spec("deepspeed"):
        raise Skipped("DeepSpeed is not installed")
    outcome, overrides = (
        inputs.prepare(case, rig.folder / uuid.uuid4().hex) if rig.rank == 0 else (None, ["model.name=any"])
    )
    launcher.train(None, overrides, cpu_ranks=rig.cpu_ranks)
    if outcome is None:
        return {}
    kernels = {kernel["operation"]: kernel["name"] for kernel in outcome.json("plan.json")["kernels"]}
    figures: Figures = {"kernels": kernels, "last_loss": outcome.metrics[-1]["loss"]}
    try:
        if case.rated:
            feedback.assert_equals_one_process(outcome)
        elif case.prompts:
            rollouts.assert_equals_one_process(outcome)
        elif case.pairs:
            pairs.assert_equals_one_process(outcome)
        elif case.dtype == torch.float32 and (case.images or "expert_parallel" in case.overrides):
            outcome.assert_equals_one_process()
        elif case.dtype == torch.float32:
            outcome.assert_holds_its_share(outcome.assert_equals_one_process())
        else:
            ours, plain = outcome.assert_follows_fp32()
            figures |= {"error": round(ours, 4), "plain_transformers_error": round(plain, 4)}
        if case.metric:
            questions.assert_replies_are_of(outcome.result(), outcome, case.steps)
    except AssertionError as error:
        raise Missed(f"it differs from one process: {error}", figures) from None
    return figures


def _reply_in_batches(rig: Rig) -> Figures:
    """Each rank answers its share of the prompts on a copy of a model with sliding windows."""
    folder = rig.folder / "answering"
    if rig.rank == 0 and not folder.exists():
        draft = tiny.save_model(rig.folder / uuid.uuid4().hex, "gemma3")
        make_tokenizer().save_pretrained(draft)
        draft.rename(folder)
    while not folder.exists():  # Every rank opens the model.
        time.sleep(0.1)
    replies = []

    def record(completion_ids: list[list[int]]) -> list[float]:
        replies.extend(completion_ids)
        return [0.0] * len(completion_ids)

    data = [{"prompt": prompt} for prompt in questions.PROMPTS]
    options: dict[str, Any] = {"data": data, "metrics": record, "max_new_tokens": 12, "cpu_ranks": rig.cpu_ranks}
    launcher.evaluate(folder, ["train.precision=fp32"], **options)
    model = reference.load(folder)
    if replies != [reference.greedy(model, folder, prompt)[0] for prompt in questions.PROMPTS]:
        raise Missed("the replies differ from transformers' greedy search, a prompt at a time")
    return {"replies": len(replies)}


def _evaluate_and_generate(rig: Rig) -> Figures:
    case = Case(1, f"strategy=ddp {_EXACT}", method="lora", eval_sizes=Case.sizes, has_tokenizer=True)
    outcome, overrides = Inputs(rig.folder / uuid.uuid4().hex).prepare(case, rig.folder / uuid.uuid4().hex)
    launcher.train(None, overrides, cpu_ranks=rig.cpu_ranks)
    scores = launcher.evaluate(outcome.run, cpu_ranks=rig.cpu_ranks)
    (reply,) = launcher.generate(outcome.run, "What now?", max_new_tokens=12, base=True, cpu_ranks=rig.cpu_ranks)
    figures, held_out = {key: scores[key] for key in ("loss", "base_loss")}, tiny.documents(*case.eval_sizes, seed=1)
    for prefix, model in (("", outcome.result()), ("base_", outcome.start())):
        if not abs(scores[f"{prefix}loss"] - (right := reference.mean_loss(model, held_out).item())) <= 1e-5:
            raise Missed(f"{prefix}loss is {right} in one process", figures)
        if reply[f"{prefix}tokens"] != reference.greedy(model, outcome.model, "What now?")[0]:
            raise Missed(f"{prefix}tokens differ from transformers' greedy search", figures)
    return figures
