"""A stand-in for `vllm serve` on the loopback address, which runs the model with plain transformers and PEFT.

It follows what vLLM 0.36's source does with the requests that shardfit sends, and shares no code with the package.
"""

import copy
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

# The fields of vLLM's CompletionRequest that the stand-in implements.
_FIELDS = {
    "model", "prompt", "n", "max_tokens", "seed", "temperature", "top_p", "top_k", "min_p", "presence_penalty",
    "frequency_penalty", "repetition_penalty", "watermarking", "stop_token_ids", "ignore_eos", "logprobs",
    "prompt_logprobs", "allowed_token_ids", "return_token_ids",
}  # fmt: skip


class Refused(Exception):
    def __init__(self, status, message):
        self.status = status
        self.body = {"error": {"message": message, "type": "Error", "param": None, "code": status}}


@dataclass
class StandIn:
    """The fields up to `api_key` are vLLM's flags. Those after it are ways for a server to go wrong."""

    model_folder: Path
    enable_lora: bool = True
    allow_runtime_lora_updating: bool = True
    max_lora_rank: int = 16
    logprobs_mode: str = "processed_logprobs"
    max_model_len: int = 512
    override_max_tokens: int = 10**9
    api_key: str | None = None
    # The adapter has no effect on the modules whose names hold one of these.
    ignored_modules: tuple = ()
    sees_files: bool = True
    # Is called with each reply's choice, which it may change.
    tamper: object = None

    url: str = ""
    adapters: dict = field(default_factory=dict)
    # Each request's path and body.
    requests: list = field(default_factory=list)

    def __post_init__(self):
        self._base = AutoModelForCausalLM.from_pretrained(self.model_folder, dtype=torch.float32).eval()
        self._lock = threading.Lock()

    def bodies(self, path):
        return [body for asked, body in self.requests if asked == f"/v1/{path}"]

    def answer(self, path, body):
        self.requests.append((path, body))
        routes = {"/v1/models": self._models, "/v1/completions": self._complete}
        if self.allow_runtime_lora_updating:
            routes |= {"/v1/load_lora_adapter": self._load, "/v1/unload_lora_adapter": self._unload}
        if path not in routes:
            return 404, {"detail": "Not Found"}
        try:
            with self._lock, torch.no_grad():
                return 200, routes[path](body)
        except Refused as refusal:
            return refusal.status, refusal.body

    def _models(self, _):
        base = {"id": "base", "root": str(self.model_folder), "parent": None, "max_model_len": self.max_model_len}
        loaded = [{"id": name, "root": path, "parent": "base"} for name, (path, _) in self.adapters.items()]
        return {"object": "list", "data": [base, *loaded]}

    def _load(self, body):
        name, path = body["lora_name"], body["lora_path"]
        if name in self.adapters:
            raise Refused(400, f"The lora adapter '{name}' has already been loaded.")
        if not self.enable_lora:
            raise Refused(500, "LoRA is not enabled. Use --enable-lora to enable LoRA.")
        if not (self.sees_files and Path(path).is_absolute() and Path(path, "adapter_config.json").is_file()):
            raise Refused(404, f"Loading lora {name} failed: No adapter found for {path}")
        rank = json.loads(Path(path, "adapter_config.json").read_text())["r"]
        if rank > self.max_lora_rank:
            raise Refused(500, f"LoRA rank {rank} is greater than max_lora_rank {self.max_lora_rank}.")
        model = PeftModel.from_pretrained(copy.deepcopy(self._base), path).eval()
        for parameter_name, parameter in model.named_parameters():
            if "lora_B" in parameter_name and any(part in parameter_name for part in self.ignored_modules):
                parameter.zero_()
        self.adapters[name] = path, model
        return f"Success: LoRA adapter '{name}' added successfully."

    def _unload(self, body):
        if not self.adapters.pop(body["lora_name"], None):
            raise Refused(404, f"The lora adapter '{body['lora_name']}' cannot be found.")
        return f"Success: LoRA adapter '{body['lora_name']}' removed successfully."

    def _complete(self, body):
        if unknown := body.keys() - _FIELDS:
            raise Refused(400, f"The stand-in does not know {unknown}.")
        if body["model"] not in self.adapters:
            raise Refused(404, f"The model `{body['model']}` does not exist.")
        if len(body["prompt"]) + body["max_tokens"] > self.max_model_len:
            raise Refused(400, f"This model's maximum context length is {self.max_model_len} tokens.")
        _, model = self.adapters[body["model"]]
        choices = [self._choice(model, body, index) for index in range(body.get("n", 1))]
        return {"object": "text_completion", "model": body["model"], "choices": choices}

    def _choice(self, model, body, index):
        prompt = body["prompt"]
        generator = torch.Generator().manual_seed(body.get("seed", 0) + index)
        stops = set(body.get("stop_token_ids", ()))
        if not body.get("ignore_eos"):
            stops.add(self._base.config.eos_token_id)
        tokens, log_probs, finish_reason = [], [], "length"
        while len(tokens) < min(body["max_tokens"], self.override_max_tokens) and finish_reason == "length":
            raw = model(torch.tensor([prompt + tokens]), use_cache=False).logits[0, -1]
            processed = _processed(raw, body)
            token = int(torch.multinomial(processed.softmax(-1), 1, generator=generator))
            reported = processed if self.logprobs_mode == "processed_logprobs" else raw
            tokens.append(token)
            log_probs.append(float(reported.log_softmax(-1)[token]))
            finish_reason = "stop" if token in stops else "length"

        choice = {"index": index, "text": "", "finish_reason": finish_reason, "logprobs": None, "token_ids": None}
        if body.get("logprobs") is not None:
            choice["logprobs"] = {"token_logprobs": log_probs}
        if body.get("return_token_ids"):
            choice |= {"token_ids": tokens, "prompt_token_ids": list(prompt)}
        if body.get("prompt_logprobs") is not None:
            every = model(torch.tensor([prompt]), use_cache=False).logits[0].log_softmax(-1)
            entries = [{str(token): {"logprob": float(every[at, token])}} for at, token in enumerate(prompt[1:])]
            choice["prompt_logprobs"] = [None, *entries]
        elif self.tamper and "seed" in body:
            self.tamper(choice)
        return choice


def _processed(logits, body):
    """A setting that the request leaves out is taken from a generation config like those of published models."""
    if allowed := body.get("allowed_token_ids"):
        logits = torch.full_like(logits, -torch.inf).index_copy(0, torch.tensor(allowed), logits[allowed])
    logits = logits / body.get("temperature", 0.6)
    top_k = body.get("top_k", 20)
    if top_k > 0:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[-1], -torch.inf)
    others = [body.get("top_p"), body.get("min_p"), body.get("repetition_penalty")]
    if others != [1, 0, 1]:
        raise Refused(400, f"The stand-in samples only from the plain distribution, and got {others}.")
    return logits


@contextmanager
def serving(model_folder, **options):
    stand_in = StandIn(model_folder, **options)

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if stand_in.api_key and self.headers.get("Authorization") != f"Bearer {stand_in.api_key}":
                status, answer = 401, {"error": "Unauthorized"}
            else:
                status, answer = stand_in.answer(self.path, json.loads(content) if content else None)
            encoded = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(encoded)))
            self.end_headers()
            self.wfile.write(encoded)

        do_GET = do_POST = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        stand_in.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield stand_in
        finally:
            server.shutdown()
