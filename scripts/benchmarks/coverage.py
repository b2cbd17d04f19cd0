"""Which of transformers' model types train exactly on two CPU ranks. There is a column for text and one for images.

Text is trained with LoRA under `fsdp` (`coverage_worker.py`), and images in full under `ring` (`coverage_images.py`).

COVERAGE_TYPES=a,b limits the run to some types. COVERAGE_MODELS names a folder that keeps the tiny models between runs;
empty it when transformers or the way of making them changes. COVERAGE_EXPERTS=1 adapts and spreads the experts.
"""

import json
import os
import subprocess
import sys
import textwrap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from transformers.models.auto import modeling_auto

from launcher.hardware.host import usable_cores
from scripts.benchmarks import plain
from scripts.benchmarks.harness import Bench, Result, torchvision_environment
from tests.support.fork_server import warm_starts

EXACT, REFUSED, NOT_BUILT, WRONG, TRACEBACK = "exact", "refused", "not built", "wrong", "traceback"
_TEXT_TYPES = set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_IMAGE_TYPES = set(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
_WORKERS = {"text": "coverage_worker", "images": "coverage_images"}
Verdict = tuple[str, str]  # A type's class, such as `REFUSED`, and the reason.
_MOST_LANES = 6  # Each has two processes with PyTorch in them.
# Words of a refusal, and the fact from plain transformers that makes them true.
_REASONS = {
    "see later ones": "sees_later_tokens",
    "encoder-decoder": "is_encoder_decoder",
    "does not end in a linear head": "has_no_linear_head",
    "does more to its logits": "reworks_logits",
    "predicts several tokens": "reworks_logits",
}


@dataclass(frozen=True)
class Folders:
    """Where the stages, `build`, `train` and `compare`, leave their work."""

    models: Path
    runs: Path

    def report(self, stage: str, model_type: str) -> Path:
        return self.models / f"{model_type}.json" if stage == "build" else self.runs / f"{model_type}.{stage}.json"

    def read(self, stage: str, model_type: str) -> Result:
        return json.loads(self.report(stage, model_type).read_text())


def on_text(bench: Bench) -> None:
    types = ["llama"] if bench.is_tiny else _chosen_types(_TEXT_TYPES | _IMAGE_TYPES)
    folders = _run_column(bench, "text", types)
    counts = _report(bench, {name: _verdict(name, folders, _judge_refusal) for name in types}, _how_text_ran, folders)
    built = len(types) - counts[NOT_BUILT]
    bench.judge("share that is exact", counts[EXACT] / max(built, 1), f"{counts[EXACT]} of {built} built", at_least=0.9)


def on_images(bench: Bench) -> None:
    if types := ["llava"] if bench.is_tiny else _chosen_types(_IMAGE_TYPES):
        folders = _run_column(bench, "images", types)
        verdicts = {name: _verdict(name, folders, _judge_image_refusal) for name in types}
        _report(bench, verdicts, _how_images_ran, folders)


def _chosen_types(of_column: set[str]) -> list[str]:
    chosen = set(os.environ.get("COVERAGE_TYPES", "").replace(",", " ").split())
    if unknown := chosen - _TEXT_TYPES - _IMAGE_TYPES:
        raise SystemExit(f"COVERAGE_TYPES names {min(unknown)}, which is no causal-LM or image-text type.")
    return sorted(chosen & of_column if chosen else of_column)


def _run_column(bench: Bench, column: str, types: list[str]) -> Folders:
    models = Path(os.environ.get("COVERAGE_MODELS") or bench.folder / "tiny").resolve()
    folders = Folders(models / column, bench.folder / "runs" / column)
    for folder in (folders.models, folders.runs):
        folder.mkdir(parents=True, exist_ok=True)
    # A lane for each core, since one rank waits while the other plans.
    lanes = min(len(usable_cores()), _MOST_LANES, len(types))
    with warm_starts() if bench.is_tiny else nullcontext(), ThreadPoolExecutor(lanes) as pool:
        list(pool.map(lambda lane: _run_stages(column, types[lane::lanes], folders), range(lanes)))
    return folders


def _run_stages(column: str, types: list[str], folders: Folders) -> None:
    for stage in ("build", "train", "compare"):
        while waiting := [name for name in types if not folders.report(stage, name).exists()]:
            _launch(column, stage, waiting, folders)
        types = [name for name in types if not folders.read(stage, name).keys() & {"error", "refusal"}]


def _launch(column: str, stage: str, types: list[str], folders: Folders) -> None:
    """Work through the types until one ends the launch, and put that down to it."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    environment["SHARDFIT_CACHE"] = str(folders.runs / "cache")
    environment |= torchvision_environment() if column == "images" else {}
    ranks = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    worker = ["-m", f"scripts.benchmarks.{_WORKERS[column]}", stage, str(folders.models), str(folders.runs), *types]
    command = [sys.executable, *(ranks if stage == "train" else []), *worker]
    output = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout
    if last := next((name for name in types if not folders.report(stage, name).exists()), None):
        _, has_begun, since = output.rpartition(f"Beginning {last}.\n")
        if not has_begun and last == types[0]:
            raise SystemExit(output[-8000:])
        if has_begun:
            folders.report(stage, last).write_text(json.dumps({"error": "it died or hung", "traceback": since[:2000]}))


def _verdict(model_type: str, folders: Folders, judge_refusal: Callable[[Result, Result], Verdict]) -> Verdict:
    built = folders.read("build", model_type)
    if "error" in built:
        return NOT_BUILT, built["error"]
    trained = folders.read("train", model_type)
    if "error" in trained:
        return TRACEBACK, f"{trained['error']}\n{textwrap.indent(trained['traceback'].rstrip(), ' ' * 6)}"
    if "refusal" in trained:
        return judge_refusal(trained, built)
    compared = folders.read("compare", model_type)
    if "error" in compared:
        return WRONG, compared["error"]
    if off := [f"{name} off by {error:.1e}" for name, error in compared.items() if not error <= plain.TOLERANCE]:
        return WRONG, f"{', '.join(off)}, where rounding gives {built['rounding']:.1e}"
    return EXACT, ""


def _how_text_ran(plan: Result) -> str:
    note = next((note for note in plan["notes"] if note.startswith("This model runs its own attention")), None)
    return f"exact, not packed. {note}" if note else "exact and packed."


def _how_images_ran(plan: Result) -> str:
    return "exact, packed and split." if plan["strategy"] == "ring" else f"{_how_text_ran(plan)} It is not split."


def _judge_image_refusal(trained: Result, facts: Result) -> Verdict:
    message = trained["refusal"]
    is_about_model = any(words in message for words in ("cannot be trained on images", "the processor of", *_REASONS))
    return (REFUSED, message) if is_about_model else (WRONG, f"refused without naming the model: {message}")


def _judge_refusal(trained: Result, facts: Result) -> Verdict:
    message, wraps = trained["refusal"], trained["wraps"]
    if fact := next((fact for words, fact in _REASONS.items() if words in message), None):
        return (REFUSED, message) if facts[fact] else (WRONG, f"refused for a false reason: {message}")
    if facts["is_encoder_decoder"]:
        return REFUSED, f"{message} (It is an encoder-decoder.)"
    if wraps:
        return WRONG, f"plain transformers trains it, and the refusal only wraps {wraps}: {message}"
    return REFUSED, f"{message} (This reason was not checked.)"


def _report(
    bench: Bench, verdicts: dict[str, Verdict], how_it_ran: Callable[[Result], str], folders: Folders
) -> dict[str, int]:
    """Print every type's verdict, and return how many types each class has."""
    kinds = (EXACT, NOT_BUILT, REFUSED, WRONG, TRACEBACK)
    found = {kind: {name: why for name, (own, why) in verdicts.items() if own == kind} for kind in kinds}
    for kind in kinds[1:]:
        for name, why in found[kind].items():
            print(f"  {kind:<9} {name}: {why}")
    ways = {name: how_it_ran(json.loads((folders.runs / name / "plan.json").read_text())) for name in found[EXACT]}
    for way in sorted(set(ways.values())):
        names = [name for name in ways if ways[name] == way]
        heading = f"{len(names)} {way}"
        print(f"  {heading}\n{textwrap.fill(', '.join(names), 120, initial_indent=' ' * 4, subsequent_indent=' ' * 4)}")
    counts = {kind: len(names) for kind, names in found.items()}
    print(f"  {len(verdicts)} types: {', '.join(f'{count} {kind}' for kind, count in counts.items())}")
    built = len(verdicts) - counts[NOT_BUILT]
    bench.judge("types that are wrong", counts[WRONG], f"of {built} built", at_most=0)
    bench.judge("types with a traceback", counts[TRACEBACK], f"of {built} built", at_most=0)
    return counts
