"""Applies a user's changes to the names of groups, and merges the groups that get one name."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np
import pyarrow as pa

from embedstore.classification.prototype_scores import scores_of
from embedstore.errors import EmbedstoreError, a_few
from embedstore.exploration.clusters import sum_by_group
from embedstore.exploration.naming import MAX_KEYWORDS
from embedstore.formats.index import Index
from embedstore.formats.matching import ClassMatcher
from embedstore.learning.few_shot import fit_prior, refine_labelled
from embedstore.learning.layer_features import has_layer, joined_vectors, layer_classifier
from embedstore.learning.linear import Linear
from embedstore.learning.neighbours import nearest_neighbours
from embedstore.vectors import Indices, Vectors, from_column, unit


def parse_rename(change: str) -> tuple[str, str]:
    """Splits OLD=NEW into its two names."""
    old, _, new = change.partition("=")
    return old.strip(), new.strip()


def rename_groups(index: Index, changes: Sequence[str], sample: pa.Table) -> Index:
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
    keywords = _merged_keywords(index, new_ids)
    if len(ids) < len(index.ids):
        new_positions = np.array([ids.index(new_id) for new_id in new_ids])
        index = _with_merged_groups(index, new_positions, sample)
    return replace(index, ids=ids, names=names, keywords=keywords)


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


def _merged_keywords(index: Index, new_ids: list[str]) -> dict[str, list[str]]:
    """Returns the keywords by new id. Groups that are merged take turns in giving theirs."""
    word_lists: dict[str, list[list[str]]] = {new_id: [] for new_id in new_ids}
    for old_id, new_id in zip(index.ids, new_ids, strict=True):
        word_lists[new_id].append(index.keywords.get(old_id, []))
    keywords = {}
    for new_id, lists in word_lists.items():
        in_turns = filter(None, chain.from_iterable(zip_longest(*lists)))
        keywords[new_id] = list(dict.fromkeys(in_turns))[:MAX_KEYWORDS]
    return keywords


def _with_merged_groups(index: Index, new_positions: Indices, sample: pa.Table) -> Index:
    """Returns the index with classifiers for the merged groups. `new_positions` maps its old rows to those."""
    groups = new_positions[scores_of(index, sample).argmax(1)]
    vectors = from_column(sample["embedding"])
    old_centres = sum_by_group(index.text_prototypes, new_positions)
    model = _fit_groups(vectors, groups, old_centres, index.temperature)
    scale = model.cosine_scale()
    scaled = model * scale

    layered = None
    is_usable = has_layer(sample)
    if index.layered and is_usable.any():
        transform = index.layered.transform
        joined = joined_vectors(transform, sample.filter(is_usable))
        old_centres = sum_by_group(unit(index.layered.prototypes), new_positions)
        layer_model = _fit_groups(joined, groups[is_usable], old_centres, index.layered.temperature)
        layered = layer_classifier(layer_model, transform, layer_model.cosine_scale())
    return replace(
        index,
        prototypes=scaled.weights,
        bias=scaled.bias,
        temperature=scale,
        background=np.zeros(len(scaled.bias), bool),
        unrefined=(model.weights, model.bias),
        layered=layered,
    )


def _fit_groups(vectors: Vectors, groups: Indices, old_centres: Vectors, temperature: float) -> Linear:
    """Fits a model by which the vectors keep their groups. `old_centres` stand in for a group that has none."""
    count = len(old_centres)
    means = unit(sum_by_group(vectors, groups, count) + old_centres)
    start = Linear(means, np.zeros(count, np.float32)) * (1 / temperature)
    model, _ = refine_labelled(fit_prior(start, start, vectors, nearest_neighbours(vectors)), vectors, groups, vectors)
    return model
