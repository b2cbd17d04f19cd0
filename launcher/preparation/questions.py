"""Reading and checking the held-out rows to which a run replies, for `train.metrics`. No code of the user's runs."""

import itertools

import numpy as np

from launcher.data.batches import make_sequences
from launcher.data.corpus import Corpus
from launcher.data.holding_out import split_documents
from launcher.data.readers import readers_of
from launcher.errors import BadInput
from launcher.model.spec import ModelSpec
from launcher.objectives import objective_of
from launcher.planning.workload import PromptLoad
from launcher.preparation.prompts import check_built_in_rewards, questions_of
from launcher.recipe.metrics import is_code, metric_name
from launcher.recipe.schema import Recipe
from launcher.results.judging.metrics import check_questions, load_metrics
from launcher.results.judging.questions import Question, read_questions
from launcher.training.task_metrics import encode_questions


def held_out_questions(
    recipe: Recipe, spec: ModelSpec, corpus: Corpus, eval_corpus: Corpus | None
) -> tuple[Question, ...]:
    """Return a question for each example that the evaluation loss covers, or none if the run has no task metric.

    Raises `BadInput` if a built-in metric cannot score those rows.
    """
    specs = recipe.train.measured_metrics
    if not recipe.scores_held_out_replies:
        return ()
    if recipe.measures_reward:
        return _held_out_prompts(recipe, spec, corpus, eval_corpus)
    if taken := set(map(metric_name, specs)) & set(objective_of(recipe).for_evaluation().metrics):
        raise BadInput(f"objective={recipe.objective.name} already reports {min(taken)}. Rename that function.")
    documents = split_documents(corpus, eval_corpus, recipe).held_out
    numbers = np.unique((eval_corpus or corpus).example_numbers[documents])
    reader = readers_of(recipe)[-1]
    questions = read_questions(reader.sources, numbers.tolist(), limit=reader.limit, kind=reader.kind)
    check_questions(load_metrics(spec for spec in specs if not is_code(spec)), questions)
    return tuple(questions)


def _held_out_prompts(
    recipe: Recipe, spec: ModelSpec, corpus: Corpus, eval_corpus: Corpus | None
) -> tuple[Question, ...]:
    documents = split_documents(corpus, eval_corpus, recipe).held_out
    assert documents is not None
    questions = list(questions_of(readers_of(recipe)[-1], eval_corpus or corpus, documents, spec).values())
    check_built_in_rewards(recipe, spec, questions)
    check_questions(load_metrics(name for name in recipe.train.measured_metrics if not is_code(name)), questions)
    return tuple(questions)


def training_rows(recipe: Recipe, spec: ModelSpec, corpus: Corpus, eval_corpus: Corpus | None) -> dict[int, Question]:
    """Return the rows of the prompts that a run of GRPO samples replies to, by their examples' numbers."""
    if not recipe.objective.needs.samples_replies:
        return {}
    sequences, _ = make_sequences(corpus, eval_corpus, recipe)
    first_epoch = sequences.batches(recipe.train.seed if recipe.data.shuffle else None)
    # The rows are sent to every rank, so leave out those that a run shorter than an epoch never reaches.
    batches = itertools.islice(first_epoch, sequences.total_steps(recipe.train))
    documents = np.concatenate([np.ravel(batch) for batch in batches])
    rows = questions_of(readers_of(recipe)[0], corpus, documents, spec)
    check_built_in_rewards(recipe, spec, list(rows.values()))
    return rows


def prompt_load(
    questions: tuple[Question, ...], recipe: Recipe, spec: ModelSpec, corpus: Corpus, eval_corpus: Corpus | None
) -> PromptLoad | None:
    """Tokenize the questions' prompts, and summarise their sizes for the planner."""
    if not questions:
        return None
    prompts = encode_questions(questions, spec, recipe.data, corpus, eval_corpus)
    lengths = [len(prompt.ids) for prompt in prompts]
    most_images = max(len(prompt.images) for prompt in prompts)
    return PromptLoad(len(prompts), longest=max(lengths), mean=float(np.mean(lengths)), most_images=most_images)
