import pytest
from hydra import compose, initialize_config_dir

from launcher import BadInput, load_recipe
from launcher.engines.optim.schedule import learning_rate
from launcher.recipe.compose import amended
from launcher.recipe.finding import bundled_names
from launcher.recipe.saved import portable_yaml

NAMED = "model: {name: org/model}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "mine.yml").write_text(text)
        return load_recipe(tmp_path / "mine.yml", overrides)

    return load


@pytest.mark.parametrize("name", bundled_names())
def test_bundled_recipes_load(name):
    assert load_recipe(name, ["model.name=org/model"]).name == name


@pytest.mark.parametrize(
    ("text", "overrides"),
    [
        ("strategy: fsdp", []),
        ("strategy: {name: FSDP}", []),
        ("defaults: [{override /strategy: fsdp}]", []),
        ("strategy: ring", ["strategy=fsdp"]),
        ("strategy: {name: ring}", ["strategy.name=fsdp"]),
        ("", ["+strategy=fsdp"]),
    ],
)
def test_every_spelling_of_a_group_means_the_same(load, text, overrides):
    assert load(NAMED + text, *overrides).strategy == load(NAMED, "strategy=fsdp").strategy
    assert load(NAMED, "strategy=fsdp").strategy.name == "fsdp"


def test_later_wins_and_paths_are_relative_to_where_they_were_written(load, tmp_path, monkeypatch):
    (tmp_path / "team" / "weights").mkdir(parents=True)
    (tmp_path / "team" / "base.yaml").write_text(
        "defaults: [long-context-8k]\nmodel: {name: weights}\ndata: {path: a.jsonl}\ntrain: {seed: 1, steps: 1}"
    )
    monkeypatch.chdir(tmp_path / "team" / "weights")
    text = "defaults: [team/base]\ntrain: {seed: 2, steps: 2}\noutput: {dir: out}"
    recipe = load(text, "train.steps=3", "data.eval_path=b.jsonl")
    assert (recipe.data.max_length, recipe.train.seed, recipe.train.steps) == (8192, 2, 3)
    paths = [recipe.model.name, recipe.data.path, recipe.data.eval_path, recipe.output.dir]
    assert paths == [str(tmp_path / "team" / end) for end in ("weights", "a.jsonl", "weights/b.jsonl", "weights/out")]


def test_switching_a_group_drops_keys_that_no_longer_apply(load, messages):
    assert load(NAMED + "method: {rank: 8}", "method=full").method.name == "full"
    assert "method.rank" in messages.text
    assert load(NAMED + "method: full", "method.rank=8", "method=lora").method.rank == 8
    assert load(NAMED + "strategy: {name: ring, context_parallel: 2}", "strategy=fsdp").strategy.context_parallel == 2


def test_values_mean_what_people_expect(load):
    recipe = load(
        "model: {name: org/model, revision: 1234e56}\noptimizer: {lr: 2e-4}\ndata: {max_length: 64k}\ntrain: {seed: 5}",
        "data.path=/d/date=1/données (1).csv",
        "method.targets=[q_proj,v_proj]",
        "method.alpha=${method.rank}",
        "optimizer.betas=[0.8,0.9]",
        "data.columns.text=body",
        "~train.seed",
    )
    assert (recipe.model.revision, recipe.learning_rate, recipe.data.max_length) == ("1234e56", 2e-4, 65536)
    assert (recipe.data.path, recipe.data.columns) == ("/d/date=1/données (1).csv", {"text": "body"})
    assert (recipe.method.targets, recipe.method.alpha) == (["q_proj", "v_proj"], 16)
    assert (recipe.optimizer.betas, recipe.train.seed) == ((0.8, 0.9), 0)
    assert load(NAMED, "model.revision=1234e56").model.revision == "1234e56"


def test_the_environment_is_read_only_into_local_paths(load, monkeypatch):
    monkeypatch.setenv("PLACE", "org/hidden")
    monkeypatch.setenv("HF_TOKEN", "hidden")
    assert load(NAMED + "data: {path: '/d/${oc.env:PLACE}'}").data.path == "/d/org/hidden"
    for written in ("'${oc.env:PLACE}'", "[{path: '${oc.env:PLACE}'}]"):  # It would pass for a name on the hub.
        data = load(NAMED + f"data: {{path: {written}}}").data
        assert data.sources(data.path)[0].is_local
    for text in (
        "model: {name: 'org/${oc.env:PLACE}'}",
        "model: {name: org/model, revision: '${oc.env:PLACE}'}",
        "model: {name: 'org/${data.path}'}\ndata: {path: '${oc.env:PLACE}'}",
        NAMED + "data: {path: [{path: org/name, subset: '${oc.env:PLACE}'}]}",
        NAMED + "output: {dir: '${oc.env:HF_TOKEN}'}",
    ):
        with pytest.raises(BadInput, match="reads the environment") as raised:
            load(text)
        assert "hidden" not in str(raised.value)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("text", "overrides", "complaint"),
    [
        ("train: {batchsize: 2}", [], "Did you mean train.batch_size?"),
        ("train:\n  seed: 1\n  stepz: 2", [], "mine.yml, line 4) is not a recipe key. Did you mean train.steps?"),
        (
            "\noptimizer: {schedule: cosin}",
            [],
            "line 3): should be 'cosine', 'linear' or 'constant'. Did you mean cosine?",
        ),
        ("optimiser: {lr: 1}", [], "Did you mean optimizer?"),
        ("data: {path: [{path: a, splt: b}]}", [], "Did you mean split?"),
        ("data: {columns: {promt: q}}", [], "Did you mean prompt?"),
        ("defaults: [long-contxt-8k]", [], "Did you mean long-context-8k?"),
        ("defaults: [{hydra/launcher: submitit}]", [], "neither a recipe nor a choice"),
        pytest.param(MERGES, [], "mine.yml", id="merges, which some versions of PyYAML double at each level"),
        ("", ["lr=1"], "optimizer.lr"),
        ("", ["strategy=fspd"], "Did you mean fsdp?"),
        ("", ["method=full", "method.rank=8"], "does not apply to method=full"),
        ("", ["train.steps=0"], "train.steps=0 (in the command line)"),
        ("", ["train.steps=true"], "should be a number"),
        ("", ["optimizer.lr=nan"], "optimizer.lr"),
        ("", ["train.steps=1,2"], "several values"),
        ("", ["steps"], "key=value"),
        ("version: 2", [], "reads version 1"),
        ("train: {seed: 1}\ntrain: {seed: 2}", [], "line 3: train is set twice"),
        ("hydra: {job: {}}", [], "a recipe is data"),
        ("data: {template_args: {x: {_target_: os.system}}}", [], "a recipe is data"),
        ("data: {path: !!python/object/apply:os.getcwd []}", [], "line 2"),
        ("data: {path: '${now:%H}'}", [], "would run a resolver"),
        ("train: {seed: '${train.steps}', steps: '${train.seed}'}", [], "circle"),
        pytest.param(BOMB, [], "expands past the limit", id="aliases"),
        pytest.param("#" * 300_000, [], "larger than the limit", id="size"),
    ],
)
def test_mistakes_are_named(load, text, overrides, complaint):
    with pytest.raises(BadInput) as raised:
        load(NAMED + text, *overrides)
    assert complaint in str(raised.value)


def test_the_saved_recipe_keeps_the_result_and_leaves_out_the_command_lines_layout(load):
    overrides = ("strategy=fsdp", "train.micro_batch_size=2", "method=full", "output.dir=here", r"data.path=/\${a}")
    recipe = load(NAMED + "strategy: ring", *overrides)
    again = load(portable_yaml(amended(recipe, ["model.revision=abc123"])))
    assert (again.strategy.name, again.train.micro_batch_size, again.output.dir) == ("ring", "auto", "auto")
    assert (again.method.name, again.optimizer.lr, again.model.revision) == ("full", 2e-5, "abc123")
    assert again.data == recipe.data


def test_a_callers_own_hydra_is_undisturbed(tmp_path):
    from launcher.recipe.compose import _hydra_defaults

    _hydra_defaults.cache_clear()
    (tmp_path / "theirs.yaml").write_text("a: 1")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        load_recipe("quickstart")
        assert compose("theirs").a == 1


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["optimizer.schedule=constant", "optimizer.warmup=2"], [0.5, 1, 1, 1]),
        (["optimizer.schedule=linear", "optimizer.warmup=0"], [1, 0.75, 0.5, 0.25]),
        (["optimizer.warmup=0.5", "optimizer.min_lr=0.2"], [0.5, 1, 1, 0.6]),
    ],
)
def test_schedules(load, overrides, expected):
    recipe = load(NAMED, "optimizer.lr=1", *overrides)
    assert [learning_rate(recipe, step, 4) for step in (1, 2, 3, 4)] == pytest.approx(expected)


def test_the_automatic_learning_rate(load):
    choices = (["method=full"], [], ["optimizer.name=lion"])
    assert [load(NAMED, *overrides).learning_rate for overrides in choices] == pytest.approx([2e-5, 2e-4, 4e-5])


def test_a_stray_word_is_a_data_file_or_the_rest_of_a_value(load, tmp_path):
    (table := tmp_path / "my test.csv").touch()
    with pytest.raises(BadInput, match=f"write 'data.path={table}'"):
        load(NAMED, str(table))
    with pytest.raises(BadInput, match="put quotes around one that has a space"):
        load(NAMED, "data.columns.prompt=Customer", "Question" * 50)
