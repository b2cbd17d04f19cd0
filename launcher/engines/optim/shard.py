"""Reading and writing a rank's optimizer state for checkpoints, in a form that is independent of the sharding."""

from collections.abc import Callable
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
# The most elements that are saved or restored at a time.
_BAND = 2**22


@dataclass(frozen=True)
class Segment:
    """A contiguous piece of one parameter inside an optimizer shard.

    The piece has `length` elements. It begins at index `start` of the flattened parameter `name`, and at index `offset`
    of the shard.
    """

    name: str
    start: int
    offset: int
    length: int


@dataclass(frozen=True)
class OptimizerShard:
    """A tensor that this rank's optimizer updates. It holds pieces of one or more parameters, listed in `segments`."""

    tensor: Tensor
    segments: list[Segment]
    optimizer: torch.optim.Optimizer
    group: dict[str, Any]
    # Whether `tensor` is an fp32 master copy of weights that the model holds in 16 bits.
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
        """Each weight's rounding error, which Kahan summation tracks in pure bf16 training. None in other training."""
        if isinstance(self.optimizer, KahanOptimizer):
            return self.optimizer.state_of(self.tensor)["compensation"].view(-1)
        return None

    def moment(self, number: int, start: int, stop: int) -> Tensor:
        """Return elements `start` to `stop` of the first or second moment (`number` is 1 or 2), in fp32."""
        if not self._state:
            return torch.zeros(stop - start)
        stored = self._stored(number)[start:stop]
        scales = self.scales(number)
        if scales is None:
            return stored.float()
        blocks = scales[start // _BLOCK : -(-stop // _BLOCK)].cpu().repeat_interleave(_BLOCK)
        values = self._state[f"qmap{number}"].cpu()[stored.cpu().int()]
        return values.mul_(blocks[start % _BLOCK :][: stop - start])

    def scales(self, number: int) -> Tensor | None:
        """Return the per-block scales of an 8-bit moment, or None if the moment is not quantized."""
        return self._state.get(f"absmax{number}")

    def start_state(self, settings: OptimizerSection, updates: int) -> None:
        """Create this shard's optimizer state, with the moments at zero and the step count at `updates`."""
        state: dict[str, Any]
        if isinstance(self.optimizer, KahanOptimizer):
            state = self.optimizer.state_of(self.tensor)
            state["step"].fill_(updates)
        elif settings.name == "adamw":
            state = {name: torch.zeros_like(self.tensor) for name in MOMENT_NAMES.values()}
            state["step"] = torch.tensor(updates, dtype=torch.float32, device=self.tensor.device)
        else:
            # bitsandbytes' `init_state` looks the tensor up in the optimizer's parameter groups, and DeepSpeed empties
            # those groups between steps. So create the state with a temporary optimizer.
            scratch: Any = make_optimizer([self.group | {"params": [self.tensor]}], settings, "fp32")
            scratch.init_state(scratch.param_groups[0], self.tensor, 0, 0)
            state = scratch.state[self.tensor] | {"step": updates}
        self.optimizer.state[self.tensor] = state

    def set_moment(self, number: int, start: int, values: Tensor, saved_scales: Tensor | None) -> None:
        """Write `values` into the first or second moment (`number` is 1 or 2), beginning at element `start`.

        `start` must be on the boundary of a quantization block. For an 8-bit moment, passing the checkpoint's per-block
        scales as `saved_scales` restores the state exactly. Without them, the scales are computed again.
        """
        stored = self._stored(number)[start : start + len(values)]
        scales = self.scales(number)
        if scales is None:
            stored.copy_(values)
            return
        blocks = torch.nn.functional.pad(values, (0, -len(values) % _BLOCK)).view(-1, _BLOCK)
        places = slice(start // _BLOCK, start // _BLOCK + len(blocks))
        block_scales = blocks.abs().amax(1) if saved_scales is None else saved_scales[places]
        levels = self._state[f"qmap{number}"].cpu()
        ratios = (blocks / block_scales[:, None]).nan_to_num_(0.0).view(-1)[: len(values)]
        stored.copy_(torch.bucketize(ratios, (levels[1:] + levels[:-1]) / 2, out_int32=True).to(torch.uint8))
        scales[places].copy_(block_scales)

    def bands(self) -> list[range]:
        """Divide the shard's elements into ranges of at most `_BAND`, to be saved or restored one range at a time.

        Each range starts on a boundary of the 8-bit optimizer's quantization blocks.
        """
        return [range(start, min(start + _BAND, self.tensor.numel())) for start in range(0, self.tensor.numel(), _BAND)]

    def _stored(self, number: int) -> Tensor:
        return self._state[f"state{number}" if f"state{number}" in self._state else MOMENT_NAMES[number]].view(-1)


def shards_of(optimizer: torch.optim.Optimizer, first_element: Callable[[str], int]) -> list[OptimizerShard]:
    """List the shards of an optimizer in which each tensor is one contiguous part of one named parameter.

    `first_element(name)` is the offset of that part within the flattened parameter.
    """
    return [
        OptimizerShard(tensor, [Segment(name, first_element(name), 0, tensor.numel())], optimizer, group)
        for group in optimizer.param_groups
        for name, tensor in zip(group.get("names", []), group["params"], strict=True)
    ]
