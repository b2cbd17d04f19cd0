"""Faults in real runs of two CPU ranks. Nothing may hang or be left, and each rerun must end as if unbroken."""

import argparse
import errno
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
import transformers

STEPS = 16
STRATEGIES = ("fsdp", "ddp", "pipeline", "ring", "zero3")
MOMENTS = ("start-up", "a step", "a save", "a save", "the export")
_PATIENCE = 300
_SECONDS_TO_END = 30


class Job:
    """One command, run into any folder."""

    def __init__(self, folder: Path) -> None:
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
        config = transformers.AutoConfig.for_model("llama", **shape, vocab_size=2001, attention_dropout=0.1)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
        chance = random.Random(0)
        rows = [{"input_ids": [chance.randrange(2001) for _ in range(chance.randrange(8, 60))]} for _ in range(22)]
        (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        self.folder = folder
        self._unbroken: dict[str, Path] = {}

    def start(self, strategy: str, run: Path) -> "Attempt":
        words = [f"model.name={self.folder / 'model'}", f"data.path={self.folder / 'data.jsonl'}", f"output.dir={run}"]
        words += f"strategy={strategy} method=full data.packing=false train.batch_size=4 optimizer.lr=1e-3".split()
        return Attempt([*words, f"train.steps={STEPS}", "output.save_every=2", "--cpu-ranks", "2"], run, self.folder)

    def unbroken(self, strategy: str) -> Path:
        if strategy not in self._unbroken:
            self.start(strategy, run := self.folder / f"unbroken-{strategy}").end(0)
            self._unbroken[strategy] = run
        return self._unbroken[strategy]

    def finish(self, strategy: str, run: Path) -> str:
        """Runs to the end and compares. Returns what the command said."""
        said, unbroken = self.start(strategy, run).end(0), self.unbroken(strategy)
        weights = Path("model", "model.safetensors")
        assert (run / weights).read_bytes() == (unbroken / weights).read_bytes(), "the weights differ"
        assert _losses(run) == _losses(unbroken), "the metrics differ"
        assert not [path for path in run.iterdir() if path.suffix in (".new", ".old")], "a draft was left"
        return said


def _losses(run: Path) -> list[tuple[int, float]]:
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line["loss"]) for line in lines]


class Attempt:
    def __init__(self, arguments: list[str], run: Path, scratch: Path) -> None:
        self.run, self._mark = run, uuid.uuid4().hex
        self._log = scratch / f"{self._mark}.log"
        environment = {"FAULT_TRIAL": self._mark, "SHARDFIT_CACHE": str(scratch / "cache"), "TMPDIR": str(scratch)}
        with self._log.open("w") as log:
            command = [sys.executable, "-m", "launcher", "train", *arguments]
            self.launcher = psutil.Popen(command, stdout=log, stderr=log, env=os.environ | environment)

    def wait_for(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            assert self.launcher.poll() is None, f"it ended too soon:\n{self._log.read_text()}"
            assert time.monotonic() < deadline, "it hung"
            time.sleep(0.001)

    def wait_for_step(self, step: int) -> None:
        """One that this attempt made."""
        self.wait_for(lambda: f"\nstep {step}/" in self._log.read_text())

    def end(self, code: int, within: float = _PATIENCE) -> str:
        deadline = time.monotonic() + within
        try:
            found = self.launcher.wait(within)
            while self._processes():
                assert time.monotonic() < deadline, "a process was left"
                time.sleep(0.1)
        finally:
            for process in self._processes():
                process.kill()
        assert found == code, f"it exited with {found}:\n{self._log.read_text()}"
        return self._log.read_text()

    def _processes(self) -> list[psutil.Process]:
        """By their mark, since an orphan is no longer our descendant."""
        everyone = psutil.process_iter(["environ"])
        return [process for process in everyone if (process.info["environ"] or {}).get("FAULT_TRIAL") == self._mark]


@dataclass(frozen=True)
class Kill:
    """`victim` is a rank, or None for the launcher. `delay` is from 0 to 1 of the moment's usual length."""

    victim: int | None
    moment: str
    step: int
    delay: float

    def __str__(self) -> str:
        victim = "the launcher" if self.victim is None else f"rank {self.victim}"
        return f"kill {victim} in {self.moment}" + (
            f" near step {self.step}" if self.moment in ("a step", "a save") else ""
        )

    def __call__(self, attempt: Attempt) -> None:
        attempt.wait_for(lambda: len(attempt.launcher.children()) >= 2)
        ranks = sorted(attempt.launcher.children(), key=lambda rank: (rank.create_time(), rank.pid))
        victim = attempt.launcher if self.victim is None else ranks[self.victim]
        if self.moment != "start-up":
            attempt.wait_for_step(STEPS if self.moment == "the export" else self.step)
        if draft := {"a save": ".checkpoint*.new", "the export": ".model.new"}.get(self.moment):
            attempt.wait_for(lambda: any(attempt.run.glob(draft)))
        time.sleep(self.delay * {"start-up": 4, "a step": 0.05}.get(self.moment, 0.01))
        victim.kill()
        said = attempt.end(-9 if self.victim is None else 1, within=_SECONDS_TO_END)
        assert self.victim is None or f"Failed: rank {self.victim} was killed by SIGKILL" in said, said
        assert "Traceback" not in said, said


@dataclass(frozen=True)
class FillDisk:
    """`disk` is a small file system that holds the run. Without one, a limit on file size stands for a quota."""

    disk: Path | None
    step: int

    def __str__(self) -> str:
        return f"{'fill the disk' if self.disk else 'limit the size of files'} at step {self.step}"

    def __call__(self, attempt: Attempt) -> None:
        attempt.wait_for_step(self.step)
        ranks = attempt.launcher.children()
        for rank in ranks:
            rank.suspend()
        if self.disk:
            _fill(self.disk / "ballast", leaving=2**20)
        for rank in ranks:
            if not self.disk:
                rank.rlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
            rank.resume()
        said = attempt.end(1, within=_SECONDS_TO_END)
        assert f"Failed: cannot write to {attempt.run}" in said, said
        assert "Traceback" not in said, said
        assert any((attempt.run / "checkpoints").iterdir()), "no checkpoint was kept"
        if self.disk:
            (self.disk / "ballast").unlink()


def _fill(ballast: Path, leaving: int) -> None:
    with ballast.open("wb", buffering=0) as file:
        try:
            while True:
                file.write(bytes(2**20))
        except OSError as error:
            assert error.errno == errno.ENOSPC
        file.truncate(file.tell() - leaving)


@contextmanager
def small_disk(path: Path) -> Iterator[Path | None]:
    """None where mounting is not allowed."""
    path.mkdir()
    is_mounted = False
    with suppress(OSError):
        mount = ["mount", "-t", "tmpfs", "-o", "size=128m", "shardfit-faults", path]
        is_mounted = subprocess.run(mount, capture_output=True).returncode == 0
    try:
        yield path if is_mounted else None
    finally:
        if is_mounted:
            subprocess.run(["umount", "--lazy", path], check=True)


def truncate_newest(run: Path) -> None:
    file = max((run / "checkpoints").iterdir()) / "rank1.safetensors"
    os.truncate(file, file.stat().st_size // 2)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/faults", description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    with tempfile.TemporaryDirectory(prefix="shardfit-faults-") as scratch:
        job = Job(folder := Path(scratch))
        for number in range(options.kills):
            kill = Kill(
                chance.choice([None, 0, 1]), chance.choice(MOMENTS), chance.randrange(1, STEPS - 2), chance.random()
            )
            strategy, run = STRATEGIES[number % len(STRATEGIES)], folder / f"run{number}"
            print(f"{strategy}: {kill}", end=" ... ", flush=True)
            kill(job.start(strategy, run))
            job.finish(strategy, run)
            print("ok", flush=True)
        with small_disk(folder / "disk") as disk:
            print(f"fsdp: {(fill := FillDisk(disk, 5))}", end=" ... ", flush=True)
            fill(job.start("fsdp", run := folder / "disk" / "run"))
            job.finish("fsdp", run)
        print("ok\nfsdp: truncate the newest checkpoint", end=" ... ", flush=True)
        Kill(None, "a step", 9, 0)(job.start("fsdp", run := folder / "truncated"))
        truncate_newest(run)
        assert "cannot be used, because rank1.safetensors has" in job.finish("fsdp", run)
        print("ok")


if __name__ == "__main__":
    main()
