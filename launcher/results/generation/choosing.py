"""Choosing each row's next token from its logits, in a way that does not depend on the other rows of the batch.

Sampling uses the Gumbel-max trick: the argmax of the logits plus Gumbel noise is an exact sample from their softmax.
Each reply has its own stream of noise, which is seeded by its prompt and drawn on the host. So a reply is the same in
any batch and on any device, unless rounding decides a near tie.

Noise for the whole vocabulary would be slow to draw and to copy to the device. So the vocabulary is cut into about
sqrt(vocabulary) blocks. One argmax picks a block by its total probability, and a second picks a token in that block.
"""

import math

import numpy as np
import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from launcher.errors import RunFailed
from launcher.results.generation.decoding import Decoding, EncodedPrompt

_NOT_FINITE = -1


def noise_source(prompt: EncodedPrompt, decoding: Decoding) -> np.random.Generator:
    return np.random.default_rng([int.from_bytes(prompt.digest), prompt.sample, decoding.seed])


def choose_tokens(logits: Tensor, decoding: Decoding, sources: list[np.random.Generator]) -> list[int]:
    """Return the next token of each row. This waits for the device.

    logits: [rows, vocabulary], in fp32. `sources` has each row's source of noise.
    """
    largest, tokens = logits.max(dim=-1)
    if decoding.temperature:
        tokens = _sample((logits - largest[:, None]) / decoding.temperature, decoding.top_p, sources)
    chosen: list[int] = tokens.masked_fill(~largest.isfinite(), _NOT_FINITE).tolist()
    if _NOT_FINITE in chosen:
        raise RunFailed(
            "the model's logits are not finite. Its weights may be damaged, or it may overflow in fp16. In that case, "
            "use a card that has bf16, or --cpu-ranks 1."
        )
    return chosen


def _sample(logits: Tensor, top_p: float, sources: list[np.random.Generator]) -> Tensor:
    """Sample one token for each row of `logits`, which is [rows, vocabulary]. Returns [rows]."""
    if top_p < 1:
        logits = TopPLogitsWarper(top_p)(None, logits)
    rows, vocabulary = logits.shape
    size = math.isqrt(vocabulary - 1) + 1
    padded = torch.nn.functional.pad(logits, (0, size * size - vocabulary), value=-math.inf)
    blocks = padded.view(rows, size, size)

    noise = np.stack([source.gumbel(size=(2, size)) for source in sources]).astype(np.float32)
    block_noise, token_noise = torch.from_numpy(noise).to(logits.device).unbind(dim=1)  # Each is [rows, size].

    block = (blocks.logsumexp(dim=-1) + block_noise).argmax(dim=-1)  # [rows]
    in_block = blocks.take_along_dim(block[:, None, None], dim=1)[:, 0]  # [rows, size]
    return block * size + (in_block + token_noise).argmax(dim=-1)
