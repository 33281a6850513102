"""Turns the rows of a list into what the page shows of each, and into the rows of a download."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from embedstore.formats.store.fragments import FILE_URI, split_row
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.value_types import MAX_EXACT_INTEGER
from embedstore.tables.writing import jsonable, with_short_floats
from embedstore.vectors import Indices, with_columns
from embedstore.web import visitor
from embedstore.web.browse.results import Results
from embedstore.web.collection import Collection, Located
from embedstore.web.site import Site

CARD_COLUMNS = ["uri", "path", "width", "height"]
ROWS_LOCATED_AT_ONCE = 1 << 16  # For a download.
ROWS_WRITTEN_AT_ONCE = 1 << 12

Card = dict[str, Any]


def make_cards(site: Site, results: Results, start: int, end: int, store: Snapshot) -> list[Card]:
    """Returns a card for each image in a range of the list that is still in the store."""
    located = site.collection.locate(store, results.keys[start:end])
    field_names = visitor.visible_columns([*store.user_columns, *_recorded_columns(store)])
    names = [*CARD_COLUMNS, "source", *field_names]
    if store.fragment_kinds:
        names.append("version")
    table = site.collection.table(store, located.rows, names)
    site.pictures.prefetch(table)

    cards = []
    rows = with_short_floats(table).to_pylist()
    for position, row, answers in zip(located.positions, rows, _answers(site.collection, located, store), strict=True):
        card = {"position": start + int(position), **{name: row[name] for name in CARD_COLUMNS}, "answers": answers}
        card["fields"] = [(name, _for_javascript(row[name])) for name in field_names if row[name] is not None]
        if store.fragment_kinds:
            card |= _describe_fragment(row["uri"], row["version"], store)
        if results.ranking:
            rank = results.ranks[card["position"]]
            card["strength"] = float(results.ranking.strengths[rank])
            card["box"] = results.ranking.boxes[rank].as_py()
        cards.append(card)
    return sorted(cards, key=lambda card: card["position"])


def answers_by_position(collection: Collection, results: Results, end: int, store: Snapshot) -> dict[int, list[Card]]:
    """Returns the present answers of the first images of the list."""
    located = collection.locate(store, results.keys[:end])
    return dict(zip(located.positions.tolist(), _answers(collection, located, store), strict=True))


def exported(collection: Collection, keys: Indices) -> Iterator[pa.Table]:
    """Yields exactly the rows with these keys, in their order and in the columns of `export`.

    If one has left the store, that is raised before the first table.
    """
    collection.fresh(partial(collection.locate_all, keys))
    first_snapshot = collection.store.now()  # It fixes the columns, since the headings come first.
    other_columns = [*first_snapshot.fragment_columns, *first_snapshot.user_columns]

    def read(some_keys: Indices, store: Snapshot) -> pa.Table:
        located = collection.locate_all(some_keys, store)
        return _exported_rows(collection, located, other_columns, store).take(np.argsort(located.positions))

    for start in range(0, max(1, len(keys)), ROWS_LOCATED_AT_ONCE):
        table = visitor.visible(collection.fresh(partial(read, keys[start : start + ROWS_LOCATED_AT_ONCE])))
        for offset in range(0, max(1, len(table)), ROWS_WRITTEN_AT_ONCE):
            yield table.slice(offset, ROWS_WRITTEN_AT_ONCE)


def _exported_rows(collection: Collection, located: Located, other_columns: list[str], store: Snapshot) -> pa.Table:
    """Returns rows with the first question's answers, those of the later ones, and some stored columns."""
    stored = collection.table(store, located.rows, ["uri", "path", "label", *other_columns])
    first_question, *later_questions = collection.questions
    if not first_question.index:
        return stored

    answers = collection.gather(store, located.rows, partial(first_question.answers, store))
    after_answered_by = answers.column_names.index("answered_by") + 1
    table = answers.add_column(after_answered_by, "uri", stored["uri"]).add_column(0, "path", stored["path"])
    columns = {name: stored[name] for name in other_columns}
    for question in later_questions:
        answers = collection.gather(store, located.rows, partial(question.answers, store))
        columns[question.name] = answers["prediction"]
        columns[f"{question.name}_probability"] = answers["probability"]
    return with_columns(table, **columns)


def _answers(collection: Collection, located: Located, store: Snapshot) -> list[list[Card]]:
    """Returns for each row its stored `label` and its answer, for each question in turn."""
    by_question = []
    for question in collection.questions:
        answers = collection.gather(store, located.rows, partial(question.answers, store))
        labels = collection.gather(store, located.rows, partial(question.labels, store))
        by_question.append(with_columns(answers, label=labels["label"]).to_pylist())
    return [list(answers) for answers in zip(*by_question, strict=True)]


def _describe_fragment(uri: str, version: str, store: Snapshot) -> Card:
    """Returns a row's `fragment`, such as `t=12.5`, and the `file_uri` by which its file's other rows are found."""
    file_uri, fragment = split_row(uri, version)
    can_filter = FILE_URI in store.fragment_columns  # A user's column of that name hides it.
    return {"fragment": fragment, "file_uri": file_uri if can_filter else None}


def _recorded_columns(store: Snapshot) -> list[str]:
    return [name for name in store.metadata.names if name not in store.user_columns]


def _for_javascript(value: object) -> object:
    """Returns a value for JSON. An integer that JavaScript would round, such as a long id, becomes text."""
    if isinstance(value, list):
        return [_for_javascript(item) for item in value]
    if isinstance(value, int) and abs(value) >= MAX_EXACT_INTEGER:
        return str(value)
    return jsonable(value)
