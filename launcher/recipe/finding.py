"""Finding a recipe by name, path or URL.

A name is looked for beside the recipe that refers to it, then in the user's recipe folders, then among the bundled
recipes.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urljoin

from launcher.errors import BadInput, did_you_mean
from launcher.recipe.objectives import OBJECTIVES
from launcher.recipe.remote import checkout, download, is_url, shown_url
from launcher.utils.places import bundled_folder

SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Found:
    """A recipe file on this machine, which may be the cached copy of a remote recipe.

    For a recipe from git, `root` is the folder of the checkout. For a recipe from the web, `url` is its address.
    """

    path: Path
    name: str
    # The path or URL by which messages to the user refer to this file.
    shown: str
    root: Path | None = None
    url: str | None = None

    @property
    def folder(self) -> Path | None:
        """The folder against which relative paths in the recipe are resolved.

        This is None for a recipe from the web, whose paths are resolved against the working directory.
        """
        return None if self.url else self.path.parent


def recipe_folders(named: Sequence[str | os.PathLike[str]] = ()) -> list[Path]:
    """List the folders to search for recipes, in order: those in `named`, then those in SHARDFIT_RECIPE_PATH."""
    for folder in named:
        if not Path(folder).expanduser().is_dir():
            raise BadInput(f"--recipe-dir {folder} is not a folder.")
    from_environment = filter(None, os.environ.get("SHARDFIT_RECIPE_PATH", "").split(os.pathsep))
    return [Path(folder).expanduser().resolve() for folder in (*named, *from_environment)]


def recipes_in(folder: Path) -> dict[str, Path]:
    files = sorted(path for path in folder.glob("*") if path.suffix in SUFFIXES and path.is_file())
    return {file.stem: file for file in files if file != bundled_folder() / "defaults.yaml"}


def group_options(group: str) -> list[str]:
    return sorted(OBJECTIVES) if group == "objective" else list(recipes_in(bundled_folder() / group))


def bundled_names() -> list[str]:
    return list(recipes_in(bundled_folder()))


def find_recipe(reference: str, folders: Sequence[Path], parents: Sequence[Found] = ()) -> Found:
    """Find a recipe by name, path or URL.

    `parents` lists the recipe files whose `defaults:` lists led to this reference, with the direct parent last. Those
    files are skipped in the search. So if `base.yaml` extends `base`, the search finds another recipe of that name in a
    later folder.
    """
    near = parents[-1] if parents else None
    if is_url(reference):
        is_from_afar = near and (near.url or near.root) and not near.shown.startswith("git+file:")
        if near and is_from_afar and reference.startswith("git+file:"):
            raise BadInput(f"{near.shown} is remote, so it cannot extend {reference} on this machine.")
        return _remote(reference)
    if near and near.url:
        for name in _file_names(reference):
            url = urljoin(near.url, name)
            if url != near.url and (path := download(url, may_be_absent=True)):
                return Found(path, Path(name).stem, shown_url(url), url=url)
    nearest_folder = near.folder if near else Path.cwd()
    beside = [nearest_folder] if nearest_folder else []
    namesakes = {parent.path for parent in parents if parent.name == Path(reference).stem}
    for base in (*beside, *folders, bundled_folder()):
        for path in ((base / os.path.expanduser(name)).resolve() for name in _file_names(reference)):  # noqa: PTH111
            if os.path.isfile(path) and path not in namesakes:  # noqa: PTH113 (Path raises for too long a name)
                return _local(path, near, [*folders, bundled_folder()])
    searched = ", ".join(map(str, [*beside, *folders])) or "the web folder"
    names = {name for base in (*beside, *folders, bundled_folder()) for name in recipes_in(base)}
    where = f" (named in {near.shown})" if near else ""
    raise BadInput(
        f"there is no recipe {reference!r}{where} in {searched} or among the bundled ones. "
        + did_you_mean(Path(reference).stem, names)
    )


def _file_names(reference: str) -> Iterator[str]:
    if Path(reference).suffix:
        yield reference
    if not reference.endswith(SUFFIXES):
        yield from (reference + suffix for suffix in SUFFIXES)


def _local(path: Path, near: Found | None, shared: list[Path]) -> Found:
    if near and near.root and path.is_relative_to(near.root):
        return Found(path, path.stem, f"{near.shown.partition('#')[0]}#{path.relative_to(near.root)}", near.root)
    if near and (near.root or near.url) and not any(path.is_relative_to(folder) for folder in shared):
        raise BadInput(f"{near.shown} is remote, so it cannot extend {path} on this machine.")
    return Found(path, path.stem, str(path))


def _remote(url: str) -> Found:
    if not url.startswith("git+"):
        path = download(url, may_be_absent=False)
        assert path
        return Found(path, Path(url.partition("?")[0]).stem, shown_url(url), url=url)
    repository, _, inside = url.partition("#")
    root = checkout(repository)
    for path in ((root / name).resolve() for name in _file_names(inside or "recipe")):
        if path.is_relative_to(root) and path.is_file():
            return Found(path, path.stem, f"{shown_url(repository)}#{path.relative_to(root)}", root)
    names = [str(path.relative_to(root)) for path in sorted(root.rglob("*.y*ml"))][:50]
    hint = did_you_mean(inside, names) if names else "It has none."
    raise BadInput(f"{shown_url(repository)} has no recipe {inside or 'recipe.yaml'}. Name one after a #. {hint}")
