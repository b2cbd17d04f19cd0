"""One rank of a section. Its one argument is its task, as JSON. The first rank reports through the file `events`."""

import gc
import json
import os
import pkgutil
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from launcher.errors import first_line
from launcher.hardware.allocator import prefer_expandable_segments
from launcher.utils import signals


def main(task: dict[str, Any]) -> None:
    gc.disable()  # The libraries make a million objects that stay.
    import torch

    from launcher.training.checks import links
    from launcher.training.checks.doctor import versions
    from scripts.gpu_check.rig import Missed, Rig, Skipped

    gc.freeze()
    gc.enable()
    rig = Rig(**task["rig"] | {"folder": Path(task["rig"]["folder"])})
    if task["shares_card"]:  # Of shardfit's own checks, only the one that no two ranks share a device gives way.
        links.identity = lambda device: f"rank {rig.rank}"

    def report(**event: Any) -> None:
        if rig.rank == 0:
            with (rig.folder / "events").open("ab", buffering=0) as events:
                events.write(f"{json.dumps(event)}\n".encode())

    report(versions=versions())
    for name, check in pkgutil.resolve_name(task["checks"])(rig).items():
        if name in task["done"]:
            continue
        report(begins=name)
        print(f"--- {name}", flush=True)
        try:
            result = {"status": "passed", "figures": check()}
        except Skipped as skipped:
            result = {"status": "skipped", "reason": str(skipped)}
        except Missed as missed:
            result = {"status": "failed", "reason": str(missed), "figures": missed.figures}
        except Exception as error:  # The device, or the other rank, may be in any state now.
            traceback.print_exc()
            report(result={"status": "failed", "reason": first_line(error)}, needs_new_process=True)
            time.sleep(5)  # So that the first rank's report is read before any exit is seen.
            sys.exit(1)
        report(result=result, needs_new_process=False)
        gc.collect()
        torch.cuda.empty_cache()
    report(finished=True)


if __name__ == "__main__":
    signals.die_with_parent()
    prefer_expandable_segments()
    main(json.loads(sys.argv[1]))
    os._exit(0)  # An orderly exit of NCCL would only take time.
