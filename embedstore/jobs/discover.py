"""discover: finds and names the groups in a store, and writes them as an index."""

import logging
from collections.abc import Sequence

import pyarrow as pa

from embedstore.classification.sampling import sample
from embedstore.errors import EmbedstoreError
from embedstore.exploration.discovery import GROUPS, cluster_index, summarise_groups
from embedstore.exploration.merging import parse_rename, rename_groups
from embedstore.formats.index import read_index, write_index
from embedstore.formats.outputs import PAGES, Output, claim_index
from embedstore.formats.store.reader import Snapshot
from embedstore.models.checkpoint import checkpoint_for
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.classes import gather_classes
from embedstore.prompts.vocabulary import WORDS, embed_vocabulary
from embedstore.storage.locations import Location, listed

log = logging.getLogger(__name__)

MAX_ROWS = 10_000  # images that are sampled
MAX_COUNT = 1000  # groups that a user may ask for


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
    """Write the store's groups as the index `out`, and return a row for each: name, images, share, typical, words.

    `typical` has some paths, and `words` the two or three that fit most of the group's images. On a large store,
    `images` is estimated from a sample. `vocabulary` is a file of words to choose from. Each `rename` is "OLD=NEW", and
    groups with the same name are merged. With `index`, the groups are those of an earlier run.
    """
    if index and (count is not None or vocabulary):
        raise EmbedstoreError("--index takes the groups as they are. Leave out --count and --vocabulary.")
    opened = Snapshot.open(store)
    page = Output.claim(html, overwrite, PAGES) if html else None
    earlier = read_index(index, opened) if index else None
    changes = listed(rename)
    earlier_names = earlier.names if earlier else []
    new_names = [new for _, new in map(parse_rename, changes)]
    claim_index(out, overwrite, names=[*earlier_names, *new_names])
    words = _candidate_words(vocabulary)
    rows = sample(opened, MAX_ROWS, where=where)
    if not len(rows):
        if where is None:
            raise opened.no_image()
        log.warning("No image meets --where %r, so there are no groups, and nothing is written.", where)
        return GROUPS.empty_table()

    if earlier:
        groups = earlier
    else:
        _check_group_count(count, len(rows))
        encoder = PromptEncoder(checkpoint_for(opened.space, model, holder=opened.root), device=device)
        groups = cluster_index(opened, rows, count, words, embed_vocabulary(encoder, words))
    groups = rename_groups(groups, changes, rows)
    write_index(groups, out)

    summary = summarise_groups(opened, groups, rows, where)
    if page:
        from embedstore.analysis.html_pages import write_groups

        store_name = opened.root.rpartition("/")[2]
        write_groups(page, summary.page_contents() | {"store": store_name, "where": where})
    return summary.table()


def _candidate_words(vocabulary: Location | None) -> list[str]:
    """Returns the names that groups may get. Of those that differ only in case, one is kept."""
    words = [entry.names[0] for entry in gather_classes(vocabulary, None)] if vocabulary else WORDS
    return list({word.casefold(): word for word in words}.values())


def _check_group_count(count: int | None, images: int) -> None:
    """Raises an error if so many images cannot be put into that many groups."""
    max_count = min(images, MAX_COUNT)
    if images >= 2 and (count is None or 1 <= count <= max_count):
        return
    groups = "groups" if count is None else f"{count} groups"
    raise EmbedstoreError(
        f"{images:,} distinct images cannot be put into {groups}. "
        f"It takes two images, and --count is from 1 to {max_count:,}."
    )
