"""The PREDICTIONS file."""

import json
from dataclasses import dataclass

import pyarrow as pa

from embedstore.files.locations import Location, absolute
from embedstore.files.parquet import read_parquet
from embedstore.files.tables import nfc
from embedstore.formats.footer import Space, read_footer, write_footer
from embedstore.formats.index import Index

CANDIDATE = pa.struct([("id", pa.string()), ("score", pa.float32()), ("probability", pa.float32())])


def predictions_schema(index: Index, top_k: int) -> pa.Schema:
    names = {key: name for key, name, other in zip(index.ids, index.names, index.background, strict=True) if not other}
    return pa.schema(
        [
            ("uri", pa.string()),
            ("path", pa.string()),
            ("label", pa.string()),
            ("prediction", pa.string()),
            ("score", pa.float32()),
            ("probability", pa.float32()),
            ("top_k", pa.list_(CANDIDATE)),
            ("accepted", pa.bool_()),
            ("used_for_fit", pa.bool_()),
        ],
        metadata=write_footer(
            "predictions", index.space, index_checksum=index.checksum, classes=json.dumps(names), top_k=str(top_k)
        ),
    )


@dataclass(frozen=True)
class Predictions:
    file: str
    space: Space
    classes: dict[str, str]  # id -> name
    top_k: int

    @classmethod
    def open(cls, location: Location) -> "Predictions":
        schema = read_parquet(file := absolute(location), [], fix="Expected a file that classify wrote.").schema
        space, footer = read_footer(schema, "predictions", file)
        return cls(
            file, space, {nfc(key): name for key, name in json.loads(footer["classes"]).items()}, int(footer["top_k"])
        )
