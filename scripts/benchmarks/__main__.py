import sys
import tempfile
from pathlib import Path

from scripts.benchmarks import (
    against_trl,
    answers,
    context,
    coverage,
    cuda,
    data,
    distillation_against_trl,
    experts,
    feedback_against_trl,
    generation,
    images_against_trl,
    pairs_against_trl,
    prediction,
    rewards_against_trl,
    steps,
    strategies,
)
from scripts.benchmarks.harness import Bench, CannotRun

BENCHMARKS = {
    "cuda": cuda.default_step,
    "context-memory": context.memory,
    "hybrid-memory": context.hybrid_memory,
    "context-speed": context.speed,
    "pipeline": strategies.pipeline,
    "loading": strategies.loading,
    "prediction": prediction.accuracy,
    "prediction-families": prediction.accuracy_for_families,
    "prediction-objectives": prediction.accuracy_for_objectives,
    "prediction-teachers": prediction.accuracy_for_teachers,
    "prediction-rewards": prediction.accuracy_for_rewards,
    "prediction-dora": prediction.accuracy_for_dora,
    "prediction-experts": prediction.accuracy_for_experts,
    "prediction-images": prediction.accuracy_for_images,
    "experts": experts.memory_traffic_and_speed,
    "experts-lopsided": experts.lopsided_routing,
    "host-memory": prediction.host_memory,
    "answers": answers.quick,
    "planning": answers.first_plans,
    "data": data.scaling,
    "coverage-text": coverage.on_text,
    "coverage-images": coverage.on_images,
    "audit": steps.audit,
    "utilisation": steps.utilisation,
    "generate": generation.replies_a_second,
    "trl-chat": against_trl.chat,
    "trl-long-rows": against_trl.long_rows,
    "trl-longest-row": against_trl.longest_row,
    "trl-dpo": pairs_against_trl.speed_and_length,
    "trl-kto": feedback_against_trl.speed,
    "trl-distill": distillation_against_trl.speed_and_memory,
    "trl-grpo": rewards_against_trl.speed,
    "trl-images": images_against_trl.speed,
    "trl-zero3": against_trl.zero3,
}
# Names that stand for several benchmarks.
GROUPS = {"coverage": ("coverage-text", "coverage-images")}


def main(arguments: list[str]) -> int:
    names = [name for argument in arguments if argument != "--tiny" for name in GROUPS.get(argument, [argument])]
    if unknown := [name for name in names if name not in BENCHMARKS]:
        print(f"There is no benchmark {unknown[0]}. Choose from: {', '.join([*BENCHMARKS, *GROUPS])}.", file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory(prefix="shardfit-bench-") as scratch:
        bench = Bench(Path(scratch), is_tiny="--tiny" in arguments)
        print(f"Measured on {bench.hardware}.")
        for name in names or BENCHMARKS:
            print(f"\n{name}", flush=True)
            try:
                BENCHMARKS[name](bench)
            except CannotRun as reason:
                print(f"  skipped: {reason}")
    return 1 if bench.missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
