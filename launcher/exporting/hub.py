"""Publishing an exported folder on the Hub, in one commit."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub

from launcher.errors import BadInput, RunFailed, ShardfitError

log = logging.getLogger(__name__)

_ADAPTER_CONFIG = "adapter_config.json"
# What an earlier export may have left there, and a loader would take for part of this one.
_OF_A_MODEL = re.compile(
    r"(adapter_|base_config/)?config\.json|(adapter_|pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|model-\w+\.gguf"
)
# Of the other files, those that a local base's folder has for the model's users. The rest may be anything at all.
_FOR_ITS_USERS = re.compile(
    r"readme\.md|(licen[cs]e|notice|use_policy).*|(generation|.*processor)_config\.json|.*\.(model|tiktoken|jinja)"
    r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens|chat_template|tekken|vocab)\.json|(merges|vocab)\.txt"
    r"|(modeling|configuration|tokenization|(\w+_)?processing)_\w+\.py",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Destination:
    name: str
    is_public: bool

    @classmethod
    def checked(cls, name: str, is_public: bool) -> "Destination":
        """Check the name, the token and who could see the repository, before anything is exported."""
        if hub.get_token() is None:
            raise BadInput("--push needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
        with _talking(BadInput, f"cannot push to {name}"):
            api = hub.HfApi()
            user = api.whoami()["name"]
            name = name if "/" in name else f"{user}/{name}"
            hub.utils.validate_repo_id(name)
            is_private = api.repo_info(name).private if api.repo_exists(name) else not is_public
        if not (is_private or is_public):
            raise BadInput(f"{name} is public. To publish there, add --public; or name a private repository.")
        if is_private and is_public:
            raise BadInput(f"{name} is private, and --public changes no repository. Leave that out, or name a new one.")
        return cls(name, is_public)

    def push(self, folder: Path, message: str, has_local_base: bool) -> str:
        """Upload a folder in place of any model that is there, and return the repository's address."""
        files = {str(file.relative_to(folder)): file for file in sorted(folder.rglob("*")) if file.is_file()}
        others = [name for name in files if not (_OF_A_MODEL.fullmatch(name) or _FOR_ITS_USERS.fullmatch(name))]
        if has_local_base and others:
            log.warning("these files of the local base model are not pushed: %s.", ", ".join(others))
            files = {name: file for name, file in files.items() if name not in others}
        with _talking(RunFailed, f"the push to {self.name} did not go through"):
            api = hub.HfApi()
            url = api.create_repo(self.name, private=not self.is_public, exist_ok=True)
            stale = [
                name for name in api.list_repo_files(self.name) if name not in files and _OF_A_MODEL.fullmatch(name)
            ]
            changes = [hub.CommitOperationAdd(name, _content(name, file)) for name, file in files.items()]
            api.create_commit(self.name, [*changes, *map(hub.CommitOperationDelete, stale)], commit_message=message)
        log.info("Pushed to %s, which is %s.", url, "public" if self.is_public else "private")
        return str(url)


def _content(name: str, file: Path) -> Path | bytes:
    """Give a file as it is, but for an adapter's path to a local base model."""
    config = json.loads(file.read_bytes()) if name == _ADAPTER_CONFIG else {}
    if not (base := Path(config.get("base_model_name_or_path") or "")).is_absolute():
        return file
    log.warning("the adapter's base is the local model %s, which others need too. Or push with --merge.", base.name)
    return json.dumps(config | {"base_model_name_or_path": base.name}, indent=2).encode()


@contextmanager
def _talking(kind: type[ShardfitError], problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The kinds depend on the library's HTTP client.
        is_denied = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
        advice = " Check that your token may write there, with `hf auth whoami`." if is_denied else ""
        reason = getattr(error, "server_message", None) or " ".join(str(error).split())[:300]
        raise kind(f"{problem}: {reason.rstrip('.')}.{advice}") from None
