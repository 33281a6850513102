"""`tag --fit-on` for one yes-or-no question, on made-up images."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.linear_model import Ridge
from support import make_index, make_store, put, unit

from embedstore import attach, tag
from embedstore.formats.index import read_index, write_index
from embedstore.learning import regressions


class Question:
    """A tenth of 400 images are blurry. `shown_by` says which vector shows that: "name", "embedding" or "layer"."""

    def __init__(self, root, shown_by, without_layer=()):
        random = np.random.default_rng(0)
        self.root = root
        self.truth = np.arange(400) % 10 == 0
        texts = unit(random.normal(size=(41, 48)))
        other_direction = unit(random.normal(size=(1, 48)))[0]
        signal = {"name": texts[0], "embedding": other_direction, "layer": np.zeros(48)}[shown_by]
        embeddings = unit(texts[-1] + random.normal(0, 0.1, (400, 48)) + np.outer(self.truth, signal))
        layers = None
        if shown_by == "layer":
            vectors = random.normal(0, 0.1, (400, 48)) + np.outer(self.truth, other_direction)
            layers = [None if n in without_layer else vector for n, vector in enumerate(vectors)]
        self.store = make_store(root / "store", embeddings, layers=layers)
        index = read_index(make_index(root / "index", texts[:1], ["blurry"]))
        write_index(replace(index, vocabulary=texts[1:]), root / "index")

    def labels(self, yes, no, heading="blurry"):
        rows = [*np.flatnonzero(self.truth)[:yes], *np.flatnonzero(~self.truth)[:no]]
        lines = [f"{n:06}.jpg,{'yes' if self.truth[n] else 'no'}\n" for n in rows]
        return put(self.root / "labels.csv", f"path,{heading}\n" + "".join(lines))

    def tagged(self, labels=None, **options):
        tag(self.store, index=self.root / "index", out=self.root / "tags.parquet", labels=labels, **options)
        rows = pq.read_table(self.root / "tags.parquet").sort_by("path")
        return np.array([bool(tags) for tags in rows["tags"].to_pylist()])

    def errors(self, labels=None):
        return int((self.tagged(labels) != self.truth).sum())


@pytest.mark.parametrize("shown_by", ["embedding", "layer"])
@pytest.mark.parametrize(("yes", "no"), [(10, 10), (3, 17), (20, 0)])
def test_twenty_labels_teach_what_the_name_does_not_say(shown_by, yes, no, tmp_path, caplog):
    question = Question(tmp_path, shown_by)
    assert question.errors() >= 35
    assert question.errors(question.labels(yes, no)) <= 12
    assert ("names no image that lacks 'blurry'" in caplog.text) == (no == 0)


@pytest.mark.parametrize(("yes", "no"), [(10, 10), (2, 18), (1, 1), (20, 0), (1, 0), (0, 20)])
def test_labels_do_not_spoil_a_name_that_works(yes, no, tmp_path):
    question = Question(tmp_path, "name")
    assert question.errors(question.labels(yes, no)) <= question.errors() + 1


def test_images_without_a_layer_vector_get_the_fit_to_embeddings_also_in_groups(tmp_path):
    question = Question(tmp_path, "layer", without_layer=range(300, 400))
    labels = question.labels(10, 10, heading="label")
    tagged = question.tagged(labels)
    assert (tagged[:300] != question.truth[:300]).sum() <= 9

    plain = Question(tmp_path / "plain", "layer", without_layer=range(400))
    assert tagged[300:].tolist() == plain.tagged(labels)[300:].tolist()

    attach(question.store, pa.table({"path": [f"{n:06}.jpg" for n in range(400)], "pair": np.arange(400) // 2}))
    assert question.tagged(labels, group_by="pair").tolist() == tagged.reshape(-1, 2).any(1).tolist()


@pytest.mark.parametrize("rows", [6, 30])
def test_held_out_answers_are_those_of_a_ridge_regression_without_the_row(rows):
    random = np.random.default_rng(0)
    features = random.normal(size=(rows, 8)).astype(np.float32)
    is_shown = random.random((rows, 2)) < 0.5
    is_known = np.c_[np.ones(rows, bool), np.arange(rows) % 3 > 0]
    _, held_out = regressions.ridge(features, is_shown, is_known)

    inputs = np.c_[features, np.full(rows, regressions.INTERCEPT)]
    for row, number in np.argwhere(is_known):
        targets = is_shown[:, number] - is_shown[is_known[:, number], number].mean()
        others = is_known[:, number] & (np.arange(rows) != row)
        model = Ridge(regressions.RIDGE, fit_intercept=False).fit(inputs[others], targets[others])
        assert held_out[row, number] == pytest.approx(model.predict(inputs[[row]])[0], abs=1e-4)
