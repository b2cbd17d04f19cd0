"""Getting replies from an OpenAI-compatible server, such as vLLM or llama-server. This needs no torch."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

from launcher.data.chat.system_prompt import with_system_prompt
from launcher.data.examples import Conversation
from launcher.errors import BadInput, RunFailed
from launcher.results.generation.decoding import Decoding, Reply
from launcher.results.generation.endpoint import Endpoint, Patience, Rejected, api_root, in_threads
from launcher.results.generation.prompt_images import images_of, with_images_named
from launcher.results.generation.prompts import Prompt, is_one_question
from launcher.results.generation.server_messages import reply_in, request_messages

log = logging.getLogger(__name__)

# A server fills in its own value for each of these that a request leaves out: llama-server has top-k 40 and min-p 0.05,
# and vLLM takes them from the model's generation_config.json. These values turn each one off.
NEUTRAL_SAMPLING = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
}
_NEUTRAL_IN_LLAMA_CPP = {
    "top_k": 0,
    "repeat_penalty": 1,
    "typical_p": 1,
    "top_n_sigma": -1,
    "dry_multiplier": 0,
    "xtc_probability": 0,
    "dynatemp_range": 0,
    "mirostat": 0,
}
_SAYS_UNKNOWN = re.compile(r"unknown|unrecogni[sz]ed|unsupported|not (permitted|supported)", re.IGNORECASE)
_MOST_MODELS_LISTED = 20


class Server:
    """A model on a server. The server applies its own copy of the chat template."""

    def __init__(self, url: str, model_name: str, *, requests: int = 32, patience: Patience | None = None) -> None:
        """`requests` is how many prompts are sent at once. Nothing is sent until `model` or `replies` is used."""
        self.url = str(api_root(url))
        self._asked_for = model_name
        self._requests = requests
        self.patience = patience or Patience()
        # The keys of `NEUTRAL_SAMPLING` that this server has refused to take.
        self._unknown_settings: set[str] = set()

    @property
    def model(self) -> str:
        """The server's name for the model that answers. Raises BadInput if it has no such model."""
        return str(self._listing["id"])

    def replies(
        self,
        prompts: Sequence[Prompt],
        decoding: Decoding,
        *,
        system: str | None = None,
        is_raw: bool = False,
        samples: Sequence[int] | None = None,
    ) -> Iterator[tuple[int, Reply]]:
        """Yield each prompt's index and its reply, as the replies arrive.

        With `is_raw`, a text is continued with no chat template. `samples` says which of each prompt's samples to draw,
        as `EncodedPrompt.sample` does.
        """
        for prompt in prompts:
            if not (prompt.strip() if isinstance(prompt, str) else prompt.messages):
                raise BadInput("a prompt is empty.")
            if is_raw and isinstance(prompt, Conversation) and prompt.images and is_one_question(prompt):
                raise BadInput("a server takes images only in a chat, so leave --raw out.")
        settings = {
            "model": self.model,
            "max_tokens": decoding.max_new_tokens,
            "temperature": decoding.temperature,
            "top_p": decoding.top_p,
        }
        with closing(Endpoint(self.url, self.patience)) as endpoint:

            def reply_to(index: int) -> Reply:
                prompt = prompts[index]
                seed = _seed_of(prompt, decoding.seed, samples[index] if samples else 0)
                path, body = _request(prompt, system, is_raw)
                try:
                    return reply_in(self._ask(endpoint, path, body | settings | {"seed": seed}))
                except Rejected as error:
                    raise BadInput(f"{self.url}/{path} refused {_described(prompt)} with {error}.") from None
                except RunFailed as error:
                    raise RunFailed(f"{_described(prompt)} got no reply, because {error}") from None
                except ValueError as error:
                    raise RunFailed(f"{self.url}/{path} answered {_described(prompt)}, but {error}.") from None

            yield from in_threads(reply_to, len(prompts), self._requests)

    def _ask(self, endpoint: Endpoint, path: str, body: dict[str, Any]) -> Any:
        """Send a request with the neutral sampling settings, except for those that the server says it does not have."""
        neutral = NEUTRAL_SAMPLING | (_NEUTRAL_IN_LLAMA_CPP if _is_llama_cpp(self._listing) else {})
        while True:
            sent = {name: value for name, value in neutral.items() if name not in self._unknown_settings}
            try:
                return endpoint.ask(path, body | sent)
            except Rejected as error:
                unknown = {name for name in sent if name in str(error)}
                if not unknown or not _SAYS_UNKNOWN.search(str(error)):
                    raise
                if news := unknown - self._unknown_settings:
                    self._unknown_settings |= unknown
                    log.warning("the server does not take %s, so its own default applies.", ", ".join(sorted(news)))

    @cached_property
    def _listing(self) -> dict[str, Any]:
        """The model's entry in the server's list of models."""
        with closing(Endpoint(self.url, self.patience)) as endpoint:
            try:
                answer = endpoint.ask("models")
            except Rejected:  # Some gateways have no list. A wrong name or address then fails at the first prompt.
                answer = None
        listed = answer.get("data") if isinstance(answer, dict) else None
        if not isinstance(listed, list):
            return {"id": self._asked_for}
        models = [model for model in listed if isinstance(model, dict) and "id" in model]
        for model in models:
            if self._asked_for in (model["id"], *(model.get("aliases") or ())):
                return model
        if len(models) == 1 and _is_llama_cpp(models[0]):
            log.info("The server has one model, %r, which answers under any name.", models[0]["id"])
            return models[0]
        names = ", ".join(f"{model['id']!s:.200}" for model in models[:_MOST_MODELS_LISTED]) or "none"
        if len(models) > _MOST_MODELS_LISTED:
            names += f" and {len(models) - _MOST_MODELS_LISTED:,} more"
        raise BadInput(f"the server at {self.url} has no model {self._asked_for}. Name one of those it has: {names}.")


def _is_llama_cpp(model: dict[str, Any]) -> bool:
    return model.get("owned_by") == "llamacpp"


def _request(prompt: Prompt, system: str | None, is_raw: bool) -> tuple[str, dict[str, Any]]:
    """Return the path to which a prompt is sent, and the part of the request that holds the prompt."""
    if isinstance(prompt, str):
        if is_raw:
            return "completions", {"prompt": prompt}
        prompt = Conversation([{"role": "user", "content": prompt}], None, [])
    messages = request_messages(with_system_prompt(prompt, system))
    return "chat/completions", {"messages": messages} | ({"tools": prompt.tools} if prompt.tools else {})


def _seed_of(prompt: Prompt, seed: int, sample: int) -> int:
    """Give each prompt its own seed. With one seed for all, every reply would be drawn from the same random numbers."""
    said = prompt if isinstance(prompt, str) else [prompt.messages, prompt.tools]
    identity = json.dumps([seed, sample, said, [image.digest for image in images_of(prompt)]], default=str)
    # Every server takes 31 bits. llama-server reads the largest 32-bit number as "random".
    return int.from_bytes(hashlib.sha256(identity.encode()).digest()[:4]) >> 1


def _described(prompt: Prompt) -> str:
    named = with_images_named(prompt)
    text = named if isinstance(named, str) else named.messages[-1]["content"]
    return f"the prompt {text[:60] + '...' * (len(text) > 60)!r}"
