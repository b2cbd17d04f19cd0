"""Running only some layers of a stock model, through the model's own forward pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from launcher.model.adapters.names import stock_name
from launcher.model.forward.wrapping import replace_forward, restoring_forwards
from launcher.model.skeleton import decoder_layers, hidden_of
from launcher.model.traits import Flow
from launcher.parallel.plans import Plan


class StageFinished(Exception):
    """Ends the model's forward pass after a stage's last layer."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class Stage:
    """The first stage starts at layer 0, and also embeds. The last may hold no layer, only the head."""

    def __init__(self, model: Any, flow: Flow, layers: range, is_last: bool) -> None:
        self._all_layers = decoder_layers(model)[1]
        self._embedding_width = model.get_input_embeddings().weight.shape[1]
        self._flow = flow
        self._layers = layers
        self._is_last = is_last

    @contextmanager
    def receiving(self, hidden: Tensor | None) -> Iterator[dict[str, Tensor]]:
        """Skip other stages' layers, and yield what to pass in place of `input_ids`: nothing, if this one embeds."""

        def skip(*args: Any, **kwargs: Any) -> Any:
            return self._flow.as_layer_output(hidden)

        with restoring_forwards(self._all_layers), ExitStack() as undo:
            for layer in self._all_layers[: self._layers.start]:
                replace_forward(layer, skip)
            if not self._is_last:
                undo.enter_context(self._all_layers[self._layers.stop - 1].register_forward_hook(_finish))
            if hidden is None or self._flow.feeds_layers:
                yield {}
            else:  # The model takes only its length, type and device from this.
                yield {"inputs_embeds": hidden.new_zeros(*hidden.shape[:2], self._embedding_width)}


def _finish(layer: nn.Module, inputs: Any, output: Any) -> None:
    raise StageFinished(hidden_of(output))


def stages_holding(model: Any, flow: Flow, plan: Plan) -> dict[str, tuple[int, ...]]:
    """Map each parameter to the stages that need it: as a rule one, and both ends for a tied embedding."""
    prefix, last = decoder_layers(model)[0] + ".", plan.layout.pipeline - 1

    def holders(name: str) -> tuple[int, ...]:
        if name.startswith(prefix):
            return (plan.stage_of(int(name.removeprefix(prefix).partition(".")[0])),)
        stock = stock_name(name).partition(".lora_")[0]
        is_before, is_after = (bool(names & {stock, f"{stock}.weight"}) for names in (flow.before, flow.after))
        if is_before and flow.feeds_layers:
            return tuple(range(last + 1))
        return tuple(sorted({0} if not is_after else {0, last} if is_before else {last}))

    return {name: holders(name) for name, _ in model.named_parameters()}
