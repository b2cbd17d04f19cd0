"""Shell completion for recipe names, recipe files and override keys."""

from pathlib import Path


def complete(incomplete: str) -> list[str]:
    from launcher import api

    words = api.recipes.completions()
    folder = incomplete[: incomplete.rfind("/") + 1]
    paths = sorted(Path(folder).glob("[!.]*"))
    words += [f"{folder}{path.name}/" for path in paths if path.is_dir()]
    words += [f"{folder}{path.name}" for path in paths if path.suffix in (".yaml", ".yml") and not path.is_dir()]
    return sorted({word for word in words if word.startswith(incomplete)})
