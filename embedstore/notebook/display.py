"""Shows a store's summary, and the images of any table, as HTML in a notebook."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import jinja2
import pyarrow as pa

from embedstore.analysis.html_pages import thumbnails
from embedstore.errors import EmbedstoreError, a_few, check_count
from embedstore.formats.questions import SUFFIXES
from embedstore.formats.store.reader import Snapshot
from embedstore.sources.fetch import recall_credentials
from embedstore.storage.credentials import redacted
from embedstore.storage.locations import listed
from embedstore.tables.in_memory import Tabular, arrow_table
from embedstore.tables.writing import with_short_floats

SIDE = 160  # pixels, of the square that a picture is fitted into
MAX_LABELS_SHOWN = 10
MAX_CAPTION_LENGTH = 200  # characters of one value
# The columns that make the caption by default, where the table has them.
CAPTION_COLUMNS = ("path", "group", "keep", "label", "prediction", "tags", "before", "after", "lost", "gained")
SCORE_COLUMNS = ("probability", "score")  # the first of these that a row has comes last in its caption

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("embedstore.notebook"),
    autoescape=True,
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
)


@dataclass(frozen=True)
class Gallery:
    """The pictures of a table's first rows. A notebook shows it when it is the value of a cell."""

    images: int
    html: str = field(repr=False)

    def _repr_html_(self) -> str:
        return self.html


def show(table: Tabular, *, columns: Sequence[str] | None = None, limit: int = 48) -> Gallery:
    """Returns the images of a table with a `uri` column, for a notebook to display. It may be a `Store` too.

    Only the first `limit` rows are shown. `columns` make the captions: by default, the path and any label or answer.
    """
    check_count("limit", limit)
    if not isinstance(table, Tabular):
        raise EmbedstoreError(f"show was given a {type(table).__name__}. Expected a table, or a Store.")
    all_rows = _first_rows(table, limit + 1)
    captions = None if columns is None else listed(columns)
    for name in ["uri", *(captions or ())]:
        if name not in all_rows.column_names:
            raise EmbedstoreError(f"The table has no column {name!r}. It has {a_few(all_rows.column_names, 12)}.")

    rows = with_short_floats(all_rows[:limit]).to_pylist()
    recall_credentials({row["source"] for row in rows if row.get("source") and str(row["uri"]).startswith("http")})
    pictures = thumbnails({row["uri"] for row in rows if row["uri"]}, SIDE, square=False)
    figures = [
        {"uri": redacted(row["uri"] or ""), "picture": pictures.get(row["uri"]), "caption": _caption(row, captions)}
        for row in rows
    ]
    html = TEMPLATES.get_template("gallery.html").render(figures=figures, side=SIDE, has_more=len(all_rows) > limit)
    return Gallery(len(rows), html)


def summary_html(store: Snapshot, where: str | None) -> str:
    """Describes the images that meet a condition: their number, model, labels and columns. It reads no image."""
    images = 0
    labels: Counter[str] = Counter()
    for rows in store.scan(["label"], where):
        images += len(rows)
        for entry in rows["label"].drop_null().value_counts().to_pylist():
            labels[entry["values"]] += entry["counts"]
    return TEMPLATES.get_template("summary.html").render(
        root=redacted(store.root),
        where=where,
        images=images,
        space=store.space,
        labelled=labels.total(),
        labels=labels.most_common(MAX_LABELS_SHOWN),
        other_labels=max(0, len(labels) - MAX_LABELS_SHOWN),
        columns={name: str(store.type_of(name)) for name in store.user_columns},
    )


def _first_rows(table: Tabular, count: int) -> pa.Table:
    """Returns a table's first rows as Arrow. Of a store or a DataFrame, no more than that is read or converted."""
    if hasattr(table, "head"):
        table = table.head(count)
    return arrow_table(table)[:count]


def _caption(row: dict[str, object], columns: Sequence[str] | None) -> list[tuple[str, str]]:
    """Returns the name and the text of each value that goes under a row's picture."""
    if columns is None:
        columns = _default_caption_columns(row)
    return [(name, _text(name, row[name])) for name in columns]


def _default_caption_columns(row: dict[str, object]) -> list[str]:
    """Returns the columns with a row's path, label and answer, or with its answer to each of several questions."""
    columns = [name for name in CAPTION_COLUMNS if row.get(name) is not None]
    scores = [name for name in SCORE_COLUMNS if row.get(name) is not None]
    columns += scores[:1]
    if row.get("accepted") is False:
        columns.append("accepted")

    for question in row:
        probability = question + SUFFIXES["probability"]
        accepted = question + SUFFIXES["accepted"]
        if probability in row:
            columns += [question, probability]
        if row.get(accepted) is False:
            columns.append(accepted)
    return list(dict.fromkeys(columns))


def _text(column: str, value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float) and column.endswith(SCORE_COLUMNS):
        return f"{value:.3f}"
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return redacted(text)[:MAX_CAPTION_LENGTH]
