"""The processor files and the chat template of a result give the tokens of training."""

import json

import pytest

from launcher.data.chat.system_prompt import system_prompt_in, template_with_system_prompt, without_system_prompt
from tests.support import image_data, images, results
from tests.support.corpora import settings
from tests.support.image_families import FAMILIES
from tests.support.image_results import turn, write_inputs

NO_SYSTEM_ROLE = "{% if messages[0].role == 'system' %}{{ raise_exception('No system turn.') }}{% endif %}"


@pytest.mark.parametrize("family", ["gemma3", "llava", "smolvlm"])
@pytest.mark.parametrize(
    ("asked", "trained"),
    [((None, "Hi"), ("Look.\n\n", None, "Hi")), (("Hi", None), ("Look.\n\nHi", None)), (("Hi",), ("Look.\n\nHi",))],
)
def test_a_system_prompt_in_the_users_turn_keeps_the_images(family, asked, trained):
    tokenizer, plain = images.make_image_tokenizer(family), NO_SYSTEM_ROLE + FAMILIES[family].template
    template = template_with_system_prompt(tokenizer, plain, settings("data.system_prompt=Look."))
    found = tokenizer.apply_chat_template([turn("user", *asked)], chat_template=template, tokenize=False)
    assert found == tokenizer.apply_chat_template([turn("user", *trained)], chat_template=plain, tokenize=False)
    assert (system_prompt_in(template), without_system_prompt(template)) == ("Look.", plain)


@pytest.mark.slow
def test_older_processor_files_get_the_budget_and_the_system_prompt(tmp_path):
    """As in Qwen2.5-VL, the limit has older names, and the processor's template is not the tokenizer's."""
    base = write_inputs(tmp_path, "qwen2_5_vl") / "base"
    stored = json.loads((base / "preprocessor_config.json").read_text())
    size = stored.pop("size")
    stored |= {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
    (base / "preprocessor_config.json").write_text(json.dumps(stored))
    (base / "chat_template.json").write_text(json.dumps({"chat_template": FAMILIES["qwen2_5_vl"].template}))
    (base / "chat_template.jinja").write_text(results.OWN_TEMPLATE)
    chats = tmp_path / "chats.jsonl"
    overrides = [f"model.name={base}", f"data.path={chats}", "data.image_tokens=6", "data.system_prompt=Look."]
    job = results.prepare(*overrides, f"output.dir={tmp_path / 'run'}")
    documents = image_data.read_documents(chats, images.load_processor(job.folder.start.result))
    assert [len(document["input_ids"]) for document in documents] == job.corpus.lengths.tolist()
