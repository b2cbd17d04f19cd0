"""A result's files are its base's, edited only where the run changed something."""

import json
import shutil
from types import SimpleNamespace

import jinja2
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import pre_tokenizers
from transformers import AutoConfig, AutoTokenizer

import launcher
from launcher import BadInput, Refusal
from launcher.data.chat.system_prompt import template_with_arguments
from launcher.model.configuration import configure
from launcher.model.result_record import Base, ResultRecord
from launcher.model.source import ModelSource, shipped_shape
from launcher.recipe.files import read_mapping
from launcher.results.exporting.config_file import write_model_config
from launcher.results.exporting.rounding import rounded_stochastically
from launcher.utils.places import bundled_folder
from tests.support import reference, results, tiny
from tests.support.results import files_of, load_by_card, loss_of, on_chats, prepare, reported_loss, train

SHAPES = {folder: name for name, folder in read_mapping(bundled_folder() / "shapes/names.yaml").items()}
WITH_IMAGES = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
)


def described(*overrides):
    return prepare(*on_chats(), "model.name=base", *overrides).folder.start.result


def test_what_a_run_leaves_alone_is_copied_byte_for_byte_and_nothing_else_is(here):
    base = here / "base"
    settings = json.loads((base / "config.json").read_text()) | {"auto_map": {"AutoProcessor": "own_code.Own"}}
    (base / "config.json").write_text(json.dumps(settings))
    carried = {"LICENSE.txt": "", "NOTICE": "", "own_code.py": "from .helper import f", "helper.py": ""}
    private = ["train.json", "notes.txt", "train.sh", "keys.py", "processing_data.py", "license_keys.json", "a.jinja"]
    for name, text in (carried | dict.fromkeys(private, "{}")).items():
        (base / name).write_text(text)
    (base / "README.md").write_text("---\nlicense: apache-2.0\n---\nOur secret.")
    found = files_of(described())
    assert json.loads(found.pop("shardfit.json"))["base"]["licence"] == {"license": "apache-2.0"}
    del found["generation_config.json"]
    names = [*carried, "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    assert found == {name: (base / name).read_bytes() for name in names}


def test_added_tokens_and_the_template_reach_every_file_that_a_reader_looks_in(here):
    results.make_tokenizer().save_pretrained(here / "base", save_jinja_files=False)
    (here / "base/chat_template.jinja").unlink()
    (here / "base/special_tokens_map.json").write_text('{"eos_token": "</s>", "bos_token": "<s>"}')
    folder = described("data.chat_template=own.jinja", "model.special_tokens={eos_token:'<end>',added_tokens:['<w>']}")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    assert [(token["content"], token["special"]) for token in settings["added_tokens_decoder"].values()][-2:] == [
        ("<end>", True),
        ("<w>", False),
    ]
    assert settings["chat_template"] == (folder / "chat_template.jinja").read_text() == results.OWN_TEMPLATE
    assert json.loads((folder / "special_tokens_map.json").read_text()) == {"eos_token": "<end>", "bos_token": "<s>"}
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert (tokenizer.eos_token_id, tokenizer("<w><end>")["input_ids"]) == (101, [1, 102, 101])


def test_template_arguments_are_the_saved_templates_defaults(here):
    (here / "own.jinja").write_text("{{ tone }}{{ limits.most }}" + results.OWN_TEMPLATE)
    arguments = "data.template_args={tone:'dry',limits:{most:null}}"
    tokenizer = AutoTokenizer.from_pretrained(
        described("data.chat_template=own.jinja", arguments, "data.system_prompt=S")
    )
    asked = results.CHATS[0]["messages"][:1]
    assert tokenizer.apply_chat_template(asked, tokenize=False) == "dryNones> S</s>u> a b</s>"
    assert tokenizer.apply_chat_template(asked, tokenize=False, tone="warm").startswith("warm")


def test_a_merged_bases_system_prompt_outlasts_new_template_arguments_and_an_export(here):
    (here / "own.jinja").write_text("{{ tone }}" + results.OWN_TEMPLATE)
    shutil.copy(described("data.chat_template=own.jinja", "data.system_prompt=S") / "chat_template.jinja", "base")
    asked = results.CHATS[0]["messages"][:1]
    for folder, tone in ((described("data.template_args.tone=dry"), "dry"), (launcher.export("base", "out"), "")):
        rendered = AutoTokenizer.from_pretrained(folder).apply_chat_template(asked, tokenize=False)
        assert rendered == f"{tone}s> S</s>u> a b</s>"


def test_a_later_stages_template_argument_replaces_an_earlier_ones():
    template = "{{ mode }}"
    for value in ("a %}{%- endif %}", 'b"', "a %}{%- endif %}"):
        template = template_with_arguments(template, {"mode": value})
        assert jinja2.Template(template).render() == value and template.count("is not defined") == 1


def test_a_processor_keeps_the_template_that_places_images(here):
    (here / "base/chat_template.json").write_text(json.dumps({"chat_template": WITH_IMAGES}))

    def rendered(*overrides):
        template = json.loads((described(*overrides) / "chat_template.json").read_text())["chat_template"]
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}
        return results.make_tokenizer(template).apply_chat_template([turn], tokenize=False)

    assert rendered() == "user: <image>What?</s>"
    assert rendered("data.system_prompt=S") == "system: S</s>user: <image>What?</s>"
    assert rendered("data.chat_template=own.jinja").startswith("u> ")


@pytest.mark.parametrize("name", SHAPES.values())
def test_an_edited_config_is_read_as_the_model_that_was_trained_and_keeps_the_older_keys(name, tmp_path):
    source = shipped_shape(name)
    written = json.loads(source.repository.require("config.json").read_text())
    scaling = "model.rope_scaling={rope_type:linear,factor:2,original_max_position_embeddings:4096}"
    settings = launcher.load_recipe(None, [f"model.name={name}", scaling]).model
    try:
        expected = configure(source, settings, 300_000)
    except BadInput:  # It has no rotary positions.
        settings = settings.model_copy(update={"rope_scaling": None})
        expected = configure(source, settings, 300_000)
    spec = SimpleNamespace(source=source, settings=settings, grown_vocabulary=300_000)
    write_model_config(tmp_path / "config.json", spec, ResultRecord(base=Base(name=name)), torch.float16, "Own")
    found, edited = AutoConfig.from_pretrained(tmp_path), json.loads((tmp_path / "config.json").read_text())
    for key in ("rope_parameters", "max_position_embeddings", "vocab_size", "hidden_size"):
        assert getattr(found.get_text_config(), key, None) == getattr(expected.get_text_config(), key, None), key
    assert found.dtype == torch.float16 and written.keys() - {"quantization_config"} <= edited.keys()
    if "rope_theta" in written and settings.rope_scaling:
        assert (edited["rope_theta"], edited["rope_scaling"]["factor"]) == (written["rope_theta"], 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_an_update_far_below_a_step_and_moves_nothing_else(dtype):
    torch.manual_seed(0)
    base = (0.2 * torch.randn(1200, 1000)).to(dtype).float()
    update = 0.02 * torch.finfo(dtype).eps * base.abs() * torch.randn_like(base).sign()
    rounded = rounded_stochastically("w", base + update, dtype)
    assert torch.equal((base + update).to(dtype).float(), base)
    assert float(((rounded - base) * update).sum() / update.square().sum()) == pytest.approx(1, abs=0.03)
    assert torch.equal(rounded, rounded_stochastically("w", base + update, dtype))
    assert torch.equal(rounded_stochastically("w", base, dtype).float(), base)


@pytest.mark.slow
def test_a_merge_into_16_bits_keeps_a_small_update(here):
    base = tiny.save_model(here / "exact", "llama", torch.bfloat16, hidden_size=192, intermediate_size=384)
    adapter = tiny.save_adapter(here / "adapter", base)
    config = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 0.05}))
    folders = [launcher.export(adapter, here / kind, merge=True, precision=kind) for kind in ("fp32", "bf16")]
    before, exact, rounded = (
        torch.cat([value.float().flatten() for _, value in sorted(load_file(folder / "model.safetensors").items())])
        for folder in (base, *folders)
    )

    def kept(weights):
        return float((weights - before) @ (exact - before) / (exact - before).square().sum())

    assert kept(exact.bfloat16()) < 0.4 and kept(rounded) == pytest.approx(1, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "overrides"), [("mixtral", "method=qlora method.experts=true"), ("qwen3_5", "method=qlora")]
)
def test_the_cards_code_gives_the_loss_of_a_mixture_and_of_an_image_text_model(here, architecture, overrides, messages):
    results.make_tokenizer().save_pretrained(tiny.save_model(here / "other", architecture))
    run = train("model.name=other", *overrides.split(), "model.special_tokens.added_tokens=['<w>']")
    with reference.bitsandbytes_mended():
        model, tokenizer = load_by_card(run / "model")
    assert loss_of(model, tokenizer) == pytest.approx(reported_loss(run), abs=1e-4)


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}}, "by ModelOpt"),
        ({"config.json": {"quantization_config": {"group_size": 64, "bits": 4}}}, "4 bits, as MLX"),
        (
            {
                "config.json": {"quantization_config": {"quant_method": "fp8"}},
                "model.safetensors.index.json": {"weight_map": {"model.layers.0.mlp.up_proj.weight_scale": "a"}},
            },
            "as AutoFP8",
        ),
    ],
)
def test_a_format_that_cannot_be_read_is_refused_without_its_weights(here, files, complaint):
    (here / "base/model.safetensors").unlink()
    for name, content in files.items():
        file = here / "base" / name
        file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | content))
    with pytest.raises(Refusal, match=complaint):
        launcher.plan(None, ["model.name=base"], cpu_ranks=1)


def test_mistrals_own_tokenizer_file_counts_as_a_tokenizer(here):
    (here / "mistral").mkdir()
    shutil.copy(here / "base/config.json", here / "mistral")
    assert not ModelSource.open(str(here / "mistral"), None, False).has_tokenizer()
    (here / "mistral/tekken.json").write_text(json.dumps(results.tekken()))
    tokenizer = ModelSource.open(str(here / "mistral"), None, False).tokenizer(None)
    assert tokenizer.decode(tokenizer("hé", add_special_tokens=False)["input_ids"]) == "hé"


@pytest.mark.parametrize("path", ["data/book.txt", "data", "data/*.txt"])
def test_a_git_lfs_pointer_is_not_taken_for_text(here, path):
    (here / "data").mkdir()
    (here / "data/book.txt").write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    with pytest.raises(BadInput, match=r"book\.txt is a Git LFS pointer"):
        launcher.prepare(None, ["model.name=base", f"data.path={path}"])


def test_an_adapters_tokenizer_loads_as_the_class_that_its_bases_config_chose(here):
    base = tiny.save_model(here / "gpt2", "gpt2", vocab_size=257, n_positions=256)
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    (base / "vocab.json").write_text(json.dumps({symbol: number for number, symbol in enumerate(symbols)}))
    (base / "merges.txt").write_text("#version: 0.2\n")
    saved, own = AutoTokenizer.from_pretrained(described("model.name=gpt2")), AutoTokenizer.from_pretrained(base)
    assert (type(saved), saved.eos_token_id, saved("a b")) == (type(own), 256, own("a b"))
