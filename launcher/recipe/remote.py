"""Fetching recipes from git and the web. Downloads are cached, for compute nodes that have no network."""

import hashlib
import http.client
import logging
import os
import re
import shutil
import subprocess
import tempfile
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from launcher.errors import BadInput
from launcher.recipe.files import MAX_YAML_BYTES
from launcher.utils.disk import drafted_file, drafted_folder
from launcher.utils.places import cache_folder

log = logging.getLogger(__name__)

_WEB_SECONDS = 20
_GIT_SECONDS = 120
_FORMS = "Use https://host/file.yaml, or git+https://host/repo.git@REVISION#file.yaml (also git+ssh and git+file)."
# The git command, with options that keep an untrusted repository from running hooks, creating symbolic links or
# fetching submodules.
_GIT = ["git", "-c", "core.hooksPath=/dev/null", "-c", "core.symlinks=false", "-c", "submodule.recurse=false"]


def is_url(reference: str) -> bool:
    return bool(re.match(r"[a-z][a-z+]*://", reference, re.IGNORECASE))


def shown_url(url: str) -> str:
    """Return a URL that is safe to print: without its credentials and its query, which may hold tokens."""
    return re.sub(r"(?<=https://)[^/@]*@", "", url).partition("?")[0]


def _cache_of(url: str) -> Path:
    """Create and return the cache folder for a URL."""
    folder = cache_folder() / "recipes" / hashlib.sha256(url.encode()).hexdigest()[:24]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror}. Set SHARDFIT_CACHE to another folder.") from None
    return folder


def _write_to_cache(file: Path, content: bytes) -> None:
    """Write a cache file atomically, since several ranks may fetch the same URL at once."""
    with drafted_file(file) as draft:
        draft.touch(mode=0o600)  # Make the file readable only by its owner, because the recipe may be private.
        draft.write_bytes(content)


class _OnlyHttps(urllib.request.HTTPRedirectHandler):
    """Refuses a redirect to any address that is not HTTPS."""

    def redirect_request(self, request: Any, file: Any, code: int, message: str, headers: Any, url: str) -> Any:
        if not url.startswith("https://"):
            raise BadInput(f"{shown_url(request.full_url)} redirects to {shown_url(url)}, which is not HTTPS.")
        return super().redirect_request(request, file, code, message, headers, url)


def download(url: str, may_be_absent: bool) -> Path | None:
    """Download a YAML file into the cache and return its path. If the host is unreachable, use the cached copy.

    With `may_be_absent`, return None if the server does not have the file. The absence is cached too, so that the
    result is the same offline.
    """
    if not url.startswith("https://"):
        raise BadInput(f"{shown_url(url)} cannot be trusted to be what its author wrote. {_FORMS}")
    file = _cache_of(url) / "recipe.yaml"
    try:
        with urllib.request.build_opener(_OnlyHttps).open(url, timeout=_WEB_SECONDS) as response:
            content = response.read(MAX_YAML_BYTES + 1)
    except urllib.error.HTTPError as error:
        if may_be_absent and error.code in (403, 404):
            file.with_name("absent").touch()
            return None
        raise BadInput(
            f"{shown_url(url)} answered {error.code} {error.reason}. For a private recipe, use git+ssh."
        ) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        if file.exists():
            log.warning("%s cannot be reached, so the copy fetched earlier is used.", shown_url(url))
            return file
        if may_be_absent and file.with_name("absent").exists():
            return None
        reason = error.reason if isinstance(error, urllib.error.URLError) else type(error).__name__
        raise BadInput(f"cannot fetch {shown_url(url)}: {reason}.") from None
    if len(content) > MAX_YAML_BYTES:
        raise BadInput(
            f"{shown_url(url)} is larger than the limit of {MAX_YAML_BYTES // 1024} KiB for a settings file."
        )
    if content.lstrip()[:5].lower() in (b"<!doc", b"<html"):
        raise BadInput(f"{shown_url(url)} is a web page. Use the address of the raw file.")
    _write_to_cache(file, content)
    return file


def checkout(written: str) -> Path:
    """Check out `git+URL@REVISION` into the cache and return its folder. With no revision, use the default branch."""
    parts = urlsplit(written.removeprefix("git+"))
    path, _, revision = parts.path.partition("@")
    url = f"{parts.scheme}://{parts.netloc}{path}"
    revision = revision or "HEAD"
    if parts.scheme not in ("https", "ssh", "file") or not re.fullmatch(r"\w[\w./+-]*", revision):
        raise BadInput(f"{shown_url(written)} is not a git address and revision. {_FORMS}")
    cache = _cache_of(url).resolve()
    if re.fullmatch(r"[0-9a-f]{40}", revision) and _is_complete(cache / revision):
        return cache / revision
    # This file holds the commit that the revision pointed to when it was last fetched.
    last_commit = cache / f"{hashlib.sha256(revision.encode()).hexdigest()[:16]}.commit"
    try:
        commit = _fetch(url, revision, cache)
    except subprocess.SubprocessError as error:
        if last_commit.exists() and _is_complete(cache / last_commit.read_text()):
            log.warning("%s cannot be fetched, so the commit fetched earlier is used.", shown_url(written))
            return cache / last_commit.read_text()
        reason = next(iter(str(getattr(error, "stderr", None) or "it took too long").strip().splitlines()))
        raise BadInput(f"cannot fetch {shown_url(written)}: {reason.replace(url, shown_url(url))}") from None
    except FileNotFoundError:
        raise BadInput(f"{shown_url(written)} needs git, which is not on PATH.") from None
    _write_to_cache(last_commit, commit.encode())
    return cache / commit


def _is_complete(files: Path) -> bool:
    """Return whether a cached git checkout still has all its files.

    The folder's existence is not enough, because clusters purge old files from scratch space but leave the folders.
    """
    count = files.with_suffix(".count")
    return files.is_dir() and count.exists() and _file_count(files) >= int(count.read_bytes())


def _file_count(folder: Path) -> int:
    return sum(len(names) for _, _, names in os.walk(folder))


def _fetch(url: str, revision: str, cache: Path) -> str:
    """Fetch a revision, check its files out into `cache/<commit>`, and return the commit."""
    # Remove two variables that git sets when it runs a hook. If shardfit is called from a hook, they would make the
    # commands below act on the user's own repository.
    inherited = {name: value for name, value in os.environ.items() if name not in ("GIT_WORK_TREE", "GIT_INDEX_FILE")}
    with tempfile.TemporaryDirectory(dir=cache, prefix=".") as scratch:
        environment = inherited | {"GIT_DIR": f"{scratch}/git", "GIT_TERMINAL_PROMPT": "0", "GIT_LFS_SKIP_SMUDGE": "1"}

        def git(*words: str) -> str:
            options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "timeout": _GIT_SECONDS, "env": environment}
            return subprocess.run([*_GIT, *words], capture_output=True, text=True, check=True, **options).stdout.strip()

        git("init", "--quiet", "--bare", "--template=")
        try:
            git("fetch", "--quiet", "--depth=1", "--", url, revision)
            revision = "FETCH_HEAD"
        except subprocess.CalledProcessError:
            if not re.fullmatch(r"[0-9a-f]{4,40}", revision):
                raise
            # A server cannot resolve an abbreviated commit, so fetch every branch and tag and resolve it here.
            git("fetch", "--quiet", "--tags", "--", url, "+refs/heads/*:refs/heads/*")
        commit = git("rev-parse", "--verify", f"{revision}^{{commit}}")
        if not _is_complete(cache / commit):
            shutil.rmtree(cache / commit, ignore_errors=True)
            try:
                with drafted_folder(cache / commit, make_way=lambda: None, is_shared=True) as files:
                    git(f"--work-tree={files}", "checkout", "--quiet", commit, "--", ".")
                    _write_to_cache(cache / f"{commit}.count", b"%d" % _file_count(files))
            except OSError:
                # If the checkout is complete, another rank finished the same commit first, and the error is harmless.
                if not _is_complete(cache / commit):
                    raise
    return commit
