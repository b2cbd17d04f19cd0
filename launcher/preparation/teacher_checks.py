"""Checking that a teacher reads the data as its student does: the same tokens, and the same images."""

import logging

from transformers import PreTrainedTokenizerBase

from launcher.data.corpus import Corpus
from launcher.errors import BadInput, printable
from launcher.model.spec import ModelSpec
from launcher.model.teacher import Teacher
from launcher.recipe.schema import Recipe

log = logging.getLogger(__name__)

# Sizes of one model family pad their output heads differently, but by fewer rows than this.
_MOST_PADDING = 1024


def shared_vocabulary(name: str, teacher: ModelSpec, student: ModelSpec) -> int:
    """Return the number of tokens that the loss scores. Raise `BadInput` if the two models' tokens differ."""
    rows = min(teacher.traits.vocabulary, student.traits.vocabulary)
    vocabularies = [_tokens_by_id(spec.tokenizer(None)) for spec in (teacher, student) if spec.source.has_tokenizer()]
    if len(vocabularies) == 2:
        _check_same_tokens(name, teacher, student, *vocabularies)
    elif teacher.traits.vocabulary != student.traits.vocabulary:
        sizes = f"a vocabulary of {teacher.traits.vocabulary:,}, and model.name has {student.traits.vocabulary:,}"
        if abs(teacher.traits.vocabulary - student.traits.vocabulary) > _MOST_PADDING:
            raise BadInput(f"objective.teacher={name} has {sizes}. Name a teacher with the same tokens.")
        log.warning("the teacher has %s. The further rows are taken for padding, since a tokenizer is missing.", sizes)
    elif vocabularies and not (teacher.source.is_shape or student.source.is_shape):
        log.warning("only one of the teacher and the student has a tokenizer, so their tokens cannot be compared.")
    return min([rows, *(max(tokens) + 1 for tokens in vocabularies)])


def _tokens_by_id(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    return {number: token for token, number in tokenizer.get_vocab().items()}


def _check_same_tokens(
    name: str, teacher: ModelSpec, student: ModelSpec, of_teacher: dict[int, str], of_student: dict[int, str]
) -> None:
    """Raise `BadInput` unless each id is the same token for both models. One model may have added a padding token."""
    differing = [number for number in of_teacher | of_student if of_teacher.get(number) != of_student.get(number)]
    if not differing:
        return
    first = min(differing)
    is_one_added_token = len(differing) == 1 and first > min(max(of_teacher), max(of_student))
    if is_one_added_token and first == (teacher if first in of_teacher else student).tokenizer(None).pad_token_id:
        return
    theirs, ours = (repr(tokens[first]) if first in tokens else "unused" for tokens in (of_teacher, of_student))
    advice = "Name a teacher with the same tokenizer."
    if of_student.keys().isdisjoint(differing):
        advice = "Give the student the teacher's further tokens, in order, with model.special_tokens.added_tokens."
    raise BadInput(
        printable(
            f"objective.teacher={name} has other tokens than model.name: {len(differing):,} differ, and id {first} is "
            f"{theirs} for the teacher and {ours} for the student. {advice}"
        )
    )


def check_teacher_suits(teacher: Teacher, student: ModelSpec, recipe: Recipe, data: list[Corpus | None]) -> None:
    """Raise `BadInput` if the teacher cannot run on the tokenized data. Warn if it expects another chat format."""
    corpora = [corpus for corpus in data if corpus]
    for corpus in corpora:
        _check_ids(teacher, student, corpus)
        _check_length(teacher, corpus)
        if corpus.images:
            _check_images(teacher, student, recipe, corpus)
    if any(corpus.has_conversations for corpus in corpora) and teacher.spec.source.has_tokenizer():
        _warn_of_other_format(teacher, student, recipe)


def _check_ids(teacher: Teacher, student: ModelSpec, corpus: Corpus) -> None:
    if teacher.vocabulary == student.traits.vocabulary:
        return
    document = corpus.first_with_id_past(teacher.spec.traits.vocabulary, teacher.vocabulary)
    if document is not None:
        raise BadInput(
            f"{corpus.place(document)} has a token that is not among the {teacher.vocabulary:,} that the student and "
            f"objective.teacher={teacher.name} share. Leave that example out, or name another teacher."
        )


def _check_length(teacher: Teacher, corpus: Corpus) -> None:
    limit = teacher.spec.traits.position_limit
    longest = int(corpus.lengths.max())
    if limit and longest > limit:
        raise BadInput(
            f"the longest example has {longest:,} tokens, and the position table of objective.teacher={teacher.name} "
            f"ends at {limit:,}. Set data.max_length={limit}."
        )


def _check_images(teacher: Teacher, student: ModelSpec, recipe: Recipe, corpus: Corpus) -> None:
    """The data is tokenized once, for the student. So the teacher must turn each image into the same tokens."""
    assert corpus.images
    named = f"objective.teacher={teacher.name}"
    if not teacher.spec.traits.vision.towers:
        raise BadInput(f"the data has images, and {named} takes only text. Name an image-text teacher.")
    theirs = teacher.spec.processor(recipe.data)
    ours = student.processor(recipe.data)
    tokens, width, height = corpus.images.largest()
    keys = [key for key in theirs.settings | ours.settings if theirs.settings.get(key) != ours.settings.get(key)]
    if keys or theirs.expansion(width, height) != ours.expansion(width, height):
        what = min(keys) if keys else "the tokens that stand for an image"
        raise BadInput(
            f"{named} prepares images otherwise than model.name: their processors differ in {what}. If that is a limit "
            "on size, give both the same with data.image_tokens. Otherwise name a teacher of the student's family."
        )
    most = teacher.spec.image_traits.most_image_tokens
    if most and tokens > most:
        raise BadInput(
            f"the largest image costs {tokens:,} tokens, and {named} takes at most {most:,}. "
            f"Set data.image_tokens={most}."
        )


def _warn_of_other_format(teacher: Teacher, student: ModelSpec, recipe: Recipe) -> None:
    template = teacher.spec.tokenizer(None).chat_template
    if template and template != student.tokenizer(recipe.data.chat_template).chat_template:
        log.warning(
            "the teacher's chat template differs from the student's, and both are given the student's. To use the "
            "teacher's, give its file as data.chat_template."
        )
    theirs = sorted(teacher.spec.source.stop_tokens())
    ours = sorted(student.source.stop_tokens())
    if theirs and ours and theirs != ours:
        log.warning(
            "the teacher stops at the tokens %s, and the student at %s. The student learns the teacher's.", theirs, ours
        )
