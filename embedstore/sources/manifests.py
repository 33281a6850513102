"""Manifests: a table, or a text file, that names images one by one."""

import os
from collections.abc import Iterator

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.labels import Origin
from embedstore.sources.choices import one_label
from embedstore.sources.columns import ColumnNames, read_users_table
from embedstore.sources.files import describe
from embedstore.sources.items import UNVERSIONED, Failure, Item, suffix
from embedstore.sources.names import spellings_of
from embedstore.storage.credentials import without_credentials
from embedstore.storage.locations import request_each, scheme_of
from embedstore.tables.reading import in_chunks, read_lines, typed_path


def list_manifest(root: str, columns: ColumnNames) -> Iterator[Item | Failure]:
    if suffix(root) == "txt":
        rows: Iterator[list[str]] = ([line, ""] for line in read_lines(root))
    else:
        rows = (row for row in read_users_table(root, [columns.addresses], [(columns.label or "label",)])[1] if row[0])

    def look_up(row: list[str]) -> Item | Failure:
        entry = _find(typed_path(row[0]), root)
        if row[1] and isinstance(entry, Item):
            return entry._replace(label=one_label(row[1], root, row[0]), origin=Origin.MANIFEST)
        return entry

    for chunk in in_chunks(rows, 256):
        yield from request_each(look_up, chunk, [root, *(row[0] for row in chunk)])


def _find(path: str, manifest: str) -> Item | Failure:
    if scheme_of(uri := _resolve(path, manifest)) in ("http", "https"):
        return Item(
            without_credentials(uri),
            manifest,
            without_credentials(path),
            0,
            UNVERSIONED,
            link=uri if without_credentials(uri) != uri else None,
        )
    try:
        for spelling in spellings_of(path):
            if isinstance(found := describe(_resolve(spelling, manifest), source=manifest, path=path), Item):
                return found
    except EmbedstoreError as error:
        return Failure(path, path, str(error))
    return describe(uri, source=manifest, path=path)


def _resolve(path: str, manifest: str) -> str:
    """A relative path starts at the manifest's own folder."""
    uri = path if "://" in path or os.path.isabs(path) else f"{manifest.rpartition('/')[0]}/{path}"
    return uri if "://" in uri else os.path.normpath(uri)
