"""The PREDICTIONS and TAGS files, which differ only in their answer columns."""

import json
from dataclasses import dataclass

import pyarrow as pa

from embedstore.files.locations import Location, absolute
from embedstore.files.parquet import open_parquet, read_parquet
from embedstore.files.tables import nfc
from embedstore.formats.footer import Space, read_footer, write_footer
from embedstore.formats.index import Index

CANDIDATE = pa.struct([("id", pa.string()), ("score", pa.float32()), ("probability", pa.float32())])
HELD_OUT = pa.struct([("label", pa.string()), ("prediction", pa.string()), ("accepted", pa.bool_())])

ONE_CLASS = pa.schema(
    [
        ("prediction", pa.string()),
        ("score", pa.float32()),
        ("probability", pa.float32()),
        ("top_k", pa.list_(CANDIDATE)),
        ("accepted", pa.bool_()),
    ]
)
TAGS = pa.schema(
    [("tags", pa.list_(pa.string())), ("tag_probabilities", pa.list_(pa.float32())), ("top_k", pa.list_(CANDIDATE))]
)


def file_schema(answers: pa.Schema, index: Index, top_k: int) -> pa.Schema:
    """`answers` is ONE_CLASS or TAGS."""
    is_tags = answers is TAGS
    from_user = (
        [("user_tags", pa.list_(pa.string()))] if is_tags else [("user_label", pa.string()), ("held_out", HELD_OUT)]
    )
    return pa.schema(
        [
            *((name, pa.string()) for name in ("uri", "path", "label")),
            *answers,
            ("used_for_fit", pa.bool_()),
            ("source", pa.string()),
            *from_user,
        ],
        metadata=write_footer(
            "tags" if is_tags else "predictions",
            index.space,
            index_checksum=index.checksum,
            classes=json.dumps(index.class_names),
            top_k=str(top_k),
        ),
    )


@dataclass(frozen=True)
class Predictions:
    """A file of either kind."""

    file: str
    space: Space
    classes: dict[str, str]  # id -> name
    top_k: int
    columns: list[str]

    @property
    def is_tags(self) -> bool:
        return "tags" in self.columns

    @classmethod
    def open(cls, location: Location) -> "Predictions":
        read_parquet(file := absolute(location), [], fix="Expected a .parquet file that classify or tag wrote.")
        with open_parquet(file) as opened:
            schema = opened.schema_arrow
        space, footer = read_footer(schema, "tags" if "tags" in schema.names else "predictions", file)
        classes = {nfc(key): name for key, name in json.loads(footer["classes"]).items()}
        return cls(file, space, classes, int(footer["top_k"]), schema.names)
