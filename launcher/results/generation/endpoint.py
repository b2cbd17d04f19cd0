"""Sending JSON to an OpenAI-compatible server: its address, its API key, timeouts and retries."""

import ipaddress
import json
import logging
import os
import queue
import random
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx2

from launcher.errors import BadInput, RunFailed, first_line

log = logging.getLogger(__name__)

T = TypeVar("T")

KEY_VARIABLE = "SHARDFIT_API_KEY"
_OPENAI = "https://api.openai.com"
_LONGEST_WAIT_SECONDS = 60


@dataclass(frozen=True)
class Patience:
    """How long to wait for a server, and how often to try again."""

    attempts: int = 6
    # The wait before the second attempt. Each later wait is twice as long.
    first_wait_seconds: float = 0.5
    connect_seconds: float = 10
    # A server says nothing until a reply is whole. This covers the time in its queue, and each token adds to it.
    silent_seconds: float = 600
    seconds_per_token: float = 0.5


class Rejected(Exception):
    """The server refused a request, and would refuse it again."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(f"{status}: {reason}")
        self.status = status


class Endpoint:
    """The connections to one server, which several threads may share.

    `option` is the flag or the recipe key in which the user gave `url`. Errors name it.
    """

    def __init__(self, url: str, patience: Patience, option: str = "--server") -> None:
        self.url = api_root(url, option)
        self._option = option
        self._patience = patience
        self._key = key_for(self.url)
        self._closed = threading.Event()
        self._has_warned = False
        self._client = httpx2.Client(
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            # A redirect would take the prompts and the key to an address that the user did not give.
            follow_redirects=False,
            # A proxy that the environment names could not reach this machine's own ports.
            trust_env=not (is_this_machine(self.url.host) and self.url.scheme == "http"),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
        )

    def close(self) -> None:
        """Close the connections, and end the retries of any request that is under way."""
        self._closed.set()
        self._client.close()

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body`, or GET if there is none, and return the JSON of the answer.

        A lost connection, a timeout, 408, 429 and 5xx are retried, and raise RunFailed in the end. Another 4xx raises
        `Rejected` at once.
        """
        response = self._send(path, body, final_statuses=())
        try:
            return response.json()
        except (ValueError, RecursionError):
            raise BadInput(
                f"{response.url} answered {self._reason_in(response)!r:.80}, which is not JSON. {self._option} should "
                "be the address of an OpenAI-compatible API, such as http://localhost:8000/v1."
            ) from None

    def command(self, path: str, body: dict[str, Any]) -> None:
        """POST `body`, and ignore the text of the answer.

        Failures are handled as in `ask`, except that 500 raises `Rejected`: vLLM refuses an adapter with that status.
        """
        self._send(path, body, final_statuses=(500,))

    def _send(self, path: str, body: dict[str, Any] | None, final_statuses: tuple[int, ...]) -> httpx2.Response:
        patience = self._patience
        silent_seconds = patience.silent_seconds + patience.seconds_per_token * (body or {}).get("max_tokens", 0)
        timeout = httpx2.Timeout(silent_seconds, connect=patience.connect_seconds)
        content = json.dumps(body, default=str) if body else None
        for attempt in range(1, patience.attempts + 1):
            # The random part keeps the requests that failed together from coming back together.
            wait = patience.first_wait_seconds * 2 ** (attempt - 1) * random.uniform(0.75, 1.25)
            try:
                response = self._client.request(
                    "POST" if body else "GET", f"{self.url}/{path}", content=content, timeout=timeout
                )
            except httpx2.ReadTimeout:
                problem = f"it said nothing for {silent_seconds:g} seconds"
            except httpx2.RequestError as error:
                problem = self._without_key(first_line(error))
            else:
                status = response.status_code
                if status in final_statuses or (status not in (408, 429) and status < 500):
                    self._check_status(response)
                    return response
                problem = f"it answered {status}: {self._reason_in(response)}"
                with suppress(KeyError, ValueError):
                    wait = max(wait, float(response.headers["Retry-After"]))
            if attempt == patience.attempts or self._closed.is_set():
                break
            if not self._has_warned:
                self._has_warned = True
                log.warning("a request to %s failed, and is tried again: %s.", self.url, problem)
            if self._closed.wait(min(wait, _LONGEST_WAIT_SECONDS)):
                break
        raise RunFailed(
            f"the server at {self.url} failed {patience.attempts} times in a row: {problem}. Check the server, "
            "and run the same command again."
        )

    def _check_status(self, response: httpx2.Response) -> None:
        status = response.status_code
        if 300 <= status < 400:
            target = self._without_key(response.headers.get("Location", "nowhere")).partition("?")[0]
            raise BadInput(f"{response.url} redirects to {target:.200}. If you trust that, give it as {self._option}.")
        if status in (401, 403):
            refused = "refused the API key" if self._key else "wants an API key"
            raise BadInput(
                f"the server at {self.url} {refused} ({status}: {self._reason_in(response)}). Put its key in the "
                f"environment variable {KEY_VARIABLE}."
            )
        if status >= 400:
            raise Rejected(status, self._reason_in(response))

    def _reason_in(self, response: httpx2.Response) -> str:
        """Return the server's own words, which it may give as {"error": {"message": ...}} or as {"detail": ...}."""
        reason: Any = response.text
        with suppress(ValueError, RecursionError):
            reason = response.json()
        for key in ("error", "message", "detail"):
            if isinstance(reason, dict) and reason.get(key):
                reason = reason[key]
        return " ".join(self._without_key(str(reason)).split())[:500].rstrip(".") or response.reason_phrase

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "[the API key]") if self._key else text


def in_threads(
    work: Callable[[int], T], count: int, threads: int, while_waiting: Callable[[], None] = lambda: None
) -> Iterator[tuple[int, T]]:
    """Yield `(index, work(index))` for each index below `count`, as each is ready. The first error ends it all.

    `while_waiting` is called a few times a second while nothing is ready.

    The threads are daemons, so Ctrl-C ends the program at once. Python would wait for a `ThreadPoolExecutor`'s threads,
    and so for the server.
    """
    finished: queue.SimpleQueue[tuple[int, T | Exception]] = queue.SimpleQueue()

    def run(index: int) -> None:
        try:
            finished.put((index, work(index)))
        except Exception as error:
            finished.put((index, error))

    def next_finished() -> tuple[int, T | Exception]:
        while True:
            while_waiting()
            with suppress(queue.Empty):
                return finished.get(timeout=0.2)

    started = 0
    for yielded in range(count):
        while started < min(count, yielded + threads):
            threading.Thread(target=run, args=(started,), daemon=True).start()
            started += 1
        index, outcome = next_finished()
        if isinstance(outcome, Exception):
            raise outcome
        yield index, outcome


def api_root(written: str, option: str = "--server") -> httpx2.URL:
    """Return the address under which a server has `models` and `chat/completions`. It usually ends in /v1."""
    # These two errors do not repeat the address, because it may hold a secret.
    try:
        url = httpx2.URL(written.strip() if "://" in written else f"http://{written.strip()}")
    except (httpx2.InvalidURL, ValueError):
        url = httpx2.URL()
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise BadInput(f"{option} should be an HTTP or HTTPS address, such as http://localhost:8000/v1.")
    if url.userinfo or url.query:
        raise BadInput(
            f"{option} takes no password and no query. Put a key in the environment variable {KEY_VARIABLE}."
        )
    path = re.sub(r"/(chat/completions|completions|models)$", "", url.path.rstrip("/"))
    return url.copy_with(path=path if re.search(r"/v\d", path) else f"{path}/v1", fragment=None)


def key_for(url: httpx2.URL) -> str | None:
    """Return the API key for a server. OPENAI_API_KEY is set in many shells, so it goes only where it was meant to."""
    variable = KEY_VARIABLE
    if not os.environ.get(variable):
        variable = "OPENAI_API_KEY"
        try:
            meant_for = api_root(os.environ.get("OPENAI_BASE_URL") or _OPENAI)
        except BadInput:
            return None
        if (meant_for.scheme, meant_for.netloc) != (url.scheme, url.netloc):
            return None
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise BadInput(f"{variable} holds a character that no API key has, such as a line break.")
    return key or None


def is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
