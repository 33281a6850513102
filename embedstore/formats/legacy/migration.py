"""Rewrites a store of an earlier release, the first time that this one writes to it."""

from collections import defaultdict
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.errors import Damaged
from embedstore.formats.legacy.store import Inbox, zip_name
from embedstore.formats.store.departed import Status
from embedstore.formats.store.files import parquet_files
from embedstore.formats.store.rows import Row, strip_column_credentials
from embedstore.formats.store.writer import Writer
from embedstore.storage.credentials import CREDENTIALS_PATTERN, redacted, told_apart, without_credentials
from embedstore.storage.locations import storage_for
from embedstore.tables.parquet import read_parquet
from embedstore.vectors import with_columns

ADDRESS = ["uri", "source", "path"]  # the columns that say where an image is


def migrate(writer: Writer) -> bool:
    """Brings the store up to date. Returns whether that has put work into `departed/`, to wait for its row."""
    has_departed = _take_inbox(writer)
    if writer.state.is_migrated:
        return has_departed

    ambiguous = _ambiguous_addresses(writer)
    _clean_columns(writer)
    has_departed |= _correct_addresses(writer, ambiguous)
    _clean_failures(writer)
    writer.state.manifests = {without_credentials(uri): stamp for uri, stamp in writer.state.manifests.items()}
    writer.state.is_migrated = True
    writer.save_state()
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


def _cleaned_columns(rows: pa.Table) -> pa.Table:
    """Removes the credentials from the links in every column but `uri`."""
    names = [name for name in rows.column_names if name != "uri"]
    return with_columns(rows, **{name: strip_column_credentials(rows[name]) for name in names})


def _clean_columns(writer: Writer) -> None:
    """Removes the credentials from the links in the user's columns, and writes `metadata/` in today's format."""
    for part in range(len(writer.parts)):
        writer.change_columns(part, _cleaned_columns)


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
