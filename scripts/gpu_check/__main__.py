"""Check shardfit on this machine's GPUs. A failure is recorded and passed over; a rerun does what has not passed."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from launcher.errors import BadInput, ShardfitError
from launcher.hardware import nvml
from launcher.hardware.visibility import visible_gpus
from scripts.gpu_check.results import Results
from scripts.gpu_check.sections import SECTIONS, Session

_LIMIT_SECONDS = 530


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"only these of: {', '.join(SECTIONS)}")
    parser.add_argument("--results", type=Path, help="the file to write and resume from; gpu-check.json by default")
    parser.add_argument("--again", action="store_true", help="also repeat the checks that have passed")
    parser.add_argument("--rehearse", action="store_true", help="run at a tiny size on the CPU")
    parser.add_argument(
        "--patient", action="store_true", help="no limit of 9 minutes, and the longest sequence in full"
    )
    options = parser.parse_args()
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]}. Choose from: {', '.join(SECTIONS)}.")
    return options


def _cards() -> list[nvml.Gpu]:
    try:
        cards = visible_gpus(listed) if (listed := nvml.list_gpus()) else []
    except nvml.NoDriver:
        cards = []
    if not cards:
        raise BadInput("no GPU is visible. To try the checks themselves on the CPU, add --rehearse.")
    return cards


def main() -> int:
    options = _options()
    cards = [] if options.rehearse else _cards()
    path = options.results or Path("gpu-check-rehearsal.json" if options.rehearse else "gpu-check.json")
    results = Results.open(path, [card.name for card in cards])
    names = [name for name in SECTIONS if name in options.sections or not options.sections]
    deadline = time.monotonic() + (float("inf") if options.patient or options.rehearse else _LIMIT_SECONDS)
    with tempfile.TemporaryDirectory(prefix="shardfit-gpu-check-") as scratch:
        session = Session(results, [card.uuid for card in cards], Path(scratch), deadline, options.patient)
        for name in names:
            results.reopen(name, forget_passed=options.again)
        for name in names:
            session.run_section(name)
    print(results.summary(names))
    return 0 if results.all_passed(names) else 1


try:
    sys.exit(main())
except ShardfitError as error:
    print(error.describe(), file=sys.stderr)
    sys.exit(error.exit_code)
