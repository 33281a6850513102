"""A model that stays in memory and embeds what it is handed, for any number of threads."""

import math
import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from embedstore.errors import EmbedstoreError, check_choice, first_line
from embedstore.formats.footer import Space
from embedstore.images.decode import Undecodable, decode
from embedstore.images.deep import from_array
from embedstore.images.preprocess import Pixels
from embedstore.models import PRECISIONS
from embedstore.models.checkpoint import checkpoint_for
from embedstore.models.family import Checkpoint
from embedstore.models.text_encoder import PromptEncoder
from embedstore.resources import usable_cores
from embedstore.storage.locations import Location, absolute, storage_for
from embedstore.vectors import Vectors, unit

if TYPE_CHECKING:
    from embedstore.models.image_encoder import ImageEncoder

# An array is [height, width] or [height, width, channels].
ImageInput = Location | bytes | BinaryIO | Image.Image | NDArray[Any]
AT_ONCE = 64


class LoadedModel:
    """Each tower is loaded when it is first needed. `expected_images` says whether int8 would repay its set-up."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        *,
        device: str = "auto",
        precision: str = "auto",
        expected_images: float = math.inf,
    ) -> None:
        check_choice("precision", precision, PRECISIONS)
        self.checkpoint = checkpoint
        self.prompts = PromptEncoder(checkpoint, device=device, precision=precision)
        self._device, self._precision, self._expected_images = device, precision, expected_images
        self._encoder: ImageEncoder | None = None
        self._loading, self._running = threading.Lock(), threading.Lock()
        self._decoding = threading.Semaphore(usable_cores())  # a small file can take a gigabyte to decode
        self._waiting: deque[tuple[list[Pixels], Future[Vectors]]] = deque()

    def texts(self, texts: Sequence[str]) -> Vectors:
        return unit(self.prompts.embed(texts)) if texts else np.empty((0, self.checkpoint.dimension), np.float32)

    def images(self, images: Sequence[ImageInput]) -> tuple[Vectors, dict[int, str]]:
        """[images, dim], and by position why some have no vector. Their rows are zero."""
        vectors, errors = np.zeros((len(images), self.checkpoint.dimension), np.float32), {}
        for start in range(0, len(images), AT_ONCE):
            by_shape: dict[tuple[int, ...], dict[int, Pixels]] = defaultdict(dict)
            for n, image in enumerate(images[start : start + AT_ONCE], start):
                try:
                    data, is_exact = _decodable(image), self._precision == "float32"
                    with self._decoding:
                        pixels = decode(data, self.checkpoint.preprocess, exact=is_exact).pixels
                    by_shape[pixels.shape][n] = pixels
                except Undecodable as error:
                    errors[n] = str(error)
                except (OSError, EmbedstoreError) as error:
                    errors[n] = f"cannot read: {first_line(error)}"
            for group in by_shape.values():
                vectors[list(group)] = self._embed(list(group.values()))
        return vectors, errors

    def sound_images(self, images: Sequence[ImageInput]) -> Vectors:
        vectors, errors = self.images(images)
        for n, error in errors.items():
            name = image if isinstance(image := images[n], str | os.PathLike) else f"the image at position {n}"
            raise EmbedstoreError(f"Cannot use {name}: {error}.")
        return vectors

    def _embed(self, pixels: list[Pixels]) -> Vectors:
        """Whoever gets the model next also runs what the other threads are waiting with, in the same batch."""
        self._waiting.append((pixels, answer := Future[Vectors]()))
        while not answer.done():
            with self._running:
                if not answer.done():
                    self._run_waiting()
        return answer.result()

    def _run_waiting(self) -> None:
        batch, answers = list[Pixels](), dict[Future[Vectors], slice]()
        while self._waiting and len(batch) < AT_ONCE and (not batch or self._waiting[0][0][0].shape == batch[0].shape):
            pixels, answer = self._waiting.popleft()
            answers[answer] = slice(len(batch), len(batch := batch + pixels))
        try:
            vectors = self._image_encoder().embed(np.stack(batch)).vectors
        except BaseException as error:
            for answer in answers:
                answer.set_exception(error)
        else:
            for answer, rows in answers.items():
                answer.set_result(vectors[rows])

    def _image_encoder(self) -> "ImageEncoder":
        with self._loading:
            if self._encoder is None:
                from embedstore.models.engine import engine_for
                from embedstore.models.image_encoder import ImageEncoder

                engine = engine_for(
                    self.checkpoint, self._device, self._precision, fast=False, images=self._expected_images
                )
                self._encoder = ImageEncoder(self.checkpoint, engine)
            return self._encoder


def loaded_for(space: Space, model: Location | LoadedModel | None, holder: str, **options: Any) -> LoadedModel:
    """`model` is where that space's model is now, or the model itself."""
    return (
        model if isinstance(model, LoadedModel) else LoadedModel(checkpoint_for(space, model, holder=holder), **options)
    )


def as_images(given: ImageInput | Iterable[ImageInput]) -> list[ImageInput]:
    """One image, or several."""
    is_one = (
        given.ndim < 4
        if isinstance(given, np.ndarray)
        else isinstance(given, str | os.PathLike | bytes | bytearray | memoryview | Image.Image)
        or hasattr(given, "read")
    )
    return [given] if is_one else list(given)  # type: ignore[list-item, arg-type]


def _decodable(image: ImageInput) -> bytes | Image.Image:
    if isinstance(image, str | os.PathLike):
        return storage_for(uri := absolute(image)).read(uri)
    if isinstance(image, np.ndarray):
        if not image.size or image.ndim not in (2, 3) or image[0, 0].size > 4 or image.dtype.kind not in "uif":
            raise Undecodable(f"an array of {image.dtype} {image.shape}, where [height, width, 3] was expected")
        return from_array(image)
    if hasattr(image, "read"):
        image = image.read()
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, Image.Image):
        raise Undecodable(f"a {type(image).__name__}, where a path, bytes, a PIL image or an array was expected")
    return image
