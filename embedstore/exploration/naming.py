"""Names groups of images, and applies a user's changes to those names."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from embedstore.classification.ranker import Ranker
from embedstore.errors import EmbedstoreError, a_few
from embedstore.exploration.clusters import sum_by_group
from embedstore.formats.index import Index
from embedstore.formats.matching import ClassMatcher
from embedstore.learning.few_shot import fit_prior, refine_labelled
from embedstore.learning.linear import Linear
from embedstore.vectors import Indices, Vectors, unit

COMMON_WORD_PENALTY = 0.5  # this share of a word's mean fit to all the groups is taken from its fit to each


def name_groups(centres: Vectors, words: Sequence[str], word_vectors: Vectors) -> list[str]:
    """Gives each group a word, by the best assignment in which no two groups share one.

    If the words run out, they are used again with a number, as in "dog 2".
    """
    cosines = centres @ word_vectors.T
    fits = cosines - COMMON_WORD_PENALTY * cosines.mean(0)
    repeats = math.ceil(len(centres) / len(words))
    _, columns = linear_sum_assignment(np.tile(fits, repeats), maximize=True)

    vocabulary = {word.casefold() for word in words}
    used: set[str] = set()
    names = []
    for column in columns:
        name = words[column % len(words)]
        if name.casefold() in used:
            name = _numbered(name, vocabulary | used)
        used.add(name.casefold())
        names.append(name)
    return names


def _numbered(word: str, taken: set[str]) -> str:
    """Returns the word with the lowest number from 2 that makes a new name. `taken` is case-folded."""
    number = 2
    while f"{word} {number}".casefold() in taken:
        number += 1
    return f"{word} {number}"


def parse_rename(change: str) -> tuple[str, str]:
    """Splits OLD=NEW into its two names."""
    old, _, new = change.partition("=")
    return old.strip(), new.strip()


def rename_groups(index: Index, changes: Sequence[str], vectors: Vectors) -> Index:
    """Applies changes of the form OLD=NEW. Groups that end up with one name are merged.

    A group keeps its old names as further names, so that the labels that use them still mean it.
    """
    if index.templates or index.fitted_on:
        raise EmbedstoreError("--index must be one that discover wrote, before any refine or calibrate.")
    new_ids = _new_ids(index, changes)
    aliases = {new_id: [new_id] for new_id in new_ids}
    for new_id, old_names in zip(new_ids, index.names, strict=True):
        aliases[new_id] += [name for name in old_names.split("|") if name not in aliases[new_id]]
    ids = list(aliases)
    names = ["|".join(group_names) for group_names in aliases.values()]
    if len(ids) == len(index.ids):
        return replace(index, ids=ids, names=names)

    new_positions = np.array([ids.index(new_id) for new_id in new_ids])
    model = _fit_merged_groups(index, new_positions, len(ids), vectors)
    scale = model.cosine_scale()
    scaled = model * scale
    return replace(
        index,
        ids=ids,
        names=names,
        prototypes=scaled.weights,
        bias=scaled.bias,
        temperature=scale,
        background=np.zeros(len(ids), bool),
        unrefined=(model.weights, model.bias),
    )


def _new_ids(index: Index, changes: Sequence[str]) -> list[str]:
    """Returns each group's id after the changes. Ids that differ only in case are all spelled like the first."""
    new_by_old = {group_id: group_id for group_id in index.ids}
    for change in changes:
        old, new = parse_rename(change)
        group_id = ClassMatcher(index.class_names).ids([old]).get(old)
        if group_id is None or group_id not in new_by_old or not new or "|" in new:
            expected = f"Expected OLD=NEW, where OLD is one of {a_few(index.ids, 8)}."
            raise EmbedstoreError(f"--rename is {change!r}. {expected}")
        new_by_old[group_id] = new
    spellings: dict[str, str] = {}
    for new in new_by_old.values():
        spellings.setdefault(new.casefold(), new)
    return [spellings[new.casefold()] for new in new_by_old.values()]


def _fit_merged_groups(index: Index, new_positions: Indices, count: int, vectors: Vectors) -> Linear:
    """Fits a model by which `count` merged groups keep their images. `new_positions` maps old groups to those."""
    old_groups = Ranker(index, 1)(vectors).classes[:, 0]
    groups = new_positions[old_groups]
    means = unit(sum_by_group(vectors, groups, count) + sum_by_group(index.text_prototypes, new_positions))
    start = Linear(means, np.zeros(count, np.float32)) * (1 / index.temperature)
    model, _ = refine_labelled(fit_prior(start, start, vectors), vectors, groups, vectors)
    return model
