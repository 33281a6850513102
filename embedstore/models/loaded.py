"""Keeps a model in memory and embeds images and texts with it, for any number of threads."""

import math
import os
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from embedstore.errors import EmbedstoreError, check_choice, first_line
from embedstore.formats.footer import Space
from embedstore.formats.store.extras import LAYERS
from embedstore.images.decode import Undecodable, decode
from embedstore.images.deep import from_array
from embedstore.images.memory import DecodingBudget
from embedstore.images.preprocess import Pixels
from embedstore.models import PRECISIONS
from embedstore.models.checkpoint import checkpoint_for
from embedstore.models.family import Checkpoint
from embedstore.models.text_encoder import PromptEncoder
from embedstore.storage.locations import Location, absolute, storage_for
from embedstore.vectors import Vectors, unit

if TYPE_CHECKING:
    from embedstore.models.image_encoder import ImageEncoder

# An array is [height, width] or [height, width, channels].
ImageInput = Location | bytes | BinaryIO | Image.Image | NDArray[Any]
BATCH_SIZE = 64  # images that are decoded together, and at which a batch takes in no more requests
MIN_PIXEL_CORRELATION = 0.5  # between neighbours in a row: near 1 in a picture, and near 0 in a vector


class ImageVectors(NamedTuple):
    """Holds what a model made of some images, in their order."""

    vectors: Vectors  # [images, dim], of unit length. An image with an error has a row of zeros.
    layers: pa.Array  # as a store's column of layer vectors. It is null after an error, or if the model gives none.
    errors: dict[int, str]  # by position


_Answer = tuple[Vectors, Sequence[bytes | None]]  # for some images, their vectors and their packed layer vectors


class _Request(NamedTuple):
    """Holds one thread's images, all of one shape, while they wait for the model."""

    images: list[Pixels]
    answer: Future[_Answer]


class LoadedModel:
    """Embeds images and texts, and loads each tower when it is first needed.

    `expected_images` decides whether int8 would repay its set-up.
    """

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
        self._device = device
        self._precision = precision
        self._expected_images = expected_images
        self._encoder: ImageEncoder | None = None
        self._loading = threading.Lock()
        self._running = threading.Lock()
        self._decoding = DecodingBudget()  # a small file can take a gigabyte to decode
        self._waiting: deque[_Request] = deque()

    def texts(self, texts: Sequence[str]) -> Vectors:
        """Returns unit vectors [texts, dim]."""
        if not texts:
            return np.empty((0, self.checkpoint.dimension), np.float32)
        return unit(self.prompts.embed(texts))

    def images(self, images: Sequence[ImageInput]) -> ImageVectors:
        """Embeds the images that can be used, and says why the others cannot."""
        vectors = np.zeros((len(images), self.checkpoint.dimension), np.float32)
        layers = np.full(len(images), None, object)
        errors = {}
        for start in range(0, len(images), BATCH_SIZE):
            by_shape: dict[tuple[int, ...], dict[int, Pixels]] = defaultdict(dict)
            for position, image in enumerate(images[start : start + BATCH_SIZE], start):
                try:
                    data = _decodable(image, self.checkpoint.dimension)
                    with self._decoding.room_for(data):
                        pixels = decode(data, self.checkpoint.preprocess, exact=self._precision == "float32").pixels
                    by_shape[pixels.shape][position] = pixels
                except Undecodable as error:
                    errors[position] = str(error)
                except (OSError, EmbedstoreError) as error:
                    errors[position] = f"cannot read: {first_line(error)}"
            for by_position in by_shape.values():
                positions = list(by_position)
                vectors[positions], packed_layers = self._embed(list(by_position.values()))
                layers[positions] = np.array(packed_layers, object)
        return ImageVectors(vectors, pa.array(layers, pa.binary()), errors)

    def images_or_raise(self, images: Sequence[ImageInput]) -> Vectors:
        """Returns unit vectors [images, dim], or raises for the first image that cannot be used."""
        vectors, _, errors = self.images(images)
        if not errors:
            return vectors
        position = min(errors)
        image = images[position]
        name = image if isinstance(image, str | os.PathLike) else f"the image at position {position}"
        raise EmbedstoreError(f"Cannot use {name}: {errors[position]}.")

    def _embed(self, images: list[Pixels]) -> _Answer:
        """Embeds images of one shape. The thread that gets the model also runs other threads' images in its batch."""
        future: Future[_Answer] = Future()
        self._waiting.append(_Request(images, future))
        while not future.done():
            with self._running:
                if not future.done():
                    self._run_waiting()
        return future.result()

    def _run_waiting(self) -> None:
        """Runs the oldest requests as one batch, for as long as their shapes agree, and answers each."""
        batch: list[Pixels] = []
        rows_by_future: dict[Future[_Answer], slice] = {}
        while self._waiting and len(batch) < BATCH_SIZE:
            if batch and self._waiting[0].images[0].shape != batch[0].shape:
                break
            request = self._waiting.popleft()
            start = len(batch)
            batch += request.images
            rows_by_future[request.answer] = slice(start, len(batch))

        try:
            embedded = self._image_encoder().embed(np.stack(batch))
            layers = LAYERS.pack(embedded.extras[LAYERS]) if LAYERS in embedded.extras else [None] * len(batch)
        except BaseException as error:
            for future in rows_by_future:
                future.set_exception(error)
        else:
            for future, rows in rows_by_future.items():
                future.set_result((embedded.vectors[rows], layers[rows]))

    def _image_encoder(self) -> "ImageEncoder":
        with self._loading:
            if self._encoder is None:
                from embedstore.models.engine import engine_for
                from embedstore.models.image_encoder import ImageEncoder

                engine = engine_for(
                    self.checkpoint, self._device, self._precision, fast=False, images=self._expected_images
                )
                self._encoder = ImageEncoder(self.checkpoint.with_extras([LAYERS]), engine)
            return self._encoder


def load_model_for(space: Space, model: Location | LoadedModel | None, holder: str, **options: Any) -> LoadedModel:
    """Returns the model of a space. `model` is where that model is now, or the model itself if it is loaded."""
    if isinstance(model, LoadedModel):
        return model
    return LoadedModel(checkpoint_for(space, model, holder=holder), **options)


def as_images(images: ImageInput | Iterable[ImageInput]) -> list[ImageInput]:
    """Returns a list of images, whether it is passed one image or several."""
    return [images] if _is_one_image(images) else list(images)  # type: ignore[list-item, arg-type]


def _is_one_image(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim < 4
    return isinstance(value, str | os.PathLike | bytes | bytearray | memoryview | Image.Image) or hasattr(value, "read")


def _is_image_array(array: NDArray[Any]) -> bool:
    """Says whether an array holds numbers, as [height, width] or with at most four channels."""
    if not array.size or array.ndim not in (2, 3):
        return False
    channels = array.shape[2] if array.ndim == 3 else 1
    return channels <= 4 and array.dtype.kind in "uif"


def _holds_vectors(array: NDArray[Any], dimension: int) -> bool:
    """Says whether an array is [vectors, dim] rather than a grey image. The vectors may be another model's."""
    if array.ndim != 2 or array.dtype.kind == "u" or array.shape[1] < 2:
        return False
    has_model_width = array.dtype.kind == "f" and array.shape[1] == dimension
    has_both_signs = 0.25 < (array < 0).mean() < 0.75
    if not has_model_width and not has_both_signs:
        return False
    rows = array[np.isfinite(array).all(axis=1)].astype(np.float64)
    if not len(rows):
        return False
    if np.allclose(np.linalg.norm(rows, axis=1), 1, atol=0.01):
        return True
    rows -= rows.mean()
    neighbour_covariance = (rows[:, 1:] * rows[:, :-1]).mean()
    return bool(neighbour_covariance < MIN_PIXEL_CORRELATION * rows.var())


def _decodable(image: ImageInput, dimension: int) -> bytes | Image.Image:
    """Turns any kind of input into one of the two that `decode` takes. `dimension` is that of the model's vectors."""
    if isinstance(image, str | os.PathLike):
        uri = absolute(image)
        return storage_for(uri).read(uri)
    if isinstance(image, np.ndarray):
        if not _is_image_array(image):
            raise Undecodable(f"an array of {image.dtype} {image.shape}, where [height, width, 3] was expected")
        if _holds_vectors(image, dimension):
            raise Undecodable(
                f"a matrix of vectors {image.shape}, where an image was expected. "
                "If it is a grey image, give it as [height, width, 1]"
            )
        return from_array(image)
    if hasattr(image, "read"):
        image = image.read()
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, Image.Image):
        raise Undecodable(f"a {type(image).__name__}, where a path, bytes, a PIL image or an array was expected")
    return image
