"""Opening and planning a teacher, and the store of its hidden states."""

import os
import shutil

import numpy as np
import pytest
import torch
from filelock import FileLock

import launcher
from launcher import BadInput, Refusal
from launcher.preparation import disk_space
from launcher.runs.teacher_states import PartWriter, Store, TargetRange, read_into, stores_folder, target_ranges
from tests.support import command, in_process, reference, results, teaching, tiny
from tests.support.planning import assert_sound
from tests.support.tokenizer import make_tokenizer

DOCUMENTS = tiny.documents(9, 14, 6, 11)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, chat_model):
    return teaching.save_teacher(tmp_path_factory.mktemp("teacher") / "model", "sibling", chat_model)


@pytest.fixture
def prepare(chat_model, tmp_path):
    def prepare(teacher, *overrides, student=chat_model, rows=DOCUMENTS):
        data = tiny.write_jsonl(tmp_path / "data.jsonl", rows)
        taught = ["objective=distill", f"objective.teacher={teacher}", f"output.dir={tmp_path / 'run'}"]
        return in_process.prepare(student, data, *taught, *overrides, restart=True)

    return prepare


def store_of(job, dtype=torch.float32):
    return Store.of(job.teacher.folder, job.teacher.teacher, job.corpus, dtype)


def test_a_teacher_must_be_named_and_found(prepare, tmp_path):
    with pytest.raises(BadInput, match=r"needs a teacher\. Add objective\.teacher="):
        prepare("null")
    with pytest.raises(BadInput, match=r"^objective\.teacher=\S+ has no "):
        prepare(tmp_path)


def test_tokenizers_are_compared_by_their_tokens(prepare, teacher, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "other")
    file = other / "tokenizer.json"
    file.write_text(file.read_text().replace('"é"', '"è"'))
    with pytest.raises(BadInput, match="id 100 is 'è' for the teacher and 'é' for the student"):
        prepare(other)
    with pytest.raises(BadInput, match="id 101 is unused for the teacher and '<new>' for the student"):
        prepare(teacher, "model.special_tokens.added_tokens=['<new>']")
    assert prepare(teacher, "model.special_tokens.pad_token='<pad>'").teacher.teacher.vocabulary == tiny.VOCABULARY


def test_rows_of_padding_are_not_scored_and_cannot_be_targets(prepare, tmp_path, messages):
    student, teacher = (tiny.save_model(tmp_path / str(rows), "llama", vocab_size=rows) for rows in (112, 128))
    make_tokenizer().save_pretrained(student)
    make_tokenizer(results.OWN_TEMPLATE).save_pretrained(teacher)
    assert prepare(teacher, student=student, rows=results.CHATS).teacher.teacher.vocabulary == tiny.VOCABULARY
    assert "the teacher's chat template differs" in messages.text
    with pytest.raises(BadInput, match=r"data\.jsonl:5 has a token that is not among the 101"):
        prepare(teacher, student=student, rows=[*DOCUMENTS, {"input_ids": [5, 105], "labels": [5, 105]}])


def test_a_store_is_for_one_teacher_precision_and_data(prepare, teacher, chat_model, tmp_path):
    job = prepare(teacher)
    moved = shutil.copytree(teacher, tmp_path / "moved")
    assert store_of(prepare(moved, "objective.temperature=3", "train.seed=5")).folder == store_of(job).folder
    others = store_of(job, torch.bfloat16), store_of(prepare(chat_model)), store_of(prepare(teacher, "data.limit=3"))
    assert len({store.folder for store in (store_of(job), *others)}) == 4
    assert job.teacher.folder == tmp_path / "teacher-states"
    assert stores_folder(launcher.load_recipe("quickstart-distill", ["objective.store=/s"])).as_posix() == "/s"


def test_states_are_found_however_they_were_split_and_a_damaged_part_is_left_out(prepare, teacher):
    job = prepare(teacher, rows=tiny.documents((9, range(2, 9)), (6, (1, 4, 5))))
    corpus, store = job.corpus, store_of(job)
    states = torch.randn(10, 48)
    store.create()

    def write(*by_rank):
        part, entries = store.new_part(), []
        for rank, (token_ranges, rows) in enumerate(by_rank):
            writer = PartWriter(store, part, rank)
            writer.append(target_ranges(corpus, token_ranges), rows)
            entries.append(writer.finish())
        store.commit(part, np.concatenate(entries))
        return part

    def read(*ranges):
        found = torch.empty(sum(targets.length for targets in ranges), 48)
        read_into(found, store.contents().extents(ranges))
        return found

    write(([(0, 0, 3), (0, 6, 9)], states[[0, 1, 5, 6]]), ([(0, 3, 6)], states[2:5]))
    assert store.contents().has(corpus).tolist() == [True, False]
    # Another job wrote the first document again, as it may where there are no locks.
    later = write(([(0, 0, 9), (1, 0, 6)], torch.cat([torch.zeros(7, 48), states[7:]])))
    assert torch.equal(read(TargetRange(1, 1, 2), TargetRange(0, 1, 5)), states[[8, 9, 1, 2, 3, 4, 5]])

    file = store.states_file(later, 0)
    file.write_bytes(file.read_bytes()[:-4])
    assert store.contents().has(corpus).tolist() == [True, False]
    # A part without an index is a killed job's, or one that a job on another host is still writing.
    (store.folder / f"{later}.index").unlink()
    store.delete_broken_parts()
    assert file.exists()
    for part in store.folder.glob("*.states"):
        os.utime(part, (0, 0))
    store.delete_broken_parts()
    assert not file.exists()
    assert torch.equal(read(TargetRange(0, 0, 7)), states[:7])


def test_the_states_count_in_the_disk_check(prepare, teacher, monkeypatch):
    plan = prepare(teacher).plan
    size = 4 * 48 * reference.count_targets(DOCUMENTS)
    assert {use.what: use.bytes for use in plan.disk}["the teacher's states"] == size
    monkeypatch.setattr(disk_space, "free_bytes", lambda path: size - 1)
    with pytest.raises(BadInput, match=r"(?s)the teacher's states need .* set objective\.store"):
        prepare(teacher)
    monkeypatch.setattr(disk_space, "free_bytes", lambda path: plan.disk_bytes - 1)
    with pytest.raises(BadInput, match=r"the run needs .* the teacher's states take"):
        prepare(teacher)


@pytest.mark.slow
def test_a_70b_teacher_and_an_8b_student_fit_four_h100s_at_64k_tokens():
    plan = assert_sound(launcher.plan("distill-70b-to-8b-64k", ["train.steps=10"], gpus="4xH100"))
    teacher = assert_sound(plan.teacher.plan)
    assert not [note for note in plan.notes if "rough guess" in note]
    assert (plan.longest_row, teacher.longest_row) == (65536, 65536)
    assert sum(device.weights_bytes for device in teacher.devices) == pytest.approx(2 * teacher.parameters, rel=0.01)
    assert plan.teacher.store_bytes == 10 * 8 * 65536 * 2 * 8192
    assert plan.total_seconds > 10 * plan.step_seconds + plan.teacher.seconds
    assert "meta-llama/Llama-3.1-70B, of 70,553,706,496 parameters, runs first" in repr(plan)


@pytest.mark.slow
@pytest.mark.whole_matrix
def test_a_teacher_that_does_not_fit_is_refused_with_fixes_that_fit_it():
    with pytest.raises(Refusal, match=r"^for objective\.teacher=meta-llama/Llama-3\.1-70B, no layout") as raised:
        launcher.plan("distill-70b-to-8b-64k", ["method=lora", "data.max_length=2k"], gpus="1xH100")
    assert not raised.value.plan.fits
    assert [fix.flags[0] for fix in raised.value.fixes] == ["--host-memory", "--gpus"]


@pytest.mark.slow
@pytest.mark.whole_matrix
def test_a_job_waits_for_another_jobs_pass_and_survives_a_real_kill(prepare, teacher, chat_model, tmp_path):
    store = store_of(prepare(teacher))
    store.create()
    job = [f"model.name={chat_model}", f"data.path={tmp_path / 'data.jsonl'}", "objective=distill"]
    job += [f"objective.teacher={teacher}", "--cpu-ranks=1"]
    with FileLock(store.lock_file):
        started = [command.start("train", *job, f"output.dir={tmp_path / name}") for name in "abc"]
        for process in started:
            assert any("so this one waits for it" in line for line in process.stderr)
        for process in (*command.ranks_of(started[2]), started[2]):
            process.kill()
    logs = [process.communicate(timeout=300)[1] for process in started[:2]]
    assert [process.returncode for process in started[:2]] == [0, 0], logs
    assert sum("The teacher stored" in log for log in logs) == 1
    assert "the teacher does not run" in command.run("train", *job, f"output.dir={tmp_path / 'c'}").stderr
    assert len({(tmp_path / name / "model/adapter_model.safetensors").read_bytes() for name in "abc"}) == 1

    # A run can be a teacher. Both models are then measured against the first one's teacher.
    taught = launcher.train(None, [*job[:3], f"objective.teacher={tmp_path / 'a'}"], cpu_ranks=1)
    first, second = launcher.evaluate([taught, tmp_path / "a"], [job[1]], cpu_ranks=1)["models"]
    assert first["kl"] > 0 and second["kl"] == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
@pytest.mark.whole_matrix
def test_a_published_student_comes_nearer_its_teacher_than_by_supervised_tuning(tmp_path):
    runs = [tmp_path / "distilled", tmp_path / "supervised"]
    for run, objective in zip(runs, ("distill", "sft"), strict=True):
        launcher.train("quickstart-distill", [f"objective={objective}", f"output.dir={run}"], cpu_ranks=1)
    distilled, supervised = (scores["kl"] for scores in launcher.evaluate(runs, cpu_ranks=1)["models"])
    before = tiny.read_jsonl(runs[0] / "metrics.jsonl")[0]["base_eval_kl"]
    print(f"The held-out KL goes from {before:.3f} to {distilled:.3f}, and to {supervised:.3f} by supervised tuning.")
    assert distilled < 0.8 * min(before, supervised)
