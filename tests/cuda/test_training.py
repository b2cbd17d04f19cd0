"""Each strategy, method and objective through the real launcher, on five cards, with and without a compiler."""

import pytest

from launcher.kernels import FUSED_OPERATIONS
from launcher.kernels.triton_check import TRITON_NEEDS
from tests.cuda.jobs import Job
from tests.support.cases import in_whole_matrix

pytestmark = pytest.mark.slow

SPREAD = "strategy=fsdp strategy.expert_parallel=2"
MEMORY_OPTIMIZATIONS = "train.recompute=full train.tile=true train.keep_attention=true"
DENSE = [
    Job("T4", 2, "llama", "strategy=ddp method=qlora", length=2048),
    Job("T4", 2, "odd-vocabulary", "strategy=pipeline objective=simpo", length=2048),
    Job("A100", 2, "gemma3", "strategy=ulysses method.dora=true", has_compiler=False, length=8192),
    # DeepSpeed reads the loss and the gradient's norm before it steps.
    Job("A100", 2, "llama", "strategy=zero3", waits_inside=4),
    Job(
        "RTX4090",
        2,
        "llama",
        f"strategy=ring method=qlora {MEMORY_OPTIMIZATIONS} strategy.offload=activations",
        length=16384,
    ),
    # This optimizer steps from the host, which has to know first that the gradients are finite.
    Job("H100", 1, "gemma3", "method=full train.precision=bf16-pure", waits_inside=1),
    Job("H100", 2, "llama", "strategy=ring objective=dpo", length=8192),
    # Weights are fetched without a wait. The one wait is for the gradients, whose norm then goes back to the device.
    Job("A100", 1, "llama", "strategy=fsdp strategy.offload=all", waits_inside=1),
    Job("H100", 1, "hybrid", "method=lora"),
    # The host reads the mismatches' scores, to agree on the baseline with the other ranks.
    Job("A100", 2, "llama", "strategy=fsdp objective=kto", length=2048, waits_inside=1),
    Job("B200", 2, "odd-vocabulary", "strategy=fsdp method=full objective=orpo"),
]
MIXTURES = [
    Job("RTX4090", 1, "mixture", "method=qlora method.experts=true"),
    # Each layer waits once: to learn what the other ranks send, or without Triton for the experts' bounds.
    Job("A100", 2, "mixture", f"{SPREAD} method=full train.recompute=none", waits_inside=2),
    Job("B200", 2, "gpt-oss", f"{SPREAD} method.experts=true train.recompute=none", has_compiler=False, waits_inside=2),
]
OTHER_COMBINATIONS = in_whole_matrix(
    Job("A100", 2, "llama", "strategy=fsdp method=full"),
    Job("RTX4090", 1, "llama", "method=full train.precision=bf16-pure", has_compiler=False, waits_inside=1),
    Job("H100", 2, "llama", "strategy=pipeline method=full"),
    # The host waits for each gradient that it steps, but only copies follow.
    Job("A100", 1, "llama", "strategy=fsdp strategy.offload=optimizer"),
    Job("B200", 1, "llama", "method=lora method.dropout=0.1", length=20000, sequences=1),
    Job("H100", 1, "mixture", "method=full"),
    Job("T4", 1, "mixture", "method=qlora train.recompute=none", length=2048, sequences=1, waits_inside=2),
    Job("A100", 1, "mixture", "method=lora train.recompute=none", has_compiler=False, sequences=1, waits_inside=2),
)


@pytest.mark.parametrize("job", [*DENSE, *MIXTURES, *OTHER_COMBINATIONS], ids=str)
def test_a_job_runs_as_planned_and_keeps_the_device_busy(job, hollow, tmp_path):
    trained = job.train(hollow(job.model), tmp_path)
    trained.assert_sound()
    fused = {name for operation, name in trained.kernels.items() if operation in FUSED_OPERATIONS} - {"grouped_mm"}
    if job.card == "T4" or not job.has_compiler:
        assert fused <= {"torch"}
    else:
        assert fused >= {"triton"} and "torch" not in fused
    assert (TRITON_NEEDS in " ".join(trained.finished.process.stderr.split())) == (not job.has_compiler)
    if job.count == 1 and "bf16-pure" not in job.overrides:  # The plan counts neither transfers nor that optimizer.
        assert 0.7 <= trained.plan["launches"] / trained.logs[0].spans("step")[-1].launches <= 1.4
    if job.model == "odd-vocabulary":
        # cuBLAS's fast kernels need leading dimensions of whole 16 bytes. Only the last token's matmuls are odd.
        launches = trained.logs[-1].spans("step")[-1].of_kind("launch")
        matmuls = [list(map(int, sizes)) for kernel, *sizes in launches if kernel == "cublas"]
        assert all(stride % 8 == 0 for sizes in matmuls for stride in sizes[3:] if min(sizes[:3]) > 1)
        assert any(8192 in sizes[:3] for sizes in matmuls) and not any(8193 in sizes for sizes in matmuls)


def test_a_student_runs_as_planned_and_never_waits_for_its_teachers_states(hollow, tmp_path):
    job = Job("H100", 2, "odd-vocabulary", "strategy=ring objective=distill objective.teacher_strategy=fsdp")
    trained = job.train(hollow(job.model), tmp_path, f"objective.teacher={hollow('gemma3')}")
    trained.assert_sound()
    stored = sum(file.stat().st_size for file in tmp_path.glob("teacher-states/*/*.states"))
    assert stored == trained.plan["teacher"]["store_bytes"] > 0


def test_flex_attention_fits_a_t4_with_heads_256_wide(hollow, tmp_path):
    trained = Job("T4", 1, "gemma2", "train.recompute=none", length=1024).train(hollow("gemma2"), tmp_path)
    assert trained.kernels["attention"] == "flex"
    assert [step.of_kind("compile") for step in trained.logs[0].spans("step")[2:]] == [[], []]


def test_every_communicator_is_made_before_the_weights_come_and_the_link_check_keeps_none(hollow, tmp_path):
    trained = Job("H100", 3, "llama", "strategy=pipeline", length=512, sequences=3).train(hollow("llama"), tmp_path)
    trained.assert_nccl_matches()
    for log in trained.logs:
        calls = [(at, *words[1:3]) for at, words in enumerate(log.lines) if words[0] == "nccl"]
        first_weight = next(at for at, words in enumerate(log.lines) if words[0] == "copy" and int(words[3]) > 2**24)
        assert max(at for at, _, call in calls if call == "create") < first_weight
        checked = next(group for _, group, call in calls if call == "send")
        assert [at < first_weight for at, group, call in calls if (group, call) == (checked, "destroy")] == [True]
