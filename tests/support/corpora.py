"""Data read and tokenized as a run would, with the tokenizer of single characters."""

import itertools

from launcher import load_recipe
from launcher.data.corpus import load_corpus
from launcher.data.encoding import Encoder
from launcher.data.readers import Reader
from tests.support.tiny import VOCABULARY
from tests.support.tokenizer import TEMPLATE, make_tokenizer

TOKENIZER = make_tokenizer()


def recipe_with(*overrides):
    return load_recipe(None, ["model.name=any", *overrides])


def settings(*overrides):
    return recipe_with(*overrides).data


def corpus_of(path, *overrides, template=TEMPLATE):
    data, tokenizer = settings(f"data.path={path}", *overrides), make_tokenizer(template)
    return load_corpus(Reader(data.sources(data.path), data.limit), Encoder(data, lambda: tokenizer), VOCABULARY)


def texts(corpus):
    return [TOKENIZER.decode(corpus.document(number)[:, 0]) for number in range(len(corpus.lengths))]


def targets(corpus, number=0):
    runs = itertools.groupby(corpus.document(number)[:, 1].tolist(), lambda label: label != -100)
    return [TOKENIZER.decode(list(labels)) for is_target, labels in runs if is_target]
