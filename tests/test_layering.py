"""The rules of docs/architecture.md that a program can check."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import launcher

PACKAGE = Path(launcher.__file__).parent
TREES = {file.relative_to(PACKAGE): ast.parse(file.read_text()) for file in PACKAGE.rglob("*.py")}
ORDER = [
    "cli", "api", "arguments", "commands", "launch", "preparation", "planning", "training", "results", "runs",
    "engines", "objectives", "model", "kernels", "reporting", "data", "hardware", "recipe", "parallel", "events",
    "utils", "errors",
]  # fmt: skip
EVERY_MODULE = """
import importlib, pkgutil, sys, types, torch, transformers

class Watched(types.ModuleType):
    def __setattr__(self, name, value):
        if name in vars(self) and not isinstance(value, types.ModuleType):
            changed.append(name)
        super().__setattr__(name, value)

changed, registries = [], (transformers.AttentionInterface(), transformers.AttentionMaskInterface())
import peft
before = [set(registry) for registry in registries]
torch.__class__ = Watched
import launcher
for module in pkgutil.walk_packages(launcher.__path__, "launcher."):
    if not module.name.endswith(("__main__", ".flex")):
        importlib.import_module(module.name)
print(changed, before == [set(registry) for registry in registries], "bitsandbytes" in sys.modules)
"""


def printed_by(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True).split()


def imported_by(tree):
    """The top-level parts of the package that a module imports, in any of the ways of writing that."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "relative imports would escape this test"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for package, _, rest in (name.partition(".") for name in names):
            if package == "launcher":  # The package itself hands out the API's functions.
                part = rest.partition(".")[0]
                yield part if part in ORDER else "api"


@pytest.mark.parametrize(
    ("line", "part"),
    [
        ("from launcher import api", "api"),
        ("from launcher import train", "api"),
        ("import launcher", "api"),
        ("import launcher.commands.plan", "commands"),
        ("def f():\n from launcher.runs.lock import RunLock", "runs"),
    ],
)
def test_every_form_of_import_is_seen(line, part):
    assert list(imported_by(ast.parse(line))) == [part]


def test_each_folder_imports_only_from_those_below_it():
    for file, tree in TREES.items():
        own = file.parts[0].removesuffix(".py")
        if own.startswith("__"):
            continue
        # Errors write sizes with utils/units.py.
        allowed = {*ORDER[ORDER.index(own) :], *(["utils"] if own == "errors" else [])}
        assert set(imported_by(tree)) <= allowed, file


def test_the_command_line_does_its_work_only_through_the_api():
    for file, tree in TREES.items():
        if file.parts[0] == "cli":
            at_run_time = ast.Module([node for node in tree.body if not isinstance(node, ast.If)], [])
            assert set(imported_by(at_run_time)) <= {"cli", "api", "errors", "reporting", "utils"}, file


def test_planning_imports_nothing_that_reads_or_writes_a_run_folder():
    reached, pending = set(), [file for file in TREES if file.parts[0] == "planning"]
    while pending:
        reached.add(file := pending.pop())
        for node in ast.walk(TREES[file]):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("launcher."):
                path = Path(*node.module.split(".")[1:])
                pending += {path.with_suffix(".py"), path / "__init__.py"} & TREES.keys() - reached
    assert Path("model/builder.py") in reached
    assert not {file.parts[0] for file in reached} & {"runs", "results", "training", "reporting"}


def test_one_file_assigns_to_forward():
    def assigns(node):
        return isinstance(node, ast.Attribute) and node.attr == "forward" and isinstance(node.ctx, ast.Store)

    assigning = [str(file) for file, tree in TREES.items() if any(map(assigns, ast.walk(tree)))]
    assert assigning == ["model/forward/wrapping.py"]


def test_importing_changes_nothing_in_another_library():
    assert printed_by(EVERY_MODULE) == ["[]", "True", "False"]


def test_loading_bitsandbytes_loads_no_compiler_and_leaves_torch_as_it_was():
    program = (
        "import sys, torch; stock = torch.compile; import launcher.utils.libraries as libraries; "
        "libraries.load_bitsandbytes(); "
        "print(torch.compile is stock, 'torch._inductor.compile_fx' in sys.modules, 'kernels' in sys.modules)"
    )
    assert printed_by(program) == ["True", "False", "False"]
