"""Sets labels, from whatever gives them: a file, the folders, a manifest or the page."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.formats.store.change import About
from embedstore.formats.store.commit import Proposal, commit
from embedstore.formats.store.labels import LABEL, Cells, Rule, after_offer
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.value_types import are_equal

# For each part, the `uri` of some rows with the `label` and `origin` that each is offered. A null label clears one.
Offers = Mapping[str, pa.Table]
OFFER = pa.schema({"uri": pa.string(), LABEL: pa.string(), "origin": pa.int8()})


def offers_of(store: Snapshot, offer: Callable[[pa.Table], Cells]) -> Offers:
    """Calls `offer` with each part's `uri` and `path`, and collects the cells that are set."""
    offers = {}
    for part in store.parts:
        rows = store.read(part, ["uri", "path"])
        cells = offer(rows)
        if cells.is_set.any():
            offers[part] = cells.put_into(rows.select(["uri"]), LABEL).filter(cells.is_set)
    return offers


def set_labels(store: Snapshot, offers: Offers, rule: Rule, about: About) -> Counter[str]:
    """Offers labels for the store's question, as one change.

    Returns how many of them were the `same` as before, `changed` a label, or were `overruled` by the present one.
    """
    counts: Counter[str] = Counter()

    def decide(question: str, file: str, rows: pa.Table) -> dict[str, Cells]:
        present = Cells.of(rows, question).as_type(pa.string())
        if file not in offers:
            return {question: present}
        matches = pc.index_in(rows["uri"], offers[file]["uri"].combine_chunks())
        positions = np.asarray(matches.fill_null(-1), np.int64)
        is_offered = positions >= 0
        offer = Cells.of(offers[file], LABEL).take(positions)
        after = after_offer(present, offer, is_offered, rule)

        offered = int(is_offered.sum())
        same = int((is_offered & are_equal(offer.values, present.values)).sum())
        accepted = int((is_offered & are_equal(offer.values, after.values)).sum())
        counts.update(same=same, changed=accepted - same, overruled=offered - accepted)
        return {question: after}

    def propose(snapshot: Snapshot) -> Proposal:
        counts.clear()  # only the last attempt counts
        return Proposal({snapshot.question: pa.string()}, partial(decide, snapshot.question), offers)

    if offers:
        commit(store, about, propose)
    return counts
