"""Manifests: a table, or a text file, that names images one by one."""

import os
from collections.abc import Iterator
from itertools import islice

from embedstore.errors import EmbedstoreError
from embedstore.sources.files import describe
from embedstore.sources.items import Failure, Item, suffix
from embedstore.storage import storage_for
from embedstore.tables import read_lines, read_rows, typed_path


def list_manifest(root: str) -> Iterator[Item | Failure]:
    if suffix(root) == "txt":
        rows: Iterator[list[str]] = ([line, ""] for line in read_lines(root))
    else:
        rows = (row for row in read_rows(root, [("uri", "path")], [("label",)]) if row[0])

    def look_up(row: list[str]) -> Item | Failure:
        path = typed_path(row[0])
        try:
            return describe(_resolve(path, root), source=root, path=path, label=row[1] or None)
        except EmbedstoreError as error:
            return Failure(path, path, str(error))

    while chunk := list(islice(rows, 256)):
        remote = next((row[0] for row in chunk if row[0].startswith("s3://")), root)
        yield from storage_for(remote).map(look_up, chunk)


def _resolve(path: str, manifest: str) -> str:
    """A relative path starts at the manifest's own folder."""
    uri = path if "://" in path or os.path.isabs(path) else f"{manifest.rpartition('/')[0]}/{path}"
    return uri if "://" in uri else os.path.normpath(uri)
