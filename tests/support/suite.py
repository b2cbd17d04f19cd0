"""pytest plugins: several processes sharing the suite, a record of durations, and failing on unexpected skips."""

import os
import re
import time
from pathlib import Path

import pytest

from tests.support import durations

# These take minutes, so they start first, after the shared launches.
_LONG_FILES = ("test_tutorial.py", "test_slurm_jobs.py", "test_training.py", "test_commands.py", "test_benchmarks.py")
_EXPECTED_SKIPS = re.compile(r"needs a CUDA device|needs \d+ GPUs|the real NVML is in use here")


def _batch_of(item):
    """Name the tests that one process runs together: the cases that share a launch, or else a file's tests."""
    if "outcome" in item.fixturenames:
        return "launch-" + "-".join(map(str, item.callspec.params["case"].launch))
    if item.get_closest_marker("timed"):  # These mostly wait, and share nothing.
        return item.name
    return item.nodeid.partition("::")[0].replace("/", "-")


def _urgency(batch):
    if "outcome" in batch[0].fixturenames and len(batch) > 10:
        return 0, -len(batch)
    return (1, 0) if batch[0].path.name in _LONG_FILES else (2, 0)


class SharedQueue:
    """Each process collects the same tests, and takes the next batch that no other has claimed in `folder`."""

    def __init__(self, folder):
        self._folder = Path(folder)

    def _claimed(self, items):
        batches = {}
        for item in items:
            batches.setdefault(_batch_of(item), []).append(item)
        for name in sorted(batches, key=lambda name: _urgency(batches[name])):
            try:
                (self._folder / name).touch(exist_ok=False)
            except FileExistsError:
                continue
            yield batches[name]

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            raise session.Interrupted(f"{session.testsfailed} errors during collection")
        for batch in self._claimed(session.items):
            # pytest keeps the fixtures that the next test shares. A batch's end keeps only the session's.
            for item, following in zip(batch, [*batch[1:], session], strict=True):
                item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        return True


class Timing:
    """Records each test's time, without that of any launch that it happened to start."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        began, cpu_before = time.monotonic(), durations.cpu_seconds()
        durations.launched.clear()
        try:
            return (yield)
        finally:
            durations.record(
                "test",
                item.nodeid,
                seconds=time.monotonic() - began - durations.launched["seconds"],
                cpu=durations.cpu_seconds() - cpu_before - durations.launched["cpu"],
            )


class StrictSkips:
    """In CI a missing tool or an unreachable Hub must not pass for green."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        return self._judged((yield))

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self):
        return self._judged((yield))

    @staticmethod
    def _judged(report):
        if report.skipped and not hasattr(report, "wasxfail") and not _EXPECTED_SKIPS.search(report.longrepr[2]):
            report.outcome = "failed"
            report.longrepr = f"An unexpected skip, which FAIL_ON_SKIP forbids. {report.longrepr[2]}"
        return report


def register_plugins(config):
    config.pluginmanager.register(Timing())
    if folder := os.environ.pop("TEST_QUEUE", None):
        config.pluginmanager.register(SharedQueue(folder))
    else:
        durations.FILE.unlink(missing_ok=True)
    if os.environ.get("FAIL_ON_SKIP"):
        config.pluginmanager.register(StrictSkips())
