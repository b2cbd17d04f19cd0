"""A run of each objective that SIGKILL ends, and the same command then resumes, equals the unbroken run."""

import pytest

import launcher
from tests.support import command, teaching, tiny

pytestmark = [pytest.mark.slow, pytest.mark.whole_matrix]
STEPS = 24


@pytest.mark.parametrize("objective", ["kto", "distill", "grpo"])
def test_a_killed_run_equals_the_unbroken_one_and_exports(objective, chat_model, tmp_path):
    rows = [{"prompt": f"Say {n}.", "completion": f"{n}" * (1 + n % 3), "label": n % 3 == 0} for n in range(12)]
    rows = rows if objective == "kto" else [row | {"label": True} for row in rows]
    job = [f"model.name={chat_model}", f"data.path={tiny.write_jsonl(tmp_path / 'rows.jsonl', rows)}"]
    job += [f"objective={objective}", "strategy=fsdp", "data.packing=false", "train.batch_size=4", "optimizer.lr=0.002"]
    job += [f"train.steps={STEPS}", "output.save_every=4", "output.prompts=0", "--cpu-ranks=2"]
    if objective == "distill":
        job.append(f"objective.teacher={teaching.save_teacher(tmp_path / 'teacher', 'sibling', chat_model)}")
    if objective == "grpo":
        (tmp_path / "reward.py").write_text("def total(completion_ids):\n    return list(map(sum, completion_ids))\n")
        job += [f"objective.reward={tmp_path}/reward.py:total", "objective.max_new_tokens=4", "objective.group_size=3"]
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"

    started = command.start("train", *job, f"output.dir={broken}")
    metrics = broken / "metrics.jsonl"
    command.wait_until(lambda: started.poll() is not None or (metrics.exists() and metrics.read_text().count("\n") > 9))
    assert started.poll() is None, started.communicate()[1]
    for process in (*command.ranks_of(started), started):
        process.kill()
    started.communicate()

    resumed, whole = (command.run("train", *job, f"output.dir={run}") for run in (broken, unbroken))
    assert (resumed.returncode, whole.returncode) == (0, 0), resumed.stderr + whole.stderr
    assert "Resuming after step" in resumed.stderr and f"after step {STEPS}" not in resumed.stderr
    losses = [[line["loss"] for line in tiny.read_jsonl(run / "metrics.jsonl")] for run in (broken, unbroken)]
    assert losses[0] == losses[1] and len(losses[0]) == STEPS
    weights = "model/adapter_model.safetensors"
    assert (broken / weights).read_bytes() == (unbroken / weights).read_bytes()

    launcher.export(broken, tmp_path / "merged", merge=True)
    of_run, of_export = (
        launcher.generate(model, "Say 3.", max_new_tokens=8, cpu_ranks=1) for model in (broken, tmp_path / "merged")
    )
    assert of_run == of_export
