"""What the default step does on a GPU, counted on the stand-in CUDA. No kernel runs, so every time is modelled."""

import json
from dataclasses import dataclass
from typing import Any

import launcher
from launcher.planning.timing import GPU_LAUNCH_SECONDS
from scripts.benchmarks.harness import Bench, CannotRun
from scripts.benchmarks.roofline import seconds_by_kind
from tests.cuda.stand_in import machine
from tests.cuda.stand_in.models import hollow_model

_STEPS = 7
# Eleven conversations that fill 2,048 tokens.
_CHATS = [402, 311, 263, 219, 187, 160, 141, 122, 101, 83, 59]


@dataclass(frozen=True)
class _Step:
    """A later step of a run. `operators` are the last step's."""

    launches: int
    waits: int
    host_seconds: float
    operators: list[dict[str, Any]]
    plan: dict[str, Any]

    @property
    def figures(self) -> str:
        host = f"{self.host_seconds:.2f} s of the host's time, {self.host_seconds / self.launches * 1e6:.0f} µs each"
        return f"{host}; planned {self.plan['launches']:,} at {GPU_LAUNCH_SECONDS * 1e6:.0f} µs"


def default_step(bench: Bench) -> None:
    if not machine.is_available():
        raise CannotRun("it needs torch's CUDA build, which `scripts/setup-versions cuda` installs")
    print("  Counted on the stand-in CUDA. Times on a GPU are modelled or planned, and none is measured.")

    llama = _traced(bench, "H100", "llama-3.1-8b", [4096], 2, "method=lora")
    seconds = seconds_by_kind(llama.operators, 4096)
    parts = ", ".join(f"{kind} {1000 * time:.0f} ms" for kind, time in seconds.items())
    what = "Llama 3.1 8B, LoRA, 2 × 4,096 tokens, H100"
    bench.judge(f"{what}: modelled tokens a second", round(8192 / sum(seconds.values())), parts, at_least=15_000)
    bench.judge(f"{what}: launches a step", llama.launches, llama.figures, at_most=4_500)

    mixture = _traced(bench, "RTX4090", "qwen3-30b-a3b", [2048], 1, "method=qlora")
    what = "Qwen3-30B-A3B, QLoRA, 2,048 tokens, RTX 4090"
    bench.judge(f"{what}: launches", mixture.launches, mixture.figures, at_most=20_000)
    bench.judge(f"{what}: waits", mixture.waits, f"{mixture.plan['recompute']} layers checkpointed", at_most=200)

    hybrid = _traced(bench, "H100", "qwen3.5-9b", _CHATS, 1, "method=lora")
    bench.judge("Qwen3.5-9B, LoRA, 2,048 tokens, H100: launches", hybrid.launches, hybrid.figures, at_most=12_000)

    job = ["model.name=Qwen/Qwen3-30B-A3B", "method=full", "data.max_length=4096", "train.batch_size=512"]
    plan = launcher.plan(None, job, gpus="8xH100")
    layout = f"strategy={plan.strategy}, expert_parallel={plan.layout.expert}, {plan.recompute} layers checkpointed"
    what = "Qwen3-30B-A3B in full, 512 × 4,096 tokens, 8 H100s: planned tokens a second per GPU"
    bench.judge(what, round(512 * 4096 / 8 / plan.step_seconds), layout, at_least=8_000)


def _traced(bench: Bench, card: str, shape: str, documents: list[int], sequences: int, method: str) -> _Step:
    """Train a model of a published shape with default settings, on sequences that each hold these documents."""
    folder = bench.folder / f"cuda-{shape}"
    small = {"layers": 4, "vocab_size": 8192, "num_local_experts": 16} if bench.is_tiny else {}
    model = hollow_model(folder / "model", shape, **small)
    job = [f"model.name={model}", f"data.path={bench.data(documents * sequences, 1000)}", method]
    job += [f"data.max_length={bench.scaled(sum(documents))}", f"train.batch_size={sequences}", f"train.steps={_STEPS}"]
    arguments = ["train", *job, f"output.dir={folder / 'run'}", "--host-memory=1TB"]
    finished = machine.Machine(folder, card).run(*arguments, saves=False, operators_of_step=_STEPS)
    if finished.process.returncode or "Slower kernels" in finished.process.stderr:
        raise SystemExit(finished.process.stderr[-8000:])
    step = finished.log().spans("step")[-2]
    return _Step(
        launches=step.launches,
        waits=step.waits,
        host_seconds=min(finished.recorded("seconds")[1:-1]),
        operators=finished.recorded("operators"),
        plan=json.loads((folder / "run" / "plan.json").read_text()),
    )
