"""Setting labels, from whatever gives them: a file, the folders, a manifest or the page."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.change import About
from embedstore.formats.store.commit import Proposal, commit
from embedstore.formats.store.labels import LABEL, Cells, Rule, after_offer
from embedstore.formats.store.reader import Store
from embedstore.formats.store.value_types import are_equal

# By part, some of its rows' `uri` with the `label` and `origin` that each is offered. A null label clears one.
Offers = Mapping[str, pa.Table]
OFFER = pa.schema({"uri": pa.string(), LABEL: pa.string(), "origin": pa.int8()})


def offers_of(store: Store, offer: Callable[[pa.Table], Cells]) -> Offers:
    """Asks `offer` about each part's `uri` and `path`. A cell that is not set offers nothing."""
    offers = {}
    for part in store.parts:
        rows = store.read(part, ["uri", "path"])
        cells = offer(rows)
        if cells.is_set.any():
            offers[part] = cells.put_into(rows.select(["uri"]), LABEL).filter(cells.is_set)
    return offers


def set_labels(store: Store, offers: Offers, rule: Rule, about: About) -> Counter[str]:
    """Offers labels for the store's question, as one change. Counts the `same`, `changed` and `overruled`."""
    counts: Counter[str] = Counter()

    def decide(question: str, file: str, rows: pa.Table) -> dict[str, Cells]:
        present = Cells.of(rows, question).as_type(pa.string())
        if file not in offers:
            return {question: present}
        positions = np.asarray(pc.index_in(rows["uri"], offers[file]["uri"].combine_chunks()).fill_null(-1), np.int64)
        is_given = positions >= 0
        offer = Cells.of(offers[file], LABEL).take(positions)
        after = after_offer(present, offer, is_given, rule)
        same = int((is_given & are_equal(offer.values, present.values)).sum())
        taken = int((is_given & are_equal(offer.values, after.values)).sum())
        counts.update(same=same, changed=taken - same, overruled=int(is_given.sum()) - taken)
        return {question: after}

    def propose(snapshot: Store) -> Proposal:
        counts.clear()
        return Proposal({snapshot.question: pa.string()}, partial(decide, snapshot.question), offers)

    if offers:
        commit(store, about, propose)
    return counts
