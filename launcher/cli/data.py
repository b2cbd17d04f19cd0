import json
import os
import sys
from functools import partial
from typing import Annotated

import typer

from launcher.cli import common


def data(
    words: common.RecipeAndOverrides = None,
    rows: Annotated[int, typer.Option(metavar="N", min=0, help="How many to show.")] = 3,
    recipe_dir: common.RecipeDirs = None,
    trust_remote_code: common.TrustRemoteCode = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print every example as a line of ids and labels.")] = False,
) -> None:
    """Show examples as the model sees them, with their lengths and how well they pack."""
    from rich.console import Console

    from launcher.data.first_rows import check_first_rows

    with common.exiting_on_error(as_json):
        recipe = common.recipe_from(words, recipe_dir)
        check_first_rows(recipe, must_exist=True)

        from launcher.commands.prepare import JobInputs
        from launcher.data.batches import make_sequences
        from launcher.hardware.inventory import HardwareFlags
        from launcher.preparation.request import Request
        from launcher.reporting.data import describe_document, describe_lengths, describe_packing

        inputs = JobInputs(Request(recipe, HardwareFlags(), trust_remote_code))
        corpus, eval_corpus = inputs.tokenize()
        spec, recipe = inputs.spec, inputs.recipe
        tokenizer = spec.tokenizer(None) if spec.source.has_tokenizer() else None
    sides = corpus.kind.sides
    if as_json:
        try:
            for first in range(0, len(corpus.lengths), len(sides)):
                line = {}
                for number, side in enumerate(sides, first):
                    prefix = f"{side}_" if side else ""
                    line[f"{prefix}input_ids"], line[f"{prefix}labels"] = corpus.document(number).T.tolist()
                print(json.dumps(line))
            sys.stdout.flush()
        except BrokenPipeError:  # As after `| head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return

    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    in_colour = bool(console.color_system) and not console.no_color
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False) if tokenizer else _as_numbers
    for number in range(min(rows * len(sides), len(corpus.lengths))):
        sizes = (
            f"{corpus.lengths[number]:,} tokens, {corpus.targets[number]:,} targets{' in green' if in_colour else ''}"
        )
        place = ", ".join(filter(None, [corpus.place(number), sides[number % len(sides)]]))
        console.print(f"{place}: {sizes}", style="bold")
        console.print(describe_document(corpus.document(number), decode, in_colour), end="\n\n")
    training, held_out = make_sequences(corpus, eval_corpus, recipe)
    console.print(describe_lengths(corpus.lengths, int(corpus.targets.sum()), corpus.longest_example))
    room = max(training.sizes()) if recipe.train.batch_size == "auto" else corpus.packed_length
    packing = training.sizes(), room, recipe.data.packing, training.batch_size
    evaluation = f" Sequences for evaluation: {len(held_out):,}." if held_out else ""
    console.print(describe_packing(*packing, training.total_steps(recipe.train)) + evaluation)


def _as_numbers(ids: list[int]) -> str:
    return "".join(f" {token}" for token in ids)
