"""Which kernels a job gets on its hardware."""

import os
from functools import lru_cache
from importlib.util import find_spec

from launcher.attention.kernels import KernelNeeds, candidate_kernels
from launcher.attention.kernels.packages import PACKAGES, import_problem, is_installed
from launcher.errors import BadInput, Refusal
from launcher.hardware.devices import Hardware
from launcher.model.fusing import fusable
from launcher.model.spec import ModelSpec
from launcher.model.traits import Traits
from launcher.plans import Precision
from launcher.recipe.schema import TrainSection


def choose_attention(
    asked: str, traits: Traits, hardware: Hardware, precision: Precision
) -> tuple[list[str], list[str]]:
    """List the attention kernels that may run the job, fastest first, with a note on each package that is broken."""
    sites = traits.attention.values()
    if not sites:
        if asked != "auto":
            raise Refusal("unsupported", f"this model must use its own attention, because {traits.cannot_pack}.")
        return ["stock"], []
    needs = KernelNeeds(
        capability=hardware.oldest_capability,
        is_16_bit=precision != "fp32",
        head_width=max(site.width for site in sites),
        softcap=any(site.softcap for site in sites),
        dropout=any(site.dropout for site in sites),
    )
    return usable_kernels(asked, needs) if hardware.is_real else (candidate_kernels(asked, needs, [asked]), [])


def usable_kernels(asked: str, needs: KernelNeeds) -> tuple[list[str], list[str]]:
    """Do as `choose_attention` does, with the packages of this machine."""
    kernels = candidate_kernels(asked, needs, [name for name in PACKAGES if is_installed(name)])
    if asked in PACKAGES and not is_installed(asked):
        raise BadInput(f"model.attention={asked} needs {PACKAGES[asked].title}: {PACKAGES[asked].how_to_install}")
    broken = {name: problem for name in kernels if name in PACKAGES and (problem := import_problem(name))}
    if asked in broken:
        raise BadInput(f"{broken[asked]}. Install it again for this torch, or use model.attention=auto.")
    notes = [f"Warning: {problem}, so it is not used." for problem in broken.values()]
    return [name for name in kernels if name not in broken], notes


def choose_liger(settings: TrainSection, spec: ModelSpec, hardware: Hardware) -> bool:
    has_liger = find_spec("liger_kernel") is not None
    if settings.liger == "auto":
        is_at_hand = has_liger and hardware.is_real and hardware.on_gpus and not settings.compile
        return is_at_hand and not _liger_obstacle(spec, hardware)
    if settings.liger and (obstacle := _liger_obstacle(spec, hardware)):
        raise Refusal("unsupported", f"train.liger=true {obstacle}.")
    if settings.liger and hardware.is_real and not has_liger:
        raise BadInput("train.liger=true needs Liger: pip install liger-kernel")
    return settings.liger


def _liger_obstacle(spec: ModelSpec, hardware: Hardware) -> str | None:
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"  # Triton's own way to run its kernels on the CPU.
    if (hardware.oldest_capability or (0, 0)) < (8, 0) and not is_interpreted:
        return "needs an Ampere card or later"
    return None if _has_fusable(spec) else "finds no RMS norm or gated feed-forward block in this model"


@lru_cache(maxsize=1)
def _has_fusable(spec: ModelSpec) -> bool:
    return any(fusable(spec.published()))
