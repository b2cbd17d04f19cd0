"""A tensor that a rank's optimizer updates, and its state in a form that does not depend on the layout."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from launcher.engines.optim.compensated import KahanOptimizer
from launcher.engines.optim.kinds import MOMENT_NAMES
from launcher.engines.optim.optimizers import make_optimizer
from launcher.recipe.schema import OptimizerSection

# bitsandbytes' 8-bit state has a scale for each block of this many elements.
_BLOCK = 256
_BAND = 2**22


@dataclass(frozen=True)
class Segment:
    """A run of `length` elements of a flattened parameter from `start`, which lie in the shard from `offset`."""

    name: str
    start: int
    offset: int
    length: int


@dataclass(frozen=True)
class OptimizerShard:
    """A tensor that this rank's optimizer updates. `is_finer` says that the model has its weights only in 16 bits."""

    tensor: Tensor
    segments: list[Segment]
    optimizer: torch.optim.Optimizer
    group: dict[str, Any]
    is_finer: bool = False

    @property
    def _state(self) -> dict[str, Any]:
        return self.optimizer.state.get(self.tensor, {})

    @property
    def updates(self) -> int:
        return int(self._state.get("step", 0))

    def weights(self, start: int, stop: int) -> Tensor:
        return self.tensor.detach().view(-1)[start:stop]

    @property
    def compensation(self) -> Tensor | None:
        """What rounding has kept from weights that are trained in bf16."""
        if isinstance(self.optimizer, KahanOptimizer):
            return self.optimizer.state_of(self.tensor)["compensation"].view(-1)
        return None

    def moment(self, number: int, start: int, stop: int) -> Tensor:
        """Read part of one of the optimizer's moments, in fp32."""
        if not self._state:
            return torch.zeros(stop - start)
        stored, scales = self._stored(number)[start:stop], self.scales(number)
        if scales is None:
            return stored.float()
        blocks = scales[start // _BLOCK : -(-stop // _BLOCK)].cpu().repeat_interleave(_BLOCK)
        values = self._state[f"qmap{number}"].cpu()[stored.cpu().int()]
        return values.mul_(blocks[start % _BLOCK :][: stop - start])

    def scales(self, number: int) -> Tensor | None:
        """Return the scales of a moment, if it is kept in 8 bits."""
        return self._state.get(f"absmax{number}")

    def start_state(self, settings: OptimizerSection, updates: int) -> None:
        """Make the optimizer's state as its first step would, with the moments at zero."""
        state: dict[str, Any]
        if isinstance(self.optimizer, KahanOptimizer):
            state = self.optimizer.state_of(self.tensor)
            state["step"].fill_(updates)
        elif settings.name == "adamw":
            state = {name: torch.zeros_like(self.tensor) for name in MOMENT_NAMES.values()}
            state["step"] = torch.tensor(updates, dtype=torch.float32, device=self.tensor.device)
        else:  # DeepSpeed empties the real optimizer's groups between steps, and bitsandbytes would look there.
            scratch: Any = make_optimizer([self.group | {"params": [self.tensor]}], settings, "fp32")
            scratch.init_state(scratch.param_groups[0], self.tensor, 0, 0)
            state = scratch.state[self.tensor] | {"step": updates}
        self.optimizer.state[self.tensor] = state

    def set_moment(self, number: int, start: int, values: Tensor, saved_scales: Tensor | None) -> None:
        """Restore a moment from the `start` of a band. With its saved scales, 8-bit state returns exactly."""
        stored, scales = self._stored(number)[start : start + len(values)], self.scales(number)
        if scales is None:
            stored.copy_(values)
            return
        blocks = torch.nn.functional.pad(values, (0, -len(values) % _BLOCK)).view(-1, _BLOCK)
        places = slice(start // _BLOCK, start // _BLOCK + len(blocks))
        own = blocks.abs().amax(1) if saved_scales is None else saved_scales[places]
        levels = self._state[f"qmap{number}"].cpu()
        ratios = (blocks / own[:, None]).nan_to_num_(0.0).view(-1)[: len(values)]
        stored.copy_(torch.bucketize(ratios, (levels[1:] + levels[:-1]) / 2, out_int32=True).to(torch.uint8))
        scales[places].copy_(own)

    def bands(self) -> list[range]:
        """Divide the shard into parts of whole blocks, small enough to pass through host memory."""
        return [range(start, min(start + _BAND, self.tensor.numel())) for start in range(0, self.tensor.numel(), _BAND)]

    def _stored(self, number: int) -> Tensor:
        return self._state[f"state{number}" if f"state{number}" in self._state else MOMENT_NAMES[number]].view(-1)
