"""Holds what the requests of one server share: a store, perhaps indexes of classes, and one model."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property

from PIL import Image

from embedstore.errors import EmbedstoreError
from embedstore.formats.index import read_indexes
from embedstore.formats.outputs import claim_index
from embedstore.formats.store.reader import Snapshot
from embedstore.jobs.classifier import Classifier
from embedstore.jobs.search import Searcher
from embedstore.models.loaded import LoadedModel, load_model_for
from embedstore.storage.locations import Location, absolute, listed
from embedstore.web.collection import Collection
from embedstore.web.labels import Labels
from embedstore.web.pictures import Pictures
from embedstore.web.session import ReviewSession

NO_CLASSES = "This server has no classes. Start it with --index."
MAX_WARM_UP_SECONDS = 30  # A store that takes longer to read and classify is finished while the server runs.


class Site:
    """The state of one server. The model and the review session are made when they are first needed.

    Each index is a question on the browsing page. The API and the review use the first.
    """

    def __init__(
        self,
        store: Snapshot,
        index: Location | Sequence[Location] | None,
        *,
        read_only: bool = False,
        out: Location | None = None,
        overwrite: bool = False,
        model: Location | None = None,
        device: str = "auto",
    ) -> None:
        index_names = listed(index or ())
        indexes = read_indexes(index_names, store) if index_names else []
        self.index = indexes[0] if indexes else None
        self._index_name = index_names[0] if index_names else None
        self.collection = Collection(store, indexes)
        self.store = self.collection.store
        self.read_only = read_only
        self.out = ""  # where a review writes the refined index of classes
        if self._index_name:
            self.out = absolute(out or f"{absolute(self._index_name)}-reviewed")
        self.pictures = Pictures(self.store)
        self.labels = Labels(self.collection)
        self._overwrite = overwrite
        self._model_name = model
        self._device = device
        self._session: ReviewSession | None = None
        self._session_lock = threading.Lock()
        self._warming = ThreadPoolExecutor(1, "warm-up")
        self._closing = threading.Event()

    @cached_property
    def model(self) -> LoadedModel:
        return load_model_for(self.store.space, self._model_name, self.store.root, device=self._device)

    @cached_property
    def searcher(self) -> Searcher:
        return Searcher(self.store.root, model=self.model)

    @cached_property
    def classifier(self) -> Classifier:
        if not self._index_name:
            raise EmbedstoreError(NO_CLASSES)
        return Classifier(self._index_name, model=self.model)

    def session(self) -> ReviewSession:
        """Returns the review session. The first call claims `out` and starts it."""
        with self._session_lock:
            if not self.index:
                raise EmbedstoreError(NO_CLASSES)
            if not self._session:
                claim_index(
                    self.out, self._overwrite, keeping=self.index.refined_on, store=self.store, names=self.index.names
                )
                self._session = ReviewSession(self.labels, self.index, self.out)
            return self._session

    def warm_up(self) -> None:
        """Loads the model, the search index, the columns and the answers, so that no request waits for them."""
        collection_is_read = self._warming.submit(self.collection.warm_up, self._closing)
        self.model.prompts.load()
        self.model.images_or_raise([Image.linear_gradient("L"), Image.radial_gradient("L")])
        self.searcher.search("a photo", 1)
        if self.index:
            _ = self.classifier
        with suppress(TimeoutError):
            collection_is_read.result(MAX_WARM_UP_SECONDS)

    def close(self) -> None:
        """Finishes saving the labels, and writes the refined index of classes if a review has changed it."""
        self._closing.set()
        self._warming.shutdown()
        self.labels.close()
        if self._session:
            self._session.refine()
