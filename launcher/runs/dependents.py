"""Finding the runs that depend on another run's trained model, as their base, reference or teacher."""

from contextlib import suppress
from pathlib import Path

from launcher.errors import BadInput
from launcher.model.result_record import read_result_record
from launcher.runs.record import read_record
from launcher.runs.start import Start
from launcher.runs.upgrade import names_as_an_input
from launcher.utils import model_files
from launcher.utils.digests import base_digest, content_digest
from launcher.utils.places import runs_folder


def runs_that_need(result: Path, but_for: Path | None = None) -> list[Path]:
    """List the folders of the runs whose base model, reference model or teacher is the model in the folder `result`.

    The run in the folder `but_for` is left out. Models are matched by their content digests, and not by their paths.

    Runs are looked for up to two levels below three folders: the working directory, the default runs folder, and the
    parent of the run folder that contains `result`.
    """
    places = (result.parent.parent, Path.cwd(), runs_folder())
    files = {file for place in places for pattern in ("*/run.json", "*/*/run.json") for file in place.glob(pattern)}
    runs = {file.parent.resolve() for file in files} - {but_for and but_for.resolve()}
    return [run for run in sorted(runs) if _needs(run, result)]


def _needs(run: Path, result: Path) -> bool:
    with suppress(BadInput, OSError):
        settings = (read_record(run) or {})["settings"]
        named = [str(settings.get(key)) for key in ("model.name", "objective.reference", "objective.teacher")]
        if names_as_an_input(settings, result):
            return True
        if not any(name.startswith("content ") for name in named):
            return False
        record = read_result_record(Start.within(run).result)
        is_full_model = (result / model_files.CONFIG).is_file()
        is_its_base = bool(record and is_full_model and record.base.digest == base_digest(result))
        return is_its_base or f"content {content_digest(result)}" in named
    return False
