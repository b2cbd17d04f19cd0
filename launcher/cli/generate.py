import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli import common
from launcher.errors import BadInput
from launcher.reporting.replies import ReplyPrinter

log = logging.getLogger(__name__)

_OVERRIDE = re.compile(r"((model|data)\.[a-z_.]+|train\.precision)=")


def generate(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A run, a checkpoint, a model's folder or a name on the Hub.")
    ],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[PROMPT]...", help="The prompts. Without any, each line of standard input is one."),
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(
            "--file", metavar="FILE", help="Read prompts from a file: one per line, or one per row of a table."
        ),
    ] = None,
    to: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write each row with its reply to a .jsonl file. The same command resumes."),
    ] = None,
    server: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Ask an OpenAI-compatible server, on which the model has the name MODEL."),
    ] = None,
    images: Annotated[
        list[str] | None,
        typer.Option(
            "--image",
            metavar="PATH",
            help="An image for every prompt, put at <image> or else first. Repeatable.",
        ),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", help="The most tokens in a reply.")] = 256,
    base: Annotated[bool, typer.Option("--base", help="Show the base model's reply too.")] = False,
    temperature: Annotated[float, typer.Option(metavar="T", help="Sample at this temperature; 0 is greedy.")] = 0,
    top_p: Annotated[
        float, typer.Option(metavar="P", help="Sample only among the likeliest tokens whose probabilities add up to P.")
    ] = 1,
    seed: Annotated[int, typer.Option(metavar="N", min=0, max=2**32, help="The random seed for sampling.")] = 0,
    system: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Use this system prompt instead of the run's.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    step: common.Step = None,
    best: common.Best = False,
    last: common.Last = False,
    cpu_ranks: Annotated[int | None, typer.Option(metavar="N", help="Use the CPU, as N devices, and no GPU.")] = None,
    memory_limit: common.MemoryLimit = None,
    trust_remote_code: common.TrustRemoteCode = False,
    as_json: common.Json = False,
) -> None:
    """Prompt a model, or a run even while it trains. Many prompts are answered in batches, on every GPU."""
    from launcher import api

    api.show_messages()
    api.prefer_expandable_segments()
    overrides = [word for word in words or [] if _OVERRIDE.match(word)]
    given = [word for word in words or [] if word not in overrides]
    with common.exiting_on_error(as_json):
        if api.is_one_of_several():
            raise BadInput("generate uses this machine's GPUs by itself. Start it once, without torchrun or srun.")
        if file and given:
            raise BadInput("give prompts as arguments or with --file, not both.")
        for word in filter(os.path.isfile, given):
            log.warning("%r is taken as a prompt. To use that file, put --file before it, or --image.", word)
        prompts = file or given or (_typed_prompts() if sys.stdin.isatty() and not to else _piped_prompts())
        has_several = bool(file) or (isinstance(prompts, list) and len(prompts) > 1)
        printer = None if as_json else ReplyPrinter(repeats_prompts=has_several)
        try:
            replies = api.generate(
                model,
                prompts,
                overrides,
                to=to,
                server=server,
                images=images or [],
                max_new_tokens=max_new_tokens,
                base=base,
                temperature=temperature,
                top_p=top_p,
                seed=seed,
                system=system,
                raw=raw,
                step=step,
                best=best,
                last=last,
                cpu_ranks=cpu_ranks,
                memory_limit=memory_limit,
                trust_remote_code=trust_remote_code,
                printer=printer,
            )
        except BrokenPipeError:  # The program that reads our output has closed the pipe, as `| head` does.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            return
    if as_json:
        common.print_json({"version": 1, "ok": True, "replies": replies})


def _typed_prompts() -> Iterator[str]:
    print("Type a prompt on each line. Ctrl-D ends.", file=sys.stderr)
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def _piped_prompts() -> list[str]:
    try:
        lines = sys.stdin.buffer.read().decode("utf-8-sig").split("\n")
    except UnicodeError:
        raise BadInput("standard input is not UTF-8. Name the file with --file.") from None
    prompts = [line.strip() for line in lines if line.strip()]
    if not prompts:
        raise BadInput('there is no prompt. Give one, as in `shardfit generate RUN "Hello"`.')
    return prompts
