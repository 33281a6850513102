import shutil
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from support import column, image_bytes, put, unit, vectors, write_tar

from embedstore import (
    EmbedstoreError,
    Searcher,
    build_prototypes,
    build_search,
    export,
    info,
    label,
    search,
    tag,
    verify,
)
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.store.regions import records_of, vectors_in
from embedstore.models.networks.regions import boxes, clusters


@pytest.fixture
def many(tmp_path):
    for n in range(40):
        put(tmp_path / f"many/{n:02}.jpg", min(n, 38))  # the last two are copies
    return tmp_path / "many"


def regions(store):
    opened = Snapshot.open(store)
    return {row["path"]: row["regions"] for part in opened.scan(["path", "regions"]) for row in part.to_pylist()}


def test_a_thing_gets_a_cluster_and_a_box_of_its_own():
    values = torch.zeros(14, 14, 2)
    values[..., 0], values[1:3, 0:4] = 1, torch.tensor([0.0, 1.0])
    members = clusters(values.reshape(1, 196, 2))
    assert members[0, 0].sum() == 8
    np.testing.assert_allclose(boxes(members, (14, 14))[0, 0] * 14, [0, 1, 4, 3], atol=1e-5)


@pytest.mark.parametrize("family", ["siglip", "naflex"])
def test_regions_leave_the_embedding_as_it_is(family, build_model, encode, photos, store, tmp_path):
    encode(photos, regions=True, model=build_model(family))
    encode(photos, out=tmp_path / "plain", model=build_model(family))
    np.testing.assert_allclose(vectors(store), vectors(tmp_path / "plain"), atol=1e-6)
    assert (info(store).regions, info(tmp_path / "plain").regions) == (3, 0)


def test_regions_are_added_kept_up_to_date_and_pruned(encode, many, store, small_parts, tmp_path):
    encode(many, precision="bfloat16")
    before = vectors(store), column(store, "encoder")
    assert encode(many, regions=True, precision="float32") == {"encoded": 39, "reused": 1}
    assert (vectors(store) == before[0]).all() and column(store, "encoder") == before[1]
    assert encode(many) == {"unchanged": 40}
    first = regions(store)
    (many / "00.jpg").unlink()
    put(many / "01.jpg", 100)
    put(many / "copy.jpg", 5)
    (many / "02.jpg").rename(many / "moved.jpg")
    encode(many, prune=True)
    label(store, put(tmp_path / "labels.csv", "path,label\n03.jpg,x\n"))
    now = regions(store)
    assert all(now.values()) and now["01.jpg"] != first["01.jpg"]
    assert [now[x] for x in ("copy.jpg", "moved.jpg", "03.jpg")] == [first[x] for x in ("05.jpg", "02.jpg", "03.jpg")]
    assert len(pq.read_table(store / "regions")) == info(store).regions == 40

    put(damaged := store / "regions/part-000001.parquet", b"torn")
    assert list(verify(store, drop=True).faults) == [str(damaged)]
    assert encode(many)["unchanged"] == 36 and info(store).regions == 40


def test_an_archive_gains_regions_and_resumes(encode, store, tmp_path):
    encode(shard := write_tar(tmp_path / "a.tar", {f"{n}.jpg": image_bytes(n) for n in range(3)}))
    assert (encode(shard, regions=True), encode(shard)) == ({"encoded": 3}, {"unchanged": 3})
    assert info(store).regions == 3


def test_a_group_has_the_best_of_its_images_regions(encode, many, photos, store, small_parts, tmp_path):
    encode(photos)  # which stay without regions
    encode(many, regions=True)
    build_prototypes(store=store, classes=["an owl"], templates="openai-7", out=tmp_path / "index")
    options, best = {"min_probability": 1e-9, "out": tmp_path / "tags.parquet"}, {}
    tag(store, index=tmp_path / "index", **options)
    for row in pq.read_table(options["out"]).to_pylist():
        best[row["source"]] = max(best.get(row["source"], 0), *row["tag_probabilities"])
    for job in (partial(tag, store, index=tmp_path / "index"), partial(search, store, "an owl", all=True)):
        job(group_by="source", **options)
        rows = pq.read_table(options["out"]).to_pylist()
        assert {row["source"]: row["tag_probabilities"][0] for row in rows} == pytest.approx(best, rel=1e-3)
        assert sorted(row["images"] for row in rows) == [3, 40]


def test_what_cannot_give_regions_is_refused(encode, photos, store, build_model):
    with pytest.raises(EmbedstoreError, match="needs a SigLIP"):
        encode(photos, regions=True, model=build_model("clip"))
    assert not store.exists()
    encode(photos, regions=True)
    with pytest.raises(EmbedstoreError, match="--fast merges"):
        encode(photos, fast=True)


@pytest.mark.parametrize("indexed", [False, True])
def test_an_image_is_found_once_by_its_best_region(indexed, encode, many, photos, store, small_parts):
    encode(photos)  # which stay without regions
    encode(many, regions=True)
    if indexed:
        assert build_search(store).indexed == 43 and not info(store).search.stale_parts
    rows = next(iter(Snapshot.open(store).scan(["path", "regions"], "path = '38.jpg'")))
    record = records_of(rows["regions"], vectors(store).shape[1])[0, 0]
    hits = Searcher(store).search(vectors_in(record), top_k=100).to_pylist()
    assert len({hit["path"] for hit in hits}) == len(hits) == 43
    assert [hit["path"] for hit in hits[:2]] == ["38.jpg", "39.jpg"] and hits[1]["score"] == pytest.approx(1, abs=1e-5)
    assert hits[0]["box"] == pytest.approx(record[-4:] / 255, abs=1e-3)
    assert sum(hit["box"] is None for hit in hits) == 3
    assert Searcher(store).search(vectors_in(record), 1, "path <> '38.jpg'")["path"].to_pylist() == ["39.jpg"]
    shutil.rmtree(store / "regions")
    assert Searcher(store).search(unit(vectors(store)[5]), 1)["path"].to_pylist() == ["05.jpg"]


@pytest.mark.parametrize("has_regions", [False, True])
def test_all_the_matches_are_the_tags_of_one_class(has_regions, encode, many, store, tmp_path):
    encode(many, regions=has_regions)
    build_prototypes(store=store, classes=["an owl"], templates="openai-7", out=tmp_path / "index")
    tag(store, index=tmp_path / "index", out=tmp_path / "tags.parquet", min_probability=1e-9)
    tags = {row["path"]: row for row in pq.read_table(tmp_path / "tags.parquet").to_pylist()}
    chances = {path: row["tag_probabilities"][0] for path, row in tags.items()}
    plain = search(store, "an owl", top_k=40, html=tmp_path / "hits.html").to_pylist()
    assert {hit["path"]: hit["probability"] for hit in plain} == pytest.approx(chances, rel=1e-2)
    assert (tmp_path / "hits.html").read_text().count('class="box"') == 40 * has_regions

    ranked = sorted(chances.values(), reverse=True)
    count = max(range(5, 15), key=lambda n: ranked[n - 1] - ranked[n])  # a gap that rounding cannot cross
    cut = (ranked[count - 1] + ranked[count]) / 2
    hits = search(store, "an owl", all=True, min_probability=cut, out=tmp_path / "all.parquet").to_pylist()
    assert [chances[hit["path"]] for hit in hits] == pytest.approx(ranked[:count], rel=1e-5)
    assert {hit["path"] for hit in hits} == {path for path, chance in chances.items() if chance > cut}
    assert (own := [hit["probability"] for hit in hits]) == sorted(own, reverse=True)
    assert not has_regions or all([hit["box"]] == tags[hit["path"]]["boxes"] for hit in hits)
    assert export(tmp_path / "all.parquet", folders=tmp_path / "owls", out=tmp_path / "owls.csv").images == len(hits)
    for nothing in ({"min_probability": 1 - 1e-7}, {"where": "width < 0"}):
        assert not search(store, "an owl", all=True, out=tmp_path / "all.parquet", **nothing)
        assert export(tmp_path / "all.parquet", folders=tmp_path / "none", out=tmp_path / "owls.csv").images == 0
    with pytest.raises(EmbedstoreError, match="need --all"):
        search(store, "an owl", min_probability=0.5)


def test_a_searcher_gives_all_the_matches_in_the_store_as_it_is_now(encode, many, photos, store, tmp_path):
    encode(photos)
    searcher = Searcher(store)
    assert len(searcher.all_matches("an owl", 1e-9)) == 3

    encode(many)
    build_prototypes(store=store, classes=["an owl"], templates="openai-7", out=tmp_path / "index")
    tag(store, index=tmp_path / "index", out=tmp_path / "tags.parquet", min_probability=1e-9)
    tags = pq.read_table(tmp_path / "tags.parquet").to_pylist()
    expected = {row["path"]: row["tag_probabilities"][0] for row in tags}

    hits = searcher.all_matches("an owl", 1e-9, out=tmp_path / "all.parquet")
    assert hits.column_names == ["score", "path", "label", "uri", "probability"]
    assert {hit["path"]: hit["probability"] for hit in hits.to_pylist()} == pytest.approx(expected, rel=1e-3)
    assert hits.equals(search(store, "an owl", all=True, min_probability=1e-9))
    assert pq.read_table(tmp_path / "all.parquet")["path"].to_pylist() == hits["path"].to_pylist()
    assert searcher.all_matches("an owl", 1e-9, "path = '07.jpg'")["path"].to_pylist() == ["07.jpg"]
    assert len(searcher.all_matches("an owl", 1 - 1e-7)) == 0
    with pytest.raises(EmbedstoreError, match="is empty"):
        searcher.all_matches(" ")
