"""Decides which extra vectors a run makes, and for the lack of which it encodes a stored image again."""

from embedstore.encoding.messages import Settings
from embedstore.errors import EmbedstoreError
from embedstore.formats.store.extras import EXTRAS, LAYERS, REGIONS, Extra
from embedstore.formats.store.files import parquet_files
from embedstore.models.checkpoint import checkpoint_for

MODELS_THAT_GIVE = {
    REGIONS: "--regions needs a SigLIP model that does not crop",
    LAYERS: "--layers needs a model whose image tower is a plain ViT",
}


def required_extras(root: str, settings: Settings) -> frozenset[Extra]:
    """Returns the extra vectors that every listed image must have, once they are known to suit the run.

    They are those that were asked for, and regions if the store has any, since scores with and without them differ.
    """
    required = settings.extras
    if parquet_files(f"{root}/{REGIONS.folder}"):
        required |= {REGIONS}
    if settings.fast and REGIONS in required:
        raise EmbedstoreError("--fast merges the patches that regions are made of. Leave it out for this store.")
    if settings.extras:
        model = checkpoint_for(settings.space, None, holder="The store", growing=True)
        for extra in EXTRAS:
            if extra in settings.extras and extra not in model.possible_extras:
                raise EmbedstoreError(f"{MODELS_THAT_GIVE[extra]}, and not {model.space}.")
    return required


def default_extras(root: str, stored_rows: int) -> frozenset[Extra]:
    """Returns the extra vectors that a run makes unasked, for the images that it encodes anyway.

    A store without rows counts as new, so it makes no difference if its first run is killed before it has saved any.
    """
    if stored_rows == 0 or parquet_files(f"{root}/{LAYERS.folder}"):
        return frozenset({LAYERS})
    return frozenset()
