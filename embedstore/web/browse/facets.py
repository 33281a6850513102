"""Counts what the sidebar shows: the values of a text column or a question, and the range of numbers or dates.

A column's counts follow the search and every filter but its own. So they say what ticking another value would add.
"""

from collections.abc import Container, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.fragments import FILE_URI
from embedstore.formats.store.metadata import RECORDED
from embedstore.formats.store.reader import Snapshot
from embedstore.web.browse.results import Results
from embedstore.web.collection import Collection
from embedstore.web.filters import MAX_CHOICES, ColumnFilter, as_days, contains

HISTOGRAM_BARS = 28
MAX_OPEN_COLUMNS = 10  # The sidebar starts with so many columns unfolded, beside the questions.
MAX_FIND_LENGTH = 1000
# A column with more values than this, and fewer rows for each, is taken for ids such as SKUs. It starts folded.
MIN_DISTINCT_IDS = 30
ROWS_PER_ID = 5
OPEN_RECORDED_COLUMNS = ("taken", "camera")


class FacetRequest(NamedTuple):
    """Asks for the counts of one column."""

    column: str
    find: str  # Only the values that contain this are listed.
    limit: int  # So many of the most common are listed, and any that a filter has ticked.


def parse_requests(raw: object, columns: Container[str]) -> list[FacetRequest]:
    """Returns the requests in a client's list of objects. Each must name one of `columns`."""
    problem = f"Expected facets as a JSON list of objects with column, find and a limit of up to {MAX_CHOICES:,}."
    if not isinstance(raw, list):
        raise EmbedstoreError(problem)
    requests = {}
    for entry in raw:
        match entry:
            case {"column": str(column), "find": str(find), "limit": int(limit)} if 0 < limit <= MAX_CHOICES:
                requests[column] = FacetRequest(column, find[:MAX_FIND_LENGTH], limit)
            case _:
                raise EmbedstoreError(problem)
        if column not in columns:
            raise EmbedstoreError(f"There is no column {column!r} to count. Reload the page.")
    return list(requests.values())


def describe_facets(collection: Collection, store: Snapshot) -> list[dict[str, Any]]:
    """Returns the sidebar's sections in order: each one's column, title and kind, and whether it starts unfolded."""
    facets = []
    for question in collection.questions:
        facets.append(_section(collection.answer_column(question), question.title, "values", is_open=True))

    question_names = {question.name for question in collection.questions}
    user_columns = [name for name in store.user_columns if name not in question_names]
    recorded = [name for name in RECORDED.names if name in store.metadata.names]
    open_count = 0
    for name in [*user_columns, *store.fragment_columns, *recorded, "width", "height", "path"]:
        kind = _kind_of(collection.part_column(store, store.files[0], name).type)
        if not kind:
            continue
        may_open = name in user_columns or name in OPEN_RECORDED_COLUMNS
        is_open = may_open and open_count < MAX_OPEN_COLUMNS and _is_worth_opening(collection, store, name)
        open_count += is_open
        title = "file" if name == FILE_URI and name not in user_columns else name
        facets.append(_section(name, title, kind, is_open=is_open))

    for question in collection.questions:
        if question.index:
            suffix = f" ({question.title})" if len(collection.questions) > 1 else ""
            stored_column = "label" if question is collection.questions[0] else question.name
            facets.append(_section(collection.answer_column(question, "answered_by"), f"answered by{suffix}", "values"))
            if stored_column in collection.filterable_columns(store):
                facets.append(_section(stored_column, f"stored label{suffix}", "values"))
    return facets


def count_facets(
    collection: Collection, results: Results, cut: float, requests: Sequence[FacetRequest], store: Snapshot
) -> dict[str, dict[str, Any]]:
    """Returns the counts for each requested column. Under a search, only the rows as strong as `cut` count."""
    rows = None
    if ranking := results.ranking:
        rows = collection.locate(store, ranking.keys[ranking.strengths >= cut]).rows
    read = cache(lambda name: collection.column(store, name, rows))
    verdicts = [(test.column, test.matches(read(test.column))) for test in results.filters]
    class_names = {collection.answer_column(question): question.class_names for question in collection.questions}

    facets = {}
    for request in requests:
        cells = read(request.column)
        kind = _kind_of(cells.type)
        if other_verdicts := [passes for column, passes in verdicts if column != request.column]:
            cells = cells.filter(np.logical_and.reduce(other_verdicts))
        if kind == "values":
            ticked = _ticked_values(results.filters, request.column)
            facets[request.column] = _count_values(cells, request, ticked, class_names.get(request.column, {}))
        elif kind:
            facets[request.column] = _count_range(cells)
    return facets


def _section(column: str, title: str, kind: str, *, is_open: bool = False) -> dict[str, Any]:
    return {"column": column, "title": title, "kind": kind, "is_open": is_open}


def _kind_of(column_type: pa.DataType) -> str | None:
    """Returns how the sidebar shows a column: by its `values`, as a range of `numbers` or `days`, or not at all."""
    if pa.types.is_list(column_type):
        return "values" if _kind_of(column_type.value_type) and not pa.types.is_nested(column_type.value_type) else None
    if pa.types.is_integer(column_type) or pa.types.is_floating(column_type):
        return "numbers"
    if pa.types.is_date(column_type) or pa.types.is_timestamp(column_type):
        return "days"
    if column_type in (pa.string(), pa.bool_(), pa.null()):
        return "values"
    return None


def _is_worth_opening(collection: Collection, store: Snapshot, name: str) -> bool:
    """Says whether a column has values, and not merely ids, to judge by the first part that has any."""
    for part in store.files:
        cells = collection.part_column(store, part, name).drop_null()
        if len(cells) and cells.type == pa.string():
            return len(cells.unique()) <= max(MIN_DISTINCT_IDS, len(cells) // ROWS_PER_ID)
        if len(cells):
            return True
    return False


def _ticked_values(filters: Sequence[ColumnFilter], column: str) -> list[str]:
    lists = [test.value for test in filters if test.column == column and isinstance(test.value, list)]
    return [value for values in lists for value in values if isinstance(value, str)]


def _count_values(
    cells: pa.ChunkedArray, request: FacetRequest, ticked: list[str], class_names: Mapping[str, str]
) -> dict[str, Any]:
    """Returns the most common values with their counts, how many others there are, and the count of empty cells.

    A class or a ticked value is listed even if no row has it.
    """
    values, counts = pc.value_counts(_texts_in(cells)).flatten()
    table = pa.table({"value": values, "count": counts})
    if expected := list(dict.fromkeys([*class_names, *ticked])):
        zeros = pa.table({"value": expected, "count": np.zeros(len(expected), np.int64)})
        seen = values.filter(pc.is_in(values, zeros["value"]))
        table = pa.concat_tables([table, zeros.filter(pc.invert(pc.is_in(zeros["value"], seen)))])

    found = table
    if request.find:
        names = table["value"]
        if class_names:
            names = pa.chunked_array([[class_names.get(value, value) for value in names.to_pylist()]])
        found = table.filter(contains(names, request.find))
    order = [("count", "descending"), ("value", "ascending")]
    commonest = found.take(pc.select_k_unstable(found, request.limit, order)) if len(found) else found
    ticked_rows = table.filter(pc.is_in(table["value"], pa.array(ticked, pa.string())))
    listed = {row["value"]: row["count"] for row in commonest.to_pylist() + ticked_rows.to_pylist()}
    return {"values": list(listed.items()), "more": len(found) - len(commonest), "empty": cells.null_count}


def _texts_in(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns the values of a column as text, without the empty ones. A list gives each of its items once."""
    if pa.types.is_list(cells.type):
        items = pa.table({"row": pc.list_parent_indices(cells), "item": pc.list_flatten(cells).cast(pa.string())})
        cells = items.group_by(["row", "item"], use_threads=False).aggregate([])["item"]
    return cells.cast(pa.string()).drop_null()


def _count_range(cells: pa.ChunkedArray) -> dict[str, Any]:
    """Returns the least and the greatest value as text, a histogram between them, and the count of empty cells."""
    present = cells.drop_null()
    if pa.types.is_temporal(cells.type):
        present = as_days(present)
        numbers = present.cast(pa.int32()).to_numpy()
    else:
        present = present.filter(pc.is_finite(present))
        numbers = present.to_numpy()
    if not len(present):
        return {"min": None, "max": None, "bars": [], "empty": cells.null_count}

    least, greatest = numbers.argmin(), numbers.argmax()
    span = [float(numbers[least]), float(numbers[greatest])]
    bar_count = HISTOGRAM_BARS
    if numbers.dtype.kind != "f":
        span[1] += 1  # so that each whole number has the same room
        bar_count = min(bar_count, max(1, int(span[1] - span[0])))
    bar_numbers = np.interp(numbers, span, [0, bar_count]).astype(np.int64).clip(max=bar_count - 1)
    extremes = present.take([least, greatest]).cast(pa.string()).to_pylist()
    bars = np.bincount(bar_numbers, minlength=bar_count).tolist()
    return {"min": extremes[0], "max": extremes[1], "bars": bars, "empty": cells.null_count}
