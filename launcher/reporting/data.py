"""What `shardfit data` prints: documents as the model sees them, their lengths, and how well they pack."""

import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rich.text import Text

from launcher.utils.units import counted

if TYPE_CHECKING:
    from launcher.data.images.expanding import Placement

_BAR_WIDTH = 40
_LONGEST_STRETCH = 600
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def describe_document(
    document: np.ndarray,
    decode: Callable[[list[int]], str],
    in_colour: bool,
    images: Sequence[tuple["Placement", Path]] = (),
) -> Text:
    """Decode a tokenized document for display, and highlight its targets, the tokens that the loss is computed on.

    Targets are green if `in_colour` is true, and are otherwise put between ⟦ and ⟧. `document` has shape [length, 2],
    and holds token ids and labels. Each of `images` is shown as its file, size and cost, in place of its tokens.
    """
    # The first token is never a target, because no earlier token predicts it.
    is_target = [at > 0 and label >= 0 for at, label in enumerate(document[:, 1].tolist())]
    # For a token that the loss is computed on, show the label and not the input token. The two differ if the chat
    # template puts no stop token after a reply: the label is then a stop token that is absent from the input.
    tokens = np.where(is_target, document[:, 1], document[:, 0])
    marked = list(zip(tokens.tolist(), is_target, strict=True))
    shown = Text()
    position = 0
    for image, file in images:
        shown += _describe_tokens(marked[position : image.start], decode, in_colour)
        name = _escaped(file.name)
        shown.append(f"[image {name}, {image.width} × {image.height}, {counted(image.image_tokens, 'token')}]", "cyan")
        position = image.stop
    return shown + _describe_tokens(marked[position:], decode, in_colour)


def _escaped(text: str) -> str:
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def _describe_tokens(marked: list[tuple[int, bool]], decode: Callable[[list[int]], str], in_colour: bool) -> Text:
    """Decode tokens, each given as (token id, whether it is a target), and highlight the targets."""
    shown = Text()
    for are_targets, pairs in itertools.groupby(marked, lambda pair: pair[1]):
        text = _escaped(decode([token for token, _ in pairs]))
        extra = len(text) - _LONGEST_STRETCH
        if extra > 50:
            text = f"{text[: _LONGEST_STRETCH // 2]} [{extra:,} characters more] {text[-_LONGEST_STRETCH // 2 :]}"
        shown.append(f"⟦{text}⟧" if are_targets and not in_colour else text, "bold green" if are_targets else "dim")
    return shown


def describe_lengths(lengths: np.ndarray, targets: int, longest: int) -> str:
    """Return a text histogram of the documents' lengths in tokens, with a bin for each power of two.

    `targets` is the total number of tokens that the loss is computed on. `longest` is the length of the longest
    document before any was truncated or dropped.
    """
    cut = f", cut to {lengths.max():,} or dropped" if longest > lengths.max() else ""
    powers = np.bincount(np.ceil(np.log2(lengths)).astype(int))
    median, most = np.percentile(lengths, [50, 95])
    share = f" {targets / lengths.sum():.0%} of the tokens are targets." if targets else ""
    lines = [f"Lengths: median {median:,.0f}, 95% within {most:,.0f}, longest {longest:,}{cut}.{share}"]
    for power in range(int(powers.nonzero()[0][0]), len(powers)):
        bar = "█" * int(np.ceil(_BAR_WIDTH * powers[power] / powers.max()))
        lines.append(f"  {f'to {2**power:,}':>13}  {bar:<{_BAR_WIDTH}}  {powers[power]:,}")
    return "\n".join(lines)


def describe_images(image_tokens: np.ndarray, all_tokens: int) -> str:
    """Say what the images cost. `image_tokens` has the number of tokens of each image."""
    return (
        f"Images: {len(image_tokens):,}, of median {np.median(image_tokens):,.0f} and at most {image_tokens.max():,} "
        f"tokens. They are {image_tokens.sum() / all_tokens:.0%} of the tokens; data.image_tokens limits each."
    )


def describe_groups(prompts: int, batch_size: int, group_size: int, max_new_tokens: int, steps: int) -> str:
    return (
        f"Each of {counted(prompts, 'prompt')} gets {group_size} replies of up to {counted(max_new_tokens, 'token')}. "
        f"At {counted(batch_size, 'prompt')} a step, the run has {counted(steps, 'step')}."
    )


def describe_packing(sizes: Sequence[int], max_length: int, is_packed: bool, batch_size: int, steps: int) -> str:
    sequences = counted(len(sizes), "sequence")
    fullness = np.minimum(sizes, max_length).mean() / max_length
    # A preference pair's chosen and rejected examples are packed into one sequence, so a sequence can be longer than
    # `max_length`.
    max_length = max(max_length, *sizes)
    packed = f"Packed into {sequences} of up to {max_length:,} tokens, {fullness:.1%} full"
    packing = packed if is_packed else f"Not packed: {sequences}"
    return f"{packing}. At {batch_size} a step, the run has {counted(steps, 'step')}."
