"""`shardfit prepare`: download the model, and check and tokenize the data, so that training needs no network."""

from typing import Any

from launcher.preparation.inputs import read_inputs
from launcher.preparation.model import fetch_model
from launcher.preparation.request import Request


def prepare(request: Request, tokenize: bool) -> dict[str, Any]:
    """Download the model and read the data. Returns the dict that `shardfit prepare --json` prints."""
    inputs = read_inputs(request, tokenize)
    weight_files, _ = fetch_model(inputs.model)
    return {
        "version": 1,
        "ok": True,
        "revision": inputs.model.recipe.model.revision,
        "weights": str(weight_files[0].parent),
        "tokens": str(inputs.data.corpus.folder) if inputs.data else None,
        "steps": inputs.steps,
    }
