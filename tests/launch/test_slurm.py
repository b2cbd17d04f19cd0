"""What is worked out from SLURM's variables and answers. test_slurm_jobs.py runs real jobs."""

import math
import os
from dataclasses import replace

import pytest

from launcher import BadInput, Refusal, Stopped
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.launch.origin import is_leader, started_by_torchrun
from launcher.launch.slurm import queue
from launcher.launch.slurm.allocation import Allocation, host_names
from launcher.launch.slurm.grant import check_every_gpu_works
from launcher.launch.slurm.seating import Task, seat
from tests.support.gpus import card


@pytest.fixture
def within(monkeypatch):
    """Sets SLURM's variables, named without their prefix."""

    def set_variables(**variables):
        for name in [name for name in os.environ if name.startswith(("SLURM", "MASTER_"))]:
            monkeypatch.delenv(name)
        for name, value in ({"JOB_ID": 7, "JOB_NUM_NODES": 2} | variables).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        return Allocation.here()

    return set_variables


def test_node_lists_keep_their_order_and_padding():
    assert (
        " ".join(host_names("n[08-11,15],m3,r[1-2]g[9-10]-ib"))
        == "n08 n09 n10 n11 n15 m3 r1g9-ib r1g10-ib r2g9-ib r2g10-ib"
    )


def test_every_node_finds_the_same_meeting_point_and_jobs_get_their_own(within, monkeypatch):
    monkeypatch.setenv("PATH", "")

    def point(**variables):
        return within(**{"STEP_ID": 0, "STEP_NODELIST": "n[08-11,15],m3"} | variables).meeting_point()

    (first,) = {point(NODEID=node, PROCID=node) for node in range(6)}
    assert first[0] == "n08"
    assert len({point(JOB_ID=job, STEP_ID=step)[1] for job in range(1000, 1200) for step in range(8)}) == 1600
    allocation = within(STEP_ID=0, STEP_NODELIST="n[1-2]")
    monkeypatch.setenv("MASTER_PORT", "1234")
    monkeypatch.setenv("MASTER_ADDR", "n1-ib")
    assert allocation.meeting_point() == ("n1-ib", 1234)
    monkeypatch.setenv("MASTER_ADDR", "localhost")
    with pytest.raises(BadInput, match="a different machine on each"):
        allocation.meeting_point()


def test_only_a_real_step_makes_this_process_a_task(within, monkeypatch):
    assert within(NTASKS=8, PROCID=0).step is None
    assert within(STEP_ID=4294967290, PROCID=0).step is None
    assert within(STEP_ID=0, PTY_PORT=4000).step is None
    assert within(STEP_ID=0, PROCID=5).step.task == 5
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.setenv(name, "0")  # As a batch script expands them, for every node.
    assert not started_by_torchrun()
    assert not is_leader()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert started_by_torchrun()
    assert is_leader()


def test_torchruns_that_do_not_make_one_job_of_all_nodes_are_refused(within):
    within(STEP_ID=0, STEP_NUM_TASKS=2).check_torchrun(2)
    for variables, launchers, code in [
        ({"STEP_ID": 0, "STEP_NUM_TASKS": 2}, 1, "duplicate-job"),
        ({"STEP_ID": 0, "STEP_NUM_TASKS": 8}, 2, "duplicate-job"),
        ({"NTASKS": 2}, 1, "idle-gpu"),
    ]:
        with pytest.raises(Refusal, match="#SBATCH --ntasks-per-node=1") as raised:
            within(**variables).check_torchrun(launchers)
        assert raised.value.code == code


@pytest.fixture
def tasks(install_cards, monkeypatch):
    """Two nodes of four cards, with srun's cyclic order. Each of a node's tasks sees the cards listed for it."""

    def see(node, visible, held):
        install_cards(*(card(f"GPU-{node}{index}") for index in range(4)))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        found = find_hardware(HardwareFlags(), to_run=False)
        devices = tuple(replace(device, host=f"n{node}") for device in found.devices)
        return Task(node, replace(found, devices=devices), frozenset(range(16)), held)

    return lambda *visible, held=0: [see(node, one, held) for one in visible for node in (0, 1)]


ALL = "0,1,2,3"


@pytest.mark.parametrize("visible", [[ALL], [ALL] * 4, ["0", "1", "2", "3"], ["0,1", "2,3"]])
def test_each_card_gets_one_rank(tasks, visible):
    hardware, seats = seat(tasks(*visible))
    assert [device.uuid for device in hardware.devices] == [
        f"GPU-{node}{index}" for node in (0, 1) for index in range(4)
    ]
    seated = {one.first_rank + at: device for one in seats for at, device in enumerate(one.devices)}
    assert seated == dict(enumerate(hardware.devices))
    assert {(one.size, one.threads) for one in seats} == {(8, 4)}
    assert any("--gpus-per-task" in note for note in hardware.notes) == (ALL not in visible)
    if visible[0] == "0":  # Each sees its card as the first.
        assert {device.index for device in hardware.devices} == {0}


@pytest.mark.parametrize(
    ("visible", "held", "code"),
    [
        ([ALL] * 3, 0, "idle-gpu"),
        ([ALL] * 5, 0, "duplicate-job"),
        (["0", "1"], 4, "idle-gpu"),
        (["0,1", "1,2,3"], 0, "duplicate-job"),
    ],
)
def test_other_task_counts_are_refused_with_the_lines_to_use(tasks, visible, held, code):
    with pytest.raises(Refusal) as raised:
        seat(tasks(*visible, held=held))
    assert raised.value.code == code
    assert raised.value.message.endswith("--nodes=2\n    #SBATCH --ntasks-per-node=1\n    #SBATCH --gpus-per-node=4")


def test_time_left_is_read_in_each_of_squeues_forms():
    written = ["0:45", "59:01", "2:00:00", "3-04:00:05", "UNLIMITED", "INVALID"]
    assert list(map(queue.parse_time_left, written)) == [45, 3541, 7200, 273605, math.inf, None]


@pytest.fixture
def requeues(monkeypatch):
    """Whether a stop is requeued, when squeue answers as given."""

    def ask(stop, allocation, answer="RUNNING 1 1 5:00 None"):
        commands = []
        monkeypatch.setattr(queue, "ask", lambda *command: commands.append(command) or answer)
        queue.requeue_if_due(stop, allocation)
        return ("scontrol", "requeue", allocation.name) in commands

    return ask


@pytest.mark.parametrize(
    ("cause", "answer", "expected"),
    [
        ("SIGUSR2", "RUNNING 1 1 5:00 None", True),
        ("SIGTERM", "COMPLETING 1 1 INVALID TimeLimit", True),
        ("SIGTERM", "RUNNING 1 1 5:00 None", False),
        ("SIGUSR1", "COMPLETING 1 1 5:00 None", False),  # Cancelled during the save.
        (Stopped.TIME_LIMIT, "RUNNING 0 1 0:20 None", False),  # salloc
        (Stopped.TIME_LIMIT, "RUNNING 1 0 0:20 None", False),  # --no-requeue
    ],
)
def test_what_is_requeued(within, requeues, tmp_path, cause, answer, expected):
    allocation = within(ARRAY_JOB_ID=7, ARRAY_TASK_ID=3)
    assert allocation.name == "7_3"
    assert requeues(Stopped(cause, tmp_path, 5, has_advanced=True), allocation, answer) == expected


def test_only_starts_that_saved_nothing_count_against_the_limit(within, requeues, tmp_path):
    steps = [*range(1, 30), 29, 29, 30, 30, 30, 30]
    stops = [Stopped("SIGUSR1", tmp_path, step, step != last) for last, step in zip([0, *steps], steps, strict=False)]
    answers = [requeues(stop, within(RESTART_COUNT=count)) for count, stop in enumerate(stops)]
    assert answers == [True] * 34 + [False]
    assert "3 starts in a row have saved no step" in stops[-1].describe()
    assert requeues(Stopped("SIGUSR1", tmp_path, 30), within(JOB_ID=8))
    early = [requeues(Stopped("SIGUSR1"), within(JOB_ID=9, RESTART_COUNT=count)) for count in (20, 21, 22)]
    assert early == [True, True, False]


@pytest.mark.parametrize(
    "variables",
    [
        {"TRES_PER_TASK": "cpu=8,gres/gpu=1", "NTASKS": 8},
        {"TRES_PER_TASK": "cpu:8,gres/gpu:a100:2", "NTASKS_PER_NODE": 2},
        {"TRES_PER_TASK": "gres:gpu:4", "NTASKS": 2},
        {"GPUS_PER_TASK": "h100:1", "NTASKS": 8},
        {"GPUS": "a100:6,v100:2"},
        {"GPUS_PER_NODE": "4"},
    ],
)
def test_a_run_on_fewer_gpus_than_were_granted_is_refused(within, monkeypatch, variables):
    monkeypatch.setenv("PATH", "")
    check_every_gpu_works(find_hardware(HardwareFlags(gpus="4xH100", nodes=2), False), within(**variables))
    with pytest.raises(
        Refusal, match=r"(?s)granted 8 GPUs, and this run would use 2 GPUs.*--gpus-per-node=4"
    ) as raised:
        check_every_gpu_works(find_hardware(HardwareFlags(gpus="1xH100", nodes=2), False), within(**variables))
    assert raised.value.code == "idle-gpu"


def test_cards_that_the_user_picked_from_a_nodes_get_a_warning(within, monkeypatch, messages):
    monkeypatch.setenv("PATH", "")
    one = find_hardware(HardwareFlags(gpus="1xH100"), False)
    check_every_gpu_works(one, within(JOB_NUM_NODES=1, JOB_NODELIST="n[1-2]", GPUS=8))
    assert not messages.text
    check_every_gpu_works(one, within(JOB_NUM_NODES=1, JOB_GPUS="4,5,6,7"))
    assert "granted 4 GPUs, and this run would use 1 GPU. The others stay idle" in messages.text
