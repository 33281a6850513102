"""Whether an image shows what a text names. That is `tag` with one class."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.batch import answered, columns_for
from embedstore.classification.group_by import group_numbers, members
from embedstore.classification.tagger import Tagger
from embedstore.formats.footer import Space
from embedstore.formats.index import Index
from embedstore.formats.store.reader import Store
from embedstore.formats.store.regions import boxes_in, records_of, vectors_in
from embedstore.formats.store.value_types import conformed
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.classes import Class
from embedstore.prompts.ensemble import Ensemble
from embedstore.prompts.templates import gather_templates
from embedstore.prompts.vocabulary import embed_vocabulary
from embedstore.vectors import Vectors, from_column, with_columns

if TYPE_CHECKING:
    from embedstore.formats.store.conditions import Condition


TEMPLATES = "openai-7"  # on coco128 these gave 3 points more F1 than the bare text


class TextMatcher:
    def __init__(self, encoder: PromptEncoder, space: Space) -> None:
        self._encoder, self._space, self._templates = encoder, space, gather_templates(TEMPLATES, [])
        self._words = embed_vocabulary(encoder)

    def tagger(self, text: str, min_probability: float = 0.5) -> Tagger:
        prototype, bias = (
            Ensemble(self._encoder).exact([Class(text, (text,))], self._templates),
            np.zeros(1, np.float32),
        )
        index = Index(self._space, [text], [text], prototype, bias, bias.astype(bool), self._templates, 1.0)
        return Tagger(index, self._words, 1, min_probability)


def all_matches(store: Store, tagger: Tagger, where: "Condition | None", group_by: str | None) -> pa.Table:
    """As the rows of a tags file, best first. Only one part's vectors are in memory at a time."""

    def likely() -> Iterator[pa.Table]:
        for part in store.scan([*columns, *["regions"] * bool(store.regions)], where):
            yield part if store.regions else part.filter(tagger.may_tag(from_column(part["embedding"])))

    columns = columns_for(store, group_by)
    nothing = store.read(store.parts[-1], [*columns, *["regions"] * bool(store.regions)])[:0]
    tables = [rows.filter(pc.list_value_length(rows["tags"]).cast(pa.bool_())) for rows in answered(likely(), tagger)]
    found = pa.concat_tables(tables or answered([nothing], tagger))
    found = found.take(np.argsort(-pc.list_flatten(found["tag_probabilities"]).to_numpy(), kind="stable"))
    if not group_by:
        return found
    order = np.argsort(numbers := group_numbers(found[group_by]), kind="stable")
    starts = np.unique(numbers[order], return_index=True)[1]
    groups = with_columns(found.take(order[starts]), **members(found.take(order), starts))
    schema = tagger.kind.schema(tagger.index, tagger.k, groups.schema, group_by)
    return conformed(groups.take(np.argsort(order[starts])), schema)


def as_hits(matches: pa.Table, columns: list[str]) -> pa.Table:
    best = pc.list_flatten(matches["top_k"])
    hits = {"score": pc.struct_field(best, "score")} | {name: matches[name] for name in ("path", "label", "uri")}
    hits["probability"] = pc.struct_field(best, "probability")
    if "boxes" in matches.column_names:
        hits["box"] = pc.list_flatten(matches["boxes"])
    return pa.table(hits | {name: matches[name] for name in columns})


def described(hits: pa.Table, queries: Vectors, taggers: Iterable[tuple[int, Tagger]]) -> pa.Table:
    """With `probability` for the queries of `taggers` in place of `embedding`, and `box` in place of `regions`."""
    asked, chances = hits["query"].to_numpy(), np.full(len(hits), np.nan, np.float32)
    regions = hits["regions"] if "regions" in hits.column_names else None
    for n, tagger in taggers:
        if len(rows := np.arange(*asked.searchsorted([n, n + 1]))):
            vectors, theirs = from_column(hits["embedding"].take(rows)), None if regions is None else regions.take(rows)
            best = tagger.answers(vectors, None, theirs)["top_k"]
            chances[rows] = pc.struct_field(pc.list_flatten(best), "probability")
    first = with_columns(hits.select(range(5)), probability=pa.array(chances, mask=np.isnan(chances)))
    if regions is not None:
        records, has = records_of(regions, queries.shape[1]), np.asarray(regions.is_valid(), bool)
        nearest = np.einsum("rcd,rd->rc", vectors_in(records), queries[asked[has]]).argmax(1)
        first = with_columns(first, box=boxes_in(records[np.arange(len(records)), nearest], has))
    return with_columns(first, **{x: hits[x] for x in hits.column_names[5:] if x not in ("embedding", "regions")})
