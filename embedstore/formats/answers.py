"""The PREDICTIONS and TAGS files. An `AnswerKind` holds all that differs between the two."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import EmbedstoreError, a_few
from embedstore.formats.footer import Space, read_footer, write_footer
from embedstore.formats.index import Index
from embedstore.formats.legacy import answers as legacy
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.labels import LABEL, NONE_OF_THESE
from embedstore.formats.store.metadata import RECORDED
from embedstore.formats.tree import Tree
from embedstore.storage.locations import Location, absolute
from embedstore.tables.parquet import open_parquet, read_parquet
from embedstore.tables.reading import nfc

TEXT, TEXTS, NUMBER, FLAG = pa.string(), pa.list_(pa.string()), pa.float32(), pa.bool_()
NONE, NOT_SURE = "none of these", "not sure"  # why an answer is not accepted
SEVERAL_QUESTIONS = "answers"  # the kind of file that `questions` describes
CANDIDATE = pa.struct({"id": TEXT, "score": NUMBER, "probability": NUMBER})
HELD_OUT = pa.struct({"label": TEXT, "prediction": TEXT, "accepted": FLAG})


@dataclass(frozen=True)
class AnswerKind:
    name: str  # as in the footer
    answers: pa.Schema  # what the model says
    from_user: pa.Schema  # what the labels say. The first column is the user's own answer.
    handed_over: Callable[[pa.Table, pa.ChunkedArray, ClassMatcher], dict[str, pa.Array]]  # the first holds the ids

    @property
    def columns(self) -> pa.Schema:
        named = [(name, TEXT) for name in ("uri", "path", "label")]
        return pa.schema([*named, *self.answers, ("used_for_fit", FLAG), ("source", TEXT), *self.from_user])

    def schema(self, index: Index, top_k: int, found: pa.Schema, group_by: str | None) -> pa.Schema:
        """Its own columns, and then any others that were `found`."""
        others = [field for field in found if field.name not in self.columns.names]
        about = {"index_checksum": index.checksum, "classes": json.dumps(index.class_names), "top_k": str(top_k)}
        about |= {"others": json.dumps([field.name for field in others]), "group_by": group_by or ""}
        about["question"] = index.question
        return pa.schema([*self.columns, *others], write_footer(self.name, index.space, **about, **index.tree.footer()))

    def delivered(
        self, rows: pa.Table, classes: ClassMatcher, *, user_labels: bool = True, asked: Sequence[str] = ()
    ) -> pa.Table:
        """An answer that is not accepted has no class, and the user's own has no probability. The columns that
        encode-images recorded are left out unless `asked` for, since a place can be private."""
        given = self.from_user.field(0)
        has_own = user_labels and given.name in rows.column_names
        own = rows[given.name] if has_own else pa.chunked_array([pa.nulls(len(rows), given.type)])
        if given.type == TEXT:
            own = classes.answers(own)
        answers, by = self.handed_over(rows, own, classes), pc.if_else(own.is_valid(), "user", "model")
        hidden = {*self.columns.names, *RECORDED.names, *answers, "uris", "paths"}
        shown = [name for name in rows.column_names if name not in hidden]
        shown += [*filter(None, [rows.schema.metadata.get(b"group_by", b"").decode()]), *asked]
        others = {name: rows[name] if name in rows.column_names else pa.nulls(len(rows)) for name in shown}
        first = dict(islice(answers.items(), 3))
        return pa.table({"path": rows["path"], **first, "answered_by": by, "uri": rows["uri"]} | answers | others)


def _one_class(rows: pa.Table, own: pa.ChunkedArray, classes: ClassMatcher) -> dict[str, pa.Array]:
    ids = pc.coalesce(own, pc.if_else(rows["accepted"], rows["prediction"], None))
    ids = pc.if_else(pc.equal(ids, NONE_OF_THESE), None, ids)
    chances = pc.if_else(pc.and_(rows["accepted"], own.is_null()), _rounded(rows["probability"]), None)
    answers = {"prediction": ids, "name": _names(ids, classes), "probability": chances}
    if "reason" in rows.column_names:
        answers["reason"] = pc.if_else(own.is_valid(), pc.if_else(ids.is_null(), NONE, None), rows["reason"])
    has_tree = "ancestor" in rows.column_names
    return answers | {"ancestor": pc.if_else(own.is_valid(), ids, rows["ancestor"])} if has_tree else answers


def _several(rows: pa.Table, own: pa.ChunkedArray, classes: ClassMatcher) -> dict[str, pa.Array]:
    tags = pc.coalesce(own, rows["tags"]).combine_chunks()
    chances = pc.if_else(own.is_valid(), None, rows["tag_probabilities"]).combine_chunks()
    boxes = {"boxes": pc.if_else(own.is_valid(), None, rows["boxes"])} if "boxes" in rows.column_names else {}
    return {
        "tags": tags,
        "names": pa.ListArray.from_arrays(tags.offsets, _names(tags.values, classes)),
        "probabilities": pa.ListArray.from_arrays(chances.offsets, _rounded(chances.values)),
    } | boxes


def _names(ids: pa.Array, classes: ClassMatcher) -> pa.Array:
    """Each class's first name."""
    names = pa.array([name.partition("|")[0] for name in classes.classes.values()], TEXT)
    return pc.coalesce(names.take(pc.index_in(ids, pa.array(list(classes.classes), TEXT))), ids)


def _rounded(probabilities: pa.Array) -> pa.Array:
    return pa.array(probabilities.to_numpy().astype(float).round(4))


PREDICTIONS = AnswerKind(
    "predictions",
    pa.schema(
        {"prediction": TEXT, "score": NUMBER, "probability": NUMBER, "top_k": pa.list_(CANDIDATE), "accepted": FLAG}
    ),
    pa.schema({"user_label": TEXT, "held_out": HELD_OUT}),
    _one_class,
)
TAGS = AnswerKind(
    "tags",
    pa.schema({"tags": TEXTS, "tag_probabilities": pa.list_(NUMBER), "top_k": pa.list_(CANDIDATE)}),
    pa.schema({"user_tags": TEXTS}),
    _several,
)
KINDS = {each.name: each for each in (PREDICTIONS, TAGS)}


@dataclass(frozen=True)
class AnswersFile:
    file: str
    kind: AnswerKind
    space: Space
    classes: dict[str, str]  # id -> names
    top_k: int
    columns: list[str]
    others: list[str]  # the columns that it was written with, besides those of its kind
    tree: Tree
    question: str
    is_outdated: bool  # it lacks some of `columns`, which reading it fills in

    @property
    def all_names(self) -> dict[str, str]:
        return {**self.tree.names, **self.classes}

    def column(self, name: str) -> str:
        """As the file spells it."""
        for each in (each for each in [*self.columns, *RECORDED.names] if each.lower() == name.lower()):
            return each
        known = a_few([*self.others, "source"], 12)
        raise EmbedstoreError(f"{self.file} has no column {name!r}. It has {known}. After `attach`, classify again.")

    @classmethod
    def open(cls, location: Location) -> "AnswersFile":
        read_parquet(file := absolute(location), [], fix="Expected a .parquet file that classify or tag wrote.")
        with open_parquet(file) as opened:
            schema = opened.schema_arrow
        name = (schema.metadata or {}).get(b"kind", b"").decode()
        if name == SEVERAL_QUESTIONS:
            raise EmbedstoreError(
                f"{location} answers several questions. For this, classify with one --index at a time."
            )
        kind = KINDS.get(name, PREDICTIONS)
        space, footer = read_footer(schema, kind.name, file)
        classes = {nfc(key): name for key, name in json.loads(footer["classes"]).items()}
        is_outdated = legacy.is_outdated(schema.names)
        return cls(
            file,
            kind,
            space,
            classes,
            int(footer["top_k"]),
            list(dict.fromkeys([*schema.names, *kind.columns.names])) if is_outdated else schema.names,
            json.loads(footer.get("others", "[]")),
            Tree.of(footer),
            footer.get("question", LABEL),
            is_outdated,
        )

    @property
    def select_list(self) -> str:
        """What DuckDB should select from the file, to see all of `columns`."""
        return legacy.UP_TO_DATE_SQL if self.is_outdated else "*"

    def labels(self) -> set[str]:
        return {label for rows in self.scan(["label"]) for label in rows[0].unique().drop_null().to_pylist()}

    def scan(self, columns: list[str]) -> Iterator[pa.Table]:
        with open_parquet(self.file) as opened:
            schema = opened.schema_arrow
            stored = schema.names if self.is_outdated else columns
            batches = (
                opened.iter_batches(16_384, columns=stored) if opened.metadata.num_rows else [schema.empty_table()]
            )
            for batch in batches:
                rows = legacy.up_to_date(pa.table(batch), self.kind.columns) if self.is_outdated else pa.table(batch)
                yield rows.select(columns).replace_schema_metadata(schema.metadata)
