"""From the rows of PREDICTIONS or TAGS to the answers that are handed over."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.corrections import NONE_OF_THESE
from embedstore.formats.store.rows import nfc_column


def delivered(rows: pa.Table, classes: Mapping[str, str], *, user_labels: bool = True) -> pa.Table:
    """path, prediction, name, probability, answered_by, uri. For tags: path, tags, names, probabilities and so on.

    An answer that is not accepted has no class. The user's own label has no probability.
    """
    is_tags = "tags" in rows.column_names
    given = "user_tags" if is_tags else "user_label"
    own = rows[given] if user_labels and given in rows.column_names else None
    by_user = pa.repeat(False, len(rows)) if own is None else own.is_valid()
    if is_tags:
        tags = (rows["tags"] if own is None else pc.coalesce(own, rows["tags"])).combine_chunks()
        chances = pc.if_else(by_user, None, rows["tag_probabilities"]).combine_chunks()
        answers = {
            "tags": tags,
            "names": pa.ListArray.from_arrays(tags.offsets, _names(tags.values, classes)),
            "probabilities": pa.ListArray.from_arrays(chances.offsets, _rounded(chances.values)),
        }
    else:
        ids = nfc_column(pc.if_else(rows["accepted"], rows["prediction"], None))
        ids = (
            ids
            if own is None
            else pc.if_else(pc.equal(own, NONE_OF_THESE).fill_null(False), None, pc.coalesce(own, ids))
        )
        answers = {
            "prediction": ids,
            "name": _names(ids, classes),
            "probability": pc.if_else(pc.and_not(rows["accepted"], by_user), _rounded(rows["probability"]), None),
        }
    return pa.table(
        {"path": rows["path"], **answers, "answered_by": pc.if_else(by_user, "user", "model"), "uri": rows["uri"]}
    )


def _names(ids: pa.Array, classes: Mapping[str, str]) -> pa.Array:
    """A class's first name. A label that is no class is its own name."""
    names = pa.array([name.partition("|")[0] for name in classes.values()], pa.string())
    return pc.coalesce(names.take(pc.index_in(ids, pa.array(list(classes), pa.string()))), ids)


def _rounded(probabilities: pa.Array) -> pa.Array:
    return pa.array(probabilities.to_numpy().astype(float).round(4))
