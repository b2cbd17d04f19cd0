"""Finding reserved tokens that a base model never learnt to predict.

Tokens that were never a target in pretraining all got the same gradients, so their rows in the output head are nearly
equal. An adapter on the decoder layers cannot make the model prefer one such token to the others. The head itself has
to be trained.
"""

from collections.abc import Sequence
from pathlib import Path

import torch

from launcher.model.skeleton import module_name
from launcher.model.spec import ModelSpec

_BAND_ROWS = 4096
# The output head's rows for tokens that never occurred in pretraining lie very close to each other. So a token counts
# as never learnt if the distance from its row to another row is below this fraction of the median row norm.
_NEAREST = 0.05
# A stop token, such as EOS, counts as never learnt if the distance from its row of the output head to another row is
# below this fraction of the median row norm. The fraction is smaller than `_NEAREST`, which applies to other tokens,
# because a model has almost always learnt its stop tokens.
_NEAREST_OF_A_STOP = 0.01


def unlearnt_among(spec: ModelSpec, files: list[Path], tokens: Sequence[int]) -> list[int]:
    """Return those of `tokens` that the base model never learnt to predict.

    The sign of such a token is that its row in the output head is nearly equal to another token's row.
    """
    model = spec.meta_model()
    weights = spec.published_weights(files)
    head = f"{module_name(model, model.get_output_embeddings())}.weight"
    count = weights.shape(head)[0]
    tokens = [token for token in tokens if token < count]
    if not tokens:
        return []
    rows = torch.cat([weights.read(head, slice(token, token + 1)).float() for token in tokens])
    # For each token, the distance from its row of the output head to the closest other row.
    nearest = torch.full([len(tokens)], torch.inf)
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
