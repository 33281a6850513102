"""Decides whether an image shows what a text names. That is `tag` with one class."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.batch import answered, columns_for
from embedstore.classification.group_by import group_numbers, members, one_row_per_value
from embedstore.classification.tagger import Tagger
from embedstore.formats.footer import Space
from embedstore.formats.index import Complement, Index
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.regions import boxes_in, records_of, vectors_in
from embedstore.formats.store.value_types import conformed
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.classes import Class
from embedstore.prompts.ensemble import Ensemble
from embedstore.prompts.negation import parse_negation, unquoted
from embedstore.prompts.templates import gather_templates
from embedstore.prompts.vocabulary import embed_vocabulary
from embedstore.retrieval.hits import LEADING_COLUMNS, NAME_COLUMNS, VECTOR_COLUMNS
from embedstore.vectors import Vectors, from_column, with_columns

if TYPE_CHECKING:
    from embedstore.formats.store.conditions import Condition

TEMPLATES = "openai-7"  # On coco128 these gave 3 points more F1 than the bare text.
DEFAULT_MIN_PROBABILITY = 0.5  # An image matches a text if it more likely shows it than not.


class TextMatcher:
    """Makes taggers for single texts. They share one background vocabulary, which is embedded once."""

    def __init__(self, encoder: PromptEncoder, space: Space) -> None:
        self._encoder = encoder
        self._space = space
        self._templates = gather_templates(TEMPLATES, [])
        self._vocabulary = embed_vocabulary(encoder)

    def tagger(self, text: str, min_probability: float = DEFAULT_MIN_PROBABILITY) -> Tagger:
        """Returns a tagger whose only class is the text."""
        complements = {}
        if negation := parse_negation(text):
            subject = self._prototypes([negation.subject])[0] if negation.subject else None
            complements[0] = Complement(self._prototypes(negation.absent), subject)
            prototype = -complements[0].absent[:1]  # a tagger reads only the complement
        else:
            text = unquoted(text)
            prototype = self._prototypes([text])
        bias = np.zeros(1, np.float32)
        is_background = np.zeros(1, bool)
        class_index = Index(self._space, [text], [text], prototype, bias, is_background, self._templates, 1.0)
        return Tagger(replace(class_index, complements=complements), self._vocabulary, 1, min_probability)

    def _prototypes(self, names: Sequence[str]) -> Vectors:
        return Ensemble(self._encoder).exact([Class(name, (name,)) for name in names], self._templates)


def find_matches(store: Snapshot, tagger: Tagger, where: "Condition | None", group_by: str | None) -> pa.Table:
    """Returns every image or group that gets the tagger's tag, best first, as the rows of a tags file.

    Only one part's vectors are in memory at a time.
    """
    columns = list(columns_for(store, group_by))
    if store.regions:
        columns.append("regions")

    def likely_rows() -> Iterator[pa.Table]:
        for part in store.scan(columns, where):
            if store.regions:  # A region may match where the whole image does not.
                yield part
            else:
                yield part.filter(tagger.may_tag(from_column(part["embedding"])))

    no_rows = store.read(store.parts[-1], columns)[:0]  # gives the columns' types if nothing is scanned
    # One matching image makes its group a match, but a negation has to hold for all of the group's images.
    whole_groups = group_by if tagger.is_negated.any() else None
    tables = []
    for rows in answered(likely_rows(), tagger, whole_groups):
        has_tag = pc.list_value_length(rows["tags"]).cast(pa.bool_())
        tables.append(rows.filter(has_tag))
    matches = pa.concat_tables(tables or answered([no_rows], tagger))

    probabilities = pc.list_flatten(matches["tag_probabilities"]).to_numpy()
    matches = matches.take(np.argsort(-probabilities, kind="stable"))
    is_grouped = bool(whole_groups and tables)
    if group_by and not is_grouped:
        return _group_matches(matches, tagger, group_by)
    return matches


def _group_matches(matches: pa.Table, tagger: Tagger, group_by: str) -> pa.Table:
    """Returns one row for each group: its best match and its members. The rows come and stay best first."""
    matches, _ = one_row_per_value(matches, group_by)
    numbers = group_numbers(matches[group_by])
    by_group = np.argsort(numbers, kind="stable")
    _, starts = np.unique(numbers[by_group], return_index=True)
    best_rows = by_group[starts]
    groups = with_columns(matches.take(best_rows), **members(matches.take(by_group), starts))
    schema = tagger.kind.schema(tagger.index, tagger.k, groups.schema, group_by)
    return conformed(groups.take(np.argsort(best_rows)), schema)


def matches_as_hits(matches: pa.Table, other_columns: list[str]) -> pa.Table:
    """Turns the rows of `find_matches` into the columns that a search returns."""
    best = pc.list_flatten(matches["top_k"])
    columns = {"score": pc.struct_field(best, "score")}
    for name in NAME_COLUMNS:
        columns[name] = matches[name]
    columns["probability"] = pc.struct_field(best, "probability")
    if "boxes" in matches.column_names:
        columns["box"] = pc.list_flatten(matches["boxes"])
    for name in other_columns:
        columns[name] = matches[name]
    return pa.table(columns)


def add_probabilities_and_boxes(hits: pa.Table, queries: Vectors, taggers: Iterable[tuple[int, Tagger]]) -> pa.Table:
    """Returns the hits with `probability` in place of `embedding`, and `box` in place of `regions`.

    `taggers` pairs the number of each text query with its tagger. Other queries' hits get a null probability.
    """
    query_numbers = hits["query"].to_numpy()
    regions = hits["regions"] if "regions" in hits.column_names else None
    probabilities = np.full(len(hits), np.nan, np.float32)
    is_negated = np.zeros(len(hits), bool)
    for query_number, tagger in taggers:
        start, end = query_numbers.searchsorted([query_number, query_number + 1])
        if start == end:
            continue
        rows = np.arange(start, end)
        vectors = from_column(hits["embedding"].take(rows))
        row_regions = None if regions is None else regions.take(rows)
        best = tagger.answers(vectors, None, row_regions)["top_k"]
        probabilities[rows] = pc.struct_field(pc.list_flatten(best), "probability")
        is_negated[rows] = tagger.is_negated.any()

    table = hits.select(range(len(LEADING_COLUMNS)))
    table = with_columns(table, probability=pa.array(probabilities, mask=np.isnan(probabilities)))
    if regions is not None:
        has_box = np.asarray(regions.is_valid(), bool) & ~is_negated
        records = records_of(regions.filter(has_box), queries.shape[1])
        # [hits, regions, dim] x [hits, dim] -> [hits, regions]
        scores = np.einsum("rcd,rd->rc", vectors_in(records), queries[query_numbers[has_box]])
        best_records = records[np.arange(len(records)), scores.argmax(1)]
        table = with_columns(table, box=boxes_in(best_records, has_box))

    later_names = hits.column_names[len(LEADING_COLUMNS) :]
    return with_columns(table, **{name: hits[name] for name in later_names if name not in VECTOR_COLUMNS})
