"""Encodes a few of the imported images again, to catch vectors of another model or rows out of step with their paths.

A *distance* is 1 less the cosine. Where all images look alike, as X-rays do, even another image's vector is near. So a
vector must also be nearer to its image than the vectors of the rows around it and of the other checked images are.
"""

import io
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from PIL import Image

from embedstore.encoding.importing.places import Place
from embedstore.encoding.importing.shards import Batch, Shard
from embedstore.errors import EmbedstoreError, a_few
from embedstore.images.decode import FORMATS
from embedstore.models.reference_encoder import ReferenceEncoder
from embedstore.sources.fetch import fetch
from embedstore.storage.credentials import told_apart
from embedstore.storage.locations import absolute, is_link
from embedstore.vectors import Vectors

log = logging.getLogger(__name__)

SAMPLED_IMAGES = 32  # in each round, and also the most shards that they come from
MIN_IMAGES_OF_A_SHARD = 2  # its first and its last
ROUNDS = 4  # of other rows, which are tried while fewer than ENOUGH_IMAGES could be read
ENOUGH_IMAGES = 8
NEIGHBOURS = 2  # the rows on each side whose vectors an image is compared with

MAX_DISTANCE = 0.05  # half precision and another library's resizing stay well within this
SAME_IMAGE_DISTANCE = 1e-5  # below which two of our own vectors are of copies
CLEARLY_NEARER = 3  # the factor by which another row's vector must be nearer, for the rows to be out of step
MAX_ODD_SHARE = 0.1  # of the checked images may disagree, since a file may have been edited or a link may have died


@dataclass(eq=False)
class Sample:
    """A row that may be checked."""

    shard: int  # its position among the shards
    row: int
    round: int
    name: str = ""  # as it is written
    nearby_vectors: dict[int, Vectors] = field(default_factory=dict)  # by row, with its own
    uri: str = ""

    @property
    def vector(self) -> Vectors:
        return self.nearby_vectors[self.row]


@dataclass(frozen=True)
class CheckedImage:
    """An image's bytes, and the vector that our model gives them."""

    data: bytes
    vector: Vectors


class Verdict(Enum):
    AGREES = auto()
    AGREES_IF_MISREAD = auto()  # with the picture as it is stored, without its EXIF rotation and its transparency
    DISAGREES = auto()
    OUT_OF_STEP = auto()  # another row has this image's vector


class SpotCheck:
    """Picks rows all over the shards, keeps their vectors as those stream past, and then checks them."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self._shards = shards
        self._samples_of: dict[int, list[Sample]] = defaultdict(list)  # by shard
        numbers = _evenly_spaced(len(shards), SAMPLED_IMAGES)
        total = sum(shards[number].table.count for number in numbers)
        for number in numbers:
            count = shards[number].table.count
            quota = max(MIN_IMAGES_OF_A_SHARD, math.ceil(SAMPLED_IMAGES * count / total))
            rounds: dict[int, int] = {}  # by row
            for round_number in reversed(range(ROUNDS)):
                shift = round_number * count // (quota * ROUNDS)
                rounds |= {(row + shift) % count: round_number for row in _evenly_spaced(count, quota)}
            self._samples_of[number] = [Sample(number, row, rounds[row]) for row in sorted(rounds)]

    def note(self, shard: int, batch: Batch, names: Sequence[str]) -> None:
        """Keeps what the samples need of a batch. `names` are its `written_names`."""
        end = batch.start + len(names)
        for sample in self._samples_of.get(shard, ()):
            for row in range(max(batch.start, sample.row - NEIGHBOURS), min(end, sample.row + NEIGHBOURS + 1)):
                sample.nearby_vectors[row] = batch.vectors[row - batch.start].copy()
            if batch.start <= sample.row < end:
                sample.name = names[sample.row - batch.start]

    def run(self, places: Sequence[Place], model: ReferenceEncoder, *, allow_unchecked: bool) -> int:
        """Returns the number of images that were checked. Raises an error if they show the vectors to be wrong."""
        samples = [sample for shard_samples in self._samples_of.values() for sample in shard_samples]
        for sample in samples:
            place = places[sample.shard]
            sample.uri = place.address(sample.name, table="").uri
            if is_link(sample.name):
                absolute(told_apart(sample.name, place.ambiguous))  # which remembers its credentials

        images = _encode_readable(samples, model)
        if not images:
            problem = f"None of the {len(samples)} images that were tried can be read, such as {samples[0].uri}."
            if not allow_unchecked:
                raise EmbedstoreError(
                    f"{problem} So the vectors cannot be checked against the model. Name the images' folder or tar "
                    "files with --source. If you are sure of the model and the rows' order, add --allow-unchecked."
                )
            log.warning("%s The vectors are imported unchecked.", problem)
            return 0
        self._act_on(_judge(images, model), images)
        return len(images)

    def _act_on(self, verdicts: dict[Sample, Verdict], images: dict[Sample, CheckedImage]) -> None:
        """Raises an error if the verdicts show a fault of the vectors, and warns of any lesser doubt."""
        by_verdict = defaultdict(list)
        for sample, verdict in verdicts.items():
            by_verdict[verdict].append(sample)
        if out_of_step := by_verdict[Verdict.OUT_OF_STEP]:
            sample = out_of_step[0]
            shard = self._shards[sample.shard]
            raise EmbedstoreError(
                f"The vectors of {shard.name} are out of step with their paths: row {sample.row + 1:,} names "
                f"{sample.uri}, whose vector is in another row. Give the paths in the order in which they were encoded."
            )

        odd = by_verdict[Verdict.DISAGREES]
        if refused := self._too_many(odd, list(verdicts)):
            cosine = images[refused[0]].vector @ refused[0].vector
            raise EmbedstoreError(
                f"{len(odd)} of the {len(verdicts)} images that were encoded to check the vectors disagree with them, "
                f"such as {refused[0].uri} in {self._shards[refused[0].shard].name}, at a cosine of {cosine:.3f}. "
                "The vectors are of another model or preprocessing, or the paths are in another order."
            )
        if odd:
            message = "%d of the %d checked images disagree with their vectors, and may have changed since: %s."
            log.warning(message, len(odd), len(verdicts), a_few([sample.uri for sample in odd]))
        if misread := by_verdict[Verdict.AGREES_IF_MISREAD]:
            message = (
                "%d of the %d checked images were encoded without their EXIF rotation or transparency, such as %s. "
                "Their vectors are imported as they are, and may give worse answers."
            )
            log.warning(message, len(misread), len(verdicts), misread[0].uri)

    def _too_many(self, odd: list[Sample], checked: list[Sample]) -> list[Sample]:
        """Returns the odd samples if they are too many, or else those of a shard in which none of several agrees."""
        if len(odd) > MAX_ODD_SHARE * len(checked):
            return odd
        for shard in sorted({sample.shard for sample in odd}):
            of_shard = [sample for sample in checked if sample.shard == shard]
            if len(of_shard) > 1 and set(of_shard).issubset(odd):
                return of_shard
        return []


def _encode_readable(samples: list[Sample], model: ReferenceEncoder) -> dict[Sample, CheckedImage]:
    """Reads and encodes the samples round by round, until there are enough."""
    images: dict[Sample, CheckedImage] = {}
    for round_number in range(ROUNDS):
        by_uri = {sample.uri: sample for sample in reversed(samples) if sample.round == round_number}
        files = dict(fetch(list(reversed(by_uri))))
        for (uri, data), vector in zip(files.items(), model.embed(list(files.values())), strict=True):
            if vector is not None:
                images[by_uri[uri]] = CheckedImage(data, vector)
        if len(images) >= ENOUGH_IMAGES:
            break
    return images


def _judge(images: dict[Sample, CheckedImage], model: ReferenceEncoder) -> dict[Sample, Verdict]:
    """Compares each image's vector with the imported one."""
    ours = np.stack([image.vector for image in images.values()])
    distances = 1 - ours @ ours.T
    distances = distances[distances > SAME_IMAGE_DISTANCE]
    spread = float(np.median(distances)) if len(distances) else 1.0

    verdicts = {}
    for sample, image in images.items():
        neighbours = [vector for row, vector in sample.nearby_vectors.items() if row != sample.row]
        rivals = neighbours + [other.vector for other in images if other is not sample]
        verdicts[sample] = _verdict(image.vector, sample.vector, rivals, spread)
        if verdicts[sample] is not Verdict.AGREES:
            misread = _as_stored(image.data, model)
            if misread is not None and _verdict(misread, sample.vector, rivals, spread) is Verdict.AGREES:
                verdicts[sample] = Verdict.AGREES_IF_MISREAD
    return verdicts


def _verdict(ours: Vectors, imported: Vectors, rivals: list[Vectors], spread: float) -> Verdict:
    """Judges one imported vector. `spread` is the usual distance between two images of this collection."""
    distance = float(1 - ours @ imported)
    rival_distance = min((float(1 - ours @ rival) for rival in rivals), default=math.inf)
    noise = min(MAX_DISTANCE, spread) / 10
    if distance > noise and rival_distance < min(MAX_DISTANCE, distance / CLEARLY_NEARER):
        return Verdict.OUT_OF_STEP
    is_like_any_other = distance > spread / 2 and rival_distance < distance
    if distance > MAX_DISTANCE or is_like_any_other:
        return Verdict.DISAGREES
    return Verdict.AGREES


def _as_stored(data: bytes, model: ReferenceEncoder) -> Vectors | None:
    """Returns the vector of an image as a plain `Image.open(file).convert("RGB")` sees it, as most scripts do."""
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            pixels = image.convert("RGB")
    except (OSError, ValueError):
        return None
    pixels.info.clear()  # which holds the EXIF rotation and a transparent colour
    return model.embed([pixels])[0]


def _evenly_spaced(count: int, wanted: int) -> list[int]:
    """Returns up to `wanted` numbers below `count`, with the first and the last."""
    numbers: list[int] = np.linspace(0, count - 1, min(count, wanted)).round().astype(int).tolist()
    return numbers
