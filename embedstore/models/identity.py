"""Computes the id of a model's vector space: a hash of everything that shapes its vectors."""

import hashlib
import json
import re
from dataclasses import asdict
from pathlib import Path

from embedstore.errors import EmbedstoreError
from embedstore.formats.footer import Space
from embedstore.models.family import Checkpoint, Description, Family
from embedstore.models.hub import weight_files
from embedstore.storage.cache import Cache

# The version of what happens to an ordinary image or prompt before the model: EXIF, alpha, resizing, text cleaning.
RECIPE = 1


def identify(description: Description, family: Family, folder: Path, model: str, revision: str | None) -> Checkpoint:
    """Returns the checkpoint of a described model, with the id of its space. Stores carry that id for good."""
    weights = weight_files(folder, family)
    identity = {
        "recipe": RECIPE,
        "family": description.architecture,
        "weights": [_digest(file) for file in weights],
        "settings": description.settings,
        "preprocess": asdict(description.preprocess),
    }
    space_id = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    space = Space(space_id, model, revision, description.dimension)
    return Checkpoint(**vars(description), family=family, folder=folder, weights=weights, space=space)


def _digest(file: Path) -> str:
    """Returns the file's SHA-256, which is computed at most once for each version of the file."""
    target = file.resolve()
    stat = target.stat()
    if stat.st_size < 1024 and target.read_bytes().startswith(b"version https://git-lfs"):
        raise EmbedstoreError(f"{file} is a Git LFS pointer, and not the weights. Run `git lfs pull` in its folder.")
    if target.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", target.name):
        return target.name  # the hub's cache names a large file by this very digest

    cache = Cache("digests")
    key = f"{target} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    if cached := cache.get([key]):
        return cached[key].hex()
    with target.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").digest()
    cache.put({key: digest})
    return digest.hex()
