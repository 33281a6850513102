"""--group-by, --by, and classes in a tree."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import softmax
from scipy.stats import fisher_exact
from support import World, make_index, make_store, put, unit

import embedstore
from embedstore import EmbedstoreError, attach, build_prototypes, classify, evaluate
from embedstore.formats.index import read_index, write_index
from embedstore.formats.tree import Tree

AXES = np.eye(8, dtype=np.float32)


def give(store, **columns):
    rows = (",".join([f"{n:06}.jpg", *map(str, row)]) for n, row in enumerate(zip(*columns.values(), strict=True)))
    attach(store, put(store.parent / "columns.csv", "\n".join([",".join(["path", *columns]), *rows])))


def test_a_group_gets_one_answer_from_all_of_its_images(small_parts, store, tmp_path):
    odd = unit(AXES[7] + 0.1 * AXES[1])
    vectors = np.stack([odd, AXES[1], odd, AXES[2], unit(AXES[0] + 0.3 * AXES[7]), AXES[1], AXES[2]])
    make_store(store, vectors, [None, "c1", "c0", "c2", "c0", "c2", None])
    give(store, sku=["a", "b", "a", "", "a", "b", ""], shop="xxxxxyx")
    classify(store, index=make_index(tmp_path / "index", AXES[:3]), out=(out := tmp_path / "p.parquet"), group_by="SKU")
    rows = pq.read_table(out, columns=["sku", "images", "prediction", "label", "shop", "path"]).to_pylist()
    assert [list(row.values())[:5] for row in rows] == [
        ["a", 3, "c0", "c0", "x"],
        ["b", 2, "c1", None, None],
        [None, 1, "c2", "c2", "x"],
        [None, 1, "c2", None, "x"],
    ]
    assert rows[0]["path"] == "000000.jpg"
    assert evaluate(out).overall.select(["count", "top1"]).to_pylist() == [{"count": 2, "top1": 1}]
    embedstore.export(out, out=tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().splitlines()[1].endswith(",a,x,3")
    hits = embedstore.Searcher(store).search(unit(AXES[1:2] + 0.1 * AXES[7]), top_k=2, group_by="sku")
    assert hits["sku"].to_pylist() == ["b", "a"]
    with pytest.raises(EmbedstoreError, match=r"has no column 'skew'\. It has 'sku'"):
        classify(store, index=tmp_path / "index", out=out, group_by="skew")


def test_a_label_of_any_of_its_images_is_the_groups(store, tmp_path):
    make_store(store, AXES[[0, 0, 0, 1, 1, 1]])
    pq.write_table(
        pa.table({"path": [f"{n:06}.jpg" for n in range(6)], "sku": [*"aaabbb"], "no": pa.nulls(6)}),
        tmp_path / "c.parquet",
    )
    attach(store, tmp_path / "c.parquet")
    index, out = make_index(tmp_path / "index", AXES[:3]), tmp_path / "p.parquet"
    labels = put(tmp_path / "l.csv", "path,label\n000002.jpg,c0\n000004.jpg,c1\n000005.jpg,c2")
    classify(store, index=index, out=out, group_by="sku")
    assert evaluate(out, labels=labels).overall.select(["count", "top1"]).to_pylist() == [{"count": 1, "top1": 1}]
    embedstore.refine(store, index=index, labels=labels, out=tmp_path / "refined")
    classify(store, index=tmp_path / "refined", out=out, group_by="sku")
    assert pq.read_table(out)["user_label"].to_pylist() == ["c0", None]
    write_index(replace(read_index(index), vocabulary=AXES[3:]), index)
    embedstore.tag(store, index=index, out=out, group_by="sku", labels=labels)
    assert pq.read_table(out)["user_tags"].to_pylist() == [["c0"], ["c1", "c2"]]


def test_a_value_is_marked_only_if_it_is_worse_than_chance_allows(store, tmp_path):
    wrong = {"a": 2, "b": 20, "c": 4}
    answers = [int(n < count) for count in wrong.values() for n in range(50)]
    make_store(store, AXES[answers], ["c0"] * 150)
    give(store, shop=np.repeat(list(wrong), 50))
    classify(store, index=make_index(tmp_path / "index", AXES[:2]), out=tmp_path / "p.parquet")
    groups = evaluate(tmp_path / "p.parquet", by="shop").groups.to_pydict()
    assert (groups["accuracy"], groups["worse"]) == ([0.96, 0.6, 0.92], [False, True, False])
    assert groups["p_value"][1] == pytest.approx(fisher_exact([[30, 20], [94, 6]], "less").pvalue)
    embedstore.report(tmp_path / "p.parquet", out=tmp_path / "r.html", by="shop")
    assert "b, worse than the rest" in (tmp_path / "r.html").read_text()


def test_without_labels_each_day_has_its_mix(store, tmp_path):
    make_store(store, unit([AXES[0], AXES[0], AXES[1], AXES[0] + AXES[1]]))
    give(store, seen=["2025-01-01 10:00", "2025-01-01 11:00", "2025-01-02 10:00", "2025-01-02 10:00"])
    classify(store, index=make_index(tmp_path / "index", AXES[:2]), out=tmp_path / "p.parquet", min_probability=0.9)
    groups = evaluate(tmp_path / "p.parquet", by="seen").groups.to_pydict()
    assert (groups["mix"], groups["not_accepted"]) == (
        [[{"id": "c0", "share": 1}], [{"id": "c1", "share": 0.5}]],
        [0, 0.5],
    )


def as_tree(index, **parents):
    write_index(replace(read_index(index), tree=Tree(parents, {key: key for key in parents.values()})), index)
    return index


def test_an_unsure_answer_climbs_and_each_level_is_scored(store, tmp_path):
    vectors = unit([AXES[0], AXES[0] + 0.99 * AXES[1], AXES[0] + 0.99 * AXES[2], AXES[0] + 0.99 * AXES[3], AXES[1]])
    make_store(store, vectors, ["c0", "c1", "c2", "c3", "paper"])
    index = as_tree(make_index(tmp_path / "index", AXES[:4]), c0="paper", c1="paper", paper="waste", c2="waste")
    classify(store, index=index, out=(out := tmp_path / "p.parquet"), min_probability=0.9)
    assert softmax(vectors[1, :4] / 0.01)[0] < 0.9
    assert pq.read_table(out)["ancestor"].to_pylist() == ["c0", "paper", "waste", None, "c1"]
    scored = evaluate(out)
    assert scored.overall["top1"].to_pylist() == [0.4]
    levels = [(row["level"], row["count"], row["accuracy"]) for row in scored.levels.to_pylist()]
    assert levels == [(1, 5, 0.8), (2, 4, 0.75), (3, 2, 0.5), (None, 4, 1)]


def test_refine_and_calibrate_keep_the_tree_and_the_promise_holds_for_climbed_answers(tmp_path):
    world = World(tmp_path, [250] * 4, spread=0.35)
    index = as_tree(world.index, c0="a", c1="a", c2="b", c3="b")
    embedstore.refine(world.store, index=index, out=tmp_path / "refined")
    embedstore.calibrate(
        world.store,
        index=tmp_path / "refined",
        out=tmp_path / "sure",
        precision=0.9,
        labels=world.labels(range(0, 1000, 2)),
    )
    assert world.score(tmp_path / "sure").levels.to_pylist()[-1]["accuracy"] >= 0.9


def test_a_tree_from_a_table_or_from_slashes_nests_its_folders(photos, encode, store, tmp_path, caplog):
    encode(photos)
    table = put(tmp_path / "c.csv", "id,name,parent\n1,crane,b\n2,crane,m\nb,bird,\nm,machine,\n")
    caplog.set_level("INFO", "embedstore")
    for options, prompt, folders in [
        ({"classes": table, "template": "{label}, a {parent}"}, "crane, a bird", {"bird/crane", "machine/crane"}),
        ({"classes": table, "template": "{}"}, "crane (bird)", {"bird/crane (bird)", "machine/crane (machine)"}),
        (
            {"classes": ["men/shoes", "men/a/hats"], "template": "{}", "tree": True},
            "men shoes",
            {"men/shoes", "men/a/hats"},
        ),
    ]:
        build_prototypes(store=store, out=tmp_path / "index", **options)
        classify(store, index=tmp_path / "index", out=tmp_path / "p.parquet")
        embedstore.export(tmp_path / "p.parquet", folders=tmp_path / prompt)
        found = [str(file.parent.relative_to(tmp_path / prompt)) for file in (tmp_path / prompt).rglob("*.jpg")]
        assert len(found) == 3 and {*found} <= folders and repr(prompt) in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("x,x,a\na,a,b\nb,b,a", "'a', 'b' are each other's"),
        ("a,a,b\na,a,c\nb,b,\nc,c,", "'a' has two parents"),
        ("a,a,z", "'z', which"),
    ],
)
def test_what_is_no_tree_is_refused_by_name(rows, message, tmp_path):
    with pytest.raises(EmbedstoreError, match=message):
        build_prototypes(classes=put(tmp_path / "c.csv", f"id,name,parent\n{rows}"), out=tmp_path / "index")


def test_a_photo_that_two_products_share_counts_for_both(tmp_path):
    world = World(tmp_path, [2, 2])
    table = put(tmp_path / "feed.csv", "path,sku,price\n000000.jpg,A,1\n000000.jpg,B,2\n000001.jpg,B,2\n000002.jpg,C,3")
    attach(world.store, table)
    classify(world.store, index=world.index, group_by="sku", out=tmp_path / "p.parquet")
    found = pq.read_table(tmp_path / "p.parquet", columns=["sku", "price", "images"]).drop_null().to_pydict()
    assert found == {"sku": ["A", "B", "C"], "price": [1, 2, 3], "images": [1, 2, 1]}
    hits = embedstore.Searcher(world.store).search(world.vectors[:1], 2, group_by="sku")
    assert hits.select(["sku", "path"]).to_pydict() == {"sku": ["A", "B"], "path": ["000000.jpg"] * 2}
