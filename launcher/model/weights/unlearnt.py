"""Finding reserved tokens that a base model never learnt to predict.

Tokens that were never a target all got the same gradients, so their rows in the output head are nearly equal. No
adapter below the head can make the model prefer one of them to the others: the head itself has to be trained.
"""

from collections.abc import Sequence
from pathlib import Path

import torch

from launcher.model.skeleton import module_name
from launcher.model.spec import ModelSpec

_BAND_ROWS = 4096
# A token is unlearnt if another row of the head is closer to its row than this fraction of the median row norm.
_NEAREST = 0.05
# A stricter bound for the model's stop tokens, which it has probably learnt even if their rows moved little.
_NEAREST_OF_A_STOP = 0.01


def unlearnt_among(spec: ModelSpec, files: list[Path], tokens: Sequence[int]) -> list[int]:
    """Return the `tokens` whose row in the base model's output head is nearly equal to another token's row."""
    model = spec.meta_model()
    weights = spec.published_weights(files)
    head = f"{module_name(model, model.get_output_embeddings())}.weight"
    count = weights.shape(head)[0]
    tokens = [token for token in tokens if token < count]
    if not tokens:
        return []
    rows = torch.cat([weights.read(head, slice(token, token + 1)).float() for token in tokens])
    nearest = torch.full([len(tokens)], torch.inf)  # Each token's distance to the closest other row.
    lengths = []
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
    return [token for token, unlearnt in zip(tokens, is_unlearnt.tolist(), strict=True) if unlearnt]
