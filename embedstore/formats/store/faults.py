"""Checks the promises of the store's format, file by file."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import Damaged, EmbedstoreError
from embedstore.formats.footer import Space, read_footer
from embedstore.formats.store.files import parquet_files
from embedstore.formats.store.hash_index import HashIndex, uri_keys
from embedstore.formats.store.rows import IMPORTED, embeddings_schema
from embedstore.storage.locations import storage_for
from embedstore.tables.parquet import read_parquet
from embedstore.vectors import from_column

MAX_LENGTH_ERROR = 1e-3  # by which the length of a stored vector may differ from 1
UNKNOWN_IF_IMPORTED = ("size", "width", "height")


def usual_space(root: str, parts: list[str]) -> Space:
    """Returns the space of most parts. A newer format is refused here, and never mistaken for damage."""
    spaces = []
    for part in parts:
        try:
            spaces.append(_space_of(part, "store"))
        except Damaged:
            continue
    if spaces:
        usual_id, _ = Counter(space.id for space in spaces).most_common(1)[0]
        return next(space for space in reversed(spaces) if space.id == usual_id)
    if failure_files := parquet_files(f"{root}/failures"):  # which have the same footer
        return _space_of(failure_files[0], "failures")
    raise EmbedstoreError(f"No file of {root} says which model it is of. Encode into a new store.")


def _space_of(file: str, kind: str) -> Space:
    space, _ = read_footer(read_parquet(file, []).schema, kind, file)
    return space


def check_part(table: pa.Table, part: str, space: Space, seen: HashIndex) -> int:
    """Raises Damaged if the part is not sound. Otherwise adds its uris to `seen`, and returns its number of rows."""
    part_space, _ = read_footer(table.schema, "store", part)
    if part_space.id != space.id:
        raise Damaged(part, f"it is of the model {part_space}, and the store of {space}")
    if not table.schema.equals(embeddings_schema(space)):
        raise Damaged(part, "its columns are not the store's")
    for name in table.column_names:
        if name in UNKNOWN_IF_IMPORTED:
            values = table[name].filter(pc.not_equal(table["encoder"], IMPORTED))
        else:
            values = table[name]
        if name != "label" and values.null_count:
            raise Damaged(part, f"{name} is null in some rows")
    is_sha256 = pc.match_substring_regex(table["content_hash"], "^[0-9a-f]{64}$")
    if not pc.all(is_sha256, min_count=0).as_py():
        raise Damaged(part, "a content_hash is no SHA-256")

    uris = table["uri"].to_pylist()
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(from_column(table["embedding"]), axis=1)
        is_unit = np.abs(lengths - 1) < MAX_LENGTH_ERROR  # false for NaN too
    if not is_unit.all():
        raise Damaged(part, f"the vector of {uris[is_unit.argmin()]} is not finite and of unit length")
    _add_unique_uris(uris, part, seen)
    return len(table)


def _add_unique_uris(uris: list[str], part: str, seen: HashIndex) -> None:
    """Adds a part's uris to `seen`. Raises Damaged if one is repeated, within the part or from an earlier one."""
    keys, checks = uri_keys(uris)
    repeated = [uri for uri, count in Counter(uris).items() if count > 1]
    if not repeated:
        rows, seen_checks = seen.find(keys)
        repeated = [uris[row] for row in rows[seen_checks == checks[rows]]]
    if repeated:
        raise Damaged(part, f"{repeated[0]} is in the store twice")
    seen.add(keys, checks)


def check_tables(folder: str, key: str = "uri") -> dict[str, str]:
    """Returns what is wrong with each file of a folder that cannot be read or lacks the key column."""
    faults = {}
    for file in parquet_files(folder):
        try:
            if key not in read_parquet(file).column_names:
                faults[file] = f"it has no column {key}"
        except Damaged as error:
            faults[file] = error.reason
    return faults


def check_failures(folder: str) -> dict[str, str]:
    """Returns the faults of `failures/`, whose first file must exist."""
    first_file = f"{folder}/failures.parquet"
    if not storage_for(folder).exists(first_file):
        return {first_file: "it is missing"}
    return check_tables(folder)
