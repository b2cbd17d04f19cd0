from pathlib import Path
from typing import Annotated

import typer

from launcher.cli import common


def export(
    run: common.Run,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...", help="If a local base model has moved, its new place: model.name=PATH."
        ),
    ] = None,
    to: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder to write the model into.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge the adapter into the base model's weights.")] = False,
    step: common.Step = None,
    best: common.Best = False,
    last: common.Last = False,
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="bf16|fp16|fp32",
            help="The precision of a whole model's weights. By default, the one it was trained in.",
        ),
    ] = None,
    gguf: Annotated[bool, typer.Option("--gguf", help="Merge, and also write a GGUF file with llama.cpp.")] = False,
    gguf_type: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="Like --gguf, but in this type instead of q8_0, such as bf16 or q4_k_m."),
    ] = None,
    push: Annotated[
        str | None, typer.Option(metavar="ORG/NAME", help="Upload the model to a private repository on the Hub.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Push to a repository that anyone can see.")] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Let --push replace the model that the repository already holds.")
    ] = False,
    trust_remote_code: common.TrustRemoteCode = False,
    as_json: common.Json = False,
) -> None:
    """Write a trained model as a Hugging Face folder or as GGUF, or push it to the Hub. It needs no GPU."""
    from launcher import api

    file_type = gguf_type.lower() if gguf_type else None
    if gguf and not file_type:
        file_type = "q8_0"
    with common.exiting_on_error(as_json):
        made = api.export_model(
            run,
            to,
            overrides or [],
            merge=merge,
            step=step,
            best=best,
            last=last,
            precision=precision,
            gguf=file_type,
            push=push,
            public=public,
            replace=replace,
            trust_remote_code=trust_remote_code,
        )
    places = {name: str(place) for name in ("model", "gguf", "mmproj", "url") if (place := getattr(made, name))}
    if as_json:
        common.print_json({"version": 1, "ok": True, **places, "step": made.step})
    else:
        print(*places.values(), sep="\n")
