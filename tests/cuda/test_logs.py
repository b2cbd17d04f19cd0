"""The stand-in's own checks, shown to fail when they should."""

from tests.cuda.stand_in.logs import Log, mismatched_nccl_calls


def log(text):
    return Log([line.split() for line in text.split(";")])


def test_only_a_wait_before_the_last_launch_is_inside():
    step = log("launch a; copy device host 4; wait; wait; launch b; copy device host 4; wait")
    assert (step.launches, step.waits, step.waits_inside) == (2, 2, 1)


def test_ranks_that_would_hang_are_found():
    first = "nccl g create 2; nccl g all_reduce 8 7; nccl g send 4 7 0 1"
    second = "nccl g create 2; nccl g all_reduce 8 7; nccl g receive 4 7 0 1"
    assert mismatched_nccl_calls([log(first), log(second)]) == []
    for wrong in (
        second.replace("8 7", "9 7"),
        second.replace("4 7", "4 9"),
        "nccl g create 2; nccl g receive 4 7 0 1",
    ):
        assert len(mismatched_nccl_calls([log(first), log(wrong)])) == 1
    assert mismatched_nccl_calls([log("nccl g create 2")])
