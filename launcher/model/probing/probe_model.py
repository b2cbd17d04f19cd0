"""Running a transformers model with cheap fake weights, to find out which training features the model supports."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from launcher.errors import Refusal
from launcher.kernels.recurrent.interface import recurrent_sources
from launcher.model.forward.token_mixer import TokenMixer
from launcher.model.forward.wrapping import replace_forward
from launcher.model.probing.weightless import Weightless
from launcher.model.skeleton import build_skeleton, decoder_layers
from launcher.model.traits import Flow

Ids = list[int] | list[list[int]]  # The token ids of one row, or of a batch of rows.
DOCUMENT = [11, 5, 17, 3, 8, 14, 6]
# A two-token input, for quick test runs that find out, for example, which modules run and which weights they read.
SHORT = DOCUMENT[:2]
# The relative error allowed when comparing hidden states. Rounding errors stay below 1e-5, and the errors from
# attending to the wrong tokens exceed 1e-2.
_TOLERANCE = 5e-4


class ProbeModel:
    """A transformers model in fp32 on the CPU, with fake weights that take almost no memory (see `Weightless`).

    `attention` is the model's `attn_implementation`, such as "eager".
    """

    def __init__(
        self, config: PreTrainedConfig, trust_remote_code: bool, attention: str, zero_inputs: tuple[str, ...] = ()
    ) -> None:
        self.model = build_skeleton(
            config, torch.float32, trust_remote_code, attn_implementation=attention, experts_implementation="eager"
        ).eval()
        self.name = type(self.model).__name__
        self.head = self.model.get_output_embeddings()
        self.zero_inputs = zero_inputs
        self.prefix, self.layers = decoder_layers(self.model)
        self.recurrent_sources = recurrent_sources(self.model)
        if self.recurrent_sources:
            _shorten_scan_chunks(self.model)
        self.weightless = Weightless(self.model)
        if not self._has_linear_head():
            raise Refusal("unsupported", f"{self.name} does not end in a linear head over its tokens.")

    def _has_linear_head(self) -> bool:
        """Return whether the output head is `nn.Linear`, or a subclass that computes the same function."""
        if type(self.head) is nn.Linear or not isinstance(self.head, nn.Linear):
            return isinstance(self.head, nn.Linear)
        # Use large inputs, so that a head which soft-caps its output fails the comparison.
        hidden = 100 * torch.randn(1, 2, self.head.in_features)
        with self.weightless:
            return agree(self.head(hidden), nn.Linear.forward(self.head, hidden))

    def skip_repeated_layers(self, flow: Flow) -> None:
        """Keep only the first decoder layer of each distinct structure, and make the others return their input.

        Layers with the same structure run the same code, so testing one of them is enough, and is faster.
        """
        kinds = getattr(self.model.config.get_text_config(), "layer_types", None) or [None] * len(self.layers)
        seen = set()
        for layer, kind in zip(self.layers, kinds, strict=False):
            likeness = (kind, *map(_likeness, layer.modules()))
            if likeness in seen:
                replace_forward(layer, lambda hidden, *args, **kwargs: flow.as_layer_output(hidden))
            seen.add(likeness)

    def run(self, ids: Ids | None, token_mixer: TokenMixer | None = None, **inputs: Any) -> Any:
        rows = None if ids is None else torch.atleast_2d(torch.tensor(ids))
        inputs |= {name: torch.zeros_like(rows) for name in self.zero_inputs if rows is not None}
        with self.weightless, (token_mixer or TokenMixer()).running(self.recurrent_sources):
            return self.model(input_ids=rows, use_cache=False, **inputs)

    def hidden(self, ids: Ids | None, **inputs: Any) -> Tensor:
        """Run the model, and return the input of its output head: [rows × tokens, hidden_size]."""
        seen: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            self.run(ids, **inputs)
        (hidden,) = seen
        return hidden.detach().flatten(0, -2)


def _shorten_scan_chunks(model: nn.Module) -> None:
    """Make the model's Mamba scans work in chunks of a few tokens, which changes their speed and not their result.

    A scan pads its input to a whole chunk, typically 128 tokens, and its work grows with the square of that size.
    """
    for module in model.modules():
        if isinstance(getattr(module, "chunk_size", None), int):
            setattr(module, "chunk_size", len(DOCUMENT))  # noqa: B010


def _likeness(module: nn.Module) -> tuple[Any, ...]:
    """Return a signature of a module's structure: its type, its parameter shapes and its scalar attributes.

    Attributes such as `layer_idx` are left out, so that the same module in two layers has the same signature.
    """
    settings = [(name, value) for name, value in vars(module).items() if isinstance(value, int | float | str)]
    shapes = [parameter.shape for parameter in module.parameters(recurse=False)]
    shared = [(name, value) for name, value in settings if not name.startswith(("layer_", "shardfit_"))]
    return type(module), *shapes, *shared


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Return whether two tensors are equal up to rounding."""
    return bool((actual - expected).norm() <= _TOLERANCE * expected.norm())
