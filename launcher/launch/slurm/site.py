"""The site file, which holds the settings that all jobs on one cluster share, such as the partition and account.

These settings are kept out of recipes, so that a recipe can be used on any cluster.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from launcher.errors import BadInput, did_you_mean
from launcher.recipe.files import read_mapping
from launcher.recipe.values import Count

_FOLDERS = {"runs": "SHARDFIT_RUNS", "cache": "SHARDFIT_CACHE", "hf_home": "HF_HOME"}
# sbatch flags that the user may not add through `directives`. They would make the job differ from the one that was
# planned, for example in its number of GPUs.
_PLANNED = ("nodes", "ntasks", "ntasks-per-node", "gpus", "gpus-per-node", "gpus-per-task", "array", "wrap")


def _like(pattern: str, wanted: str) -> AfterValidator:
    """Make a validator that requires a value to match `pattern`. `wanted` describes a valid value, for the error."""

    def check(value: str) -> str:
        if not re.fullmatch(pattern, value, re.ASCII):
            raise ValueError(f"should be {wanted}")
        return value

    return AfterValidator(check)


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


def _directive(written: str) -> str:
    """Turn `--name value` or `#SBATCH --name=value` into `--name=value`."""
    match = re.fullmatch(r"(?:#SBATCH +)?--([a-z][a-z-]*)(?:(?:=| +)([^\x00-\x1f\\]*))?", written.strip())
    if not match:
        raise ValueError("should be one long flag of sbatch on one line, as in --constraint=nvlink")
    name, value = match.groups()
    if name in _PLANNED or (name == "gres" and "gpu" in (value or "")):
        raise ValueError(f"--{name} follows from the plan; use the settings gpus, gpu_type and nodes")
    if value and len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1]
    return f"--{name}" if value is None else f"--{name}={value}"


def _folder(written: str) -> str:
    expanded = os.path.expandvars(os.path.expanduser(written))  # noqa: PTH111 (Path raises for an unknown user)
    if "$" in expanded or "\0" in expanded or not expanded.startswith("/"):
        raise ValueError("should be a full path, and any $VARIABLE in it should be set")
    return expanded


Name = Annotated[str, _like(r"[\w.,:@+/-]+", "one word of letters, digits and . , : @ + / _ -")]
Time = Annotated[
    str, _like(r"(\d+-)?\d+(:\d\d?){0,2}|(?i:unlimited|infinite)", "a time as SLURM takes it: 90, 4:00:00 or 2-00")
]
Folder = Annotated[str, AfterValidator(_folder)]


class Site(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    gpus: str | None = None
    nodes: Count = 1
    link: Literal["nvlink", "pcie"] | None = None
    host_memory: str | None = None
    partition: Name | None = None
    account: Name | None = None
    qos: Name | None = None
    time: Time | None = None
    gpu_type: Name | None = None
    cpus_per_gpu: Count = 4
    runs: Folder | None = None
    cache: Folder | None = None
    hf_home: Folder | None = None
    directives: Annotated[list[Annotated[str, AfterValidator(_directive)]], BeforeValidator(_as_list)] = []
    setup: Annotated[list[Annotated[str, _like(r"[^\x00]*", "text")]], BeforeValidator(_as_list)] = []

    @contextmanager
    def using_its_folders(self) -> Iterator[None]:
        """Within the block, set SHARDFIT_RUNS, SHARDFIT_CACHE and HF_HOME to the folders that the site file names.

        huggingface_hub reads HF_HOME only on import. If huggingface_hub was already imported with another HF_HOME, this
        method raises `BadInput`.
        """
        hub = sys.modules.get("huggingface_hub.constants")
        before = dict(os.environ)
        if self.hf_home and hub and Path(hub.HF_HOME) != Path(self.hf_home):
            raise BadInput(f"the site keeps models in {self.hf_home}. Set HF_HOME to that before Python starts.")
        os.environ.update(self.folders())
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)

    def folders(self) -> dict[str, str]:
        """Return SHARDFIT_RUNS, SHARDFIT_CACHE and HF_HOME, each only if the site file names a folder for it.

        `hf auth login` saves its token under HF_HOME, so changing HF_HOME would hide the token. In that case the result
        also has HF_TOKEN_PATH, which points to the saved token.
        """
        variables = {variable: folder for key, variable in _FOLDERS.items() if (folder := getattr(self, key))}
        cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        token = Path(os.environ.get("HF_HOME") or cache / "huggingface").expanduser() / "token"
        is_hidden = self.hf_home and "HF_TOKEN_PATH" not in os.environ and os.path.isfile(token)  # noqa: PTH113
        return variables | ({"HF_TOKEN_PATH": str(token)} if is_hidden else {})


def load_site(named: Path | None, flags: dict[str, Any], directives: list[str], setup: list[str]) -> Site:
    """Read the site file of cluster settings, and override its values with the command line's flags.

    The file's `setup` lines are run as shell code. For safety, the file is therefore never picked up automatically from
    the working folder or from a recipe.
    """
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "shardfit" / "site.yaml"
    file = named or (Path(os.environ["SHARDFIT_SITE"]) if os.environ.get("SHARDFIT_SITE") else None)
    file = file or (usual if usual.is_file() else None)
    # Read numbers as text. Otherwise YAML would turn a time such as 4:00:00, or an account such as 0123, into an
    # integer.
    content = read_mapping(file, numbers_as_text=True) if file else {}
    written = _validated({key: value for key, value in content.items() if value is not None}, f"in {file}")
    given = {key: value for key, value in flags.items() if value is not None}
    lists = {"directives": [*written.directives, *directives], "setup": [*written.setup, *setup]}
    return _validated(written.model_dump() | given | lists, "on the command line")


def _validated(content: dict[str, Any], where: str) -> Site:
    for key in content:
        if key not in Site.model_fields:
            raise BadInput(f"{key} ({where}) is not a site setting. {did_you_mean(str(key), Site.model_fields)}")
    try:
        return Site(**content)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "should", 1)
        raise BadInput(f"{problem['loc'][0]}={problem['input']!r} ({where}): {reason}.") from None
