"""Finds the images of an import inside archives, where its table has only a member's name or a WebDataset key."""

import logging
from collections.abc import Sequence

import pyarrow as pa

from embedstore.errors import EmbedstoreError, a_few
from embedstore.sources.items import Failure, Item, suffix
from embedstore.sources.source import Source
from embedstore.tables.reading import normalise_typed_path

log = logging.getLogger(__name__)

USUAL_SUFFIX = "jpg"  # of the member that clip-retrieval encodes, where a sample has several images


class Members:
    """The images of some archives, by their keys. A key is a member's name without its suffix."""

    def __init__(self, archives: Sequence[Source]) -> None:
        """Goes through each archive once."""
        self._roots = [archive.root for archive in archives]
        self._uris_by_key: dict[str, list[str]] = {}
        log.info("Listing the images of %s.", a_few(self._roots))
        for archive in archives:
            for entry in archive.list():
                if isinstance(entry, Item):
                    self._uris_by_key.setdefault(_key_of(entry.path), []).append(entry.uri)
                elif isinstance(entry, Failure) and entry.hides_images:
                    raise EmbedstoreError(f"Cannot list {archive.root}: {entry.error}.")

    def uris(self, names: pa.ChunkedArray) -> pa.Array:
        """Returns the uri of each key or name. Raises an error for one that is not that of exactly one image."""
        return pa.array([self._uri(normalise_typed_path(name.strip())) for name in names.to_pylist()], pa.string())

    def _uri(self, name: str) -> str:
        uris = self._uris_by_key.get(name)
        if uris is None:
            uris = [uri for uri in self._uris_by_key.get(_key_of(name), ()) if uri.endswith(name)]
        elif len(uris) > 1:
            uris = [uri for uri in uris if suffix(uri) == USUAL_SUFFIX] or uris
        if not uris:
            raise EmbedstoreError(f"No image in {a_few(self._roots)} is called {name}. Give every shard as --source.")
        if len(uris) > 1:
            raise EmbedstoreError(f"{name} could be {a_few(uris)}. In the table, name each image as SHARD#MEMBER.")
        return uris[0]


def _key_of(name: str) -> str:
    return normalise_typed_path(name).rpartition(".")[0] or name
