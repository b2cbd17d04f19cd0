"""The `shardfit` command. Its modules import torch only when a command runs, so that help is quick."""

import gc
import io
import sys
from typing import Annotated

import typer

from launcher.cli.clean import clean
from launcher.cli.data import data
from launcher.cli.doctor import doctor
from launcher.cli.evaluate import evaluate
from launcher.cli.export import export
from launcher.cli.generate import generate
from launcher.cli.plan import plan
from launcher.cli.prepare import prepare
from launcher.cli.recipes import recipes
from launcher.cli.report import report
from launcher.cli.runs import runs
from launcher.cli.submit import submit
from launcher.cli.train import train
from launcher.cli.watch import watch

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (train, plan, data, prepare, submit, runs, report, generate, evaluate, export, clean, doctor):
    app.command()(command)
app.command(context_settings={"allow_interspersed_args": False})(watch)
app.add_typer(recipes, name="recipes")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"shardfit {version('shardfit')}")
        raise typer.Exit


@app.callback()
def _shardfit(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Fine-tune Hugging Face language models, with the weights and the context split across GPUs."""


def main() -> None:
    # The imports create a million long-lived objects, so make the garbage collector's full scans rare. The threshold
    # for young objects is left unchanged, so that tensors in reference cycles are still freed promptly.
    gc.set_threshold(gc.get_threshold()[0], 10, 1000)
    # A batch job's locale may be ASCII, and printing an example or a reply must not fail there.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="shardfit")
    finally:
        gc.freeze()  # Frozen objects are left out of the garbage collection at exit, so the process exits sooner.
