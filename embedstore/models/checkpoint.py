"""All that can be known of a model without running it, its vector space above all."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from embedstore.errors import EmbedstoreError, SpaceMismatch
from embedstore.formats.footer import Space
from embedstore.formats.store.reader import Store
from embedstore.models.families import FAMILIES, clip
from embedstore.models.family import Checkpoint, Description, Family, read_json
from embedstore.models.hub import from_hub, weight_files
from embedstore.storage.cache import Cache
from embedstore.storage.locations import Location

DEFAULT_MODEL = "google/siglip2-base-patch16-224"
# The version of what happens to an ordinary image or prompt before the model: EXIF, alpha, resizing, text cleaning.
RECIPE = 1
MALFORMED = (ValueError, KeyError, TypeError, ZeroDivisionError)  # what reading a config raises


def open_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    """`model` is a folder or a Hugging Face name."""
    model, revision, folder = _locate(model, revision)
    if not (families := [family for family in FAMILIES if family.recognises(folder)]):
        found = f"a {kind} model" if (kind := read_json(folder / "config.json").get("model_type")) else "no config"
        raise EmbedstoreError(f"{model} holds {found}. Expected CLIP, SigLIP, SigLIP 2, open_clip or one from `train`.")
    if not (family := next((family for family in families if weight_files(folder, family)), None)):
        raise EmbedstoreError(f"{model} has no weights. Expected the file {families[0].WEIGHTS[0]}.")
    try:
        description = family.describe(folder)
    except MALFORMED as error:
        reason = f"its config has no {error} where one was expected" if isinstance(error, KeyError) else error
        raise EmbedstoreError(f"Cannot use the model {model}: {reason}.") from error
    return _checkpoint(description, family, folder, model, revision)


def checkpoint_for(space: Space, model: Location | None, *, holder: str, growing: bool = False) -> Checkpoint:
    """The model that made the vectors in `holder`: at its pinned revision, or wherever the user says it now is."""
    name, revision = (space.model, space.revision) if model in (None, space.model) else (str(model), None)
    try:
        checkpoint = open_checkpoint(name, revision)
        fix = "Use the same model, or a new store."
        space.require(checkpoint.space, ours=holder, theirs="the model given", fix=fix)
    except EmbedstoreError:
        if not (misread := _as_in_version_1(name, revision)) or misread.space.id != space.id:
            raise
        if growing:
            raise SpaceMismatch(
                f"{holder} was made by a release that ignored part of how {name} preprocesses images. It can still be "
                "classified and searched, but it cannot grow. Encode its sources into a new store."
            ) from None
        return misread
    return checkpoint


def choose_checkpoint(model: Location | None, store: Store | None) -> Checkpoint:
    """The store's model, or else the one named, or else the default one."""
    return (
        checkpoint_for(store.space, model, holder=store.root) if store else open_checkpoint(str(model or DEFAULT_MODEL))
    )


def _as_in_version_1(model: str, revision: str | None) -> Checkpoint | None:
    with suppress(EmbedstoreError, *MALFORMED):
        model, revision, folder = _locate(model, revision, cached_only=True)
        return _checkpoint(clip.describe(folder, as_in_version_1=True), clip, folder, model, revision)
    return None


def _locate(model: str, revision: str | None, *, cached_only: bool = False) -> tuple[str, str | None, Path]:
    if Path(model).is_dir():
        return str(folder := Path(model).resolve()), None, folder
    if model.startswith(("/", ".", "~")):
        raise EmbedstoreError(f"The model folder {model} does not exist. If it has moved, name it with --model.")
    folder = from_hub(model := model.removeprefix("hf-hub:"), revision, cached_only=cached_only)
    return model, folder.name, folder


def _checkpoint(description: Description, family: Family, folder: Path, model: str, revision: str | None) -> Checkpoint:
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
    """The file's SHA-256, computed at most once for each version of it."""
    real = file.resolve()
    if (stat := real.stat()).st_size < 1024 and real.read_bytes().startswith(b"version https://git-lfs"):
        raise EmbedstoreError(f"{file} is a Git LFS pointer, and not the weights. Run `git lfs pull` in its folder.")
    if real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):
        return real.name  # the hub's cache names a large file by this very digest
    cache, key = Cache("digests"), f"{real} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    if not (known := cache.get([key])):
        with real.open("rb") as stream:
            known = {key: hashlib.file_digest(stream, "sha256").digest()}
        cache.put(known)
    return known[key].hex()
