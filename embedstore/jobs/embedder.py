"""Embedder: turn texts and images into vectors, for use outside embedstore."""

from collections.abc import Iterable

from embedstore.formats.store.reader import Snapshot
from embedstore.models.checkpoint import choose_checkpoint
from embedstore.models.loaded import ImageInput, LoadedModel, as_images
from embedstore.storage.locations import Location
from embedstore.vectors import Vectors


class Embedder:
    """Embeds texts and images with the model of `store`, or `model`, or the default one. Threads may share it."""

    def __init__(
        self,
        model: Location | None = None,
        *,
        store: Location | None = None,
        device: str = "auto",
        precision: str = "auto",
    ) -> None:
        snapshot = Snapshot.open(store) if store else None
        checkpoint = choose_checkpoint(model, snapshot)
        self._model = LoadedModel(checkpoint, device=device, precision=precision)

    def texts(self, texts: str | Iterable[str]) -> Vectors:
        """Returns unit-length float32 [texts, dim], for one text or several."""
        if isinstance(texts, str):
            texts = [texts]
        return self._model.texts(list(texts))

    def images(self, images: ImageInput | Iterable[ImageInput]) -> Vectors:
        """Returns unit-length float32 [images, dim], for paths, bytes, PIL images or arrays. A bad one is an error."""
        return self._model.images_or_raise(as_images(images))
