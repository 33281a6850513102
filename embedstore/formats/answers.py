"""The PREDICTIONS and TAGS files. An `AnswerKind` holds all that differs between the two."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError, a_few, check_choice
from embedstore.formats.footer import Space, read_footer, write_footer
from embedstore.formats.index import Index
from embedstore.formats.legacy import answers as legacy
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.labels import LABEL, NONE_OF_THESE
from embedstore.formats.store.metadata import RECORDED
from embedstore.formats.tree import Tree
from embedstore.storage.locations import Location, absolute, listed
from embedstore.tables.parquet import open_parquet, read_parquet
from embedstore.tables.reading import nfc

TEXT = pa.string()
TEXTS = pa.list_(pa.string())
NUMBER = pa.float32()
FLAG = pa.bool_()
CANDIDATE = pa.struct({"id": TEXT, "score": NUMBER, "probability": NUMBER})
HELD_OUT = pa.struct({"label": TEXT, "prediction": TEXT, "accepted": FLAG})

# The reasons why an answer is not accepted.
NONE = "none of these"
NOT_SURE = "not sure"

GPS_COLUMNS = ("latitude", "longitude")  # private, so a file of answers has them only if --column names them

SEVERAL_QUESTIONS = "answers"  # the kind of file that questions.py describes
BATCH_ROWS = 16_384  # rows that are read from a file of answers at a time

# Takes the rows, the user's answers and the classes. Returns the columns to export, starting with the class ids,
# their names and their probabilities.
ExportColumns = Callable[[pa.Table, pa.ChunkedArray, ClassMatcher], dict[str, pa.Array]]


@dataclass(frozen=True)
class AnswerKind:
    """The columns of predictions or of tags, and how they are exported."""

    name: str  # as in the footer
    answers: pa.Schema  # the model's answer
    from_user: pa.Schema  # the columns that come from labels. The first is the user's own answer.
    export_columns: ExportColumns

    @property
    def columns(self) -> pa.Schema:
        """The columns that every file of this kind has."""
        image = [("uri", TEXT), ("path", TEXT), ("label", TEXT)]
        return pa.schema([*image, *self.answers, ("used_for_fit", FLAG), ("source", TEXT), *self.from_user])

    def schema(self, index: Index, top_k: int, rows_schema: pa.Schema, group_by: str | None) -> pa.Schema:
        """Returns a file's schema and footer. The kind's columns come first, then any others of `rows_schema`."""
        extra_fields = [field for field in rows_schema if field.name not in self.columns.names]
        footer = write_footer(
            self.name,
            index.space,
            index_checksum=index.checksum,
            classes=json.dumps(index.class_names),
            top_k=str(top_k),
            others=json.dumps([field.name for field in extra_fields]),
            group_by=group_by or "",
            question=index.question,
            **index.tree.footer(),
        )
        return pa.schema([*self.columns, *extra_fields], footer)

    def delivered(
        self, rows: pa.Table, classes: ClassMatcher, *, user_labels: bool = True, asked: Sequence[str] = ()
    ) -> pa.Table:
        """Returns the rows as they are exported, with one final answer for each image.

        An answer that is not accepted has no class, and the user's own answer has no probability. The columns that
        encode-images recorded are left out unless they are `asked` for, since a place can be private.
        """
        user_answers = self._user_answers(rows, classes, user_labels)
        answers = self.export_columns(rows, user_answers, classes)

        columns = {"path": rows["path"]}
        columns.update(islice(answers.items(), 3))  # ids, names and probabilities. Any others follow `uri`.
        columns["answered_by"] = pc.if_else(user_answers.is_valid(), "user", "model")
        columns["uri"] = rows["uri"]
        columns.update(answers)

        hidden = {*self.columns.names, *RECORDED.names, *answers, "content_hash", "uris", "paths"}
        hidden -= legacy.users_own_columns(rows.column_names)
        extra_names = [name for name in rows.column_names if name not in hidden]
        if group_by := rows.schema.metadata.get(b"group_by"):
            extra_names.append(group_by.decode())
        extra_names.extend(asked)
        for name in extra_names:
            columns[name] = rows[name] if name in rows.column_names else pa.nulls(len(rows))
        return pa.table(columns)

    def _user_answers(self, rows: pa.Table, classes: ClassMatcher, user_labels: bool) -> pa.ChunkedArray:
        """Returns the user's own answer for each row, or null. All are null without `user_labels`."""
        field = self.from_user.field(0)
        if user_labels and field.name in rows.column_names:
            answers = rows[field.name]
        else:
            answers = pa.chunked_array([pa.nulls(len(rows), field.type)])
        return classes.answers(answers) if field.type == TEXT else answers


def _export_predictions(rows: pa.Table, user_labels: pa.ChunkedArray, classes: ClassMatcher) -> dict[str, pa.Array]:
    """Returns each row's class: the user's label, or else the model's prediction if it is accepted."""
    by_user = user_labels.is_valid()
    accepted_ids = pc.if_else(rows["accepted"], rows["prediction"], None)
    ids = pc.coalesce(user_labels, accepted_ids)
    ids = pc.if_else(pc.equal(ids, NONE_OF_THESE), None, ids)
    has_probability = pc.and_(rows["accepted"], user_labels.is_null())
    columns = {
        "prediction": ids,
        "name": _first_names(ids, classes),
        "probability": pc.if_else(has_probability, _rounded(rows["probability"]), None),
    }
    if "reason" in rows.column_names:
        user_reasons = pc.if_else(ids.is_null(), NONE, None)
        columns["reason"] = pc.if_else(by_user, user_reasons, rows["reason"])
    if "ancestor" in rows.column_names:
        columns["ancestor"] = pc.if_else(by_user, ids, rows["ancestor"])
    return columns


def _export_tags(rows: pa.Table, user_tags: pa.ChunkedArray, classes: ClassMatcher) -> dict[str, pa.Array]:
    """Returns each row's tags: the user's, or else the model's."""
    by_user = user_tags.is_valid()
    tags = pc.coalesce(user_tags, rows["tags"]).combine_chunks()
    probabilities = pc.if_else(by_user, None, rows["tag_probabilities"]).combine_chunks()
    columns = {
        "tags": tags,
        "names": pa.ListArray.from_arrays(tags.offsets, _first_names(tags.values, classes)),
        "probabilities": pa.ListArray.from_arrays(probabilities.offsets, _rounded(probabilities.values)),
    }
    if "boxes" in rows.column_names:
        columns["boxes"] = pc.if_else(by_user, None, rows["boxes"])
    return columns


def _first_names(ids: pa.Array, classes: ClassMatcher) -> pa.Array:
    """Returns the first name of each class. An unknown id stands for itself."""
    known_ids = pa.array(list(classes.classes), TEXT)
    first_names = pa.array([names.partition("|")[0] for names in classes.classes.values()], TEXT)
    return pc.coalesce(first_names.take(pc.index_in(ids, known_ids)), ids)


def _rounded(probabilities: pa.Array) -> pa.Array:
    return pa.array(probabilities.to_numpy().astype(float).round(4))


PREDICTIONS = AnswerKind(
    name="predictions",
    answers=pa.schema(
        {"prediction": TEXT, "score": NUMBER, "probability": NUMBER, "top_k": pa.list_(CANDIDATE), "accepted": FLAG}
    ),
    from_user=pa.schema({"user_label": TEXT, "held_out": HELD_OUT}),
    export_columns=_export_predictions,
)
TAGS = AnswerKind(
    name="tags",
    answers=pa.schema({"tags": TEXTS, "tag_probabilities": pa.list_(NUMBER), "top_k": pa.list_(CANDIDATE)}),
    from_user=pa.schema({"user_tags": TEXTS}),
    export_columns=_export_tags,
)
KINDS = {kind.name: kind for kind in (PREDICTIONS, TAGS)}


def recorded_columns(names: Sequence[str]) -> list[str]:
    """Returns the values of --column in lower case. Each must be a column that encode-images records."""
    columns = [name.lower() for name in listed(names)]
    for column in columns:
        check_choice("column", column, RECORDED.names)
    return columns


def check_gps_column(file: str, name: str, columns: Collection[str]) -> None:
    """Raises if `name` is a GPS column that is not among the `columns` of a file of answers."""
    if name in GPS_COLUMNS and name not in columns:
        raise EmbedstoreError(
            f"{file} has no column {name!r}, because GPS positions are left out unless you ask for them. "
            f"Run classify or tag again with --column {name}."
        )


@dataclass(frozen=True)
class AnswersFile:
    """A predictions or tags file, opened for reading."""

    file: str
    kind: AnswerKind
    space: Space
    classes: dict[str, str]  # id -> names
    top_k: int
    columns: list[str]
    others: list[str]  # the columns that it was written with, besides those of its kind
    tree: Tree
    question: str
    group_by: str  # the column whose values the rows stand for, or "" if each row is an image
    is_outdated: bool  # it lacks some of `columns`, which reading it fills in

    @classmethod
    def open(cls, location: Location) -> "AnswersFile":
        """Reads the file's footer. Refuses a file that answers several questions."""
        file = absolute(location)
        # Reading no columns gives a clear error if the file is missing or damaged.
        read_parquet(file, [], fix="Expected a .parquet file that classify or tag wrote.")
        with open_parquet(file) as parquet:
            schema = parquet.schema_arrow
        kind_name = (schema.metadata or {}).get(b"kind", b"").decode()
        if kind_name == SEVERAL_QUESTIONS:
            raise EmbedstoreError(
                f"{location} answers several questions. For this, classify with one --index at a time."
            )
        kind = KINDS.get(kind_name, PREDICTIONS)
        space, footer = read_footer(schema, kind.name, file)

        columns = schema.names
        is_outdated = legacy.is_outdated(columns)
        if is_outdated:
            columns = list(dict.fromkeys([*columns, *kind.columns.names]))
        return cls(
            file=file,
            kind=kind,
            space=space,
            classes={nfc(class_id): names for class_id, names in json.loads(footer["classes"]).items()},
            top_k=int(footer["top_k"]),
            columns=columns,
            others=json.loads(footer.get("others", "[]")),
            tree=Tree.of(footer),
            question=footer.get("question", LABEL),
            group_by=footer.get("group_by", ""),
            is_outdated=is_outdated,
        )

    @property
    def all_names(self) -> dict[str, str]:
        """The names of the classes by id, including the inner classes of a tree."""
        return {**self.tree.names, **self.classes}

    @property
    def select_list(self) -> str:
        """What DuckDB should select from the file, to see all of `columns`."""
        return legacy.UP_TO_DATE_SQL if self.is_outdated else "*"

    def column(self, name: str) -> str:
        """Returns a column's name as the file spells it."""
        check_gps_column(self.file, name.lower(), self.columns)
        for column in [*self.columns, *RECORDED.names]:
            if column.lower() == name.lower():
                return column
        known = a_few([*self.others, "source"], 12)
        raise EmbedstoreError(f"{self.file} has no column {name!r}. It has {known}. After `attach`, classify again.")

    def labels(self) -> set[str]:
        """Returns every label that some row has."""
        labels: set[str] = set()
        for rows in self.scan(["label"]):
            labels.update(rows["label"].unique().drop_null().to_pylist())
        return labels

    def scan(self, columns: list[str]) -> Iterator[pa.Table]:
        """Yields these columns in batches, each with the file's footer. An empty file yields one empty batch."""
        with open_parquet(self.file) as parquet:
            schema = parquet.schema_arrow
            if parquet.metadata.num_rows:
                stored_columns = schema.names if self.is_outdated else columns
                batches = parquet.iter_batches(BATCH_ROWS, columns=stored_columns)
            else:
                batches = [schema.empty_table()]
            for batch in batches:
                rows = pa.table(batch)
                if self.is_outdated:
                    rows = legacy.up_to_date(rows, self.kind.columns)
                yield rows.select(columns).replace_schema_metadata(schema.metadata)
