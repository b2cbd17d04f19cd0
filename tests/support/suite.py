"""pytest plugins: several processes sharing the suite, a record of durations, and failing on unexpected skips."""

import os
import re
import time
import zlib
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from transformers.utils import is_torchvision_available

from tests.support import durations

# The cases of the batch that a test is in. They are trained together.
BATCH_CASES = pytest.StashKey[list]()
# These take minutes, so they start first, in this order.
_LONG_FILES = ["test_slurm_jobs.py", "test_training.py", "test_tutorial.py", "test_benchmarks.py", "test_commands.py"]
_MOST_CASES_IN_A_LAUNCH = 150
_EXPECTED_SKIPS = re.compile(r"needs a CUDA device|needs Ampere or later|the real NVML is in use here")


def case_of(item):
    return item.callspec.params["case"] if "outcome" in item.fixturenames else None


def cases_to_run(items):
    return [case for item in items if not item.get_closest_marker("skip") and (case := case_of(item))]


def _batches(items):
    """Divide the tests into those that one process runs together: cases that share a launch, or else a file's tests."""
    launch_sizes = Counter(case.launch for case in map(case_of, items) if case)
    batches = defaultdict(list)
    for item in items:
        if case := case_of(item):
            name = "launch-" + "-".join(map(str, case.launch))
            if launch_sizes[case.launch] > _MOST_CASES_IN_A_LAUNCH:
                # Split by architecture, since its cases share their traces. Llama has about a third of the cases.
                name += "-llama" if case.architecture == "llama" else f"-{zlib.crc32(case.architecture.encode()) % 2}"
        elif item.get_closest_marker("timed"):  # These mostly wait, and share nothing.
            name = item.name
        else:
            name = item.nodeid.partition("::")[0]
        batches[name.replace("/", "-")].append(item)
    return batches


def _place_in_line(batch):
    if case_of(batch[0]):
        return 1, -len(batch)
    file = batch[0].path.name
    return (0, _LONG_FILES.index(file)) if file in _LONG_FILES else (2, 0)


class SharedQueue:
    """Each process collects the same tests, and takes the next batch that no other has claimed in `folder`."""

    def __init__(self, folder):
        self._folder = Path(folder)

    def _claimed(self, items):
        batches = _batches(items)
        for name in sorted(batches, key=lambda name: _place_in_line(batches[name])):
            try:
                (self._folder / name).touch(exist_ok=False)
            except FileExistsError:
                continue
            yield batches[name]

    def pytest_runtestloop(self, session):
        if session.testsfailed:
            raise session.Interrupted(f"{session.testsfailed} errors during collection")
        for batch in self._claimed(session.items):
            cases = cases_to_run(batch)
            # pytest keeps the fixtures that the next test shares. A batch's end keeps only the session's.
            for item, following in zip(batch, [*batch[1:], session], strict=True):
                item.stash[BATCH_CASES] = cases
                item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        return True


class Torchvision:
    """Tests that need torchvision are slow, and are skipped where it is not on the path."""

    @pytest.hookimpl(tryfirst=True)  # Before `-m` selects by the marks.
    def pytest_collection_modifyitems(self, items):
        for item in items:
            if (case := case_of(item)) and case.needs_torchvision:
                item.add_marker(pytest.mark.torchvision)
            if item.get_closest_marker("torchvision"):
                item.add_marker(pytest.mark.slow)
                if not is_torchvision_available():
                    item.add_marker(pytest.mark.skip(reason="needs torchvision: run scripts/test --torchvision"))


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
    config.pluginmanager.register(Torchvision())
    if os.environ.get("FAIL_ON_SKIP"):
        config.pluginmanager.register(StrictSkips())
    if "PYTEST_CURRENT_TEST" in os.environ:  # A test started this pytest, and its time counts as that test's.
        return
    config.pluginmanager.register(Timing())
    if folder := os.environ.pop("TEST_QUEUE", None):
        config.pluginmanager.register(SharedQueue(folder))
    else:
        durations.FILE.unlink(missing_ok=True)
