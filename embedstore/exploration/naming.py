"""Names for groups of images, and a user's changes to them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np
from scipy.optimize import linear_sum_assignment

from embedstore.classification.ranker import Ranker
from embedstore.errors import EmbedstoreError, a_few
from embedstore.exploration.clusters import sums_of
from embedstore.formats.index import Index
from embedstore.formats.matching import ClassMatcher
from embedstore.learning.few_shot import features_of, refine_labelled
from embedstore.learning.linear import Linear
from embedstore.vectors import Vectors, unit

SHARED = 0.5  # of a word's fit to all the groups, which is taken from its fit to each


def names_for(centres: Vectors, words: Sequence[str], texts: Vectors) -> list[str]:
    """The best assignment in which no two groups share a word. If the words run out, they are numbered."""
    fits = centres @ texts.T
    turns = -(-len(centres) // len(words))
    _, chosen = linear_sum_assignment(np.tile(fits - SHARED * fits.mean(0), turns), maximize=True)
    names, known = dict[str, str](), {word.casefold() for word in words}
    for word in (words[n % len(words)] for n in chosen):
        numbered = (name for n in count(2) if (name := f"{word} {n}").casefold() not in {*known, *names})
        name = next(numbered) if word.casefold() in names else word
        names[name.casefold()] = name
    return list(names.values())


def renamed(index: Index, changes: Sequence[str], vectors: Vectors) -> Index:
    """Each change is OLD=NEW. Groups that end up with one name are merged, and fitted to keep their images.

    A group keeps its old names as further names, so that the labels that use them still mean it.
    """
    if index.templates or index.fitted_on:
        raise EmbedstoreError("--index must be one that discover wrote, before any refine or calibrate.")
    names = dict(zip(index.ids, index.ids, strict=True))
    for change in changes:
        old, _, new = (each.strip() for each in change.partition("="))
        if (
            (key := ClassMatcher(index.class_names).ids([old]).get(old)) is None
            or key not in names
            or not new
            or "|" in new
        ):
            raise EmbedstoreError(
                f"--rename is {change!r}. Expected OLD=NEW, where OLD is one of {a_few(index.ids, 8)}."
            )
        names[key] = new
    spellings = {name.casefold(): name for name in reversed(names.values())}
    final = [spellings[name.casefold()] for name in names.values()]
    known = {new: [new] for new in final}
    for new, olds in zip(final, index.names, strict=True):
        known[new] += [old for old in olds.split("|") if old not in known[new]]
    ids, aliases = list(known), list(map("|".join, known.values()))
    if len(ids) == len(final):
        return replace(index, ids=ids, names=aliases)
    places = np.array([ids.index(name) for name in final])
    groups, zeros = places[Ranker(index, 1)(vectors).classes[:, 0]], np.zeros(len(ids), np.float32)
    means = unit(sums_of(vectors, groups, len(ids)) + sums_of(index.text_prototypes, places))
    start = Linear(means, zeros) * (1 / index.temperature)
    model = refine_labelled(start, start, features_of(vectors), vectors, groups)[0]
    scores = model * (scale := 1 / float(np.linalg.norm(model.weights, axis=1).mean()))
    index = replace(index, ids=ids, names=aliases, prototypes=scores.weights, bias=scores.bias, temperature=scale)
    return replace(index, background=zeros.astype(bool), unrefined=(model.weights, model.bias))
