"""The promises of the store's format, checked file by file."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import Damaged, EmbedstoreError
from embedstore.formats.footer import Space, read_footer
from embedstore.formats.store.hash_index import HashIndex, uri_keys
from embedstore.formats.store.reader import parquet_files
from embedstore.formats.store.rows import embeddings_schema
from embedstore.storage.locations import storage_for
from embedstore.tables.parquet import read_parquet
from embedstore.vectors import from_column


def usual_space(root: str, parts: list[str]) -> Space:
    """That of most parts. A newer format is refused here, and never mistaken for damage."""
    spaces = []
    for part in parts:
        try:
            spaces.append(read_footer(read_parquet(part, []).schema, "store", part)[0])
        except Damaged:
            continue
    if not spaces:  # the failures file has the same footer
        for file in parquet_files(f"{root}/failures")[:1]:
            spaces.append(read_footer(read_parquet(file, []).schema, "failures", file)[0])
    if not spaces:
        raise EmbedstoreError(f"No file of {root} says which model it is of. Encode into a new store.")
    usual = Counter(space.id for space in spaces).most_common(1)[0][0]
    return next(space for space in reversed(spaces) if space.id == usual)


def check_part(table: pa.Table, part: str, space: Space, seen: HashIndex) -> int:
    """The number of rows, which are added to `seen`, if the part is sound."""
    if (found := read_footer(table.schema, "store", part)[0]).id != space.id:
        raise Damaged(part, f"it is of the model {found}, and the store of {space}")
    if not table.schema.equals(embeddings_schema(space)):
        raise Damaged(part, "its columns are not the store's")
    if nulls := [name for name in table.column_names if name != "label" and table[name].null_count]:
        raise Damaged(part, f"{nulls[0]} is null in some rows")
    if not pc.all(pc.match_substring_regex(table["content_hash"], "^[0-9a-f]{64}$"), min_count=0).as_py():
        raise Damaged(part, "a content_hash is no SHA-256")

    uris = table["uri"].to_pylist()
    with np.errstate(all="ignore"):
        is_unit = np.abs(np.linalg.norm(from_column(table["embedding"]), axis=1) - 1) < 1e-3  # false for NaN too
    if not is_unit.all():
        raise Damaged(part, f"the vector of {uris[is_unit.argmin()]} is not finite and of unit length")
    keys, checks = uri_keys(uris)
    asked, found_checks = seen.find(keys)
    twice = [uri for uri, count in Counter(uris).items() if count > 1]
    if twice := twice or [uris[n] for n in asked[found_checks == checks[asked]]]:
        raise Damaged(part, f"{twice[0]} is in the store twice")
    seen.add(keys, checks)
    return len(table)


def check_tables(folder: str, key: str = "uri") -> dict[str, str]:
    faults = {}
    for file in parquet_files(folder):
        try:
            if key not in read_parquet(file).column_names:
                faults[file] = f"it has no column {key}"
        except Damaged as error:
            faults[file] = error.reason
    return faults


def check_failures(folder: str) -> dict[str, str]:
    if not storage_for(folder).exists(file := f"{folder}/failures.parquet"):
        return {file: "it is missing"}
    return check_tables(folder)
