"""tag, and its scoring, on made-up images that are sums of their classes."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn import metrics
from support import make_index, make_store, put, run, unit

from embedstore import EmbedstoreError, build_prototypes, classify, evaluate, export, report, sql, tag
from embedstore.classification import tagger
from embedstore.formats.index import read_index, write_index

IDS = ["cat", "dog", "hot dog", "7", "owl", "hen"]


class Scenes:
    def __init__(self, root, ids=IDS, noise=0.06):
        random, self.root = np.random.default_rng(0), root
        texts = unit(random.normal(size=(len(IDS) + 60, 128)))
        self.truth = random.random((300, len(IDS))) < 0.25
        vectors = unit(self.truth @ texts[: len(IDS)] + texts[-1] + random.normal(0, noise, (300, 128)))
        self.store, self.index = make_store(root / "store", vectors), make_index(root / "index", texts[: len(ids)], ids)
        write_index(replace(read_index(self.index), vocabulary=texts[len(IDS) :]), self.index)
        self.lists = {f"{n:06}.jpg": np.array(IDS)[row].tolist() for n, row in enumerate(self.truth)}

    def tag(self, name="tags", **options):
        tag(self.store, index=self.index, out=(file := self.root / f"{name}.parquet"), **options)
        return file

    def table(self, rows=slice(None)):
        lines = [f"{path},{'|'.join(tags)}\n" for path, tags in self.lists.items()]
        return put(self.root / "truth.csv", "path,tags\n" + "".join(lines[rows]))


@pytest.mark.parametrize("classes", [1, 3, 6])
def test_classes_do_not_compete_and_an_image_of_none_gets_none(classes, tmp_path):
    scenes = Scenes(tmp_path, IDS[:classes])
    rows = pq.read_table(scenes.tag()).to_pylist()
    tagged = np.array([[key in row["tags"] for key in IDS[:classes]] for row in rows])
    assert (tagged == scenes.truth[:, :classes]).mean() > 0.93
    assert tagged[~scenes.truth.any(1)].mean() < 0.03
    for row in rows:
        assert row["tags"][:5] == [candidate["id"] for candidate in row["top_k"] if candidate["probability"] >= 0.5]


@pytest.mark.parametrize("top_k", [6, 2])
@pytest.mark.parametrize("is_early_file", [False, True])
def test_the_scores_are_scikit_learns(top_k, is_early_file, tmp_path, caplog, monkeypatch):
    scenes = Scenes(tmp_path, noise=0.4)
    if is_early_file:  # which has no probabilities besides those of its tags and top_k
        monkeypatch.setattr(tagger, "MIN_KEPT_CLASSES", 0)
        monkeypatch.setattr(tagger, "MAX_KEPT_PROBABILITIES", 0)
    file = scenes.tag(top_k=top_k)
    rows = pq.read_table(file if is_early_file else scenes.tag("all", top_k=6)).to_pylist()
    tagged = np.array([[key in row["tags"] for key in IDS] for row in rows])
    known = [
        {candidate["id"]: candidate["probability"] for candidate in row["top_k"]}
        | dict(zip(row["tags"], row["tag_probabilities"], strict=True))
        for row in rows
    ]
    chances = np.array([[row.get(key, -1) for key in IDS] for row in known])
    result = evaluate(file, labels=scenes.table())
    assert ("--top-k 6" in caplog.text) == (is_early_file and top_k < 6)

    classes = result.classes.take([sorted(IDS).index(key) for key in IDS]).to_pydict()
    precision, recall, f1, count = metrics.precision_recall_fscore_support(scenes.truth, tagged)
    ap = metrics.average_precision_score(scenes.truth, chances, average=None)
    for name, expected in {"precision": precision, "recall": recall, "f1": f1, "count": count, "ap": ap}.items():
        assert classes[name] == pytest.approx(expected)
    assert (np.array(classes["ap_low"]) < ap).all() and (ap < classes["ap_high"]).all()
    (overall,) = result.overall.to_pylist()
    micro = metrics.f1_score(scenes.truth, tagged, average="micro")
    assert [overall[key] for key in ("map", "micro_f1", "macro_f1")] == pytest.approx([ap.mean(), micro, f1.mean()])
    in_sql = sql("SELECT avg(ap) FROM class_accuracy", predictions=file, labels=scenes.table())
    assert in_sql[0][0].as_py() == pytest.approx(ap.mean())


def write_rows(lists, root):
    return put(
        root / "t.csv", "Path;Label\r\n" + "".join(f"{p};{t.upper()}\r\n" for p in lists for t in lists[p] or ["[]"])
    )


def write_python_lists(lists, root):
    return put(root / "t.csv", "filename,labels\n" + "".join(f'{path},"{tags}"\n' for path, tags in lists.items()))


def write_parquet(lists, root):
    pq.write_table(pa.table({"path": list(lists), "label": list(lists.values())}), root / "t.parquet")
    return root / "t.parquet"


def write_coco(lists, root):
    data = {
        "images": [{"id": n, "file_name": path} for n, path in enumerate(lists)],
        "categories": [{"id": 7 + n, "name": name} for n, name in enumerate([*IDS, "zebra"])],
        "annotations": [
            {"image_id": n, "category_id": 7 + [*IDS, "zebra"].index(tag_id)}
            for n, tags in enumerate(lists.values())
            for tag_id in [*tags, *tags, "zebra"]
        ],
    }
    return put(root / "t.json", "\ufeff" + json.dumps(data))


def write_yolo(lists, root):
    for path, tags in lists.items():
        put(
            root / "y/labels/train" / path.replace("jpg", "txt"),
            "".join(f"{IDS[::-1].index(t)} .5 .5 .1 .1\n" for t in tags),
        )
    put(root / "y/README.txt", "not a label file")
    return put(root / "y/data.yaml", f"names: {IDS[::-1]}")


def write_yolo_folder(lists, root):
    return write_yolo(lists, root).parent / "labels/train"


@pytest.mark.parametrize(
    "write", [write_rows, write_python_lists, write_parquet, write_coco, write_yolo, write_yolo_folder]
)
def test_every_kind_of_truth_gives_the_same(write, tmp_path):
    file = (scenes := Scenes(tmp_path, noise=0.3)).tag()
    ours, expected = (evaluate(file, labels=truth) for truth in (write(scenes.lists, tmp_path), scenes.table()))
    assert (ours.classes, ours.overall) == (expected.classes, expected.overall)


def test_truth_that_cannot_be_meant_is_refused(tmp_path):
    file = (scenes := Scenes(tmp_path)).tag()
    cases = {
        put(tmp_path / "a.csv", "path,tags\n000001.jpg,elk\n"): "'elk', and the classes",
        put(tmp_path / "a.json", "[1]"): "not COCO JSON",
        put(tmp_path / "a.yaml", "a: b"): "no list of names",
    }
    for labels, message in cases.items():
        with pytest.raises(EmbedstoreError, match=message):
            evaluate(file, labels=labels)
    classify(scenes.store, index=scenes.index, out=tmp_path / "p.parquet")
    with pytest.raises(EmbedstoreError, match="one kind at a time"):
        evaluate([file, tmp_path / "p.parquet"])


def test_a_few_labels_fit_the_thresholds_and_are_left_out(tmp_path):
    scenes = Scenes(tmp_path, noise=0.3)
    files = [scenes.tag("plain"), scenes.tag("fitted", labels=scenes.table(slice(60)))]
    result = evaluate(files, labels=scenes.table())
    assert (result.used_for_fit, result.overall["count"].to_pylist()) == (60, [240, 240])
    assert np.diff(result.overall["micro_f1"]) > 0.02
    assert export(files[1], out=tmp_path / "a.jsonl").by_user == 60
    first = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()[:60]]
    assert [row["tags"] for row in first] == list(scenes.lists.values())[:60]


def test_the_commands_and_the_report_take_tags(tmp_path):
    file = (scenes := Scenes(tmp_path)).tag()
    assert "micro F1" in run("evaluate", file, "--truth", scenes.table(), check=True).stdout
    for labels in (None, scenes.table()):
        report(file, out=tmp_path / "r.html", labels=labels)
        page = (tmp_path / "r.html").read_text()
        assert ("<th>mAP" in page, page.count("<section")) == (bool(labels), 6)


def test_an_index_of_the_first_release_tags_the_same(photos, encode, store, tmp_path):
    encode(photos)
    build_prototypes(store=store, classes=IDS, templates="bare", out=tmp_path / "new")
    write_index(replace(read_index(tmp_path / "new"), vocabulary=None), tmp_path / "old")
    for name in ("new", "old"):
        tag(store, index=tmp_path / name, out=tmp_path / f"{name}.parquet")
    assert pq.read_table(tmp_path / "new.parquet").equals(pq.read_table(tmp_path / "old.parquet"))


def test_the_kept_probabilities_are_bounded_and_not_exported(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tagger, "MIN_KEPT_CLASSES", 4)
    monkeypatch.setattr(tagger, "MAX_KEPT_PROBABILITIES", 100)
    scenes = Scenes(tmp_path)
    few, every = scenes.tag("few", top_k=1), scenes.tag("every", top_k=6)
    kept = pq.read_table(few)["probabilities"].to_pylist()
    best = pq.read_table(every)["top_k"].to_pylist()
    assert [[IDS[entry["position"]] for entry in row] for row in kept] == [[c["id"] for c in row[:4]] for row in best]
    evaluate(few, labels=scenes.table())
    assert "ranks only 4 classes" in caplog.text
    for file in (few, every):
        export(file, out=file.with_suffix(".csv"))
    assert few.with_suffix(".csv").read_text() == every.with_suffix(".csv").read_text()


def test_unverified_classes_are_neither_scored_nor_fitted(tmp_path):
    scenes = Scenes(tmp_path, noise=0.3)
    is_verified = np.random.default_rng(1).random(scenes.truth.shape) < 0.4
    lines = [f"{row:06},{IDS[n]},{int(scenes.truth[row, n])}\n" for row, n in np.argwhere(is_verified)]
    truth = put(tmp_path / "open.csv", "ImageID,LabelName,Confidence\n" + "".join(lines))

    def probabilities(file):
        rows = [{c["id"]: c["probability"] for c in row} for row in pq.read_table(file)["top_k"].to_pylist()]
        return np.array([[row[key] for key in IDS] for row in rows])

    chances = probabilities(scenes.tag("all", top_k=6))
    classes = {row["label"]: row for row in evaluate(scenes.tag(top_k=1), labels=truth).classes.to_pylist()}
    for n, key in enumerate(IDS):
        shown, chance = scenes.truth[is_verified[:, n], n], chances[is_verified[:, n], n]
        assert classes[key]["ap"] == pytest.approx(metrics.average_precision_score(shown, chance))
        assert classes[key]["precision"] == pytest.approx(metrics.precision_score(shown, chance >= 0.5))
    fitted = probabilities(scenes.tag("fitted", top_k=6, labels=truth))
    assert fitted.mean() == pytest.approx(scenes.truth.mean(), abs=0.04)
