"""One rank of TRL's trainers, with nothing of shardfit in the process: LISTING MEASURE DEVICE_TYPE."""

import gc
import json
import os
import sys
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from datasets import Dataset, Image, List
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import AutoConfig, DataCollatorForSeq2Seq, PreTrainedTokenizerFast, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, KTOConfig, KTOTrainer, SFTConfig, SFTTrainer
from trl.experimental.gkd import GKDConfig, GKDTrainer
from trl.kernels import chunked_logprob
from trl.trainer import utils

from scripts.benchmarks.counting import start_counting, timing
from scripts.benchmarks.rewards import varied
from tests.support.images import load_processor
from tests.support.trl_pairs import pair_trainer, rated_trainer, reward_trainer


class Clock(TrainerCallback):
    """Times each step. With `counts_loading`, a step includes the wait for its batches, which decodes its images."""

    def __init__(self, counts_loading: bool) -> None:
        self.seconds: list[float] = []
        self._counts_loading = counts_loading

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if not (self._counts_loading and self.seconds):
            self._started = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._started)
        self._started = time.perf_counter()


def image_dataset(rows: list[dict[str, Any]], job: dict[str, Any]) -> Dataset:
    rows = [row | {"length": length} for row, length in zip(rows, job["lengths"], strict=True)]
    if job["config"]["train_sampling_strategy"] == "sequential":
        rows *= job["config"]["max_steps"]  # Workers load ahead only within an epoch, so put all the steps in one.
    return Dataset.from_list(rows).cast_column("images", List(Image()))


def train(job: dict[str, Any]) -> dict[str, Any]:
    peak = start_counting(device_type) if measure == "peak_of_tensors" else lambda: None
    has_bf16 = device_type == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    # The same arithmetic as shardfit's. TRL's own default is bf16, which most CPUs only emulate.
    precision = {"use_cpu": device_type == "cpu", "bf16": has_bf16, "fp16": device_type == "cuda" and not has_bf16}
    quiet = {"report_to": "none", "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    loading = {"dtype": "bfloat16" if has_bf16 else "float32"}
    rows = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    has_pairs = "chosen_labels" in rows[0]
    is_rated = "desirable" in rows[0]
    has_images = "images" in rows[0]
    settings = {"model_init_kwargs": loading, **precision, **quiet, **job["config"]}
    settings |= {"remove_unused_columns": False} if has_images else {}  # Or the lengths would be dropped.
    has_rewards = "num_generations" in settings
    if has_rewards:
        del settings["max_length"]
    usual = GKDConfig if "teacher" in job else GRPOConfig if has_rewards else SFTConfig
    settings |= {"teacher_model_init_kwargs": dict(loading)} if "teacher" in job else {}
    config = (DPOConfig if has_pairs else KTOConfig if is_rated else usual)(job["run"], **settings)
    lora = LoraConfig(
        task_type="CAUSAL_LM", r=job["rank"], lora_alpha=32, **job.get("targets", {"target_modules": "all-linear"})
    )
    clock, scoring = Clock(counts_loading=has_images), []
    if has_pairs or is_rated:
        with timing(DPOTrainer if has_pairs else KTOTrainer, "_precompute_ref_logps", scoring):
            trainer = (pair_trainer if has_pairs else rated_trainer)(
                job["model"], config, rows, Path(job["run"]) / "rows", peft_config=lora, callbacks=[clock]
            )
    elif has_rewards:
        prompts = [row["input_ids"] for row in rows]
        vocabulary = AutoConfig.from_pretrained(job["model"]).vocab_size
        trainer = reward_trainer(job["model"], config, prompts, varied, vocabulary, peft_config=lora, callbacks=[clock])
    elif has_images:
        options = {"processing_class": load_processor(job["model"]), "peft_config": lora, "callbacks": [clock]}
        trainer = SFTTrainer(job["model"], config, train_dataset=image_dataset(rows, job), **options)
        # Weight every target equally, as shardfit does. For Qwen3-VL, it would average the micro-batches' mean losses.
        trainer.model_accepts_loss_kwargs = True
    else:
        words = Tokenizer(models.WordLevel({"pad": 0, "end": 1}, "pad"))  # The rows are token ids already.
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
        options = {"processing_class": tokenizer, "peft_config": lora, "callbacks": [clock]}
        options["train_dataset"] = Dataset.from_list(rows)
        if "teacher" in job:  # Its own collator takes only conversations.
            collator = DataCollatorForSeq2Seq(tokenizer)
            trainer = GKDTrainer(job["model"], job["teacher"], config, collator, **options)
        else:
            trainer = SFTTrainer(job["model"], config, **options)
    if device_type == "cpu":  # Mapped from their file, they would escape the count.
        for parameter in trainer.model.parameters():
            parameter.data = parameter.data.clone()
    trainer.train()
    parameters = list(trainer.model.parameters())
    held = sum(p.numel() + (p.ds_tensor.numel() if hasattr(p, "ds_tensor") else 0) for p in parameters)
    return {
        "seconds": clock.seconds,
        "scoring": sum(scoring),
        "chosen": [line["logps/chosen"] for line in trainer.state.log_history if "logps/chosen" in line],
        "reply_lengths": [line.get("completions/mean_length") for line in trainer.state.log_history if "loss" in line],
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
        "trainable": sum(getattr(p, "ds_numel", p.numel()) for p in parameters if p.requires_grad),
        "held": held / sum(getattr(p, "ds_numel", p.numel()) for p in parameters),
        "peak": peak(),
    }


listing, measure, device_type = sys.argv[1:]
if device_type == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
for job in json.loads(Path(listing).read_text()):
    gc.collect()
    # The tiles of its loss have a fixed size, which would be most of a scaled-down model's memory.
    with (
        patch.object(chunked_logprob, "TOKEN_CHUNK_SIZE", chunked_logprob.TOKEN_CHUNK_SIZE // job["scale"]),
        patch.object(utils, "_CHUNKED_LOGPROB_CHUNK_SIZE", utils._CHUNKED_LOGPROB_CHUNK_SIZE // job["scale"]),
    ):
        report = train(job)
    Path(job["run"]).mkdir(exist_ok=True)
    (Path(job["run"]) / f"rank{os.environ['RANK']}.json").write_text(json.dumps(report))
