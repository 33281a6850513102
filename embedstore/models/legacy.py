"""Recognises the vector spaces that the first release made.

That release ignored some settings of a transformers image processor, such as `rescale_factor`, and refused none. For a
model with such a setting it computed another space id than we do now. Those stores can be used, but cannot grow.
"""

from embedstore.errors import EmbedstoreError, SpaceMismatch
from embedstore.formats.footer import Space
from embedstore.models.families import clip
from embedstore.models.family import CONFIG_ERRORS, Checkpoint, Description, read_json
from embedstore.models.hub import locate
from embedstore.models.identity import identify


def version_1_checkpoint(space: Space, model: str, revision: str | None) -> Checkpoint | None:
    """Returns the model as the first release read it, if that reading gives `space`. Nothing is downloaded."""
    try:
        checkpoint = _open_as_in_version_1(model, revision)
    except (EmbedstoreError, *CONFIG_ERRORS):
        return None
    return checkpoint if checkpoint.space.id == space.id else None


def cannot_grow(holder: str, model: str) -> SpaceMismatch:
    """Returns the error for an attempt to add vectors to such a space."""
    return SpaceMismatch(
        f"{holder} was made by a release that ignored part of how {model} preprocesses images. It can still be "
        "classified and searched, but it cannot grow. Encode its sources into a new store."
    )


def _open_as_in_version_1(model: str, revision: str | None) -> Checkpoint:
    """Opens a model as `clip.describe` would without its handling of nulls, its rescaling and its checks."""
    model, revision, folder = locate(model, revision, cached_only=True)
    config = read_json(folder / "config.json")
    architecture = config["model_type"]
    settings = clip.tower_settings(config)
    dimension = clip.vector_dimension(config)
    preprocess = clip.basic_preprocess(clip.read_image_processor(folder), architecture)
    return identify(Description(architecture, dimension, settings, preprocess), clip, folder, model, revision)
