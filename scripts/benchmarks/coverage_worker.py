"""One process of a stage of the coverage benchmark: STAGE MODELS RUNS TYPE..."""

import faulthandler
import gc
import json
import os
import re
import shutil
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

import peft
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

import launcher
from launcher.model.adapters.lora import first_value
from scripts.benchmarks import plain
from scripts.benchmarks.coverage import Folders
from scripts.benchmarks.harness import Result
from scripts.benchmarks.tiny_models import save_tiny_model
from tests.support import reference

_HUNG_AFTER_SECONDS = 180
_SEED = 0


def build(model_type: str, folders: Folders) -> Result:
    try:
        return save_tiny_model(model_type, folders.models / model_type)
    except Exception:
        shutil.rmtree(folders.models / model_type, ignore_errors=True)
        raise


def train(model_type: str, folders: Folders) -> Result:
    data = folders.runs / f"{model_type}.jsonl"
    if dist.get_rank() == 0:
        data.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for step in plain.STEPS for ids in step))
    dist.barrier()
    overrides = [f"model.name={folders.models / model_type}", f"output.dir={folders.runs / model_type}"]
    overrides += ["strategy=fsdp", "method=lora", "method.rank=4", "method.alpha=8"]
    overrides += ["method.experts=true", "strategy.expert_parallel=2"] if os.environ.get("COVERAGE_EXPERTS") else []
    overrides += [f"data.path={data}", f"data.max_length={plain.MAX_LENGTH}", "data.packing=true", "data.shuffle=false"]
    overrides += [f"train.steps={len(plain.STEPS)}", "train.batch_size=2", "train.clip=null", f"train.seed={_SEED}"]
    overrides += ["optimizer.name=sgd", f"optimizer.lr={plain.LEARNING_RATE}"]
    overrides += ["optimizer.schedule=constant", "optimizer.warmup=0"]
    try:
        launcher.train(None, overrides, cpu_ranks=dist.get_world_size())
    except (launcher.Refusal, launcher.BadInput) as refusal:
        wrapped = refusal.__cause__ or refusal.__context__
        return {"refusal": " ".join(str(refusal).split()), "wraps": wrapped and type(wrapped).__name__}
    return {}


def compare(model_type: str, folders: Folders) -> Result:
    """Load the saved adapter with plain PEFT, and train the same modules again from their first values."""
    run = folders.runs / model_type
    model = peft.PeftModel.from_pretrained(plain.load(folders.models / model_type), run / "model", is_trainable=True)
    reference.let_peft_run_dbrx(model)
    saved = load_file(run / "model" / "adapter_model.safetensors").keys()
    # PEFT renames some keys as it loads them. One that it then misses leaves a weight wrong, which shows below.
    if len(saved) != len(wanted := peft.get_peft_model_state_dict(model)):
        raise ValueError(f"the adapter has {len(saved)} tensors, and PEFT wants {len(wanted)}")
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    weights = plain.trainable(model)
    found = plain.Training([line["loss"] for line in lines], [line["grad_norm"] for line in lines], weights)
    start = {name: first_value(_our_name(model, name), value.shape, _SEED) for name, value in weights.items()}
    right = plain.train(model.train(), start)
    if all((right.weights[name] - start[name]).abs().max() < 10 * plain.TOLERANCE for name in start):
        raise ValueError("the adapted modules hardly move, so the comparison would show nothing")
    return found.errors(right)


def _our_name(model: peft.PeftModel, name: str) -> str:
    """Name a factor as shardfit does, which draws its first value by that."""
    module, half = re.split(r"\.(lora_[AB])\.", name)[:2]
    if attribute := getattr(model.get_submodule(module), "parameter_name", None):
        name = f"{module.replace('.base_layer', '')}.{half}.{attribute}"
    return name.removeprefix("base_model.model.")


def describe(error: Exception) -> Result:
    """A rank's crash comes with its traceback in its message."""
    lines = str(error).strip().splitlines()
    if getattr(error, "is_crash", False):
        return {"error": lines[-1], "traceback": "\n".join(lines[-13:-1])}
    summary = f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
    return {"error": summary, "traceback": "".join(traceback.format_tb(error.__traceback__, -4))}


def main(stages: dict[str, Callable[[str, Folders], Result]], stage: str, models: str, runs: str, *types: str) -> None:
    folders, work = Folders(Path(models), Path(runs)), stages[stage]
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    faulthandler.enable()
    if stage == "train":
        dist.init_process_group("gloo")
    is_first = stage != "train" or dist.get_rank() == 0
    for model_type in types:
        gc.collect()
        gc.freeze()  # Or every later collection would go through what earlier types have left.
        if is_first:
            print(f"Beginning {model_type}.", flush=True)
        faulthandler.dump_traceback_later(_HUNG_AFTER_SECONDS, exit=True)
        try:
            report = work(model_type, folders)
        except Exception as error:
            report = describe(error)
        if stage == "train" and "error" in report:  # The other rank may be stuck in a collective, so launch anew.
            folders.report(stage, model_type).write_text(json.dumps(report))
            os._exit(1)
        if stage == "train":
            dist.barrier()
        if is_first:
            folders.report(stage, model_type).write_text(json.dumps(report))
    if stage == "train":
        dist.destroy_process_group()


if __name__ == "__main__":
    main({"build": build, "train": train, "compare": compare}, *sys.argv[1:])
