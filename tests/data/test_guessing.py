"""A table whose columns have unknown names gets a suggestion that works, and gets it before torch is imported."""

import shlex

import pytest

import launcher
from launcher import BadInput
from launcher.data.first_rows import check_first_rows
from launcher.utils.places import bundled_folder
from tests.support import command
from tests.support.corpora import corpus_of, recipe_with, targets

TICKETS = bundled_folder() / "samples" / "tickets.csv"


def suggested(file):
    with pytest.raises(BadInput) as error:
        launcher.train(None, ["model.name=any", f"data.path={file}"])
    return shlex.split(str(error.value).rpartition(" add ")[2].removesuffix("."))


def test_an_id_is_not_taken_for_the_prompt():
    overrides = suggested(TICKETS)
    assert overrides == ["data.columns.prompt=Customer Question", "data.columns.completion=Agent Answer"]
    assert targets(corpus_of(TICKETS, *overrides))[0].startswith("Thanks for asking!")


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (
            "Nr,Datum,Antwort,Frage\n1,2025-01-02,Gehen Sie nach links.,Wo ist das Amt?\n",
            {"prompt": "Frage", "completion": "Antwort"},
        ),
        (
            "Customer Name,Agent Name,Body,Resolution\nAb Cd,Ef Gh,It will not start at all,Charge it for an hour\n",
            {"prompt": "Body", "completion": "Resolution"},
        ),
        (
            "Question ID,Math Problem,Final Answer\nQ1,2+2,4\nQ2,3+4,7\n",
            {"prompt": "Math Problem", "completion": "Final Answer"},
        ),
        (
            "Kind,English,French\nnews,The river is high,La rivière est haute\nnews,It is cold today,Il fait froid\n",
            {"prompt": "English", "completion": "French"},
        ),
        ("id,question,What we said\n7,Why?,Because it is so.\n", {"completion": "What we said"}),
    ],
)
def test_columns_are_judged_by_what_they_hold(tmp_path, table, expected):
    (tmp_path / "table.csv").write_text(table)
    assert suggested(tmp_path / "table.csv") == [f"data.columns.{part}={name}" for part, name in expected.items()]


QUESTION = "data.columns.prompt=Customer Question"


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        *(
            (f"{name} model.name=a data.path={TICKETS}", "Agent Answer'.")
            for name in ("train", "plan", "data", "prepare")
        ),
        (f"submit model.name=a data.path={TICKETS} --gpus 1xH100", "Agent Answer'."),
        (
            f"train model.name=a data.path={TICKETS} '{QUESTION}' data.columns.completion=Answer",
            "Did you mean 'Agent Answer'?",
        ),
        (
            f"train model.name=a data.path={TICKETS} 'data.columns.text=Agent Answer' data.columns.system=S",
            "has no effect",
        ),
        (f"train model.name=a data.path={TICKETS}x", "Did you mean tickets.csv?"),
        ("plan quickstart train.learning_rate=1", "Did you mean optimizer.lr?"),
        ("recipes show quickstart method.use_dora=true", "Did you mean method.dora?"),
    ],
)
def test_a_mistake_is_reported_without_the_slow_libraries(words, complaint):
    finished = command.run(*shlex.split(words), program=command.NAMING_SLOW_IMPORTS)
    assert (finished.returncode, finished.stdout) == (2, "[]\n")
    assert complaint in finished.stderr


def test_a_column_that_only_a_later_file_has_is_no_mistake(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,completion\n" + "a,b\n" * 200)
    (tmp_path / "b.csv").write_text("prompt,completion,Persona\na,b,c\n")
    overrides = f"{tmp_path}/*.csv", "data.columns.system=Persona"
    check_first_rows(recipe_with(f"data.path={overrides[0]}", overrides[1]), must_exist=True)
    assert len(corpus_of(*overrides).lengths) == 201
