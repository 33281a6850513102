"""A change behind a stored link is noticed once a week has passed, with a conditional request where there can be."""

import hashlib
from collections import Counter
from datetime import datetime, timedelta

import pytest
from support import column, image_bytes, put

import embedstore
from embedstore.encoding import link_checks

DATES = ["Mon, 05 Jan 2026 10:00:00 GMT", "Tue, 06 Jan 2026 10:00:00 GMT"]


@pytest.fixture
def set_day(monkeypatch):
    def set_day(day):
        class Later(datetime):
            @classmethod
            def now(cls, zone):
                return datetime.now(zone) + timedelta(days=day)

        monkeypatch.setattr(link_checks, "datetime", Later)

    return set_day


def serve_by_name(site):
    """Each file's name says which validator it has. Returns a count of the bodies that were sent."""
    bodies = Counter()

    def answer_for(answer):
        data = site.files.get(answer.name)
        if data is None:
            return answer.reply(404)
        headers = {}
        if answer.name.startswith("etag"):
            headers["ETag"] = f'W/"{hashlib.sha1(data).hexdigest()}"'
            if answer.headers["If-None-Match"] == headers["ETag"]:
                return answer.reply(304)
        if answer.name.startswith("date"):
            headers["Last_Modified"] = DATES[data == image_bytes(11)]
            if answer.headers["If-Modified-Since"] == headers["Last_Modified"]:
                return answer.reply(304)
        bodies[answer.name] += 1
        return answer.reply(200, data, **headers)

    site.meddle = answer_for
    return bodies


def test_links_are_asked_about_once_a_week(site, encode, store, tmp_path, set_day):
    names = ["etag1.jpg", "date1.jpg", "none1.jpg", "etag2.jpg", "date2.jpg", "none2.jpg", "etag3.jpg"]
    site.files = {name: image_bytes(seed) for seed, name in enumerate(names)}
    bodies = serve_by_name(site)
    urls = put(tmp_path / "urls.txt", "".join(f"{site.url}/{name}\n" for name in names))
    assert encode(urls) == {"encoded": 7}

    site.files |= {name: image_bytes(seed) for seed, name in enumerate(names[:3], 10)}
    expected_hashes = {hashlib.sha256(data).hexdigest() for data in site.files.values()}
    del site.files["etag3.jpg"]
    site.asked.clear()
    bodies.clear()
    set_day(6)
    assert encode(urls) == {"unchanged": 7}
    assert not site.asked

    set_day(8)
    assert encode(urls) == {"encoded": 3, "unchanged": 3, "failed": 1}
    assert set(column(store, "content_hash")) == expected_hashes  # a dead link keeps its row
    assert set(bodies) == {*names[:3], "none2.jpg"}

    site.asked.clear()
    set_day(9)
    assert encode(urls) == {"unchanged": 7}
    assert not site.asked


def test_a_link_that_leads_elsewhere_has_changed_whatever_its_date(site, encode, store, tmp_path, set_day):
    site.files = {"date1.jpg": image_bytes(1), "date2.jpg": image_bytes(2)}
    serve_by_name(site)
    serve = site.meddle
    target = "/date1.jpg"
    site.meddle = lambda answer: answer.reply(302, Location=target) if answer.name == "latest" else serve(answer)
    urls = put(tmp_path / "urls.txt", f"{site.url}/latest\n")
    encode(urls)
    target = "/date2.jpg"
    set_day(8)
    assert encode(urls) == {"encoded": 1}
    assert column(store, "content_hash") == [hashlib.sha256(image_bytes(2)).hexdigest()]


def test_an_exported_copy_follows_its_link(site, encode, store, tmp_path):
    urls = put(tmp_path / "urls.txt", f"{site.url}/a.png\n")
    for seed in (1, 2):
        site.files = {"a.png": image_bytes(seed)}
        encode(urls, refresh=True)
        embedstore.build_prototypes(store=store, classes=["thing"], templates="bare", out=tmp_path / "index")
        embedstore.classify(store, index=tmp_path / "index", out=tmp_path / "answers.parquet")
        embedstore.export(tmp_path / "answers.parquet", folders=tmp_path / "sorted")
        assert [file.read_bytes() for file in (tmp_path / "sorted/thing").iterdir()] == [image_bytes(seed)]
