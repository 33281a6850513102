"""Rewrites a store of an earlier release, the first time that this one writes to it."""

from collections import defaultdict
from contextlib import suppress
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from embedstore.errors import Damaged
from embedstore.formats.legacy.store import Inbox, zip_name
from embedstore.formats.store.departed import Status
from embedstore.formats.store.files import parquet_files
from embedstore.formats.store.rows import Row
from embedstore.formats.store.writer import Writer
from embedstore.storage.credentials import CREDENTIALS_PATTERN, redacted, told_apart, without_credentials
from embedstore.storage.locations import storage_for
from embedstore.tables.parquet import read_parquet

ADDRESS = ["uri", "source", "path"]  # the columns that say where an image is

# An empty file, which says that a store holds no tokens. Earlier releases could not read a new key in `state.json`.
NO_TOKENS_MARKER = "history/tokens-removed"


def migrate(writer: Writer) -> bool:
    """Brings the store up to date. Returns whether that has put work into `departed/`, to wait for its row."""
    has_departed = _take_inbox(writer)
    marker = f"{writer.root}/{NO_TOKENS_MARKER}"
    storage = storage_for(marker)
    if writer.state.is_migrated and storage.exists(marker):
        return has_departed

    ambiguous = _ambiguous_addresses(writer)
    _clean_history(writer, ambiguous)  # first, while the parts still show which addresses are ambiguous
    _clean_departed(writer, ambiguous)
    _clean_columns(writer)
    has_departed |= _correct_addresses(writer, ambiguous)
    _clean_failures(writer)
    writer.state.manifests = {without_credentials(uri): stamp for uri, stamp in writer.state.manifests.items()}
    writer.state.is_migrated = True
    writer.save_state()
    storage.create(marker, b"")
    return has_departed


def _take_inbox(writer: Writer) -> bool:
    """Moves the labels of `inbox/` into the parts. Returns whether some of them name no row."""
    inbox = Inbox(writer.root)
    if not inbox.files:
        return False
    store = writer.store
    unmatched = inbox.rows()
    for part, file in enumerate(store.parts):
        is_here = pc.is_in(unmatched["uri"], store.read(file, ["uri"])["uri"].combine_chunks())
        if pc.any(is_here).as_py():
            writer.replace(part, inbox.applied(writer.read(part)))
            unmatched = unmatched.filter(pc.invert(is_here))
    writer.keep_work(0, unmatched, Status.OVERDUE, for_any_row=True)
    writer.wait()
    for file in inbox.files:  # oldest first, so that after a crash no older label is left to replace a newer one
        storage_for(file).remove(file)
    return bool(len(unmatched))


def _ambiguous_addresses(writer: Writer) -> set[str]:
    """Returns the addresses, without credentials, at which the store has different images."""
    store = writer.store
    hashes_by_uri = defaultdict(set)
    for file in store.parts:
        rows = store.read(file, ["uri", "content_hash"])
        is_link = pc.starts_with(rows["uri"], "http", ignore_case=True)
        for row in rows.filter(is_link).to_pylist():
            hashes_by_uri[without_credentials(row["uri"])].add(row["content_hash"])
    return {uri.partition("#")[0] for uri, hashes in hashes_by_uri.items() if len(hashes) > 1}


def _cleaned_link(link: str, ambiguous: set[str]) -> str:
    """Returns a link without credentials. At an ambiguous address, it gets the digest of its tokens."""
    return without_credentials(told_apart(link, ambiguous))


def _cleaned_values(values: pa.Array, ambiguous: set[str]) -> pa.Array:
    """Removes the credentials from the links in a column, which may be a change's struct of `before` and `after`."""
    if pa.types.is_struct(values.type):
        children = [_cleaned_values(values.field(number), ambiguous) for number in range(values.type.num_fields)]
        return pa.StructArray.from_arrays(children, fields=list(values.type), mask=values.is_null())
    if values.type != pa.string() or not pc.any(pc.match_substring_regex(values, CREDENTIALS_PATTERN)).as_py():
        return values
    return pa.array([text and _cleaned_link(text, ambiguous) for text in values.to_pylist()], pa.string())


def _cleaned_table(rows: pa.Table, ambiguous: set[str], *, keep_uris: bool = False) -> pa.Table:
    """Removes the credentials from the links in every column."""
    columns = []
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        if name != "uri":
            column = _cleaned_values(column.combine_chunks(), set())
        elif not keep_uris:
            column = _cleaned_values(column.combine_chunks(), ambiguous)
        columns.append(column)
    return pa.table(columns, schema=rows.schema)


def _clean_history(writer: Writer, ambiguous: set[str]) -> None:
    """Removes the credentials from each change, so that it still names its rows and can be undone."""
    for file in parquet_files(f"{writer.root}/history"):
        with suppress(pa.ArrowException):  # `verify` reports a damaged change
            _clean_change(file, ambiguous)


def _clean_change(file: str, ambiguous: set[str]) -> None:
    """Rewrites a change that holds credentials. It keeps its row groups, since the footer names them by number."""
    storage = storage_for(file)
    parquet = pq.ParquetFile(pa.BufferReader(storage.read(file)))
    sheets = [parquet.read_row_group(number) for number in range(parquet.num_row_groups)]
    cleaned_sheets = [_cleaned_table(sheet, ambiguous) for sheet in sheets]
    if cleaned_sheets == sheets:
        return
    footer = {key: value for key, value in parquet.metadata.metadata.items() if key != b"ARROW:schema"}
    options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    with storage.writing(file) as stream, pq.ParquetWriter(stream, parquet.schema_arrow, **options) as change:
        for sheet in cleaned_sheets:
            change.write_table(sheet, row_group_size=len(sheet))
        change.add_key_value_metadata(footer)


def _clean_departed(writer: Writer, ambiguous: set[str]) -> None:
    """Removes the credentials from the records of rows that have left."""
    for file in parquet_files(f"{writer.root}/departed"):
        records = writer.read_departed(file)
        cleaned = _cleaned_table(records, ambiguous)
        if not cleaned.equals(records):
            writer.write_departed(file, cleaned)


def _clean_columns(writer: Writer) -> None:
    """Removes the credentials from the links in the user's columns."""
    for part in range(len(writer.parts)):
        writer.change_columns(part, partial(_cleaned_table, ambiguous=set(), keep_uris=True))


def _clean_failures(writer: Writer) -> None:
    """Removes the credentials from the failures. Those that then have the same uri become one."""
    for file in parquet_files(f"{writer.root}/failures"):
        with suppress(Damaged):  # the next encode-images says what to do about it
            table = read_parquet(file)
            failures = table.to_pylist()
            cleaned_by_uri = {}
            for failure in failures:
                uri = without_credentials(failure["uri"])
                path = without_credentials(failure["path"])
                cleaned_by_uri[uri] = {"uri": uri, "path": path, "error": redacted(failure["error"])}
            cleaned = list(cleaned_by_uri.values())
            if cleaned != failures:
                writer.write_failures(file, pa.Table.from_pylist(cleaned, table.schema))


def _correct_addresses(writer: Writer, ambiguous: set[str]) -> bool:
    """Removes credentials from links, and respells the members of zip files. Returns whether rows were merged.

    Rows that then have the same uri become one, which inherits the labels and columns of the others.
    """
    store = writer.store
    corrections = [_address_corrections(store.read(file, ADDRESS), ambiguous) for file in store.parts]
    new_uris = pa.array({row["uri"] for rows in corrections for row in rows.values()}, pa.string())
    if not len(new_uris):
        return False
    taken: set[str] = set()  # those of the corrected uris that some row has
    for rows in store.scan(["uri"]):
        taken.update(rows["uri"].filter(pc.is_in(rows["uri"], new_uris)).to_pylist())

    has_merged = False
    for part, corrected in enumerate(corrections):
        heirs = {}  # the uri of a row that merges into another -> the uri of that other row
        for old_uri, row in corrected.items():
            if row["uri"] != old_uri and row["uri"] in taken:
                heirs[old_uri] = row["uri"]
            taken.add(row["uri"])
        writer.edit(part, {uri: row for uri, row in corrected.items() if uri not in heirs})
        writer.remove(part, list(heirs), heirs)
        has_merged |= bool(heirs)
    return has_merged


def _address_corrections(rows: pa.Table, ambiguous: set[str]) -> dict[str, Row]:
    """Returns the corrected address of each row whose address is wrong, by its present uri."""
    may_be_secret = pc.match_substring_regex(pc.field("uri"), CREDENTIALS_PATTERN)
    may_be_secret |= pc.match_substring_regex(pc.field("source"), CREDENTIALS_PATTERN)
    is_in_zip = pc.ends_with(pc.field("source"), ".zip", ignore_case=True)
    may_be_misspelt = is_in_zip & ~pc.string_is_ascii(pc.field("path"))

    corrections = {}
    for row in rows.filter(may_be_secret | may_be_misspelt).to_pylist():
        corrected = {name: _cleaned_link(value, ambiguous) for name, value in row.items()}
        source = corrected["source"]
        is_zip_member = corrected["uri"] == f"{source}#{corrected['path']}" and source.lower().endswith(".zip")
        if is_zip_member:
            corrected["path"] = zip_name(corrected["path"])
            corrected["uri"] = f"{source}#{corrected['path']}"
        if corrected != row:
            corrections[row["uri"]] = corrected
    return corrections
