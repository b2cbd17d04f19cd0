import pytest

from launcher.results.judging.questions import read_questions
from tests.support.corpora import settings
from tests.support.tiny import write_jsonl


@pytest.fixture
def ask(tmp_path):
    """Saves rows as a data file, and reads them as questions."""

    def questions(rows, *overrides, **options):
        write_jsonl(tmp_path / "rows.jsonl", rows)
        data = settings(f"data.path={tmp_path / 'rows.jsonl'}", *overrides)
        return read_questions(data.sources(data.path), **options)

    return questions
