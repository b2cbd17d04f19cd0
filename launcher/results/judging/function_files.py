"""Loading a function from the user's Python file."""

import hashlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

from launcher.errors import BadInput, did_you_mean
from launcher.recipe.metrics import file_and_function

# The module of each file that has been run, by the file's path and content. The functions of one file thus share one
# module, and a file that was edited while a notebook was open is run again.
_MODULES: dict[tuple[Path, bytes], ModuleType] = {}


def load_function(spec: str) -> Callable[..., Any]:
    """Run the file in `file.py:function`, and return the function."""
    file, name = file_and_function(spec)
    path = Path(file).expanduser().resolve()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise BadInput(f"the metric {spec} needs {path}, which cannot be read: {error.strerror}.") from None
    if (path, source) not in _MODULES:
        _MODULES[path, source] = _run_file(path, source)
    module = _MODULES[path, source]
    if not hasattr(module, name):
        functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        advice = did_you_mean(name, functions) if functions else "It defines none."
        raise BadInput(f"{file} has no function {name}. {advice}")
    function = getattr(module, name)
    if isinstance(function, type):
        raise BadInput(f"{spec} is a class. Make an instance in that file, as in `score = {name}()`, and name that.")
    if not callable(function):
        raise BadInput(f"{spec} should be a function, and it is {function!r:.40}.")
    return function


def _run_file(path: Path, source: bytes) -> ModuleType:
    """Run a file as a module, which can import the files beside it. What it prints goes to stderr."""
    name = _module_name(path)
    module = ModuleType(name)
    module.__file__ = str(path)
    sys.modules[name] = module  # Dataclasses and pickle look a class's module up here.
    folder = str(path.parent)
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        with redirect_stdout(sys.stderr):
            exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        sys.modules.pop(name, None)
        raise BadInput(f"{path} failed while it was imported.\n{users_traceback(error)}") from None
    finally:
        # The folder stays on the path for imports inside functions. It goes last, so that a file of the user's such as
        # `datasets.py` does not hide a library that shardfit imports later.
        sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)
    return module


def _module_name(path: Path) -> str:
    """Name a module after its file, unless that name belongs to another module."""
    if not path.stem.isidentifier():
        is_free = False
    elif path.stem in sys.modules:
        is_free = getattr(sys.modules[path.stem], "__file__", None) == str(path)
    else:
        found = importlib.util.find_spec(path.stem)
        is_free = found is None or found.origin == str(path)
    return path.stem if is_free else f"metric_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def users_traceback(error: BaseException) -> str:
    """Format an exception of the user's code, without the frames of this package that lead to that code."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("launcher.", "concurrent.", "asyncio.")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
