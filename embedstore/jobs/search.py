"""search: find the stored images nearest to texts, images or vectors."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, lru_cache, partial

import pyarrow as pa

from embedstore.classification.tagger import Tagger
from embedstore.errors import EmbedstoreError, check_count
from embedstore.formats.answers import AnswersFile
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.outputs import PAGES, Output
from embedstore.formats.store.reader import Snapshot, condition_of
from embedstore.models.loaded import LoadedModel, load_model_for
from embedstore.prompts.negation import log_reading
from embedstore.retrieval.filters import Filter, Selection
from embedstore.retrieval.hits import best_of_groups
from embedstore.retrieval.matches import (
    DEFAULT_MIN_PROBABILITY,
    TextMatcher,
    add_probabilities_and_boxes,
    find_matches,
    matches_as_hits,
)
from embedstore.retrieval.nearest_rows import NearestRows
from embedstore.retrieval.queries import (
    ImageName,
    Like,
    Query,
    Text,
    embed_queries,
    has_negation,
    parse_queries,
    text_of,
)
from embedstore.storage.locations import Location, absolute, listed, storage_for
from embedstore.tables.reading import read_lines

CACHED_FILTERS = 4  # The conditions whose matching rows a Searcher remembers.
CACHED_TAGGERS = 16  # The texts whose taggers it remembers.


class Searcher:
    """Searches a store again and again, with its model and its search index in memory. Threads may share one.

    Every search sees the store as it is at that moment. `model` says where the store's model is, if it has moved.
    """

    def __init__(self, store: Location, *, model: Location | LoadedModel | None = None, device: str = "auto") -> None:
        self._store = Snapshot.open(store)
        self._nearest = NearestRows(self._store)
        self._model_name = model
        self._device = device
        self._model: LoadedModel | None = None
        self._model_lock = threading.Lock()
        self._filter_for = lru_cache(CACHED_FILTERS)(_make_filter)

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
        """Returns each query's `top_k` nearest images, best first.

        The columns are query (its position), score (the cosine), path, label, uri, probability (that the image shows
        what a text names) and, if the store has regions, box.

        A query is a text, an image (a path, bytes or a PIL image), a vector, or a `Like` of several. A string that
        ends like an image's name is a path. `where` is an SQL condition on the columns of the store and of
        `predictions`, and applies before ranking. With `group_by`, each value of that column is found once, by its best
        image. With frames, pages or boxes, file_uri, time and page follow. The user's own columns come last.
        """
        check_count("top-k", top_k)
        _check_predictions(predictions, where)
        selection = self._selection(where, predictions)
        likes = parse_queries(queries)
        store = self._store.now()
        vectors = embed_queries(likes, store, self._get_model)
        texts = [text_of(like) for like in likes]

        group_column = store.column(group_by) if group_by else None
        extra_columns = []
        if group_column:
            extra_columns.append(group_column)
        if any(texts):
            extra_columns.append("embedding")  # to give each hit a probability
        if store.regions:
            extra_columns.append("regions")

        negated = [position for position, like in enumerate(likes) if has_negation(like)]
        find = partial(
            self._nearest.search,
            store,
            vectors,
            where=selection,
            exact=exact,
            extra_columns=extra_columns,
            negated=negated,
        )
        hits = best_of_groups(find, group_column, top_k) if group_column else find(top_k)
        taggers = ((position, self._tagger_for(text)) for position, text in enumerate(texts) if text)
        return add_probabilities_and_boxes(hits, vectors, taggers)

    def all_matches(
        self,
        text: str,
        min_probability: float = DEFAULT_MIN_PROBABILITY,
        where: str | None = None,
        *,
        predictions: Location | None = None,
        group_by: str | None = None,
        out: Location | None = None,
        overwrite: bool = False,
    ) -> pa.Table:
        """Returns every image that shows what `text` names with at least `min_probability`, likeliest first.

        The columns are those of `search`, without query. `where` (as SQL), `predictions` and `group_by` mean what
        they do there. `out` also saves the matches as a tags file. This scans the store, and uses no search index.
        """
        if not text.strip():
            raise EmbedstoreError("A text to search for is empty.")
        _check_predictions(predictions, where)
        log_reading(text)
        output = Output.claim(out, overwrite) if out else None
        store = self._store.now()
        predictions_file = AnswersFile.open(predictions).file if predictions else None
        condition = condition_of(where, predictions_file)
        tagger = self._tagger_for(text, min_probability)
        group_column = store.column(group_by) if group_by else None

        matches = find_matches(store, tagger, condition, group_column)
        if output and output.is_records:
            classes = ClassMatcher(tagger.index.class_names)
            output.write([tagger.kind.delivered(matches, classes)])
        elif output:
            output.write([matches])
        return matches_as_hits(matches, [*store.fragment_columns, *store.user_columns])

    def _selection(self, where: str | Selection | None, predictions: Location | None) -> Selection | None:
        """Returns the filter for a condition. A recent one is used again, unless the predictions have changed."""
        predictions_stat = None
        if predictions:
            uri = absolute(predictions)
            predictions_stat = storage_for(uri).stat(uri)
        if callable(where):
            return where
        return self._filter_for(where, predictions_stat)

    @cached_property
    def _tagger_for(self) -> Callable[..., Tagger]:
        """`TextMatcher.tagger` with a cache. It is made on first use, since it needs the model."""
        matcher = TextMatcher(self._get_model().prompts, self._store.space)
        return lru_cache(CACHED_TAGGERS)(matcher.tagger)

    def _get_model(self) -> LoadedModel:
        """Returns the model, and loads it if this is its first use."""
        with self._model_lock:
            if self._model is None:
                self._model = load_model_for(
                    self._store.space, self._model_name, self._store.root, device=self._device, expected_images=0
                )
            return self._model


def _check_predictions(predictions: Location | None, where: str | Selection | None) -> None:
    if predictions and where is None:
        raise EmbedstoreError("--predictions only gives --where more columns. Add a condition, or leave it out.")


def _make_filter(where: str | None, predictions_stat: tuple[str, int, str] | None) -> Filter | None:
    """Compiles a condition. The predictions come as uri, size and version, so that a cache notices a new file."""
    predictions_file = None
    if predictions_stat:
        uri, _, _ = predictions_stat
        predictions_file = AnswersFile.open(uri).file
    condition = condition_of(where, predictions_file)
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
    """Returns the `top_k` nearest images, best first: score (the cosine), path, label, uri, probability.

    With `all`, it returns every image that shows `text` with at least `min_probability` (0.5), and `out`
    saves them as tags.

    `text` and every `image` make one query together, which is steered away from each text or image in `unlike`.
    `queries` is instead a file with one query a line, and adds the columns query (its position) and text.
    """
    images = listed(image or ())
    texts = [text] if text and text.strip() else []
    if bool(images or texts) == bool(queries):
        raise EmbedstoreError("Search for a text, one or more --image, or both. Or give --queries instead.")
    has_other_query = bool(images or unlike or queries)
    has_option_of_all = bool(out) or min_probability is not None
    if (all and has_other_query) or (not all and has_option_of_all):
        raise EmbedstoreError("--all takes one text and no other query. --min-probability and --out need --all.")
    page = Output.claim(html, overwrite, PAGES) if html else None
    likes, titles = _gather_queries(texts, images, listed(unlike), queries)

    searcher = Searcher(store, model=model, device=device)
    if all:
        if min_probability is None:
            min_probability = DEFAULT_MIN_PROBABILITY
        hits = searcher.all_matches(
            texts[0], min_probability, where, predictions=predictions, group_by=group_by, out=out, overwrite=overwrite
        )
        hits = hits.add_column(0, "query", pa.repeat(0, len(hits)))
    else:
        hits = searcher.search(likes, top_k, where, exact, predictions=predictions, group_by=group_by)

    if page:
        from embedstore.analysis.html_pages import write_hits

        write_hits(page, titles, hits)
    if queries:
        return hits.add_column(1, "text", pa.array(titles).take(hits["query"]))
    return hits.drop_columns("query")


def _gather_queries(
    texts: list[str], images: list[str], unlike: list[str], queries_file: Location | None
) -> tuple[list[Like], list[str]]:
    """Returns the queries and their titles: one for each line of the file, or else one of the texts and images."""
    if not queries_file:
        examples = [*map(Text, texts), *map(ImageName, images)]
        return [Like(examples, unlike)], [" + ".join(texts + images)]
    lines = list(read_lines(absolute(queries_file)))
    if not lines:
        raise EmbedstoreError(f"{queries_file} is empty. Expected one query a line.")
    return [Like([line], unlike) for line in lines], lines
