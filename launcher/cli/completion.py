"""What the shell offers for a recipe or an override."""

from pathlib import Path


def complete(incomplete: str) -> list[str]:
    import yaml

    from launcher.recipe.compose import group_defaults
    from launcher.recipe.finding import group_options, recipe_folders, recipes_in
    from launcher.utils.places import bundled_folder

    bundled = bundled_folder()
    words = [name for folder in (*recipe_folders(), bundled) for name in recipes_in(folder)]
    sections = yaml.safe_load((bundled / "defaults.yaml").read_text())
    for group in ("objective", "method", "strategy"):
        words += [f"{group}={option}" for option in group_options(group)]
        sections[group] = {key: None for option in group_options(group) for key in group_defaults(group, option)}
    words += [f"{name}.{key}=" for name, keys in sections.items() if isinstance(keys, dict) for key in keys]
    folder = incomplete[: incomplete.rfind("/") + 1]
    paths = sorted(Path(folder).glob("[!.]*"))
    words += [f"{folder}{path.name}/" for path in paths if path.is_dir()]
    words += [f"{folder}{path.name}" for path in paths if path.suffix in (".yaml", ".yml") and not path.is_dir()]
    return sorted({word for word in words if word.startswith(incomplete)})
