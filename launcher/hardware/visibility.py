"""Validates CUDA_VISIBLE_DEVICES, because CUDA silently ignores everything from the first invalid entry on."""

import difflib
import os
import re

from launcher.errors import Refusal
from launcher.hardware.nvml import Gpu

VARIABLE = "CUDA_VISIBLE_DEVICES"


def misspelling() -> str | None:
    """Return a message if an environment variable looks like a misspelling of CUDA_VISIBLE_DEVICES, else None."""
    for name, value in os.environ.items():
        is_close = difflib.SequenceMatcher(None, name.upper(), VARIABLE).ratio() >= 0.85
        # A name such as HIP_VISIBLE_DEVICES or a script's OLD_CUDA_VISIBLE_DEVICES is a different variable, and is not
        # reported as a misspelling.
        is_other_variable = name.endswith("_VISIBLE_DEVICES") and not name.startswith("C")
        is_spelt_right = name == VARIABLE or name.startswith(f"{VARIABLE}_")
        if is_close and not is_other_variable and not is_spelt_right and os.environ.get(VARIABLE) != value:
            return f"{name}={value} has no effect. Did you mean {VARIABLE}?"
    return None


def visible_gpus(gpus: list[Gpu]) -> list[Gpu]:
    """List the GPUs in CUDA_VISIBLE_DEVICES, in its order. A GPU that is split with MIG is replaced by its slices."""
    written = os.environ.get(VARIABLE)
    chosen = gpus if written is None else _choose(written, gpus)
    visible = [part for gpu in chosen for part in gpu.slices or [gpu]]
    slices = [gpu.uuid for gpu in visible if gpu.uuid.startswith("MIG-")]
    if slices and len(visible) > 1:
        raise Refusal(
            "devices",
            f"{len(visible)} devices are visible, among them a MIG slice. A process sees only one slice, and NCCL "
            f"cannot copy between them.\n  Use whole cards, or one slice: {VARIABLE}={slices[0]}",
        )
    return visible


def _choose(written: str, gpus: list[Gpu]) -> list[Gpu]:
    """Return the GPUs that `written`, a value of CUDA_VISIBLE_DEVICES, selects.

    An invalid entry raises an error, because CUDA would silently use fewer GPUs than the user listed. The error message
    says which GPUs CUDA would have used.
    """
    if written.strip() in ("", "-1"):
        return []
    chosen: list[Gpu] = []
    entries = [entry.strip() for entry in written.removesuffix(",").split(",")]
    for entry in entries:
        is_number = bool(re.fullmatch(r"\+?[0-9]{1,9}", entry))
        if entry.startswith(("GPU-", "MIG-")):
            matches = [part for gpu in gpus for part in (gpu, *gpu.slices) if part.uuid.startswith(entry)]
        else:
            matches = [gpu for gpu in gpus if is_number and gpu.index == int(entry)]
        if len(matches) == 1 and matches[0] not in chosen and is_number == (entries[0][:1] not in "GM"):
            chosen += matches
            continue
        if len(matches) == 1 and matches[0] in chosen:
            problem = "is there twice"
            chosen = []
        elif matches:
            problem = "is the start of several UUIDs" if len(matches) > 1 else "mixes UUIDs with numbers"
        elif is_number or entry.startswith(("GPU-", "MIG-")):
            problem = f"is not among this machine's {len(gpus)} cards"
        else:
            problem = "is neither a card's number nor its UUID"
            digits = re.match(r"[0-9]{1,9}", entry)  # CUDA reads an entry's leading digits and ignores the rest.
            chosen += [gpu for gpu in gpus if digits and gpu.index == int(digits[0]) and gpu not in chosen]
        used = f"only GPU {', '.join(str(gpu.index) for gpu in chosen)}" if chosen else "no GPU"
        example = ",".join(str(gpu.index) for gpu in gpus[:2])
        raise Refusal(
            "devices",
            f"{VARIABLE} is {written!r}, but CUDA would use {used}: {entry!r} {problem}.\n"
            f"  List the cards with commas, as in {VARIABLE}={example}, or unset it to use them all.",
        )
    return chosen
