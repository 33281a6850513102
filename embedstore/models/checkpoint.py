"""Opens a model by its name, and finds out all that can be known without running it: its vector space above all."""

from pathlib import Path

from embedstore.errors import EmbedstoreError
from embedstore.formats.footer import Space
from embedstore.formats.store.reader import Snapshot
from embedstore.models import legacy
from embedstore.models.families import FAMILIES
from embedstore.models.family import CONFIG_ERRORS, Checkpoint, Family, read_json
from embedstore.models.hub import locate, weight_files
from embedstore.models.identity import identify
from embedstore.storage.locations import Location

DEFAULT_MODEL = "google/siglip2-base-patch16-224"


def open_checkpoint(model: str, revision: str | None = None) -> Checkpoint:
    """Opens a model, which is a folder or a Hugging Face name."""
    model, revision, folder = locate(model, revision)
    family = _find_family(folder, model)
    try:
        description = family.describe(folder)
    except CONFIG_ERRORS as error:
        reason = f"its config has no {error} where one was expected" if isinstance(error, KeyError) else error
        raise EmbedstoreError(f"Cannot use the model {model}: {reason}.") from error
    return identify(description, family, folder, model, revision)


def checkpoint_for(space: Space, model: Location | None, *, holder: str, growing: bool = False) -> Checkpoint:
    """Opens the model that made the vectors in `holder`, at its pinned revision or wherever `model` says it now is.

    `growing` says that the caller will add vectors to `holder`.
    """
    if model in (None, space.model):
        name = space.model
        revision = space.revision
    else:
        name = str(model)
        revision = None

    try:
        checkpoint = open_checkpoint(name, revision)
        fix = "Use the same model, or a new store."
        space.require(checkpoint.space, ours=holder, theirs="the model given", fix=fix)
    except EmbedstoreError:
        legacy_checkpoint = legacy.version_1_checkpoint(space, name, revision)
        if legacy_checkpoint is None:
            raise
        if growing:
            raise legacy.cannot_grow(holder, name) from None
        return legacy_checkpoint
    return checkpoint


def choose_checkpoint(model: Location | None, store: Snapshot | None) -> Checkpoint:
    """Opens the store's model, or else the one named, or else the default one."""
    if store:
        return checkpoint_for(store.space, model, holder=store.root)
    return open_checkpoint(str(model or DEFAULT_MODEL))


def _find_family(folder: Path, model: str) -> Family:
    """Returns the first family that recognises the folder and finds its weights there."""
    families = [family for family in FAMILIES if family.recognises(folder)]
    if not families:
        model_type = read_json(folder / "config.json").get("model_type")
        contents = f"a {model_type} model" if model_type else "no config"
        raise EmbedstoreError(
            f"{model} holds {contents}. Expected CLIP, SigLIP, SigLIP 2, open_clip or one from `train`."
        )
    for family in families:
        if weight_files(folder, family):
            return family
    raise EmbedstoreError(f"{model} has no weights. Expected the file {families[0].WEIGHTS[0]}.")
