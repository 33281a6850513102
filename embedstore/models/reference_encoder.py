"""Embeds a few images as the model's own library would, in as little memory as the model allows."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from PIL import Image
from threadpoolctl import threadpool_limits

from embedstore.images.decode import Undecodable, decode
from embedstore.models.family import Checkpoint
from embedstore.models.loaded import LoadedModel
from embedstore.models.networks.numpy_vision import NumpyVision, numpy_can_run
from embedstore.resources import usable_cores
from embedstore.vectors import Vectors, unit


class ReferenceEncoder:
    """Runs in float32: on NumPy where that can run the model and no GPU was named, and otherwise on torch."""

    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self._preprocess = checkpoint.preprocess
        self._tower: NumpyVision | LoadedModel
        if device in ("auto", "cpu") and numpy_can_run(checkpoint):
            self._tower = NumpyVision(checkpoint)
        else:
            self._tower = LoadedModel(checkpoint, device=device, precision="float32")

    def embed(self, images: Sequence[bytes | Image.Image]) -> list[Vectors | None]:
        """Returns each image's unit vector, or None if it cannot be decoded."""
        if isinstance(self._tower, LoadedModel):
            vectors, _, errors = self._tower.images(images)
            return [None if position in errors else vector for position, vector in enumerate(vectors)]

        pixels = {}  # by position
        for position, image in enumerate(images):
            with suppress(Undecodable):
                pixels[position] = decode(image, self._preprocess, exact=True).pixels
        # Each thread takes whole images. BLAS's own threads would wait for each other whenever the machine is busy.
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(usable_cores(), "reference") as threads:
            embedded = dict(zip(pixels, threads.map(self._tower, pixels.values()), strict=True))
        return [unit(embedded[position]) if position in embedded else None for position in range(len(images))]
