"""Keeps the model and the search index that a `Store` shares with its views. Each is loaded when first needed."""

import os
import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import embedstore
from embedstore.errors import EmbedstoreError
from embedstore.formats.index import Index, is_index, read_indexes
from embedstore.formats.store.reader import Snapshot
from embedstore.storage.locations import Location, absolute
from embedstore.tables.in_memory import TableInput, Tabular, as_file

if TYPE_CHECKING:
    from embedstore.models.loaded import LoadedModel

IndexInput = TableInput | Iterable[Location]  # an index, several indexes, class names, or a table of classes


class SharedModel:
    """A store's model, with what is made from it. Threads may share one."""

    def __init__(self, store: Snapshot, model: Location | None, device: str) -> None:
        self._store = store
        self._location = model
        self._device = device
        self._lock = threading.Lock()
        self._searcher: embedstore.Searcher | None = None

    def searcher(self) -> "embedstore.Searcher":
        """Returns the store's searcher, which loads the model only if a query needs it."""
        with self._lock:
            if self._searcher is None:
                self._searcher = embedstore.Searcher(self._store.root, model=self._location, device=self._device)
            return self._searcher

    def loaded(self) -> "LoadedModel":
        """Returns the searcher's model, so that it is in memory only once."""
        return self.searcher()._get_model()

    def indexes(self, index: IndexInput) -> list[Index]:
        """Reads one index or a list of them, or else builds one in memory from class names or a table of classes."""
        if isinstance(index, str | os.PathLike):
            return read_indexes(index, self._store)
        if isinstance(index, Tabular):
            return [self._build(index)]
        index = list(index)
        are_indexes = [_is_index(item) for item in index]
        if not any(are_indexes):
            return [self._build(index)]
        if not all(are_indexes):
            an_index = index[are_indexes.index(True)]
            other = index[are_indexes.index(False)]
            raise EmbedstoreError(
                f"{an_index} is an index, but {other} is not. Give only indexes, or only class names."
            )
        return read_indexes(index, self._store)

    def _build(self, classes: Tabular | Sequence[Location]) -> Index:
        """Returns the index that `build_prototypes` would write with its default options."""
        from embedstore.prompts.ensemble import Ensemble
        from embedstore.prompts.prototypes import Prompts
        from embedstore.prompts.vocabulary import with_vocabulary

        prompts = Prompts.gather(as_file(classes), None, (), ())
        encoder = self.loaded().prompts
        index = prompts.index(self._store.space, Ensemble(encoder))
        return with_vocabulary(index, encoder, allow_none=False)


def _is_index(item: Location) -> bool:
    """Returns whether an item of a list is the path of an index. A long class name is no valid path at all."""
    try:
        return is_index(absolute(item))
    except OSError:
        return False
