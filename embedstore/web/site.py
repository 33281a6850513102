"""All that one server holds: a store, perhaps an index, and one model."""

import threading
from functools import cached_property

from PIL import Image

from embedstore.errors import EmbedstoreError
from embedstore.formats.index import read_index
from embedstore.formats.outputs import claim_index
from embedstore.formats.store.reader import Store
from embedstore.jobs.classifier import Classifier
from embedstore.jobs.search import Searcher
from embedstore.models.loaded import LoadedModel, loaded_for
from embedstore.storage.locations import Location, absolute
from embedstore.web.collection import Collection
from embedstore.web.labels import Labels
from embedstore.web.pictures import Pictures
from embedstore.web.session import Session

NO_INDEX = "This server has no classes. Start it with --index."


class Site:
    def __init__(
        self,
        store: Store,
        index: Location | None,
        *,
        read_only: bool = False,
        out: Location | None = None,
        overwrite: bool = False,
        model: Location | None = None,
        device: str = "auto",
    ) -> None:
        self.index = read_index(index, store) if index else None
        self.store = store = store.asking(self.index.question) if self.index else store
        self.read_only = read_only
        self.out = absolute(out or f"{absolute(index)}-reviewed") if index else ""
        self.collection, self.pictures = Collection(store, self.index), Pictures(store)
        self.labels = Labels(self.collection)
        self._index_name, self._overwrite, self._model_name, self._device = index, overwrite, model, device
        self._session: Session | None = None
        self._lock = threading.Lock()

    @cached_property
    def model(self) -> LoadedModel:
        return loaded_for(self.store.space, self._model_name, self.store.root, device=self._device)

    @cached_property
    def searcher(self) -> Searcher:
        return Searcher(self.store.root, model=self.model)

    @cached_property
    def classifier(self) -> Classifier:
        if not self._index_name:
            raise EmbedstoreError(NO_INDEX)
        return Classifier(self._index_name, model=self.model)

    def session(self) -> Session:
        with self._lock:
            if not self.index:
                raise EmbedstoreError(NO_INDEX)
            if not self._session:
                kept, names = self.index.refined_on, self.index.names
                claim_index(self.out, self._overwrite, keeping=kept, store=self.store, names=names)
                self._session = Session(self.labels, self.index, self.out)
            return self._session

    def warm_up(self) -> None:
        """So that no request waits for the model."""
        self.model.prompts.load()
        self.model.sound_images([Image.linear_gradient("L"), Image.radial_gradient("L")])
        self.searcher.search("a photo", 1)
        self.collection.warm_up()
        if self.index:
            _ = self.classifier

    def close(self) -> None:
        self.labels.close()
        if self._session:
            self._session.refined()
