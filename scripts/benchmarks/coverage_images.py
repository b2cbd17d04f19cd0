"""One process of a stage of the coverage benchmark's column for images: STAGE MODELS RUNS TYPE...

Each type takes one step of SGD on all its weights, on four conversations in one sequence that `ring` splits over two
ranks. A type that cannot be split runs under `fsdp`, with two conversations a rank. The change in each weight then
gives that weight's gradient.
"""

import json
import shutil
import sys

import torch
import torch.distributed as dist
from torch import Tensor

import launcher
from scripts.benchmarks import coverage_worker, plain, plain_images
from scripts.benchmarks.coverage import Folders
from scripts.benchmarks.harness import Result
from scripts.benchmarks.tiny_image_models import save_tiny_image_model

_LEARNING_RATE = 0.25


def build(model_type: str, folders: Folders) -> Result:
    try:
        return save_tiny_image_model(model_type, folders.models / model_type)
    except Exception:
        shutil.rmtree(folders.models / model_type, ignore_errors=True)
        raise


def train(model_type: str, folders: Folders) -> Result:
    model = folders.models / model_type
    overrides = [f"model.name={model}", f"output.dir={folders.runs / model_type}", "method=full", "method.vision=all"]
    overrides += [f"data.path={model / plain_images.DATA_FILE}", "data.shuffle=false"]
    overrides += [f"data.max_length={folders.read('build', model_type)['tokens']}", "train.steps=1", "train.clip=null"]
    overrides += ["optimizer.name=sgd", f"optimizer.lr={_LEARNING_RATE}", "optimizer.weight_decay=0"]
    overrides += ["optimizer.schedule=constant", "optimizer.warmup=0", "train.batch_size=4"]
    for layout in (["strategy=ring", "data.packing=true"], ["strategy=fsdp", "data.packing=false"]):
        try:
            launcher.train(None, [*overrides, *layout], cpu_ranks=dist.get_world_size())
        except (launcher.Refusal, launcher.BadInput) as refusal:
            message = " ".join(str(refusal).split())
            if "cannot be split" not in message:
                break
        else:
            return {}
    return {"refusal": message}


def compare(model_type: str, folders: Folders) -> Result:
    run = folders.runs / model_type
    model = plain.load(folders.models / model_type)
    right = plain_images.gradients(model, plain_images.read_documents(folders.models / model_type))
    trained = plain.trainable(plain.load(run / "model"))
    wanted = right.of_language_model | right.of_tower
    found = {name: _gradient(start, trained[name], wanted[name]) for name, start in plain.trainable(model).items()}
    loss = json.loads((run / "metrics.jsonl").read_text())["loss"]
    return plain_images.Gradients(loss, found, found).errors(right)


def _gradient(before: Tensor, after: Tensor, wanted: Tensor) -> Tensor:
    """Read a gradient from a step of SGD. Storing `after` in fp32 rounded it, so a narrow range of gradients fits.

    Return the one in that range that is nearest to `wanted`.
    """
    middle = (before.double() - after.double()) / _LEARNING_RATE
    rounding = after.abs().double() * torch.finfo(torch.float32).eps / 2 / _LEARNING_RATE
    return wanted.double().clamp(middle - rounding, middle + rounding)


if __name__ == "__main__":
    coverage_worker.main({"build": build, "train": train, "compare": compare}, *sys.argv[1:])
