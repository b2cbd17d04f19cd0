"""Recipes from a team's folder, a git repository and the web; sweeps; and the `recipes` command."""

import http.server
import json
import shlex
import shutil
import ssl
import subprocess
import threading
from functools import partial

import pytest
import yaml
from typer.testing import CliRunner

from launcher import BadInput, load_recipe
from launcher.cli.main import app
from launcher.recipe.compose import amended
from launcher.recipe.sweep import sweep
from launcher.runs.sweeps import in_their_own_folders
from tests.support import tiny
from tests.support.in_process import prepare


def shardfit(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def team(tmp_path, monkeypatch):
    folder = tmp_path / "team"
    (folder / "chat").mkdir(parents=True)
    (folder / "base.yaml").write_text("# Our usual. Ask first.\ndefaults: [long-context-8k]\ntrain: {seed: 1}")
    (folder / "chat" / "tune.yaml").write_text("defaults: [../base]\ndata: {path: rows.jsonl}\noptimizer: {lr: 1e-3}")
    (folder / "chat" / "rows.jsonl").write_text('{"text": "a"}')
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return folder


def assert_is_the_teams(recipe, seed=1):
    assert (recipe.name, recipe.data.max_length, recipe.train.seed, recipe.learning_rate) == ("tune", 8192, seed, 1e-3)


def test_a_teams_folder_is_searched_before_the_bundled_recipes(team, tmp_path, monkeypatch):
    (team / "quickstart.yaml").write_text("defaults: [quickstart]\ntrain: {seed: 7}")
    (tmp_path / "work" / "quickstart.yaml").write_text("defaults: [quickstart]\ntrain: {steps: 9}")
    recipe = load_recipe("quickstart", recipe_dirs=[team])
    assert (recipe.train.steps, recipe.train.seed, recipe.train.batch_size) == (9, 7, 8)
    monkeypatch.setenv("SHARDFIT_RECIPE_PATH", f"{tmp_path / 'absent'}:{team}")
    assert_is_the_teams(load_recipe("chat/tune"))
    assert shardfit("recipes", "list").stdout.splitlines()[0].split(None, 1) == ["base", "Our usual"]


@pytest.fixture
def repository(team):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.run(["git", *identity, *words], cwd=team, check=True, capture_output=True, text=True).stdout

    (team / "link.yaml").symlink_to(team / "base.yaml")
    (team / "outside.yaml").write_text(f"defaults: [{team / 'base.yaml'}]")
    (team / "fetch.yaml").write_text("defaults: [base]\ndata: {fetch_images: true}")
    (team / "fetch-one.yaml").write_text("defaults: [base]\ndata: {path: [{path: a.csv, fetch_images: true}]}")
    for words in ("init -b main", "add .", "commit -m first", "tag -a v1 -m v1"):
        git(*words.split())
    first = git("rev-parse", "HEAD").strip()
    (team / "base.yaml").write_text("defaults: [long-context-8k]\ntrain: {seed: 2}")
    git("commit", "-am", "second")
    return f"git+{team.as_uri()}", first


def test_a_git_url_gives_the_recipe_at_that_revision_with_its_data(repository, team, tmp_path, messages):
    url, first = repository
    for revision, seed in [("@v1", 1), (f"@{first}", 1), (f"@{first[:8]}", 1), ("@main", 2), ("", 2)]:
        recipe = load_recipe(f"{url}{revision}#chat/tune.yaml")
        assert_is_the_teams(recipe, seed)
    (tmp_path / "mine.yaml").write_text(f"defaults: ['{url}@v1#chat/tune']\ntrain: {{steps: 5}}")
    shutil.rmtree(team)
    mine = amended(load_recipe(tmp_path / "mine.yaml"), ["train.batch_size=2"])
    assert (mine.train.seed, mine.train.steps) == (1, 5)
    assert "the commit fetched earlier is used" in messages.text
    assert tiny.read_jsonl(tmp_path / mine.data.path) == [{"text": "a"}]


@pytest.mark.parametrize(
    ("ending", "complaint"),
    [
        ("@v9#base.yaml", "cannot fetch .*v9"),
        ("@v1#chat/tun.yaml", "Did you mean chat/tune.yaml"),
        ("@v1#../../x.yaml", "has no recipe"),
        ("@--upload-pack=x#base.yaml", "not a git address and revision"),
        ("@v1#outside.yaml", "is remote, so it cannot extend"),
        ("@v1#link.yaml", "should hold `key: value` lines"),
    ],
)
def test_a_wrong_git_url_is_explained(repository, ending, complaint):
    with pytest.raises(BadInput, match=complaint):
        load_recipe(repository[0] + ending)


@pytest.mark.parametrize("name", ["fetch.yaml", "fetch-one.yaml"])
def test_only_the_user_turns_on_the_fetching_of_images(repository, team, name):
    with pytest.raises(BadInput, match=r"line 2 is remote.*add data\.fetch_images=true"):
        load_recipe(f"{repository[0]}#{name}")
    for recipe in (load_recipe(f"{repository[0]}#{name}", ["data.fetch_images=true"]), load_recipe(team / name)):
        assert recipe.data.sources(recipe.data.path or "a.csv")[0].fetch_images


@pytest.fixture
def web(team, tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = shlex.split("-x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1")
    subprocess.run(["openssl", "req", *options, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(
        ("127.0.0.1", 0), partial(http.server.SimpleHTTPRequestHandler, directory=team)
    ) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"https://127.0.0.1:{server.server_port}", server
        server.shutdown()


def test_an_https_url_extends_its_neighbours_and_works_again_offline(web, team, messages):
    url, server = web
    assert_is_the_teams(load_recipe(f"{url}/chat/tune.yaml"))
    (team / "large.yaml").write_text("#" * 300_000)
    for reference, complaint in [
        (f"{url}/absent.yaml?token=hidden", "answered 404"),
        (f"{url}/large.yaml", "larger than the limit"),
        (f"{url}/chat/", "is a web page"),
        (f"{url.replace('https', 'http')}/base.yaml", "Use https://"),
    ]:
        with pytest.raises(BadInput, match=complaint) as raised:
            load_recipe(reference)
        assert "hidden" not in str(raised.value)
    server.shutdown()
    server.server_close()
    assert_is_the_teams(load_recipe(f"{url}/chat/tune.yaml"))
    assert "the copy fetched earlier is used" in messages.text


def test_a_copy_and_a_shown_recipe_compose_to_the_same(team, tmp_path, monkeypatch):
    (team / "env.yaml").write_text(
        "defaults: [chat/tune]\ndata: {eval_path: '${oc.env:DATA}/b.csv'}\nmodel: {revision: 12e3}"
    )
    assert shardfit("recipes", "copy", "env", "--recipe-dir", team).stdout == "env.yaml\n"
    assert shardfit("recipes", "copy", "env", "--recipe-dir", team).exit_code == 2
    (tmp_path / "shown.yaml").write_text(shardfit("recipes", "show", "quickstart", "method=qlora").stdout)
    monkeypatch.setenv("DATA", "/d")
    assert load_recipe("env.yaml").model_dump() == load_recipe(team / "env.yaml").model_dump()
    assert load_recipe(tmp_path / "shown.yaml").model_dump() == load_recipe("quickstart", ["method=qlora"]).model_dump()


def test_check_goes_through_every_file_with_no_data(team, chat_model):
    (team / "tiny.yaml").write_text(f"model: {{name: {chat_model}}}\ndata: {{path: '${{oc.env:NOT_SET}}/a.csv'}}")
    (team / "idle.yaml").write_text("defaults: [tiny]\nstrategy: ddp\ntrain: {batch_size: 1}")
    (team / "part.yaml").write_text("train: {seed: 3}")
    (team / "wrong.yaml").write_text("train: {sead: 3}")
    good = [team / f"{name}.yaml" for name in ("tiny", "idle", "part")]
    assert shardfit("recipes", "check", *good).exit_code == 0
    assert shardfit("recipes", "check", good[1], "--gpus", "2xL4").exit_code == 3
    checked = shardfit("recipes", "check", team / "wrong.yaml", *good, "--gpus", "2xL4", "--json")
    summaries = [entry["summary"] for entry in json.loads(checked.stdout)["recipes"]]
    assert (checked.exit_code, [summary.split()[0] for summary in summaries]) == (
        2,
        ["Error:", "fits", "Refused", "valid;"],
    )


def test_a_runs_recipe_records_what_made_it_and_notices_other_data(chat_model, tmp_path, messages):
    data = tiny.write_jsonl(tmp_path / "data.jsonl", tiny.documents(9, 9))
    job = prepare(chat_model, data, "strategy=ring", ranks=2)
    saved = yaml.safe_load((job.folder.path / "recipe.yaml").read_text())
    assert saved["provenance"]["data"] == job.corpus.fingerprint
    assert all("+" not in number for number in saved["provenance"]["versions"].values())
    assert saved["strategy"]["name"] == "auto"
    prepare(chat_model, data, recipe=job.folder.path / "recipe.yaml")
    assert "not the ones" not in messages.text
    prepare(chat_model, tiny.write_jsonl(data, tiny.documents(8)), recipe=job.folder.path / "recipe.yaml")
    assert "not the ones that this recipe's run had" in messages.text


def test_a_sweep_is_hydras_and_gives_each_run_its_own_folder(tmp_path):
    runs = sweep("mine", [], ["model.name=a/b,c/d", "optimizer.betas=[0.8,0.9]", "train.seed=range(1,3)"])
    assert [list(recipe.variant) for recipe in runs] == [
        [f"model.name={name}", f"train.seed={seed}"] for name in ("a/b", "c/d") for seed in (1, 2)
    ]
    assert {(recipe.name, recipe.optimizer.betas) for recipe in runs} == {("mine", (0.8, 0.9))}
    runs = sweep("mine", [], ["model.name=a/b", "method=glob(*lora)", "strategy=choice(ddp,ring)"])
    assert [(one.name, one.method.name, one.strategy.name) for one in in_their_own_folders(runs)][1:3] == [
        ("mine-strategy=ring", "lora", "ring"),
        ("mine-strategy=ddp", "qlora", "ddp"),
    ]
    for written, expected in [
        ("/out", ["/out/train.seed=4", "/out/train.seed=5"]),
        ("/out/${train.seed}", ["/out/4", "/out/5"]),
    ]:
        runs = sweep("mine", [], ["model.name=a/b", f"output.dir={written}", "train.seed=4,5"])
        assert [recipe.output.dir for recipe in in_their_own_folders(runs)] == expected
    for override, complaint in [
        ("train.seed=range(1000000000)", "more than the limit"),
        ("train.seed=range(0,5,0)", "gives no value"),
        ("optimizer.lr=interval(0,1)", "no list"),
        ("train.seed=1,x", "train.seed='x'"),
    ]:
        with pytest.raises(BadInput, match=complaint):
            sweep("mine", [], ["model.name=a/b", override])
