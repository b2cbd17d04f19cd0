"""The planner's choices, refusals and fixes, on machines that are only described."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import launcher
from launcher import BadInput, Refusal
from launcher.model.source import ModelSource
from launcher.planning.assembling import plan_of
from launcher.recipe.files import read_mapping
from launcher.reporting.plan import describe_plan
from launcher.utils.places import bundled_folder
from tests.support import reference, tiny
from tests.support.cases import in_whole_matrix
from tests.support.in_process import prepare
from tests.support.planning import answer, applying, assert_sound, comparison

LLAMA = "model.name=meta-llama/Llama-3.1-8B"
SHAPES = read_mapping(bundled_folder() / "shapes" / "names.yaml")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Only a config: large enough to fill small cards, and with few layers so that it plans quickly."""
    folder = tmp_path_factory.mktemp("config")
    shape = {"hidden_size": 3072, "intermediate_size": 16384, "num_attention_heads": 24, "num_key_value_heads": 4}
    tiny.tiny_config("qwen", **shape, head_dim=128, num_hidden_layers=6, vocab_size=50000).save_pretrained(folder)
    return f"model.name={folder}"


jobs = st.tuples(
    st.sampled_from(["auto", "auto", "ddp", "pipeline", "fsdp", "zero3", "ring", "ulysses"]).map("strategy={}".format),
    st.sampled_from(["full", "lora"]).map("method={}".format),
    st.sampled_from([256, 3000, 20000]).map("data.max_length={}".format),
    st.sampled_from([1, 3, 16]).map("train.batch_size={}".format),
    st.sampled_from(["train.recompute=auto", "train.recompute=none", "train.micro_batch_size=2"]),
)
machines = st.lists(st.sampled_from([4, 6, 10, 24]), min_size=1, max_size=5)
hosts = st.sampled_from([None, "16GiB", "200GiB"])


def gpus(sizes):
    return ",".join(f"1x{size}GiB" for size in sizes)


@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(jobs, machines, hosts)
def test_a_plan_is_sound_and_every_fix_of_a_refusal_is_accepted(model, job, sizes, host):
    asked = {"recipe_name": None, "overrides": [model, *job], "gpus": gpus(sizes), "host_memory": host}
    outcome = answer(**asked)
    if isinstance(outcome, Refusal):
        for fix in outcome.fixes:
            assert_sound(applying(fix, **asked))
        return
    assert_sound(outcome)
    explicit = dict(override.split("=") for override in job)
    assert outcome.batch_size == int(explicit["train.batch_size"])
    assert explicit["strategy"] in ("auto", outcome.strategy)
    assert outcome.micro_batch_size == int(explicit.get("train.micro_batch_size", outcome.micro_batch_size))
    assert outcome.recompute == 0 or explicit.get("train.recompute") != "none"
    assert outcome.offload == "none" or host


@given(jobs, machines, st.data())
def test_more_memory_never_turns_an_acceptance_into_a_refusal(model, job, sizes, data):
    def is_accepted(sizes, host):
        try:
            return comparison(None, [model, *job], gpus=gpus(sizes), host_memory=host).best.fits
        except Refusal:
            return False

    larger = [size + data.draw(st.sampled_from([0, 0.5, 9])) for size in sizes]
    assert is_accepted(sizes, "30GiB") <= is_accepted(larger, "30GiB") <= is_accepted(larger, "90GiB")


def test_the_longest_context_fits_and_one_token_more_does_not(model):
    longest = answer(None, [model, "train.batch_size=1"], longest=True, gpus="2x10GiB").max_context
    fits = [
        comparison(None, [model, "train.batch_size=1", f"data.max_length={n}"], gpus="2x10GiB").best.fits
        for n in (longest, longest + 1)
    ]
    assert fits == [True, False]


def test_copies_of_a_model_that_fits_are_allowed_and_called_what_they_are():
    plan = answer(None, [LLAMA], gpus="4xA100-80GB", link="pcie")
    assert plan.strategy == "ddp"
    assert "adds speed and no room" in describe_plan(plan)
    assert {alternative.overrides[0] for alternative in plan.alternatives} >= {"strategy=fsdp", "strategy=pipeline"}


def test_slow_links_favour_a_pipeline_and_fast_ones_sharding():
    job = [LLAMA, "train.batch_size=64", "data.max_length=256"]
    assert [answer(None, job, gpus="4x16GiB", link=link).strategy for link in ("pcie", "nvlink")] == [
        "pipeline",
        "fsdp",
    ]


def test_sharding_stays_within_a_node_when_that_fits():
    plan = answer(None, [LLAMA, "method=lora", "strategy=fsdp", "train.batch_size=64"], gpus="8xH100", nodes=4)
    assert (plan.layout.shard, plan.layout.data) == (8, 32)


def test_a_slower_smaller_card_gets_fewer_layers_and_sets_the_precision():
    plan = assert_sound(answer(None, [LLAMA, "strategy=pipeline"], gpus="1xRTX4090,1xT4"))
    assert len(plan.layers_of(0)) > 2 * len(plan.layers_of(1))
    assert (plan.precision, plan.attention) == ("fp16", "torch-efficient")


# A larger model with the same kinds of layer shows the same as each of these.
SMALLER_SHAPES = (
    "huggyllama/llama-13b",
    "meta-llama/Llama-2-7b-hf",
    "meta-llama/Llama-2-70b-hf",
    "meta-llama/Llama-3.1-8B",
    "mistralai/Mistral-7B-v0.1",
    "Qwen/Qwen2.5-7B",
    "Qwen/Qwen3-8B",
    "google/gemma-2-9b",
    "openai/gpt-oss-20b",
)
# DeepSeek takes two nodes.
PLACED_SHAPES = [name for name in SHAPES if "DeepSeek" not in name and name not in SMALLER_SHAPES]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*PLACED_SHAPES, *in_whole_matrix(*SMALLER_SHAPES)])
def test_every_shape_is_placed_on_two_to_eight_cards_equal_or_not(name):
    job = [f"model.name={name}", "strategy=pipeline", "method=qlora", "data.max_length=1024", "train.recompute=full"]
    for machine in ("2xH200", "3xH100", "2xA100-80GB,3xA100-40GB", "8xA100-40GB"):
        asked = comparison(None, job, gpus=machine)
        plan = assert_sound(plan_of(asked))
        assert (plan.offload, asked.search.profile.trace_failure) == ("none", None)
        assert set(plan.device_map.values()) == set(range(plan.layout.pipeline))
    with pytest.raises(Refusal, match="layers cannot fill"):
        comparison(None, [*job, "strategy.stages=128", "train.batch_size=128"], gpus="128xH100")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "gpus", "nodes"),
    [
        ("qwen3.5-9b-lora-64k", "2xA100-40GB", 1),
        ("qwen3-vl-8b-lora", "2xRTX4090", 1),
        ("qwen3-vl-8b-images", "2xRTX4090", 1),
        ("gemma-3-27b-images", "2xRTX4090", 1),
        ("qwen3-30b-a3b-qlora", "2xRTX4090", 1),
        ("gemma-3-27b-qlora", "2xRTX4090", 1),
        ("nemotron-3-nano-lora-32k", "2xH100", 1),
        ("gpt-oss-20b-lora", "1xRTX4090", 1),
        ("gpt-oss-120b-lora", "1xH100", 1),
        ("deepseek-v3-lora", "8xH200", 2),
    ],
)
def test_a_bundled_recipe_fits_what_it_is_planned_for(name, gpus, nodes):
    asked = comparison(name, [], gpus=gpus, nodes=nodes)
    assert asked.any_fit()
    assert asked.search.profile.trace_failure is None


def test_a_small_host_limit_refuses_what_the_cards_could_hold(model):
    refusal = answer(None, [model], gpus="4xH100", host_memory="8GiB")
    assert (refusal.code, refusal.fixes[0].flags[0]) == ("does-not-fit", "--host-memory")
    assert "host memory" in refusal.message


def test_of_several_refusals_the_first_in_order_is_given(model):
    job = [model, "strategy=ddp", "method=full", "train.batch_size=1"]
    assert answer(None, [*job, "train.precision=bf16"], gpus="2xT4").code == "unsupported"
    assert answer(None, job, gpus="2xT4").code == "idle-gpu"
    assert answer(None, job[:-1], gpus="2xT4").code == "replicates"


def test_force_overrides_only_a_memory_prediction(chat_model):
    job, flags = [f"model.name={chat_model}", "strategy=ddp"], {"cpu_ranks": 2, "memory_limit": "10KiB", "force": True}
    assert "only because of --force" in describe_plan(launcher.plan(None, job, **flags))
    with pytest.raises(Refusal):
        launcher.plan(None, [*job, "train.batch_size=1"], **flags)


def test_a_plan_is_for_the_rows_that_the_data_has(chat_model, tmp_path):
    job = [f"model.name={chat_model}", "data.max_length=64k", "data.packing=false", "train.batch_size=16"]
    with pytest.raises(Refusal):
        launcher.plan(None, job, cpu_ranks=1, memory_limit="20MiB")
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(*[30] * 40, 90))
    plan = launcher.plan(None, [*job, f"data.path={data}"], cpu_ranks=1, memory_limit="20MiB")
    assert (plan.longest_row, plan.steps) == (90, 3)


def test_train_refuses_before_it_looks_for_weights(model, tmp_path):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(30))
    with pytest.raises(Refusal) as raised:
        launcher.train(None, [model, f"data.path={data}"], cpu_ranks=1, memory_limit="3GiB")
    assert json.loads(json.dumps(raised.value.as_json()))["refusal"]["fixes"][0].keys() >= {
        "overrides",
        "flags",
        "changes_result",
        "peak_bytes",
    }
    with pytest.raises(BadInput, match=r"has no model\.safetensors"):
        prepare(model.removeprefix("model.name="), data)


@pytest.mark.parametrize("name", ["dbrx", "gpt-oss", "deepseek", "opt", "bloom", "lfm2", "mamba"])
def test_unusual_architectures_are_traced_and_not_guessed(tmp_path, name):
    tiny.tiny_config(name).save_pretrained(tmp_path)
    peaks = []
    for length in (512, 1024):
        asked = comparison(
            None,
            [f"model.name={tmp_path}", "method=full", "train.batch_size=1", f"data.max_length={length}"],
            gpus="1xH100",
        )
        peaks.append(asked.best.needs[0].activations)
        assert asked.search.profile.trace_failure is None
    # Bloom's own attention holds a score for every pair of tokens.
    assert (3 < peaks[1] / peaks[0] <= 4) if name == "bloom" else (1.7 < peaks[1] / peaks[0] < 2.2)


class Hub(BaseHTTPRequestHandler):
    """Answers as the hub does for the repository that each name describes."""

    def do_HEAD(self):
        code = {"gated": "GatedRepo", "unknown": "RepoNotFound", "old": "RevisionNotFound"}[self.path.split("/")[2]]
        self.send_response(404 if code != "GatedRepo" else 403 if self.headers["Authorization"] else 401)
        self.send_header("X-Error-Code", code)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.mark.parametrize(
    ("name", "token", "is_offline", "complaint"),
    [
        ("gated", "", False, "no token is set"),
        ("gated", "hf_test", False, "Accept its licence"),
        ("unknown", "", False, "Check its spelling"),
        ("old", "", False, "has no revision"),
        ("unknown", "", True, "cannot be reached"),
    ],
)
def test_each_way_of_not_getting_a_model_has_its_own_message(monkeypatch, tmp_path, name, token, is_offline, complaint):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        changes = {
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_OFFLINE": is_offline,
            "HF_TOKEN_PATH": str(tmp_path / "none"),
        }
        for constant, value in changes.items():
            monkeypatch.setattr(huggingface_hub.constants, constant, value)
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(BadInput, match=complaint) as raised:
            ModelSource.open(f"org/{name}", None, False)
        server.shutdown()
    assert ("no token" in str(raised.value)) == (complaint == "no token is set")


def test_a_fix_that_is_itself_refused_does_not_replace_the_real_refusal(tmp_path):
    """Each layer's experts are one tensor here, too large for bitsandbytes."""
    experts = {"hidden_size": 4096, "intermediate_size": 4096, "num_local_experts": 64, "num_hidden_layers": 2}
    tiny.tiny_config("mixtral", **experts).save_pretrained(tmp_path)
    job = [f"model.name={tmp_path}", "data.max_length=256"]
    refusal = answer(None, job, gpus="1x8GiB")
    assert refusal.code == "does-not-fit"
    assert refusal.fixes
    assert not any("method=qlora" in fix.overrides for fix in refusal.fixes)


def test_a_gated_model_that_is_wholly_cached_needs_no_token(monkeypatch, tmp_path):
    repository = tmp_path / "models--org--gated"
    snapshot = repository / "snapshots" / ("a" * 40)
    reference.load(tiny.save_model(tmp_path / "model", "llama")).save_pretrained(snapshot, max_shard_size="100KB")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        changes = {"HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path)}
        for constant, value in (changes | {"HF_TOKEN_PATH": str(tmp_path / "none")}).items():
            monkeypatch.setattr(huggingface_hub.constants, constant, value)
        monkeypatch.setenv("HF_TOKEN", "")
        source = ModelSource.open("org/gated", None, False)
        files = source.weight_files()
        assert len(files) > 1 and files == sorted(snapshot.glob("*.safetensors"))
        files[0].unlink()
        with pytest.raises(BadInput, match=r"not in the cache\. org/gated is gated, and no token is set"):
            source.weight_files()
        server.shutdown()
