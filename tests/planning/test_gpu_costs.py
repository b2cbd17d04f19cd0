"""What a plan counts for a GPU beyond its tensors: NCCL's buffers, and the host's launches."""

import pytest

from launcher.planning.engines.memory import NCCL_PEER_BYTES
from tests.support import tiny
from tests.support.planning import answer


@pytest.mark.parametrize(
    ("architecture", "layout", "peers"),
    [("qwen3", "strategy=ulysses", 1), ("qwen3", "strategy=ring", 0), ("mixtral", "strategy.expert_parallel=4", 3)],
)
def test_an_all_to_all_over_nvlink_takes_buffers_for_each_peer(tmp_path, architecture, layout, peers):
    tiny.tiny_config(architecture).save_pretrained(tmp_path)
    job = [f"model.name={tmp_path}", "strategy=fsdp", layout, "train.micro_batch_size=1", "train.recompute=none"]
    job += ["strategy.keep_gathered=none", *([] if "expert" in layout else ["strategy.context_parallel=2"])]
    nvlink, pcie = (answer(None, job, gpus="4xH100", link=link).devices[0] for link in ("nvlink", "pcie"))
    assert nvlink.overhead_bytes - pcie.overhead_bytes == peers * NCCL_PEER_BYTES


def test_a_loop_over_experts_is_priced_by_its_launches():
    job = ["model.name=Qwen/Qwen3-30B-A3B", "train.batch_size=1", "train.recompute=none", "strategy=ddp"]
    grouped, looped = (answer(None, [*job, f"train.triton={it}"], gpus="1xA100-80GB") for it in ("auto", "false"))
    # Two projections, forward and backward, for each of 128 experts in 48 layers.
    assert looped.launches - grouped.launches == pytest.approx(4 * 127 * 48, rel=0.1)
    assert looped.step_seconds > 2 * grouped.step_seconds
