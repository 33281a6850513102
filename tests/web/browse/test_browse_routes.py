"""The routes behind the browsing page, against plain Python, `search --all` and `export`."""

import json
from collections import Counter
from contextlib import suppress
from urllib.parse import urljoin

import numpy as np
import pytest
import urllib3
from catalogue import SIZE, SUPPLIERS, columns_of, name_of, names, records
from support import given_labels, labels_of, put, wait_for

from embedstore import classify, export, history, label, remove, search
from embedstore.errors import Locked
from embedstore.web import questions
from embedstore.web.browse import ranking


def post(address, route, status=200, **body):
    answer = urllib3.request("POST", address + route, json=body, retries=False)
    assert answer.status == status, answer.data
    return answer.json() if "json" in answer.headers["Content-Type"] else records(answer.data.decode())


def removed(store, where):
    """Removes rows, unless the server is still folding its labels in."""
    with suppress(Locked):
        return remove(store, where=where)


class Listing:
    def __init__(self, address, *filters, **query):
        filters = [dict(zip(("column", "op", "value"), each, strict=True)) for each in filters]
        self.address = address
        self.first = post(address, "search" if query else "results", filters=filters, **query)

    def post(self, route, status=200, **body):
        return post(self.address, f"results/{self.first['id']}/{route}", status, **body)

    def paths(self, end=None):
        return [row["path"] for row in self.post("csv", ranges=[[0, self.first["total"] if end is None else end]])]

    def counts(self, column, find="", limit=100, **body):
        return self.post("counts", facets=[{"column": column, "find": find, "limit": limit}], **body)[column]

    def label(self, start, end, label, status=200, **body):
        return self.post("label", status, **{"ranges": [[start, end]], "label": label, "seen": []} | body)

    def match_count(self):
        return max((count for strength, count in self.first["search"]["steps"] if strength >= 0.5), default=0)


def test_a_count_follows_every_filter_but_its_own(start):
    chosen = ["ACME Ltd", None]
    listing = Listing(start(), ("supplier", "in", chosen), ("price", "<=", 50), ("day", ">=", "2025-03-03"))
    in_range = [n for n in range(51) if n % 28 >= 2]
    passing = [n for n in in_range if SUPPLIERS[n % 10] in chosen]
    assert listing.paths() == names(passing)

    suppliers = Counter(SUPPLIERS[n % 10] for n in in_range)
    counts = listing.counts("supplier")
    assert counts["empty"] == suppliers.pop(None) and dict(counts["values"]) == suppliers
    commonest = listing.counts("supplier", limit=1)
    assert [value for value, _ in commonest["values"]] == ["Müller & Söhne", "ACME Ltd"] and commonest["more"] == 7
    assert listing.counts("supplier", find="MULLER")["values"][0] == ["Müller & Söhne", suppliers["Müller & Söhne"]]

    classes = dict(listing.counts("prediction")["values"])
    assert Counter(classes) == Counter(["dog", "church", "boat"][n % 3] for n in passing) and classes["tiger"] == 0
    sizes = Counter(size for n in passing for size in set(columns_of(n)["sizes"] or []))
    assert dict(listing.counts("sizes")["values"]) == sizes
    assert dict(listing.counts("sale")["values"]) == {"false": len(passing)}

    prices = [n for n in range(SIZE) if n % 28 >= 2 and SUPPLIERS[n % 10] in chosen]
    counts = listing.counts("price")
    assert (counts["min"], counts["max"], sum(counts["bars"])) == (str(prices[0]), str(prices[-1]), len(prices))
    assert listing.counts("day")["min"] == "2025-03-02"
    assert Listing(listing.address, ("sizes", "in", ["S", None])).paths() == names(n for n in range(SIZE) if n % 3 != 1)
    assert Listing(listing.address, ("sale", "in", ["true"]), ("price", "in", [4, 5])).paths() == names([4])

    nothing = Listing(listing.address, ("path", "contains", "zebra"))
    assert nothing.paths() == nothing.counts("price")["bars"] == nothing.counts("sizes")["values"] == []


def test_the_matches_are_those_of_search_all_also_beyond_the_nearest(start, store, monkeypatch):
    matches = search(store, "dog", all=True).to_pylist()
    cheap = [hit["path"] for hit in matches if hit["price"] < 60]
    assert 10 < len(cheap) < len(matches) < SIZE / 2
    monkeypatch.setattr("embedstore.web.browse.ranking.NEAREST", 5)
    listing = Listing(start(), ("price", "<", 60), q="dog")
    assert listing.paths(listing.match_count()) == cheap and listing.first["search"]["is_scanned"]
    assert sum(listing.counts("price", cut=0.5)["bars"]) == len(matches)
    assert dict(listing.counts("answered_by", cut=0.5)["values"]) == {"model": len(cheap)}

    monkeypatch.setattr("embedstore.web.browse.ranking.MAX_SCANNED_ROWS", 10)
    nearest = Listing(listing.address, q="dog")
    assert nearest.match_count() == 5 and not nearest.first["search"]["is_scanned"]
    assert Listing(listing.address, q="dog", check_all=True).match_count() == len(matches)


@pytest.mark.parametrize("question_count", [1, 2])
def test_a_download_has_the_answers_that_export_gives(question_count, start, store, index, catalogue, tmp_path):
    indexes = [index, catalogue / "colours"][:question_count]
    listing = Listing(start(index=indexes))
    listing.label(30, 34, "(none)")
    listing.label(2, 4, "blue" if question_count == 2 else "tiger", question=question_count - 1)
    classify(store, index=indexes, out=tmp_path / "p.parquet")
    export(tmp_path / "p.parquet", out=tmp_path / "p.csv")
    exported = records((tmp_path / "p.csv").read_text())
    downloaded = listing.post("csv", ranges=[[0, SIZE]])
    if question_count == 1:
        assert downloaded == exported and list(downloaded[0]) == list(exported[0])
    else:
        theirs = [(row["label"], row["colour"], row["colour_probability"]) for row in exported]
        assert [(row["prediction"], row["colour"], row["colour_probability"]) for row in downloaded] == theirs
        assert dict(listing.counts("answered_by:colour")["values"]) == {"user": 2, "model": SIZE - 2}


def test_a_list_keeps_its_images_while_the_store_changes(start, store, monkeypatch):
    monkeypatch.setattr("embedstore.web.saving.QUIET_SECONDS", 0.05)
    monkeypatch.setattr("embedstore.web.browse.routes.PAGE_SIZE", 10)
    dogs = Listing(start(), ("prediction", "in", ["dog"]))
    predict = questions._predict
    monkeypatch.setattr(questions, "_predict", lambda *_: pytest.fail("A label made the server classify a part again."))
    assert dogs.label(0, 25, "tiger")["images"] == 25
    wait_for(lambda: [*labels_of(store).values()].count("tiger") == 25)
    assert [card["path"] for card in dogs.post("cards", start=10)["cards"]] == names(range(30, 60, 3))
    assert dogs.paths() == names(range(0, SIZE, 3)) and dict(dogs.counts("prediction")["values"])["dog"] == 5

    monkeypatch.setattr(questions, "_predict", predict)
    wait_for(lambda: removed(store, "price = 0"))
    assert "1 of these images have left" in dogs.post("csv", 400, ranges=[[0, 5]])["error"]
    dogs.label(0, 5, "apple", 400)
    dogs.label(1, 2, "apple")
    assert [path for path, given in given_labels(store).items() if given == "apple"] == names([3])


def test_a_selection_is_one_change_that_spares_a_colleagues_label_and_can_be_undone(start, store, tmp_path):
    listing = Listing(address := start())
    label(store, put(tmp_path / "l.csv", f"path,label\n{name_of(40)},boat"))
    listing.label(20, 70, "tiger", 409, seen=[[39, None], [40, None]])
    change = listing.label(20, 70, "tiger", seen=[[40, "boat"]])["change"]
    assert given_labels(store) == dict.fromkeys(names(range(20, 70)), "tiger")
    assert listing.label(20, 70, "tiger", seen=[[40, "boat"]]) == {"change": None, "images": 0}  # sent twice
    assert history(store).to_pylist()[-1].items() >= {"change": change, "detail": "labelled tiger"}.items()

    listing.label(60, 80, None)
    assert post(address, "undo", change=change) == {"images": 40, "changed_since": 10}
    assert given_labels(store) == {name_of(40): "boat"}
    changes = urllib3.request("GET", f"{address}changes").json()
    assert [(each["images"], each["is_undone"]) for each in changes] == [(10, False), (50, True)]
    for number in (change, change - 1, 999):  # undone already, not the page's, and unknown
        post(address, "undo", 400, change=number)


def test_a_review_learns_what_the_browsing_page_labels_and_undoes(start, index, tmp_path):
    listing = Listing(address := start(out=tmp_path / "reviewed"))
    uri = listing.first["cards"][0]["uri"]
    urllib3.request("POST", f"{address}labels", json=[{"uri": uri, "label": "dog", "replaces": None}])
    post(address, "status")
    changes = [listing.label(10 * n, 10 * n + 10, name)["change"] for n, name in enumerate(["boat", "church"])]
    assert "on 20 labelled images" in post(address, "status")["status"]
    post(address, "undo", change=changes[0])
    assert "on 11 labelled images" in post(address, "status")["status"]


def test_bad_requests_and_viewers_change_nothing(start, store, monkeypatch):
    listing = Listing(address := start())
    for ranges in (None, [[0, SIZE + 1]], [[-1, 2]], [[2, 1]], [["0", 1]], [3]):
        listing.post("label", 400, ranges=ranges, label="dog", seen=[])
    for wrong in ({"label": "zebra"}, {"label": 1}, {"question": 1}, {"seen": [[SIZE, None]]}, {"seen": None}):
        listing.post("label", 400, **{"ranges": [[0, 1]], "label": "dog", "seen": []} | wrong)
    for facets in (None, ["price"], [{"column": "embedding", "find": "", "limit": 1}]):
        listing.post("counts", 400, facets=facets)
    for value in ("a", [["a"]], [{}], [1] * 1001, ["many"]):
        post(address, "results", 400, filters=json.dumps([{"column": "price", "op": "in", "value": value}]))

    viewer = urljoin(address, post(address, "share")["url"]).removesuffix("browse")
    post(viewer, f"results/{listing.first['id']}/cards", 410)
    Listing(viewer).label(0, 1, "dog", 403)
    post(viewer, "undo", 403, change=1)
    assert urllib3.request("GET", f"{viewer}changes").status == 403 and not given_labels(store)

    monkeypatch.setattr("embedstore.web.browse.results.MIN_RESULTS", 1)
    monkeypatch.setattr("embedstore.web.browse.results.MAX_KEPT_ROWS", SIZE)
    Listing(address).post("cards")
    listing.post("cards", 410)


def test_the_line_of_a_picture_is_not_drawn_among_the_least_similar():
    strengths = np.r_[np.linspace(0.9, 0.85, 6), np.linspace(0.7, 0.6, 13), 0.1]
    assert ranking._cut_at_largest_drop(strengths) == 0.85
