"""Labels that are probably wrong: a classifier that never saw them much prefers another class."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.corrections import Inbox
from embedstore.formats.store.reader import Store
from embedstore.methods.learner import Refined
from embedstore.methods.sample import COLUMNS, once_each


def suspects(store: Store, refined: Refined, count: int, *, but: Sequence[str] = ()) -> pa.Table:
    """As a sample with `prediction`, the likeliest mistake first. `but` are contents to leave out."""
    index, inbox, found = refined.index, Inbox(store.root), []
    ids = pa.array(index.ids)
    wanted = pc.field("label").isin(index.class_ids) & ~pc.field("content_hash").isin(pa.array(but, pa.string()))
    for part in store.scan([*COLUMNS, "embedding"]):
        rows = inbox.applied_to(part).select([*COLUMNS, "origin", "embedding"]).filter(wanted)
        scores = np.where(index.background, -np.inf, refined.scores(rows, index))
        gaps = scores.max(1) - scores[np.arange(len(rows)), pc.index_in(rows["label"], ids).to_numpy()]
        rows = rows.append_column("prediction", ids.take(scores.argmax(1))).append_column("gap", pa.array(gaps))
        found.append(rows.take(np.argsort(-gaps)[: min(count, (gaps > 0).sum())]))
    return once_each(pa.concat_tables(found).sort_by([("gap", "descending")]))[:count].drop_columns("gap")
