"""The first stage of preparing a job: opening and validating its model's config, its run folder and its data.

The `train`, `submit`, `prepare` and `data` commands all begin with `read_inputs`, which reads no model weights.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from launcher.errors import BadInput
from launcher.preparation.continuing import check_adapter_suits
from launcher.preparation.data import TokenizedData, survey_data, tokenize_data
from launcher.preparation.data_checks import check_surveyed, check_tokenized, describe_data
from launcher.preparation.model import OpenedModel, open_model, open_source
from launcher.preparation.request import Request
from launcher.preparation.stored_run import StoredRun, find_run
from launcher.preparation.teacher_checks import check_teacher_suits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    model: OpenedModel
    run: StoredRun
    # The tokenized data. It is None if `read_inputs` was called with `tokenize=False`.
    data: TokenizedData | None

    @property
    def steps(self) -> int | None:
        return self.data.steps if self.data else self.model.recipe.train.steps


def read_inputs(
    request: Request, tokenize: bool = True, check_model: Callable[[OpenedModel], object] = lambda model: None
) -> Inputs:
    """Open the model's config, find the run folder, and read the data.

    `check_model` is called as soon as the model is open. It can raise an error to reject the job before the slow work
    of reading the data.
    """
    if not request.recipe.data.path:
        raise BadInput("no data is named. Add data.path=<a file, a folder or a hub data set>.")
    recipe, source = open_source(request)
    model = open_model(recipe, source)
    check_model(model)

    examples = survey_data(recipe, model.spec.traits.vocabulary)
    run = find_run(request, model, examples)
    # Check only new runs. A resumed run must be able to finish, even if it would fail a check that a later version of
    # shardfit added.
    if run.is_new:
        check_adapter_suits(request.recipe, recipe, model.spec.source)
        check_surveyed(examples)
    if run.keeps_base_tokenizer:
        model = open_model(recipe, source.with_tokenizer_of(source.repository))
    if not tokenize:
        return Inputs(model, run, data=None)

    data = tokenize_data(recipe, model.spec, examples)
    if run.is_new:
        check_tokenized(recipe, model.spec, examples, data)
    if model.teacher:
        check_teacher_suits(model.teacher, model.spec, recipe, [data.corpus, data.eval_corpus])
    describe_data(recipe, data)
    return Inputs(model, run, data)
