"""`--server`, against a small local server that fails on demand. test_llama_cpp.py has the real one."""

import base64
import io
import json
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from launcher.errors import BadInput, RunFailed
from launcher.results.generation.decoding import Decoding
from launcher.results.generation.endpoint import Patience, api_root
from launcher.results.generation.server import Server
from tests.support.command import wait_until
from tests.support.corpora import settings
from tests.support.image_data import noise
from tests.support.in_process import read_prompts
from tests.support.tiny import write_jsonl

QUICK = Patience(attempts=3, first_wait_seconds=0.001)
KEY = "sk-for-this-test"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.headers.append(self.headers)
        self.send(*self.server.models)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body))
        self.server.headers.append(self.headers)
        if answer := self.server.answer(body):  # Otherwise the connection drops.
            self.send(*answer)

    def send(self, status, content, headers=()):
        written = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(written), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(written)

    def log_message(self, *_):
        pass


def saying(content, finish_reason="stop", **others):
    return 200, {"choices": [{"message": {"content": content, **others}, "finish_reason": finish_reason}]}


@pytest.fixture
def mock(monkeypatch):
    for name in ("SHARDFIT_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.headers = [], []
        server.models = 200, {"data": [{"id": "tuned"}]}
        server.answer = lambda body: saying("Hi")
        server.ended = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.ended.set()
        server.shutdown()


def ask(mock, prompts=("Q",), decoding=None, name="tuned", patience=QUICK, **options):
    replies = dict(Server(mock.url, name, patience=patience).replies(prompts, decoding or Decoding(), **options))
    return [replies[index] for index in range(len(prompts))]


def in_turn(*answers):
    waiting = list(answers)
    return lambda body: waiting.pop(0)


@pytest.mark.parametrize(
    ("written", "root"),
    [
        ("localhost:8000", "http://localhost:8000/v1"),
        ("http://localhost:8000/v1/", "http://localhost:8000/v1"),
        ("https://localhost/team/v1/chat/completions", "https://localhost/team/v1"),
        ("https://localhost/v1beta/openai/", "https://localhost/v1beta/openai"),
        ("http://[::1]:80/team", "http://[::1]/team/v1"),
    ],
)
def test_an_address_may_be_written_in_several_ways(written, root):
    assert str(api_root(written)) == root


@pytest.mark.parametrize(
    "written", ["", "ftp://localhost", "localhost:port", "http://me:pw@localhost", "localhost?k=pw"]
)
def test_a_wrong_address_is_refused_and_not_repeated(written):
    with pytest.raises(BadInput, match="--server") as caught:
        api_root(written)
    assert "pw" not in str(caught.value)


def test_several_prompts_are_sent_at_once_and_keep_their_indices(mock):
    together = threading.Barrier(3, timeout=30)
    mock.answer = lambda body: (together.wait(), saying(body["messages"][0]["content"].upper()))[1]
    replies = Server(mock.url, "tuned", requests=3).replies(list("abcdef"), Decoding())
    first = next(replies)
    assert len(mock.requests) == 3
    assert {index: reply.text for index, reply in [first, *replies]} == dict(enumerate("ABCDEF"))


def test_a_request_states_its_sampling_and_a_seed_for_its_prompt(mock):
    def seeds(prompts, seed=0, **options):
        mock.answer = lambda body: saying(str(body["seed"]))
        return [reply.text for reply in ask(mock, prompts, Decoding(9, 0.7, 0.9, seed), **options)]

    one, other = seeds(["a", "b"])
    assert seeds(["b", "c", "a"])[::2] == [other, one]
    assert len({one, other, *seeds(["a"], seed=1), *seeds(["a"], samples=[1])}) == 4
    stated = {"model": "tuned", "max_tokens": 9, "temperature": 0.7, "top_p": 0.9, "top_k": -1, "min_p": 0}
    assert mock.requests[0][1].items() >= (stated | {"repetition_penalty": 1}).items()


def test_a_setting_that_the_server_lacks_is_dropped_aloud(mock, messages):
    mock.answer = lambda body: (400, {"error": "Unknown parameter: 'top_k'."}) if "top_k" in body else saying("Hi")
    assert ask(mock)[0].text == "Hi" and "min_p" in mock.requests[-1][1]
    assert "does not take top_k" in messages.text


def test_tools_and_images_are_sent_in_openais_format(mock, tmp_path):
    image = noise((8, 6))
    image.save(tmp_path / "a.bmp")
    image.save(tmp_path / "b.jpg")
    tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    turns = [
        {"role": "user", "content": "<image>or<image>"},
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": 1}}, {"name": "f"}]},
        {"role": "tool", "content": "1"},
        {"role": "tool", "content": "2"},
    ]
    write_jsonl(tmp_path / "rows.jsonl", [{"messages": turns, "tools": tools, "images": ["a.bmp", "b.jpg"]}])
    ask(mock, read_prompts(tmp_path / "rows.jsonl", settings()), system="Be brief.")
    ((path, body),) = mock.requests
    system, user, assistant, *results = body["messages"]
    assert (path, body["tools"], system) == ("/v1/chat/completions", tools, {"role": "system", "content": "Be brief."})
    first, text, second = user["content"]
    png = base64.b64decode(first["image_url"]["url"].removeprefix("data:image/png;base64,"))
    assert Image.open(io.BytesIO(png)).tobytes() == image.tobytes() and text == {"type": "text", "text": "or"}
    jpeg = base64.b64decode(second["image_url"]["url"].removeprefix("data:image/jpeg;base64,"))
    assert jpeg == (tmp_path / "b.jpg").read_bytes()
    assert [call["function"]["arguments"] for call in assistant["tool_calls"]] == ['{"a": 1}', "{}"]
    assert [call["id"] for call in assistant["tool_calls"]] == [result["tool_call_id"] for result in results]
    assert results[0]["tool_call_id"] != results[1]["tool_call_id"]


def test_reasoning_and_calls_stay_in_the_reply(mock):
    calls = [{"id": "1", "function": {"name": "f", "arguments": '{"a":1}'}}]
    mock.answer = in_turn(
        saying(None, "tool_calls", reasoning="Hm", tool_calls=calls), saying("", "length", reasoning="Hm")
    )
    (whole,), (cut,) = ask(mock), ask(mock)
    assert whole.text == '<think>\nHm\n</think>\n\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    assert whole.message["tool_calls"][0]["function"] == {"name": "f", "arguments": {"a": 1}}
    assert (whole.is_cut, cut.is_cut, cut.text) == (False, True, "<think>\nHm")


def test_passing_failures_are_retried_after_the_wait_that_is_asked_for(mock, messages):
    mock.answer = in_turn(None, (503, b"busy"), (429, {}, {"Retry-After": "0.2"}), saying("Hi"))
    started = time.monotonic()
    assert ask(mock, patience=Patience(attempts=4, first_wait_seconds=0.001))[0].text == "Hi"
    assert time.monotonic() - started >= 0.2
    assert "is tried again" in messages.text


@pytest.mark.parametrize(
    ("answer", "kind", "error", "requests"),
    [
        ((500, {"error": {"message": "out of memory"}}), RunFailed, "3 times in a row.*500: out of memory", 3),
        (None, RunFailed, "3 times in a row", 3),
        ((400, {"message": "too long"}), BadInput, "refused the prompt 'Q' with 400: too long", 1),
        ((401, {}), BadInput, "wants an API key.*SHARDFIT_API_KEY", 1),
        ((307, b"", {"Location": "/elsewhere"}), BadInput, "redirects to /elsewhere", 1),
        ((200, b"<html>"), BadInput, "is not JSON", 1),
        ((200, {"choices": []}), RunFailed, "holds no reply", 1),
    ],
)
def test_retries_are_bounded_and_only_for_what_may_pass(mock, answer, kind, error, requests):
    mock.answer = lambda body: answer
    with pytest.raises(kind, match=error):
        ask(mock)
    assert len(mock.requests) == requests


def test_a_silent_server_times_out(mock):
    server = Server(mock.url, "tuned")
    assert server.model == "tuned"
    server.patience = Patience(attempts=2, first_wait_seconds=0, silent_seconds=0.05, seconds_per_token=0)
    mock.answer = lambda body: mock.ended.wait() and None
    with pytest.raises(RunFailed, match=r"said nothing for 0\.05 seconds"):
        list(server.replies(["Q"], Decoding()))


def test_a_model_that_the_server_lacks_is_refused_with_those_it_has(mock):
    with pytest.raises(BadInput, match=r"has no model other\. Name one of those it has: tuned"):
        ask(mock, name="other")
    assert not mock.requests
    mock.models = 404, {}
    ask(mock, name="other")
    assert mock.requests[0][1]["model"] == "other"


def test_a_key_goes_only_where_it_was_meant_to_and_is_never_shown(mock, monkeypatch, messages):
    def key_sent():
        ask(mock)
        return mock.headers[-1]["Authorization"]

    monkeypatch.setenv("OPENAI_API_KEY", "sk-other")
    assert key_sent() is None
    monkeypatch.setenv("OPENAI_BASE_URL", f"{mock.url}/v1")
    assert key_sent() == "Bearer sk-other"
    monkeypatch.setenv("SHARDFIT_API_KEY", f"{KEY}\n")
    assert key_sent() == f"Bearer {KEY}"
    mock.answer = in_turn((500, {"error": f"Lost {KEY}"}), (401, {"error": f"Wrong key {KEY}"}))
    with pytest.raises(BadInput, match=r"refused the API key \(401: Wrong key") as caught:
        ask(mock)
    assert "Lost" in messages.text and KEY not in str(caught.value) + messages.text


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_the_server(mock):
    mock.answer = lambda body: mock.ended.wait() and None
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    code += "from launcher.results.generation.server import *\n"
    code += f"list(Server({mock.url!r}, 'tuned').replies(['a', 'b'], Decoding()))"
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.DEVNULL) as client:
        try:
            wait_until(lambda: len(mock.requests) == 2, seconds=60)
            client.send_signal(signal.SIGINT)
            assert client.wait(30) == -signal.SIGINT
        finally:
            client.kill()
