"""Embeds a few images as the model's own library would, in as little memory as the model allows."""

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

    def embed(self, image: bytes | Image.Image) -> Vectors | None:
        """Returns an image's unit vector, or None if it cannot be decoded."""
        if isinstance(self._tower, LoadedModel):
            vectors, _, errors = self._tower.images([image])
            return None if errors else vectors[0]
        try:
            pixels = decode(image, self._preprocess, exact=True).pixels
        except Undecodable:
            return None
        with threadpool_limits(usable_cores(), "blas"):  # BLAS knows nothing of a container's CPU quota
            return unit(self._tower(pixels))
