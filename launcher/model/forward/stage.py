"""Running only one pipeline stage's layers of a stock model, through the model's unchanged forward pass.

The layers before the stage are replaced by a function that returns the hidden states received from the previous
stage. After the stage's last layer, an exception carries the hidden states out of the forward pass.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from launcher.model.adapters.names import stock_name
from launcher.model.forward.wrapping import replace_forward, restoring_forwards
from launcher.model.skeleton import decoder_layers, hidden_of
from launcher.model.traits import Flow
from launcher.parallel.plans import Plan


class StageFinished(Exception):
    """Raised after a pipeline stage's last layer, to leave the model's forward pass with that layer's output."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class Stage:
    """One pipeline stage's part of a model: a range of decoder layers.

    The first stage also runs the embeddings. The last stage also runs the output head, and may have no layers.
    """

    def __init__(self, model: PreTrainedModel, flow: Flow, layers: range, is_last: bool) -> None:
        self._all_layers = decoder_layers(model)[1]
        self._embedding_width = model.get_input_embeddings().weight.shape[1]
        self._flow = flow
        self._layers = layers
        self._is_last = is_last

    @contextmanager
    def receiving(self, hidden: Tensor | None) -> Iterator[dict[str, Tensor]]:
        """Within this block, the model runs only this stage's layers, starting from the received `hidden` states.

        hidden: [rows, tokens, ...], or None on the first stage. Yields `{"inputs_embeds": zeros}`, which the caller
        must pass to the model in place of `input_ids`. Yields an empty dict if this stage needs the real token ids.
        """

        def skip(*args: Any, **kwargs: Any) -> Any:
            return self._flow.as_layer_output(hidden)

        with restoring_forwards(self._all_layers), ExitStack() as undo:
            for layer in self._all_layers[: self._layers.start]:
                replace_forward(layer, skip)
            if not self._is_last:
                undo.enter_context(self._all_layers[self._layers.stop - 1].register_forward_hook(_finish))
            if hidden is None or self._flow.feeds_layers:
                yield {}
            else:  # Pass dummy embeddings. The model takes only the sequence length, dtype and device from them.
                yield {"inputs_embeds": hidden.new_zeros(*hidden.shape[:2], self._embedding_width)}


def _finish(layer: nn.Module, inputs: Any, output: Any) -> None:
    raise StageFinished(hidden_of(output))


def stages_holding(model: PreTrainedModel, flow: Flow, plan: Plan) -> dict[str, tuple[int, ...]]:
    """Map each parameter's name to the pipeline stages that hold the parameter.

    That is usually one stage. A weight tied between the embeddings and the head is on both the first and last stage.
    """
    prefix = decoder_layers(model)[0] + "."
    last = plan.layout.pipeline - 1

    def holders(name: str) -> tuple[int, ...]:
        if name.startswith(prefix):
            return (plan.stage_of(int(name.removeprefix(prefix).partition(".")[0])),)
        stock = stock_name(name).partition(".lora_")[0]
        is_before, is_after = (bool(names & {stock, f"{stock}.weight"}) for names in (flow.before, flow.after))
        if is_before and flow.feeds_layers:
            return tuple(range(last + 1))
        if is_before and is_after:
            return tuple(sorted({0, last}))
        return (last,) if is_after else (0,)

    return {name: holders(name) for name, _ in model.named_parameters()}
