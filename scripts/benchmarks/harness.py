"""Running jobs on real ranks and judging ratios."""

import json
import os
import random
import subprocess
import sys
import uuid
from collections.abc import Iterable
from contextlib import nullcontext
from ctypes.util import find_library
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

from tests.support import feedback
from tests.support.fork_server import warm_starts
from tests.support.pairs import pairs
from tests.support.reference import auto_class
from tests.support.tokenizer import make_tokenizer

_TINY_DIVISOR = 32
_TORCHVISION = Path(__file__).parents[2] / ".venv" / "torchvision"
T = TypeVar("T")
Result = dict[str, Any]


class CannotRun(Exception):
    pass


class Bench:
    """Uses the GPUs if there are any, and otherwise CPU ranks of one thread each.

    A tiny run only shows that each benchmark works: its sequences are short, its lists are cut, and it misses nothing.
    """

    def __init__(self, folder: Path, is_tiny: bool = False) -> None:
        self.folder, self.is_tiny = folder, is_tiny
        self.missed = False
        self.on_gpus = torch.cuda.is_available()
        self.most_ranks = torch.cuda.device_count() if self.on_gpus else 4
        self.usual_ranks = min(2, self.most_ranks)
        self.hardware = torch.cuda.get_device_name() if self.on_gpus else "CPU ranks of one thread each"
        transformers.logging.disable_progress_bar()

    def scaled(self, tokens: int) -> int:
        return max(min(tokens, 4), tokens // _TINY_DIVISOR) if self.is_tiny else tokens

    def some(self, items: Iterable[T]) -> list[T]:
        """All of a benchmark's settings or rounds, or in a tiny run the first."""
        return list(items)[: 1 if self.is_tiny else None]

    @cached_property
    def smol(self) -> str | Path:
        """SmolLM2-135M, or in a tiny run a model with its heads and its vocabulary."""
        if not self.is_tiny:
            return "HuggingFaceTB/SmolLM2-135M"
        shape = {"hidden_size": 72, "intermediate_size": 64, "num_attention_heads": 9, "num_key_value_heads": 3}
        folder = self.model("llama", **shape, num_hidden_layers=2, vocab_size=49152, tie_word_embeddings=True)
        make_tokenizer().save_pretrained(folder)
        return folder

    def can_run(self, overrides: list[str]) -> bool:
        is_old_card = self.on_gpus and torch.cuda.get_device_capability() < (8, 0)
        return not (is_old_card and any("bf16" in override for override in overrides))

    def model(self, model_type: str, **config: Any) -> Path:
        folder = self._new_path()
        torch.manual_seed(0)
        settings = transformers.AutoConfig.for_model(model_type, **config)
        auto_class(settings).from_config(settings).save_pretrained(folder)
        return folder

    def data(self, lengths: list[int], vocabulary: int, prompts: list[int] | None = None) -> Path:
        """Rows of random tokens. `prompts` says how many at the start of each are no targets."""
        chance, file = random.Random(0), self._new_path().with_suffix(".jsonl")
        with file.open("w") as stream:
            for length, prompt in zip(lengths, prompts or [0] * len(lengths), strict=True):
                ids = [chance.randrange(vocabulary) for _ in range(self.scaled(length))]
                prompt = prompt * len(ids) // length
                print(json.dumps({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}), file=stream)
        return file

    def pairs(self, sizes: list[tuple[int, int, int]], vocabulary: int) -> Path:
        """Pairs of random tokens, from the lengths of each prompt and of its two replies."""
        file = self._new_path().with_suffix(".jsonl")
        scaled = [tuple(map(self.scaled, lengths)) for lengths in sizes]
        file.write_text("".join(json.dumps(pair) + "\n" for pair in pairs(*scaled, vocabulary=vocabulary)))
        return file

    def rated(self, sizes: list[tuple[int, int, bool]], vocabulary: int) -> Path:
        """Rated replies of random tokens, from the lengths of each prompt and of its reply, and its label."""
        file = self._new_path().with_suffix(".jsonl")
        scaled = [(self.scaled(prompt), self.scaled(reply), label) for prompt, reply, label in sizes]
        file.write_text("".join(json.dumps(row) + "\n" for row in feedback.rows(*scaled, vocabulary=vocabulary)))
        return file

    def run(self, ranks: int, measure: str, *jobs: list[str], memory_limit: int | None = None) -> list[Result]:
        """Train each job in one launch, under a context manager of `measures`.

        Each result has `measured` (a value per rank), `metrics`, `audit` and `plan`.
        """
        runs = [self._new_path() for _ in jobs]
        listed = [
            {"overrides": [*map(self._with_scaled_length, job), f"output.dir={run}"], "memory_limit": memory_limit}
            for job, run in zip(jobs, runs, strict=True)
        ]
        self._launch(ranks, measure, "worker", listed)
        return [_results(run, ranks) for run in runs]

    def _with_scaled_length(self, override: str) -> str:
        key, _, value = override.partition("=")
        return f"{key}={self.scaled(int(value))}" if key == "data.max_length" else override

    def run_peer(self, ranks: int, measure: str, *jobs: dict[str, Any]) -> list[Result]:
        """The same with TRL. Each result has every rank's `peaks`, and the first one's `seconds`, `losses`, `held`."""
        runs = [self._new_path() for _ in jobs]
        self._launch(ranks, measure, "peer", [job | {"run": str(run)} for job, run in zip(jobs, runs, strict=True)])
        by_rank = [[json.loads((run / f"rank{rank}.json").read_text()) for rank in range(ranks)] for run in runs]
        return [reports[0] | {"peaks": [report["peak"] for report in reports]} for reports in by_rank]

    def _launch(self, ranks: int, measure: str, program: str, jobs: list[dict[str, Any]]) -> None:
        if ranks > self.most_ranks:
            raise CannotRun(f"it needs {ranks} GPUs")
        listing = self._new_path()
        listing.write_text(json.dumps(jobs))
        environment = os.environ | {"OMP_NUM_THREADS": "1", "SHARDFIT_CACHE": str(self.folder / "cache")}
        environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
        if measure in ("step_memory", "loading_memory"):
            # Resident memory then follows live tensors. It costs time, so time is measured in other runs.
            environment["MALLOC_MMAP_THRESHOLD_"] = "131072"
        else:
            # Freed memory is kept, as CUDA's allocator keeps it. Otherwise page faults are timed too.
            environment |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
        if measure == "with_cached_memory" and not self.on_gpus and not self.is_tiny:
            # glibc's heap fragments under TRL, whose steps would then be timed with their page faults.
            if not (library := find_library("tcmalloc_minimal")):
                raise CannotRun("a fair comparison on the CPU needs tcmalloc; on Debian, install libtcmalloc-minimal4")
            environment |= {"LD_PRELOAD": library, "TCMALLOC_RELEASE_RATE": "0"}
        if measure.startswith("peak_") and not self.on_gpus:
            environment["LD_PRELOAD"] = str(self._counter())
        if self.on_gpus:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(ranks))))
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[:ranks])
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        worker = ["-m", f"scripts.benchmarks.{program}", str(listing), measure, "cuda" if self.on_gpus else "cpu"]
        with warm_starts() if self.is_tiny else nullcontext():
            command = [*launcher, f"--nproc-per-node={ranks}", *worker]
            done = subprocess.run(command, env=environment, capture_output=True)
        if done.returncode:
            raise SystemExit(done.stderr.decode()[-8000:])

    def judge(self, what: str, ratio: float, figures: str, at_most: float | None = None, at_least: float = 0) -> None:
        is_met = ratio >= at_least and (at_most is None or ratio <= at_most)
        target = f"at least {at_least:,}" if at_most is None else f"at most {at_most:,}"
        self.missed |= not is_met and not self.is_tiny
        verdict = "ran   " if self.is_tiny else "met   " if is_met else "MISSED"
        shown = f"{ratio:,}" if isinstance(ratio, int) else f"{ratio:.3f}"
        print(f"  {verdict} {what}: {shown} ({target}; {figures})", flush=True)

    def _counter(self) -> Path:
        source, library = Path(__file__).with_name("count_tensors.c"), self.folder / "count_tensors.so"
        if not library.exists():
            subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
        return library

    def _new_path(self) -> Path:
        return self.folder / uuid.uuid4().hex


def torchvision_environment() -> dict[str, str]:
    """Return the variables that let a process import the torchvision of `scripts/setup-torchvision`, if it is there."""
    folders = {"PYTHONPATH": _TORCHVISION / "python", "LD_LIBRARY_PATH": _TORCHVISION / "lib"}
    found = {name: folder for name, folder in folders.items() if folder.exists()}
    return {name: os.pathsep.join(filter(None, [str(folder), os.environ.get(name)])) for name, folder in found.items()}


def _results(run: Path, ranks: int) -> Result:
    return {
        "measured": [json.loads((run / f"measured{rank}.json").read_text()) for rank in range(ranks)],
        "metrics": [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()],
        "audit": json.loads((run / "audit.json").read_text()),
        "plan": json.loads((run / "plan.json").read_text()),
    }


def later_seconds(result: Result) -> list[float]:
    """Of each step but the first."""
    return (result["seconds"] if "seconds" in result else [line["seconds"] for line in result["metrics"]])[1:]


def mebibytes(*counts: float) -> str:
    return " against ".join(f"{count / 2**20:,.0f} MiB" for count in counts)
