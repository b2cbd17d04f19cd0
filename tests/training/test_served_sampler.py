"""`ServedSampler` on one rank, against a stand-in for vLLM that runs the model with plain transformers and PEFT."""

import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from launcher import BadInput, RunFailed, load_recipe
from launcher.hardware.inventory import HardwareFlags, find_hardware
from launcher.hardware.meters import Activity
from launcher.preparation.job import prepare_job
from launcher.preparation.request import Request
from launcher.results.generation.decoding import Decoding, EncodedPrompt
from launcher.results.generation.endpoint import KEY_VARIABLE, Patience
from launcher.runs.lock import RunLock
from launcher.training.sampling.served import ServedSampler, check_gap
from tests.support import command, reference, results, tiny
from tests.support.cases import in_whole_matrix
from tests.support.vllm_stand_in import serving

pytestmark = pytest.mark.slow

PROMPTS = [EncodedPrompt([1, 7, 20, 9], sample=number) for number in range(3)]
PROMPTS.insert(1, EncodedPrompt([1, 30, 31]))
DECODING = Decoding(max_new_tokens=6, temperature=0.7)


@pytest.fixture(scope="module")
def trained(chat_model, tmp_path_factory):
    """A prepared job with an adapter on two kinds of module, and the same model in plain PEFT."""
    folder = tmp_path_factory.mktemp("served")
    linears = [
        name for name in reference.layer_linears(reference.load(chat_model)) if name[-6:] in ("q_proj", "p_proj")
    ]
    adapter = tiny.save_adapter(folder / "adapter", chat_model, linears=linears)
    data = tiny.write_jsonl(folder / "chats.jsonl", results.CHATS)
    overrides = [f"model.name={chat_model}", f"model.adapter={adapter}", f"data.path={data}", "method=lora"]
    recipe = load_recipe(None, [*overrides, f"output.dir={folder / 'run'}"])
    flags = HardwareFlags(1)
    with RunLock() as lock:
        job = prepare_job(Request(recipe, flags), find_hardware(flags, to_run=True), lock)
        yield job, reference.load(chat_model, adapter).eval()


@pytest.fixture
def sampler_for(trained, monkeypatch):
    job, model = trained
    monkeypatch.setattr(ServedSampler, "patience", Patience(attempts=2, first_wait_seconds=0.01))
    engine = SimpleNamespace(
        gather_parameter=lambda name: model.get_parameter(f"base_model.model.{name}").detach(),
        free_buffers=lambda: None,
    )

    def make(url, activity=None):
        objective = job.recipe.objective.model_copy(update={"server": url})
        served = replace(job, recipe=job.recipe.model_copy(update={"objective": objective}))
        return ServedSampler(engine, served, activity or Activity(torch.device("cpu")))

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield make
    dist.destroy_process_group()
    assert not job.folder.served.exists()


def gap_of(model, replies, temperature=DECODING.temperature):
    gaps = []
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt.ids + reply.tokens])).logits[0, len(prompt.ids) - 1 : -1]
        expected = (logits / temperature).log_softmax(-1)[range(len(reply.tokens)), reply.tokens]
        gaps += (expected - torch.tensor(reply.log_probs)).abs().tolist()
    return sum(gaps) / len(gaps)


def test_replies_come_from_the_adapter_and_nothing_is_left_behind(trained, sampler_for, chat_model):
    job, model = trained
    with serving(chat_model) as server:
        server.adapters["of-a-killed-job"] = str(job.folder.served / "of-a-killed-job"), None
        server.adapters["of-someone-else"] = "/elsewhere/adapter", None
        sampler = sampler_for(server.url)
        first, second, again = (sampler.replies(PROMPTS, DECODING, step) for step in (1, 2, 1))

    assert gap_of(model, first) < 1e-5
    assert gap_of(reference.load(chat_model), first) > 0.01
    assert again == first
    assert len({tuple(reply.tokens) for reply in first + second}) == 2 * len(PROMPTS)
    assert list(server.adapters) == ["of-someone-else"]
    loads = server.bodies("load_lora_adapter")
    assert len(loads) == 3 + 3  # The test adapters are loaded before the first step only.
    assert len({load["lora_name"] for load in loads}) == len({load["lora_path"] for load in loads}) == len(loads)
    assert sorted(body["n"] for body in server.bodies("completions")[-2:]) == [1, 3]


@pytest.mark.whole_matrix
def test_a_reply_ends_with_its_stop_token_or_is_cut(sampler_for, chat_model):
    def stop_the_second(choice):
        if choice["index"] == 1:
            choice["token_ids"] = [13, 2]
            choice["logprobs"]["token_logprobs"] = [-1.0, -2.0]

    with serving(chat_model, tamper=stop_the_second) as server:
        replies = sampler_for(server.url).replies(PROMPTS, DECODING, 1)
    assert (replies[2].text, replies[2].is_cut, replies[2].log_probs) == ("a", False, [-1, -2])
    assert (len(replies[0].tokens), replies[0].is_cut) == (6, True)
    assert server.bodies("completions")[-1]["stop_token_ids"] == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ignored_modules": ("q_proj",)}, r"ignores the adapter on model.layers.\*.self_attn.q_proj\. Start"),
        ({"logprobs_mode": "raw_logprobs"}, "leave out objective.temperature=0.7"),
        ({"allow_runtime_lora_updating": False}, "needs VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
        ({"enable_lora": False}, r"(?s)LoRA is not enabled.*vllm serve \S+ --enable-lora --max-lora-rank 16"),
        ({"max_lora_rank": 1}, "greater than max_lora_rank"),
        ({"sees_files": False}, r"cannot see /.*\.served/shardfit-"),
        ({"max_model_len": 8}, "have 10 tokens, and the server .* takes 8"),
        *in_whole_matrix(
            ({"ignored_modules": ("proj",)}, "loads this job's adapter but ignores it"),
            ({"override_max_tokens": 2}, "ended a reply after 2 of 6 tokens"),
            ({"tamper": lambda choice: choice.update(token_ids=None)}, "did not give a reply's token ids"),
            ({"tamper": lambda choice: choice["prompt_token_ids"].insert(0, 1)}, "changed the tokens of a prompt"),
            ({"tamper": lambda choice: choice["token_ids"].__setitem__(0, 10**6)}, "runs another model"),
        ),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_a_server_that_would_give_a_wrong_result_stops_the_run(sampler_for, chat_model, options, message):
    with serving(chat_model, **options) as server, pytest.raises(RunFailed, match=message):
        sampler_for(server.url).replies(PROMPTS, DECODING, 1)
    assert not server.adapters


@pytest.mark.whole_matrix
def test_raw_log_probs_serve_at_a_temperature_of_one(trained, sampler_for, chat_model):
    with serving(chat_model, logprobs_mode="raw_logprobs") as server:
        replies = sampler_for(server.url).replies(PROMPTS, replace(DECODING, temperature=1), 1)
    assert gap_of(trained[1], replies, temperature=1) < 1e-5


def test_the_gap_shows_another_base_and_lets_bf16_pass(trained, sampler_for, chat_model, tmp_path):
    def gap_when_serving(change):
        base = reference.load(chat_model)
        torch.manual_seed(0)
        for parameter in base.parameters():
            parameter.data = change(parameter.data)
        base.save_pretrained(tmp_path)
        with serving(tmp_path) as server:
            return gap_of(trained[1], sampler_for(server.url).replies(PROMPTS, DECODING, 1))

    check_gap(gap_when_serving(lambda weight: weight.bfloat16().float()), 1)
    for gap in (gap_when_serving(lambda weight: weight + 0.05 * torch.randn_like(weight)), float("nan")):
        with pytest.raises(RunFailed, match="at step 3, the server is not running this job's weights"):
            check_gap(gap, 3)


@pytest.mark.whole_matrix
def test_the_key_is_sent_and_a_slow_answer_is_no_stall(sampler_for, chat_model, monkeypatch):
    activity = Activity(torch.device("cpu"))
    with serving(chat_model, api_key="sesame") as server:
        sampler = sampler_for(server.url, activity)
        with pytest.raises(BadInput, match=KEY_VARIABLE):
            sampler.replies(PROMPTS, DECODING, 1)
        monkeypatch.setenv(KEY_VARIABLE, "sesame")
        sampler.replies(PROMPTS, DECODING, 1)

        beats = []

        def wait_for_beats(_):
            before = activity.beats
            command.wait_until(lambda: activity.beats >= before + 2, seconds=30)
            beats.append(activity.beats - before)

        server.tamper = wait_for_beats
        sampler.replies(PROMPTS[:1], DECODING, 2)
    assert beats[0] >= 2


def test_a_server_that_is_not_running_gets_its_command(sampler_for):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(RunFailed, match=r"(?s)failed 2 times.*VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve"):
            sampler_for(f"127.0.0.1:{unused.getsockname()[1]}").replies(PROMPTS, DECODING, 1)
