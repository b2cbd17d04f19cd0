"""Image jobs at published widths through the real launcher: their memory, their NCCL calls and their waits."""

import pytest

from tests.cuda.jobs import Job
from tests.cuda.stand_in.logs import mismatched_nccl_calls
from tests.cuda.stand_in.machine import Machine
from tests.support.cases import in_whole_matrix

pytestmark = pytest.mark.slow

TRAINED_TOWER = "strategy=fsdp method=full method.vision=all train.recompute=full"


@pytest.mark.parametrize(
    "job",
    [
        # The stock decoder waits twice in each of the three layers to which it adds image vectors. The backward pass
        # of the stock model's `masked_scatter` waits once for each image.
        Job("A100", 2, "qwen3-vl-images", TRAINED_TOWER, images=3, waits_inside=9),
        *in_whole_matrix(Job("H100", 1, "qwen3-vl-images", "method=lora", images=3, waits_inside=6)),
    ],
    ids=str,
)
def test_an_image_job_runs_as_planned_and_only_stock_code_waits(job, hollow, tmp_path):
    trained = job.train(hollow(job.model), tmp_path)
    trained.assert_sound()
    assert trained.plan["images"]["largest_tokens"] == 1024


def test_two_way_attention_runs_on_a_ring_and_the_result_is_evaluated(hollow, tmp_path):
    job = Job("H100", 2, "gemma3-images", "strategy=ring", images=12, sequences=1)
    trained = job.train(hollow(job.model), tmp_path, saves=True)
    trained.assert_sound()

    evaluation = ["evaluate", trained.run, f"data.path={tmp_path / 'data.jsonl'}", "train.precision=fp16"]
    scored = Machine(tmp_path / "other", "T4", 2).run(*evaluation)
    assert scored.process.returncode == 0, scored.process.stderr[-4000:]
    logs = [scored.log(0), scored.log(1)]
    assert mismatched_nccl_calls(logs) == []
    assert all(log.spans("tower") for log in logs)
