"""Rewrites a store of an earlier release, the first time that this one writes to it."""

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.legacy.store import Inbox, zip_name
from embedstore.formats.store.departed import Status
from embedstore.formats.store.rows import Row
from embedstore.formats.store.writer import Writer
from embedstore.storage.credentials import CREDENTIALS_PATTERN, without_credentials
from embedstore.storage.locations import storage_for

ADDRESS = ["uri", "source", "path"]  # the columns that say where an image is


def migrate(writer: Writer) -> bool:
    """Brings the store up to date. Returns whether that has put work into `departed/`, to wait for its row."""
    has_departed = _take_inbox(writer)
    if not writer.state.is_migrated:
        has_departed |= _correct_addresses(writer)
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


def _correct_addresses(writer: Writer) -> bool:
    """Removes credentials from links, and respells the members of zip files. Returns whether rows were merged.

    Rows that then have the same uri become one, which inherits the labels and columns of the others.
    """
    store = writer.store
    corrections = [_address_corrections(store.read(file, ADDRESS)) for file in store.parts]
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


def _address_corrections(rows: pa.Table) -> dict[str, Row]:
    """Returns the corrected address of each row whose address is wrong, by its present uri."""
    may_be_secret = pc.match_substring_regex(pc.field("uri"), CREDENTIALS_PATTERN)
    may_be_secret |= pc.match_substring_regex(pc.field("source"), CREDENTIALS_PATTERN)
    is_in_zip = pc.ends_with(pc.field("source"), ".zip", ignore_case=True)
    may_be_misspelt = is_in_zip & ~pc.string_is_ascii(pc.field("path"))

    corrections = {}
    for row in rows.filter(may_be_secret | may_be_misspelt).to_pylist():
        corrected = {name: without_credentials(value) for name, value in row.items()}
        source = corrected["source"]
        is_zip_member = corrected["uri"] == f"{source}#{corrected['path']}" and source.lower().endswith(".zip")
        if is_zip_member:
            corrected["path"] = zip_name(corrected["path"])
            corrected["uri"] = f"{source}#{corrected['path']}"
        if corrected != row:
            corrections[row["uri"]] = corrected
    return corrections
