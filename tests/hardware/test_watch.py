import json
import signal
import sys

import pytest

from tests.support import command
from tests.support.gpus import card

pytestmark = pytest.mark.slow

# Plays a program: it goes through the states of the cards in its argument, and exits with the given code.
PROGRAM = """
import json, os, sys, time
for state in json.loads(sys.argv[1]):
    with open(os.environ["STAND_IN_GPUS"] + ".new", "w") as file:
        file.write(state)
    os.replace(file.name, os.environ["STAND_IN_GPUS"])
    time.sleep(0.3)
print("the program's own output")
sys.exit(int(sys.argv[2]))
"""


def cards(*uses):
    return "".join(card(f"GPU-{index}", used=used, load=load) for index, (used, load) in enumerate(uses))


@pytest.fixture
def watch(install_cards):
    def watch(states, *flags, code=0):
        install_cards(cards(*[(0, 0)] * len(states[0])))
        program = [sys.executable, "-c", PROGRAM, json.dumps([cards(*state) for state in states]), code]
        return command.run("watch", "--interval", 0.02, *flags, "--", *program)

    return watch


def test_a_program_that_fills_one_of_five_cards(watch):
    states = [[(used, 95), (0.4, 0), *[(0, 0)] * 3] for used in (20, 39.5)]
    failed = watch(states, "--strict", code=7)
    assert (failed.returncode, failed.stdout) == (7, "the program's own output\n")
    assert "GPUs 1 to 4 stayed idle. The likely cause: the program runs one process on one card" in failed.stderr
    assert "more cards will not help" in failed.stderr
    assert [watch(states, *flags).returncode for flags in ([], ["--strict"])] == [0, 3]


def test_cards_that_take_turns(watch):
    report = json.loads(watch([[(20, 98), (30, 2)], [(20, 0), (30, 97)]], "--json", "--strict").stdout)
    assert (report["verdict"], report["possible_copy"], report["exit_code"]) == ("taking-turns", False, 0)


def test_busy_cards_with_equal_memory(watch):
    finished = watch([[(30, 98), (30, 97)]], "--strict")
    assert finished.returncode == 0
    assert all(part in finished.stderr for part in ("All GPUs were busy", "whole copy", "counts waiting"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_signals_are_passed_on(install_cards, number):
    install_cards(cards((0, 0)))
    watcher = command.start(
        "watch", "--", sys.executable, "-uc", "import time; time.sleep(0.3); print(); time.sleep(60)"
    )
    watcher.stdout.readline()
    watcher.send_signal(number)
    assert "stayed idle" in watcher.communicate(timeout=20)[1]
    assert watcher.returncode == 128 + number
