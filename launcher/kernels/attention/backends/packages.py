"""The optional packages of attention kernels, and whether this machine can import them."""

from dataclasses import dataclass
from importlib.metadata import distributions
from importlib.util import find_spec

from launcher.errors import first_line
from launcher.kernels.attention.backends.flash import FlashAttention2, FlashAttention3, FlashAttention4, PackagedKernel


@dataclass(frozen=True)
class Package:
    title: str
    kernel: type[PackagedKernel]
    how_to_install: str


PACKAGES = {
    "flash": Package("flash-attn", FlashAttention2, "pip install --no-build-isolation flash-attn"),
    "flash3": Package("FlashAttention 3", FlashAttention3, "build the hopper folder of flash-attention's source"),
    "flash4": Package("FlashAttention 4", FlashAttention4, "pip install --pre flash-attn-4"),
}


def is_installed(name: str) -> bool:
    """Say whether the package of the attention kernel `name` is installed.

    FlashAttention 2 and 4 both import as `flash_attn`, so they are told apart by their distribution names.
    """
    if name == "flash3":
        return find_spec(FlashAttention3.module) is not None
    has_version_4 = any(distributions(name="flash-attn-4"))
    if name == "flash4":
        return has_version_4
    return find_spec("flash_attn") is not None and (not has_version_4 or any(distributions(name="flash-attn")))


def import_problem(name: str) -> str | None:
    """Return why an installed package cannot be imported, such as being built for another torch, or None if it can."""
    try:
        PACKAGES[name].kernel()
    except Exception as error:  # Compiled extensions fail in many ways.
        return f"{PACKAGES[name].title} is installed but cannot be imported ({first_line(error)})"
    return None
