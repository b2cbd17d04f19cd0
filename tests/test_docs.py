"""The manual's commands, flags and keys exist."""

import itertools
import re
import shlex
import sys

import typer

from launcher import load_recipe
from launcher.cli.main import app
from launcher.recipe.finding import bundled_names
from launcher.recipe.schema import Recipe, Section
from launcher.recipe.sweep import sweep
from scripts import key_reference
from tests.support import command
from tests.support.cases import ROOT

PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
SECTIONS = {
    name: field.annotation
    for name, field in Recipe.model_fields.items()
    if Section in getattr(field.annotation, "__mro__", ())
}
KEYS = {f"{section}.{key}" for section, model in SECTIONS.items() for key in model.model_fields}


def test_the_page_of_keys_is_the_schemas_and_every_bundled_recipe_is_listed():
    assert PAGES["keys.md"] == key_reference.page(), "run scripts/write-keys"
    assert set(re.findall(r"^\| `([\w.]+)`", PAGES["keys.md"], re.MULTILINE)) == KEYS
    assert set(bundled_names()) <= set(re.findall(r"`([\w.-]+)`", PAGES["recipes.md"]))


def test_the_manual_builds_strictly(tmp_path):
    built = command.run("build", "--strict", "--site-dir", tmp_path, program=[sys.executable, "-m", "mkdocs"], cwd=ROOT)
    assert built.returncode == 0, built.stderr
    assert "<table>" in (tmp_path / "keys.html").read_text()


def test_every_key_that_is_mentioned_exists():
    mentioned = re.findall(rf"[` ']((?:{'|'.join(SECTIONS)})\.\w+)[`=]", "\n".join(PAGES.values()))
    assert len(mentioned) > 50
    assert set(mentioned) <= KEYS


def shown_commands():
    code = "\n".join(re.findall(r"```(?:sh|console)\n(.*?)```", "\n".join(PAGES.values()), re.DOTALL))
    code = code.replace("\\\n", "")
    return [
        shlex.split(line, comments=True)
        for line in re.findall(r"^(?:\$ )?shardfit (.*?)(?: -- .*)?$", code, re.MULTILINE)
    ]


def all_commands():
    commands = dict(typer.main.get_command(app).commands)
    return commands | {f"recipes {name}": one for name, one in commands.pop("recipes").commands.items()}


def test_every_command_is_shown_and_has_the_flags_that_it_is_shown_with():
    commands, shown = all_commands(), set()
    for words in shown_commands():
        shown.add(name := " ".join(words[: 1 + (words[0] == "recipes")]))
        assert {word for word in words if word.startswith("--")} <= {
            flag for one in commands[name].params for flag in one.opts
        }
    assert shown == commands.keys() - {"recipes"}


def test_the_overrides_and_recipes_shown_compose(tmp_path):
    for words in shown_commands():
        # A price by card, such as H100=2.50, only looks like an override.
        others = [word for before, word in itertools.pairwise(words) if before != "--price"]
        assert sweep("shown", [], ["model.name=org/model", *(word for word in others if re.match(r"[\w.]+=", word))])
    # A block that begins by naming its file is no recipe, and its page's own test runs it.
    for text in re.findall(r"```yaml\n(?!# \S+\.yaml\n)(.*?)```", "\n".join(PAGES.values()), re.DOTALL):
        (tmp_path / "shown.yaml").write_text(text)
        assert load_recipe(tmp_path / "shown.yaml", ["model.name=org/model"])


def test_every_link_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], (
                    page.name,
                    anchor,
                )


def test_every_file_that_the_architecture_names_exists():
    named = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", PAGES["architecture.md"])
    assert len(named) > 40
    assert [name for name in named if not (ROOT / "launcher" / name).exists() and not (ROOT / name).exists()] == []
