"""Gives every row of a store its answer to one question: the user's label, or else the model's prediction."""

import threading
from collections import defaultdict
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.classification.batch import COLUMNS, answered
from embedstore.classification.ranker import Ranker
from embedstore.formats.index import Index
from embedstore.formats.matching import ClassMatcher
from embedstore.formats.store.change import KEYS
from embedstore.formats.store.extras import LAYERS
from embedstore.formats.store.files import sidecar_file
from embedstore.formats.store.labels import LABEL, is_set_by_user
from embedstore.formats.store.reader import Part, Snapshot
from embedstore.retrieval.rows import PartCache
from embedstore.vectors import with_columns
from embedstore.web.column_cache import QUESTION_COLUMNS, ColumnCache

PREDICTED_COLUMNS = ("prediction", "probability", "accepted", "user_label", "reason", "ancestor")


class Question:
    """One question of a server, with its index of classes. Without an index, its answers are the labels."""

    def __init__(self, store: Snapshot, index: Index | None, cache: ColumnCache) -> None:
        if index:
            store = store.asking(index.question)
        self.name = store.question
        self.title = "class" if index and self.name == LABEL else self.name  # what the page calls it
        self.index = index
        self.classes = ClassMatcher(index.all_names if index else {}, store.labels)
        self.class_names: dict[str, str] = {}  # by id: the name to show
        if index:
            self.class_names = {class_id: names.partition("|")[0] for class_id, names in index.class_names.items()}
        self._ranker = Ranker(index, 1) if index else None
        self._cache = cache
        self._predictions = PartCache()
        self._answers = PartCache()
        self._part_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)  # so that no part is classified twice

    def asked(self, store: Snapshot) -> Snapshot:
        """Returns the snapshot with this question's labels as `label`."""
        return store if store.question == self.name else store.asking(self.name)

    def labels(self, store: Snapshot, part: Part) -> dict[str, pa.ChunkedArray]:
        """Returns a part's `label` and `origin` for this question."""
        return self._cache.read(self.asked(store), part, QUESTION_COLUMNS)

    def labelled_rows(self, store: Snapshot, part: Part) -> dict[str, pa.ChunkedArray]:
        """Returns a part's `uri` and `content_hash`, with its labels."""
        return self._cache.read(self.asked(store), part, [*KEYS, *QUESTION_COLUMNS])

    def answers(self, store: Snapshot, part: Part) -> pa.Table:
        """Returns a part's answers in the columns that `export` gives them, such as `prediction` and `answered_by`."""
        store = self.asked(store)
        if not self._ranker:
            return pa.table({"prediction": self.labels(store, part)["label"]})
        version = (store.version(part, QUESTION_COLUMNS), _layers_file(self._ranker, store, part))
        with self._part_locks[part.uri]:
            return self._answers.get(part, version, partial(self._final_answers, self._ranker, store, part))

    def _final_answers(self, ranker: Ranker, store: Snapshot, part: Part) -> pa.Table:
        """Lays the user's labels over a part's predictions."""
        # A saved label rewrites its part. The predictions hold for as long as the part has the same pictures.
        pictures = hash(self._cache.lookup(store, part, "content_hash").keys.tobytes())
        version = (pictures, _layers_file(ranker, store, part))
        predictions = self._predictions.get(part, version, partial(_predict, ranker, store, part))

        labels = self.labels(store, part)
        stored_labels = pc.if_else(is_set_by_user(labels["origin"]), labels["label"], None)
        user_labels = pc.coalesce(stored_labels, predictions["user_label"])
        unnamed = pa.nulls(len(predictions))
        rows = with_columns(predictions, user_label=user_labels, path=unnamed, uri=unnamed)
        return ranker.kind.delivered(rows, self.classes).drop_columns(["path", "uri"])


def _layers_file(ranker: Ranker, store: Snapshot, part: Part) -> Part | None:
    """Returns the file of a part's layer vectors if the predictions depend on it. It can change without the part."""
    if not ranker.layer_columns:
        return None
    return store.extra_files(LAYERS).get(sidecar_file(part.uri, LAYERS.folder))


def _predict(ranker: Ranker, store: Snapshot, part: Part) -> pa.Table:
    """Classifies a part as `classify` does. `user_label` has only the labels that the index itself remembers."""
    rows = store.read_version(part, [*COLUMNS, *ranker.layer_columns])
    unlabelled = with_columns(rows, label=pa.nulls(len(rows), pa.string()))
    predictions = pa.concat_tables(answered([unlabelled], ranker))
    return predictions.select([name for name in PREDICTED_COLUMNS if name in predictions.column_names])
