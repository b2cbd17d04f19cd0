"""When one rank fails or hangs, the job ends promptly, says why once, and leaves nothing running."""

import json
import shutil
import signal
import sys
import time

import pytest

from launcher import Refusal
from launcher.launch import frozen
from launcher.runs.checkpoints.store import CheckpointStore
from launcher.runs.lock import RunLock
from scripts import fault_trials
from scripts.fault_trials import FillDisk, Kill
from tests.support import command, tiny
from tests.support.cases import slow_cases
from tests.support.outcomes import Case

pytestmark = pytest.mark.slow

# A model with code of its own is how a user's bug gets into a rank.
FAULTY_MODEL = """
import os, time
from transformers import LlamaForCausalLM

class Faulty(LlamaForCausalLM):
    passes = 0

    def forward(self, *args, **kwargs):
        self.passes += 1
        if os.environ.get("RANK") == "1" and self.passes == 3:
            {fault}
        return super().forward(*args, **kwargs)
"""


@pytest.fixture
def running(chat_model, tmp_path):
    """Starts an endless job, and returns it with its ranks once it has made a step."""
    started = []

    def start(*flags, fault="pass"):
        model = shutil.copytree(chat_model, tmp_path / "model")
        (model / "faulty.py").write_text(FAULTY_MODEL.format(fault=fault))
        config = json.loads((model / "config.json").read_text()) | {
            "auto_map": {"AutoModelForCausalLM": "faulty.Faulty"}
        }
        (model / "config.json").write_text(json.dumps(config))
        data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(20, 30))
        job = command.start(
            *("train", f"model.name={model}", f"data.path={data}", "strategy=ring", "train.steps=20000"),
            *("train.batch_size=16", f"output.dir={tmp_path / 'run'}", "--cpu-ranks", 2, "--trust-remote-code", *flags),
        )
        started.append(job)
        command.wait_until(lambda: (tmp_path / "run" / "metrics.jsonl").exists() or job.poll() is not None)
        assert job.poll() is None, job.stderr.read()
        ranks = command.ranks_of(job)
        assert len(ranks) == 2
        started.extend(ranks)
        return job, ranks

    yield start
    for process in started:
        if not command.is_gone(process):
            process.kill()


def ending(job, ranks, within):
    began = time.monotonic()
    _, errors = job.communicate(timeout=100)
    assert time.monotonic() - began < within
    assert all(map(command.is_gone, ranks))
    assert job.returncode == 1
    return errors[errors.index("Failed:") :]


@pytest.mark.timed
def test_an_error_in_one_rank_is_shown_once(running):
    message = ending(*running(fault="time.sleep(1); raise KeyError('a ' + 'bug')"), within=15)
    assert message.startswith("Failed: rank 1 stopped with an error")
    assert (message.count("a bug"), message.count("Traceback")) == (1, 1)


@pytest.mark.timed
def test_a_rank_that_hangs_is_named_with_its_stack(running):
    message = ending(*running("--stall-timeout", 4, fault="time.sleep(1000)"), within=20)
    assert message.startswith("Failed: rank 1 made no progress for 4 s during step 3")
    assert "time.sleep(1000)" in message


@pytest.mark.timed
def test_a_frozen_rank_is_named_with_its_stack(running):
    job, ranks = running("--stall-timeout", 4)
    ranks[0].send_signal(signal.SIGSTOP)
    message = ending(job, ranks, within=25)
    assert message.startswith("Failed: rank 0 made no progress for 4 s and does not answer")
    assert 'File "' in message


BUSY_AMONG_THREADS = """
import json, runpy, sys, threading, time
def churn(depth):
    return depth and churn(depth - 1) + 1
for _ in range(8):
    threading.Thread(target=time.sleep, args=[100], daemon=True).start()
with runpy.run_path(sys.argv[1])["dumping_on_signal"]() as contact:
    print(json.dumps(contact), flush=True)
    while True:
        churn(50)
"""


@pytest.mark.timed
def test_the_stack_is_whole_whichever_thread_wakes_first():
    for _ in range(10):
        process = command.start("-c", BUSY_AMONG_THREADS, frozen.__file__, program=[sys.executable])
        contact = json.loads(process.stdout.readline())
        time.sleep(0.05)
        process.suspend()
        command.wait_until(lambda process=process: process.status() == "stopped")
        outermost, *inner = frozen.end_frozen(contact)
        assert process.wait(10) == -signal.SIGKILL
        assert outermost.endswith("in <module>")
        assert all(frame.endswith("in churn") for frame in inner)


@pytest.mark.timed
def test_ctrl_c_waits_for_a_slow_step_and_saves_while_the_folder_stays_locked(running, tmp_path):
    job, ranks = running("--json", fault="time.sleep(3)")
    run = tmp_path / "run"
    command.wait_until(lambda: len((run / "metrics.jsonl").read_text().splitlines()) == 2)
    with pytest.raises(Refusal, match=f"process {job.pid}"), RunLock() as lock:
        lock.acquire(run)
    time.sleep(0.5)
    job.send_signal(signal.SIGINT)
    printed, said = job.communicate(timeout=100)
    assert (job.returncode, json.loads(printed)["stopped"]) == (75, {"cause": "SIGINT", "step": 3})
    assert said.endswith(f"Stopped by SIGINT. Step 3 is saved in {run}. Run the same command to go on.\n")
    assert CheckpointStore(run).newest_whole(set_aside=False).manifest.step == 3
    assert all(map(command.is_gone, ranks))


def test_a_run_saves_though_ctrl_c_has_ended_the_program_that_reads_its_output(running, tmp_path):
    job, _ = running()
    job.stderr.close()
    job.send_signal(signal.SIGINT)
    assert job.wait(100) == 75
    saved = CheckpointStore(tmp_path / "run").newest_whole(set_aside=False).manifest.step
    assert saved == len(tiny.read_jsonl(tmp_path / "run" / "metrics.jsonl"))


@pytest.mark.timed
def test_a_second_ctrl_c_does_not_wait(running):
    job, ranks = running(fault="time.sleep(1000)")
    for _ in range(2):
        time.sleep(1)
        job.send_signal(signal.SIGINT)
    assert "second Ctrl-C" in ending(job, ranks, within=10)


def test_a_signal_before_training_stops_at_once(chat_model, tmp_path):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(20, 30))
    words = ["train", f"model.name={chat_model}", f"data.path={data}", "--cpu-ranks", 2]
    job = command.start(*words, program=[command.SHARDFIT])
    command.wait_until(lambda: any("libtorch" in mapped.path for mapped in job.memory_maps()))
    job.send_signal(signal.SIGUSR1)
    assert job.communicate(timeout=100)[1].startswith("Stopped by SIGUSR1. Training had not begun.")
    assert job.returncode == 75


def test_after_kills_a_full_disk_and_a_truncated_checkpoint_the_rerun_ends_as_if_unbroken(tmp_path):
    """scripts/faults tries many more moments, each alone."""
    job = fault_trials.Job(tmp_path)
    with fault_trials.small_disk(tmp_path / "disk") as disk:
        run = tmp_path / "disk" / "run"
        for fault in (Kill(0, "a save", 3, 0.3), FillDisk(disk, 7), Kill(None, "a save", 13, 0.1)):
            fault(job.start("fsdp", run))
        fault_trials.truncate_newest(run)
        assert "cannot be used, because rank1.safetensors has" in job.finish("fsdp", run)


@pytest.mark.timed
@slow_cases(Case(2, "strategy=fsdp", probe="slow_files"))
def test_loading_and_saving_count_as_progress(outcome):
    outcome.assert_equals_one_process()
