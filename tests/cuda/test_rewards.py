"""GRPO on stand-in cards. No kernel runs there, so every reply has the full length."""

import pytest

from tests.cuda.jobs import Job
from tests.support import tiny
from tests.support.cases import in_whole_matrix

pytestmark = pytest.mark.slow

GRPO = "objective=grpo objective.group_size=4 objective.max_new_tokens=4"


@pytest.mark.parametrize(
    "job",
    [
        Job("A100", 2, "llama", f"strategy=fsdp method=lora {GRPO}", length=2048),
        *in_whole_matrix(Job("H100", 2, "llama", f"strategy=ring method=full {GRPO}")),
    ],
    ids=str,
)
def test_a_job_samples_and_trains_within_its_plan(job, hollow, tmp_path):
    (tmp_path / "rewards.py").write_text("def place(completions):\n    return list(range(len(completions)))\n")
    trained = job.train(hollow(job.model), tmp_path, f"objective.reward={tmp_path}/rewards.py:place")

    trained.assert_nccl_matches()
    assert [line["reply_length"] for line in tiny.read_jsonl(trained.run / "metrics.jsonl")] == [4] * 4
    assert 0.9 <= max(trained.memory_over_plan()) <= 1.03
