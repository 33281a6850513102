"""search: the stored images nearest to a text or to another image."""

import numpy as np
import pyarrow as pa

from embedstore.errors import EmbedstoreError, first_line
from embedstore.files.locations import Location, absolute, storage_for
from embedstore.formats.store.reader import Store
from embedstore.models.checkpoint import checkpoint_for
from embedstore.models.family import Checkpoint
from embedstore.models.text_encoder import PromptEncoder
from embedstore.vectors import Vectors, from_column, unit

FOUND = pa.schema([("score", pa.float32()), ("path", pa.string()), ("label", pa.string()), ("uri", pa.string())])


def search(
    store: Location,
    text: str | None = None,
    *,
    image: Location | None = None,
    top_k: int = 10,
    model: Location | None = None,
    device: str = "auto",
) -> pa.Table:
    """The `top_k` nearest images, best first: score (the cosine), path, label, uri. Exact, a part at a time."""
    if bool(text and text.strip()) == (image is not None):
        raise EmbedstoreError("Search for either a text or an --image.")
    if top_k < 1:
        raise EmbedstoreError(f"top-k is {top_k}. Expected 1 or more.")
    opened = Store.open(store)
    checkpoint = checkpoint_for(opened.space, model, holder=opened.root)
    if image is not None:
        query = _embed_image(absolute(image), checkpoint, device)
    else:
        query = unit(PromptEncoder(checkpoint, device=device).embed([str(text)]))

    best = FOUND.empty_table()
    for part in opened.scan(["path", "label", "uri", "embedding"]):
        scores = from_column(part["embedding"]) @ query[0]
        rows = np.argsort(-scores, kind="stable")[:top_k]
        found = part.select(["path", "label", "uri"]).take(rows).add_column(0, "score", [scores[rows]])
        best = pa.concat_tables([best, found.cast(FOUND)]).sort_by([("score", "descending")]).slice(0, top_k)
    return best


def _embed_image(uri: str, checkpoint: Checkpoint, device: str) -> Vectors:
    from embedstore.images.decode import Undecodable, decode

    try:
        picture = decode(storage_for(uri).read(uri), checkpoint.preprocess)
    except (OSError, Undecodable) as error:
        raise EmbedstoreError(f"Cannot search for {uri}: {first_line(error)}.") from error

    from embedstore.models.engine import Engine
    from embedstore.models.image_encoder import ImageEncoder

    return ImageEncoder(checkpoint, Engine.choose(device)).embed(picture.pixels[None].copy()).vectors
