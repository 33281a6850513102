"""build-search: bring the search index up to date with the store's parts."""

import logging

import numpy as np

from embedstore.errors import EmbedstoreError, first_line
from embedstore.formats.store.reader import Progress, Store
from embedstore.models.checkpoint import checkpoint_for
from embedstore.models.loaded import LoadedModel
from embedstore.prompts.imagenet import imagenet_names
from embedstore.retrieval.maintenance import SearchSummary, update_index
from embedstore.storage.locations import Location
from embedstore.vectors import Vectors

log = logging.getLogger(__name__)


def build_search(
    store: Location, *, model: Location | None = None, device: str = "auto", progress: Progress | None = None
) -> SearchSummary:
    """Index the parts that are new or changed, and measure the recall. `progress(done, total)` counts parts."""
    return update_index(opened := Store.open(store), lambda: _text_queries(opened, model, device), progress)


def _text_queries(store: Store, model: Location | None, device: str) -> Vectors:
    """200 of ImageNet's class names, half of them in a sentence. They are cached, like every prompt."""
    prompts = [name if n % 4 < 2 else f"a photo of a {name}" for n, name in enumerate(imagenet_names()[::5])]
    try:
        return LoadedModel(checkpoint_for(store.space, model, holder=store.root), device=device).texts(prompts)
    except EmbedstoreError as error:
        if model:
            raise
        log.warning("Recall is measured on images only, and text queries will be slower. %s", first_line(error))
        return np.empty((0, store.space.dimension), np.float32)
