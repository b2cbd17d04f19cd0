from pathlib import Path
from typing import Annotated

import typer

import launcher
from launcher.cli import common
from launcher.utils.units import format_bytes


def clean(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a finished run.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would be deleted.")] = False,
    as_json: common.Json = False,
) -> None:
    """Delete a finished run's checkpoints and earlier results. Its model/ stays, and can still be merged."""
    with common.exiting_on_error(as_json):
        cleaned = launcher.clean(run, dry_run=dry_run)
    if as_json:
        common.print_json(cleaned)
        return
    for folder in cleaned["removed"]:
        print(f"{'Would delete' if dry_run else 'Deleted'} {folder}")
    print(f"{'Would free' if dry_run else 'Freed'} {format_bytes(cleaned['freed_bytes'])}.")
