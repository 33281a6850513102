"""discover: the groups in a store, with names, as an index."""

import logging
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.ranker import Ranker
from embedstore.classification.sampling import sample_all
from embedstore.errors import EmbedstoreError
from embedstore.exploration.clusters import ODD, centres_of, fit_of
from embedstore.exploration.naming import names_for, renamed
from embedstore.formats.index import Index, read_index, write_index
from embedstore.formats.outputs import PAGES, Output, claim_index
from embedstore.formats.store.reader import Store
from embedstore.models.checkpoint import checkpoint_for
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.classes import gather_classes
from embedstore.prompts.vocabulary import WORDS, embed_vocabulary
from embedstore.storage.locations import Location, listed
from embedstore.vectors import from_column

log = logging.getLogger(__name__)

MOST_ROWS, MOST_GROUPS, TEMPERATURE = 10_000, 1000, 0.02
TYPICAL, PICTURED = 3, 12


def discover(
    store: Location,
    *,
    out: Location,
    count: int | None = None,
    vocabulary: Location | None = None,
    where: str | None = None,
    index: Location | None = None,
    rename: Sequence[str] = (),
    html: Location | None = None,
    model: Location | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> pa.Table:
    """Write the store's groups as the index `out`. Gives a row for each: name, images, share, typical (some paths).

    On a large store, `images` is estimated from a sample. `vocabulary` is a file of names to choose from. Each `rename`
    is "OLD=NEW", and groups with the same name are merged. With `index`, the groups are those of an earlier run.
    """
    if index and (count is not None or vocabulary):
        raise EmbedstoreError("--index takes the groups as they are. Leave out --count and --vocabulary.")
    opened, page = Store.open(store), Output.claim(html, overwrite, PAGES) if html else None
    earlier, changes = read_index(index, opened) if index else None, listed(rename)
    claim_index(
        out, overwrite, names=[*(earlier.names if earlier else ()), *(x.partition("=")[2].strip() for x in changes)]
    )
    given = [each.names[0] for each in gather_classes(vocabulary, None)] if vocabulary else WORDS
    words = list({word.casefold(): word for word in given}.values())
    vectors = from_column((rows := sample_all(opened, MOST_ROWS, where))["embedding"])
    if len(rows) < 2 or not (count is None or 1 <= count <= min(len(rows), MOST_GROUPS)):
        found = f"{len(rows):,} distinct images cannot be put into {'groups' if count is None else f'{count} groups'}."
        raise EmbedstoreError(f"{found} It takes two images, and --count is from 1 to {min(len(rows), MOST_GROUPS):,}.")
    if earlier:
        groups = earlier
    else:
        encoder = PromptEncoder(checkpoint_for(opened.space, model, holder=opened.root), device=device)
        names = names_for(centres := centres_of(vectors, count), words, embed_vocabulary(encoder, words))
        zeros = np.zeros(len(names), np.float32)
        groups = Index(opened.space, names, names, centres, zeros, zeros.astype(bool), [], TEMPERATURE)
    write_index(groups := renamed(groups, changes, vectors), out)

    answers, copies, total = Ranker(groups, 1)(vectors).classes[:, 0], np.zeros(len(rows)), 0
    for part in opened.scan(["content_hash"], where):
        sampled = pc.index_in(part["content_hash"], rows["content_hash"]).drop_null().to_numpy()
        copies, total = copies + np.bincount(sampled, minlength=len(rows)), total + len(part)
    order = np.argsort(-(fit := fit_of(vectors, answers)), kind="stable")
    members, odd = [order[answers[order] == n] for n in range(len(groups.ids))], order[fit[order] < ODD][::-1]
    shares = np.bincount(answers, copies, len(members)) / copies.sum()
    table = pa.table({"name": groups.ids, "images": (shares * total).round().astype(int), "share": shares.round(4)})
    if len(odd):
        log.info("%.1f%% of the images fit no group well. They count toward the nearest.", 100 * len(odd) / len(rows))
    if page:
        from embedstore.analysis.html_pages import write_groups

        titles = [f"{row['name']} ({row['images']:,})" for row in table.to_pylist()] + ["These fit no group"]
        shown = [rows.select(["path", "uri"]).take(each) for each in [*(x[:PICTURED] for x in members), odd[:48]]]
        write_groups(page, titles, shown)
    return table.append_column("typical", [[rows["path"].take(each[:TYPICAL]).to_pylist() for each in members]])
