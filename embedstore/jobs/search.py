"""search: the stored images nearest to texts, images or vectors."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache, partial

import pyarrow as pa

from embedstore.classification.tagger import Tagger
from embedstore.errors import EmbedstoreError, check_count
from embedstore.formats.answers import AnswersFile
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.outputs import PAGES, Output
from embedstore.formats.store.reader import Store, condition_of
from embedstore.models.checkpoint import checkpoint_for
from embedstore.models.loaded import LoadedModel, loaded_for
from embedstore.models.text_encoder import PromptEncoder
from embedstore.retrieval.filters import Filter, Selection
from embedstore.retrieval.matches import TextMatcher, all_matches, as_hits, described
from embedstore.retrieval.nearest_rows import NearestRows, best_of_groups
from embedstore.retrieval.queries import Like, Named, Query, Text, embed_queries, likes_of, text_of
from embedstore.storage.locations import Location, absolute, listed, storage_for
from embedstore.tables.reading import read_lines


class Searcher:
    """Searches a store again and again, with its model and its index in memory. Threads may share one.

    Every search sees the store as it is at that moment. `model` says where the store's model is, if it has moved.
    """

    def __init__(self, store: Location, *, model: Location | LoadedModel | None = None, device: str = "auto") -> None:
        self._store = Store.open(store)
        self._nearest = NearestRows(self._store)
        self._model_name, self._device = model, device
        self._loaded: LoadedModel | None = None
        self._loading = threading.Lock()
        self._filter = lru_cache(4)(_filter)

    def search(
        self,
        queries: Query | Iterable[Query],
        top_k: int = 10,
        where: str | Selection | None = None,
        exact: bool = False,
        *,
        predictions: Location | None = None,
        group_by: str | None = None,
    ) -> pa.Table:
        """Each query's `top_k` nearest images, best first: query (its position), score (the cosine), path, label, uri,
        probability (that it shows what a text names) and, if the store has regions, box.

        A query is a text, an image (a path, bytes or a PIL image), a vector, or a `Like` of several. A string that
        ends like an image's name is a path. `where` is an SQL condition on the columns of the store and of
        `predictions`, and applies before ranking. With `group_by`, each value of that column is found once, by its best
        image. The user's own columns follow the others.
        """
        check_count("top-k", top_k)
        if predictions and where is None:
            raise EmbedstoreError("--predictions only gives --where more columns. Add a condition, or leave it out.")
        answers = storage_for(file := absolute(predictions)).stat(file) if predictions else None
        allowed = where if callable(where) else self._filter(where, answers)
        likes, store = likes_of(queries), self._store.now()
        vectors, texts = embed_queries(likes, store, self._model), list(map(text_of, likes))
        column = [store.column(group_by)] if group_by else []
        also = [*column, *["embedding"] * any(texts), *["regions"] * bool(store.regions)]
        find = partial(self._nearest, store, vectors, where=allowed, exact=exact, also=also)
        hits = best_of_groups(find, column[0], top_k) if column else find(top_k)
        return described(hits, vectors, ((n, self._tagger(text)) for n, text in enumerate(texts) if text))

    @cached_property
    def _tagger(self) -> Callable[[str], Tagger]:
        return lru_cache(16)(TextMatcher(self._model().prompts, self._store.space).tagger)

    def _model(self) -> LoadedModel:
        with self._loading:
            if self._loaded is None:
                space, root = self._store.space, self._store.root
                self._loaded = loaded_for(space, self._model_name, root, device=self._device, expected_images=0)
            return self._loaded


def _filter(where: str | None, predictions: tuple[str, int, str] | None) -> Filter | None:
    condition = condition_of(where, AnswersFile.open(predictions[0]).file if predictions else None)
    return Filter(condition) if condition else None


def search(
    store: Location,
    text: str | None = None,
    *,
    image: Location | Sequence[Location] | None = None,
    unlike: Sequence[str] = (),
    queries: Location | None = None,
    top_k: int = 10,
    all: bool = False,
    min_probability: float | None = None,
    out: Location | None = None,
    where: str | None = None,
    predictions: Location | None = None,
    group_by: str | None = None,
    exact: bool = False,
    html: Location | None = None,
    model: Location | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> pa.Table:
    """The `top_k` nearest images, best first: score (the cosine), path, label, uri, probability.

    With `all`, it is every image that shows `text` with at least `min_probability` (0.5), which `out` saves as tags.
    `text` and every `image` make one query together, which is steered away from each text or image in `unlike`.
    `queries` is instead a file with one query a line, and adds the columns query (its position) and text.
    """
    images, texts = listed(image or ()), [text] if text and text.strip() else []
    if bool(images or texts) == bool(queries):
        raise EmbedstoreError("Search for a text, one or more --image, or both. Or give --queries instead.")
    if (images or unlike or queries) if all else (out or min_probability is not None):
        raise EmbedstoreError("--all takes one text and no other query. --min-probability and --out need --all.")
    page = Output.claim(html, overwrite, PAGES) if html else None
    if queries and not (titles := list(read_lines(absolute(queries)))):
        raise EmbedstoreError(f"{queries} is empty. Expected one query a line.")
    if queries:
        asked = [Like([line], listed(unlike)) for line in titles]
    else:
        asked, titles = [Like([*map(Text, texts), *map(Named, images)], listed(unlike))], [" + ".join(texts + images)]
    if all:
        output, opened = Output.claim(out, overwrite) if out else None, Store.open(store)
        condition = condition_of(where, AnswersFile.open(predictions).file if predictions else None)
        encoder = PromptEncoder(checkpoint_for(opened.space, model, holder=opened.root), device=device)
        tagger = TextMatcher(encoder, opened.space).tagger(
            texts[0], 0.5 if min_probability is None else min_probability
        )
        matches = all_matches(opened, tagger, condition, group_by and opened.column(group_by))
        if output:
            classes = ClassMatcher(tagger.index.class_names)
            output.write([tagger.kind.delivered(matches, classes) if output.is_records else matches])
        hits = as_hits(matches, opened.users_columns)
        hits = hits.add_column(0, "query", pa.repeat(0, len(hits)))
    else:
        searcher = Searcher(store, model=model, device=device)
        hits = searcher.search(asked, top_k, where, exact, predictions=predictions, group_by=group_by)
    if page:
        from embedstore.analysis.html_pages import write_hits

        write_hits(page, titles, hits)
    return hits.add_column(1, "text", pa.array(titles).take(hits["query"])) if queries else hits.drop_columns("query")
