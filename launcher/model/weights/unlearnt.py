"""Finding tokens that a model has reserved and never learnt to write. No adapter can make it prefer one of them."""

from collections.abc import Sequence
from pathlib import Path

import torch

from launcher.model.skeleton import module_name
from launcher.model.spec import ModelSpec

_BAND_ROWS = 4096
# Of a usual row's length. Rows that were never a target all got the same gradients, and end up nearer than this.
_NEAREST = 0.05
# A model that is published to stop at a token has probably learnt it, though a low learning rate moved its row little.
_NEAREST_OF_A_STOP = 0.01


def unlearnt_among(spec: ModelSpec, files: list[Path], tokens: Sequence[int]) -> list[int]:
    """List the tokens whose row in the published head can hardly be told from another token's."""
    model, weights = spec.meta_model(), spec.published_weights(files)
    head = f"{module_name(model, model.get_output_embeddings())}.weight"
    count = weights.shape(head)[0]
    if not (tokens := [token for token in tokens if token < count]):
        return []
    rows = torch.cat([weights.read(head, slice(token, token + 1)).float() for token in tokens])
    nearest, lengths = torch.full([len(tokens)], torch.inf), []
    for start in range(0, count, _BAND_ROWS):
        band = weights.read(head, slice(start, start + _BAND_ROWS)).float()
        is_itself = torch.tensor(tokens)[:, None] == torch.arange(start, start + len(band))
        nearest = nearest.minimum(
            torch.cdist(rows.double(), band.double()).float().masked_fill(is_itself, torch.inf).amin(1)
        )
        lengths.append(band.norm(dim=1))
    stops = spec.source.stop_tokens()
    bounds = torch.tensor([_NEAREST_OF_A_STOP if token in stops else _NEAREST for token in tokens])
    is_unlearnt = nearest < bounds * torch.cat(lengths).median()
    return [token for token, is_one in zip(tokens, is_unlearnt.tolist(), strict=True) if is_one]
