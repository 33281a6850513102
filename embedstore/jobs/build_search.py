"""build-search: bring the search index up to date with the store's parts."""

import logging

import numpy as np

from embedstore.errors import EmbedstoreError, first_line
from embedstore.formats.store.reader import Progress, Snapshot
from embedstore.models.checkpoint import checkpoint_for
from embedstore.models.loaded import LoadedModel
from embedstore.prompts.imagenet import imagenet_names
from embedstore.retrieval.maintenance import SearchSummary, update_search_index
from embedstore.storage.locations import Location
from embedstore.vectors import Vectors

log = logging.getLogger(__name__)

NAME_STRIDE = 5  # Every fifth of ImageNet's class names is a test query, which makes 200.


def build_search(
    store: Location, *, model: Location | None = None, device: str = "auto", progress: Progress | None = None
) -> SearchSummary:
    """Adds new and changed parts to the search index, and measures the recall. `progress(done, total)` counts parts."""
    snapshot = Snapshot.open(store)
    return update_search_index(snapshot, lambda: _text_queries(snapshot, model, device), progress)


def _text_queries(store: Snapshot, model: Location | None, device: str) -> Vectors:
    """Embeds 200 of ImageNet's class names, half of them in a sentence. They are cached, like every prompt.

    Returns no vectors if the store's model cannot be loaded, unless the user named it.
    """
    prompts = []
    for position, name in enumerate(imagenet_names()[::NAME_STRIDE]):
        # The forms alternate in pairs, so that the even and the odd queries, which tuning splits, each have both.
        is_bare = position % 4 < 2
        prompts.append(name if is_bare else f"a photo of a {name}")
    try:
        checkpoint = checkpoint_for(store.space, model, holder=store.root)
        return LoadedModel(checkpoint, device=device).texts(prompts)
    except EmbedstoreError as error:
        if model:
            raise
        log.warning("Recall is measured on images only, and text queries will be slower. %s", first_line(error))
        return np.empty((0, store.space.dimension), np.float32)
