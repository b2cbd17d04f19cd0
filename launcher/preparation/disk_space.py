"""Refusing a run whose checkpoints and final model would not fit on the disk."""

from pathlib import Path

from launcher.errors import BadInput
from launcher.hardware.host import free_bytes
from launcher.parallel.plans import Plan
from launcher.planning.disk import RESULT, checkpoint_bytes, saves_left
from launcher.recipe.schema import Recipe
from launcher.runs.folder import RunFolder
from launcher.utils.units import format_bytes


def check_room(plan: Plan, recipe: Recipe, folder: RunFolder, steps_done: int, restart: bool) -> None:
    """Refuse a run whose peak disk use would exceed the free space.

    Disk use peaks at one of two moments. During a save there is one more checkpoint than the run keeps, because the
    oldest is deleted only once the new one is complete. At the end of the run there are the kept checkpoints and the
    final model.
    """
    check_room_for_the_teacher(plan)
    size = checkpoint_bytes(plan, recipe)
    keep = recipe.checkpoints_kept
    saves = saves_left(plan, recipe, steps_done)
    store = folder.checkpoints
    held = 0 if restart else len(store.by_step())
    result = next(use.bytes for use in plan.disk if use.what == RESULT)
    while_saving = max(min(held + saves, keep + 1) - held, min(saves, 1)) * size
    at_the_end = (min(held + saves, keep) - held) * size + result
    needed = max(while_saving, at_the_end)
    place = folder.path
    if store.is_on_another_disk:
        _check_room_for_result(folder, result)
        place = store.path.resolve()
        needed = while_saving
    for_the_teacher = ""
    if plan.teacher and plan.teacher.store_bytes and _disk_of(Path(plan.teacher.store)) == _disk_of(place):
        needed += plan.teacher.store_bytes
        for_the_teacher = f"the teacher's states take {format_bytes(plan.teacher.store_bytes)}, "
    free = free_bytes(place) + (store.held_bytes() if restart else 0)
    if free < needed:
        fewer = ", keep fewer with output.keep=1," if recipe.output.keep > 1 and saves > 2 else ""
        raise BadInput(
            f"the run needs {format_bytes(needed)} in {place}, which has {format_bytes(free)} free: {for_the_teacher}"
            f"a checkpoint takes {format_bytes(size)} and the result {format_bytes(result)}.\n"
            f"  Make room{fewer} or put output.dir or SHARDFIT_RUNS on another disk."
        )


def check_room_for_the_teacher(plan: Plan) -> None:
    """Refuse a distillation job if the teacher's states that are not stored yet would not fit on their disk."""
    teacher = plan.teacher
    if teacher and teacher.store_bytes and (free := free_bytes(Path(teacher.store))) < teacher.store_bytes:
        raise BadInput(
            f"the teacher's states need {format_bytes(teacher.store_bytes)} in {teacher.store}, which has "
            f"{format_bytes(free)} free.\n  Make room, set objective.store to a folder on another disk, or use less "
            "data with data.limit."
        )


def _disk_of(path: Path) -> int:
    """Return the id of the file system on which `path` is, or would be created."""
    return next(folder for folder in (path, *path.parents) if folder.exists()).stat().st_dev


def _check_room_for_result(folder: RunFolder, size: int) -> None:
    if (free := free_bytes(folder.path)) < size:
        raise BadInput(
            f"the result needs {format_bytes(size)} in {folder.path}, which has {format_bytes(free)} free. Make room."
        )
