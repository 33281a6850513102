"""Lists the images of a manifest: a table, or a text file, that names them one by one."""

import os
from collections.abc import Iterator

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.labels import Origin
from embedstore.sources.choices import one_label
from embedstore.sources.columns import ColumnNames, read_users_table
from embedstore.sources.feeds import HANDLE, SHOPIFY_IMAGE, images_in
from embedstore.sources.files import stat_file
from embedstore.sources.items import UNVERSIONED, Failure, Item, suffix
from embedstore.sources.names import spellings_of
from embedstore.storage.credentials import ambiguous_uris, told_apart, with_digest, without_credentials
from embedstore.storage.locations import request_each, scheme_of
from embedstore.tables.reading import in_chunks, normalise_typed_path, read_lines

CHUNK_ROWS = 256  # the rows whose files are looked up together


def list_manifest(root: str, columns: ColumnNames) -> Iterator[Item | Failure]:
    """Yields the image that each row names, with the row's label if it has one."""

    ambiguous: set[str] | None = None  # found when the first token is met, since that takes a pass over the manifest

    def look_up(row: list[str]) -> Item | Failure:
        path, label_cell = row
        spelling = normalise_typed_path(path)
        if ambiguous:
            spelling = told_apart(spelling, ambiguous)
        entry = _find_image(spelling, root)
        if label_cell and isinstance(entry, Item):
            return entry._replace(label=one_label(label_cell, root, path), origin=Origin.MANIFEST)
        return entry

    for chunk in in_chunks(_read_rows(root, columns), CHUNK_ROWS):
        paths = [path for path, _ in chunk]
        if ambiguous is None and any(with_digest(path) != path for path in paths):
            ambiguous = ambiguous_uris(normalise_typed_path(path) for path, _ in _read_rows(root, columns))
        yield from request_each(look_up, chunk, [root, *paths])


def _read_rows(manifest: str, columns: ColumnNames) -> Iterator[list[str]]:
    """Yields the path and the label cell of each image that a row names."""
    if suffix(manifest) == "txt":
        yield from ([line, ""] for line in read_lines(manifest))
        return
    label_column = (columns.label or "label",)
    headings, rows = read_users_table(manifest, [columns.manifest_addresses], [label_column, HANDLE, SHOPIFY_IMAGE])
    is_shopify = bool(headings[-1])
    label_by_product: dict[str, str] = {}
    for cell, label_cell, handle, _ in rows:
        if is_shopify and handle:  # only a product's first row has its label
            product_label = label_by_product.setdefault(handle, label_cell)
            label_cell = label_cell or product_label
        for path in images_in(cell, manifest):
            yield [path, label_cell]


def _find_image(path: str, manifest: str) -> Item | Failure:
    """Looks up the file that a path names, however its accents are encoded. A web address is taken on trust."""
    uri = _resolve(path, manifest)
    if scheme_of(uri) in ("http", "https"):
        public_uri = without_credentials(uri)
        link = uri if public_uri != uri else None
        return Item(public_uri, manifest, without_credentials(path), size=0, version=UNVERSIONED, link=link)
    try:
        for spelling in spellings_of(path):
            entry = stat_file(_resolve(spelling, manifest), source=manifest, path=path)
            if isinstance(entry, Item):
                return entry
    except EmbedstoreError as error:
        return Failure(path, path, str(error))
    return stat_file(uri, source=manifest, path=path)  # the failure, for the path as it was written


def _resolve(path: str, manifest: str) -> str:
    """Returns the uri of a path in a manifest. A relative path starts at the manifest's own folder."""
    if "://" in path or os.path.isabs(path):
        uri = path
    else:
        folder = manifest.rpartition("/")[0]
        uri = f"{folder}/{path}"
    return uri if "://" in uri else os.path.normpath(uri)
