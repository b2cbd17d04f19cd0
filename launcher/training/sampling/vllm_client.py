"""The part of vLLM's HTTP protocol that sampling for training uses, as it is in vLLM 0.36. This needs no torch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.errors import RunFailed, ShardfitError
from launcher.results.generation.endpoint import Endpoint, Patience, Rejected, in_threads
from launcher.results.generation.server import NEUTRAL_SAMPLING

_OPTION = "objective.server"
# Each open request takes a file descriptor, and a process often has only 1,024.
_OPEN_REQUESTS = 256
# vLLM takes any of these that a request leaves out from the model's generation_config.json or from its own flags. With
# `ignore_eos`, a reply ends only at the `stop_token_ids` of the request.
_PLAIN_SAMPLING = NEUTRAL_SAMPLING | {"watermarking": False, "ignore_eos": True}
# Unloading tidies up, and must not hold back the error of a server that has died.
_BRIEFLY = Patience(attempts=1, silent_seconds=10)


@dataclass(frozen=True)
class Group:
    """A request for `size` replies to one prompt."""

    prompt_ids: list[int]
    size: int
    max_tokens: int
    seed: int


@dataclass(frozen=True)
class Sample:
    """A reply's token ids, with any stop token, and the log-probability of each."""

    tokens: list[int]
    log_probs: list[float]


@dataclass(frozen=True)
class BaseModel:
    """The model that a server was started with."""

    # What `vllm serve` was given, such as a name on the Hub.
    source: str
    # The most tokens in a prompt and its reply, if the server says.
    context: int | None


class VllmClient:
    """Talks to a vLLM server. Every method raises a `ShardfitError` that says what to change if the server fails.

    `start_command` is the command that starts a suitable server, which errors quote. `beat` is called a few times a
    second while an answer is awaited. That wait ends by `patience`.
    """

    def __init__(self, url: str, start_command: str, beat: Callable[[], None], patience: Patience) -> None:
        self._endpoint = Endpoint(url, patience, _OPTION)
        self.url = str(self._endpoint.url)
        self._start_command = start_command
        self._beat = beat

    def close(self) -> None:
        self._endpoint.close()

    def error(self, problem: str) -> RunFailed:
        """Return the error for a server that has to be started in another way."""
        return RunFailed(
            f"the server at {self.url} {problem}. Start it like this, and run the same command again:\n"
            f"  {self._start_command}"
        )

    def base_model(self) -> BaseModel:
        bases = [model for model in self._models() if not model.get("parent")]
        if not bases:
            raise self.error("lists no model")
        context = bases[0].get("max_model_len")
        return BaseModel(str(bases[0].get("root") or bases[0]["id"]), context if isinstance(context, int) else None)

    def unload_all_in(self, folder: Path) -> None:
        """Unload the adapters that were loaded from subfolders of `folder`, such as one that a killed job left."""
        for model in self._models():
            if model.get("parent") and Path(str(model.get("root"))).parent == folder:
                self._unload(model["id"])

    @contextmanager
    def loaded(self, folder: Path, has_fused_experts: bool) -> Iterator[str]:
        """Load the adapter in `folder` under that folder's name, yield the name, and unload the adapter."""
        request = {"lora_name": folder.name, "lora_path": str(folder), "is_3d_lora_weight": has_fused_experts}
        try:
            self._wait_for(lambda: self._endpoint.command("load_lora_adapter", request))
        except Rejected as error:
            # No name is used twice. So if the server has this one, an attempt succeeded whose answer was lost.
            if "already been loaded" not in str(error):
                raise self._not_loaded(folder, error) from None
        try:
            yield folder.name
        finally:
            self._unload(folder.name)

    def sample(
        self, model: str, groups: Sequence[Group], temperature: float, top_p: float, stops: list[int]
    ) -> Iterator[tuple[int, list[Sample]]]:
        """Yield each group's index and its samples, as they arrive."""

        def sample_group(index: int) -> list[Sample]:
            group = groups[index]
            request = {
                "model": model,
                "prompt": group.prompt_ids,
                "n": group.size,
                "max_tokens": group.max_tokens,
                "seed": group.seed,
                "temperature": temperature,
                "top_p": top_p,
                "stop_token_ids": stops,
            }
            return [self._sample_in(choice, group, stops) for choice in self._complete(request)]

        return in_threads(sample_group, len(groups), _OPEN_REQUESTS, self._beat)

    def score(self, model: str, ids: list[int]) -> list[float]:
        """Return the log-probability of each of `ids` after the first, given the tokens before it."""
        request = {"model": model, "prompt": ids, "prompt_logprobs": 0}
        (choice,) = self._wait_for(lambda: self._complete(request))
        try:
            by_position = zip(ids[1:], choice["prompt_logprobs"][1:], strict=True)
            return [float(entries[str(token)]["logprob"]) for token, entries in by_position]
        except (LookupError, TypeError, ValueError):
            raise self.error("did not give a prompt's log-probabilities, as vLLM does") from None

    def reports_processed_log_probs(self, model: str, ids: list[int]) -> bool:
        """Return whether the log-probabilities are those that were sampled from, after the temperature.

        vLLM does not tell its --logprobs-mode. So allow just one token, whose processed log-probability is then 0.
        """
        request = {"model": model, "prompt": ids[:-1], "allowed_token_ids": ids[-1:]}
        (choice,) = self._wait_for(lambda: self._complete(request))
        (log_prob,) = self._sample_in(choice, Group(ids[:-1], size=1, max_tokens=1, seed=0), stops=[]).log_probs
        return abs(log_prob) < 1e-6

    def _complete(self, request: dict[str, Any]) -> list[dict[str, Any]]:
        """Send a request to /v1/completions, and return its choices. By default it asks for one token."""
        usual = {"n": 1, "max_tokens": 1, "temperature": 1, "top_p": 1, "logprobs": 0, "return_token_ids": True}
        request = usual | _PLAIN_SAMPLING | request
        try:
            answer = self._endpoint.ask("completions", request)
        except Rejected as error:
            if error.status == 404:
                raise self.error(
                    f"has lost the adapter that it just loaded ({error}). It may have restarted, or it may be several "
                    "servers behind one address, of which only one got the adapter"
                ) from None
            raise self.error(f"refused a prompt ({error})") from None
        choices = answer.get("choices") if isinstance(answer, dict) else None
        if not isinstance(choices, list) or [isinstance(choice, dict) for choice in choices] != [True] * request["n"]:
            raise self.error(f"did not give the {request['n']} replies that were asked for")
        return choices

    def _sample_in(self, choice: dict[str, Any], group: Group, stops: list[int]) -> Sample:
        """Read one choice, and check that it is a whole reply to exactly the prompt that was sent."""
        try:
            tokens = list(choice["token_ids"])
            log_probs = [float(value) for value in choice["logprobs"]["token_logprobs"]]
            is_well_formed = len(tokens) == len(log_probs) and all(type(token) is int for token in tokens)
        except (LookupError, TypeError, ValueError):
            is_well_formed = False
        if not is_well_formed:
            raise self.error("did not give a reply's token ids and log-probabilities, as vLLM does")
        if choice.get("prompt_token_ids") != group.prompt_ids:
            raise self.error("changed the tokens of a prompt")
        if not all(map(math.isfinite, log_probs)):
            raise self.error("gave log-probabilities that are not finite")
        first_stop = next((count for count, token in enumerate(tokens, 1) if token in stops), math.inf)
        if len(tokens) != min(first_stop, group.max_tokens):
            raise self.error(
                f"ended a reply after {len(tokens):,} of {group.max_tokens:,} tokens, and not at the first stop token "
                f"(its finish_reason is {choice.get('finish_reason')!r:.40})"
            )
        return Sample(tokens, log_probs)

    def _models(self) -> list[dict[str, Any]]:
        try:
            answer = self._wait_for(lambda: self._endpoint.ask("models"))
        except Rejected as error:
            raise self.error(f"has no list of models ({error}), so it is not vLLM") from None
        except RunFailed as error:
            raise RunFailed(f"{error} To start it:\n  {self._start_command}") from None
        listed = answer.get("data") if isinstance(answer, dict) else None
        if not isinstance(listed, list):
            return []
        return [model for model in listed if isinstance(model, dict) and "id" in model]

    def _not_loaded(self, folder: Path, error: Rejected) -> RunFailed:
        if "No adapter found" in str(error):
            return RunFailed(
                f"the server at {self.url} cannot see {folder}. It needs the run folder under that same path: put "
                "output.dir on a file system that both machines have, or mount it in the server's container."
            )
        if error.status in (404, 405):  # Without the environment variable, vLLM has no such route.
            return self.error("cannot load adapters while it runs, for which it needs VLLM_ALLOW_RUNTIME_LORA_UPDATING")
        return self.error(f"did not load the adapter ({error})")

    def _unload(self, name: str) -> None:
        """Unload an adapter if possible. One that stays does no harm, and the next job in this folder unloads it."""
        with suppress(Rejected, ShardfitError), closing(Endpoint(self.url, _BRIEFLY, _OPTION)) as endpoint:
            self._wait_for(lambda: endpoint.command("unload_lora_adapter", {"lora_name": name}))

    def _wait_for(self, request: Callable[[], Any]) -> Any:
        ((_, answer),) = in_threads(lambda _: request(), count=1, threads=1, while_waiting=self._beat)
        return answer
