"""Tokens in links are sent, never stored, and never make one row of two images."""

import hashlib
import shutil

import pyarrow.parquet as pq
import pytest
from support import column, image_bytes, labels_of, put

from embedstore import label, undo
from embedstore.storage import credentials
from embedstore.storage.credentials import without_credentials


def digest(field):
    return "link_digest=" + hashlib.sha256(field.encode()).hexdigest()[:16]


def everything_in(store):
    tables = [pq.read_table(file).to_pylist() for file in store.rglob("*.parquet")]
    return str(tables) + (store / "history/state.json").read_text()


def serve_by_token(site):
    """The last digit of the token picks the image."""

    def answer_token(answer):
        if set(answer.query) != {"token"} or answer.name == "gone.jpg":
            return answer.reply(403)
        return answer.reply(200, image_bytes(int(answer.query["token"][-1])))

    site.meddle = answer_token


@pytest.mark.parametrize(
    ("link", "expected"),
    [
        ("a.jpg?token=s", "a.jpg"),
        ("a.jpg?w=1&Access_Token=s&h=2", "a.jpg?w=1&h=2"),
        ("a.jpg?apiKey=s&x-api-key=s&client_secret=s&password=s&key=AIzaS", "a.jpg"),
        ("a.tar?private_token=s#b.jpg", "a.tar#b.jpg"),
        ("photo?id=3&api_key=s", "photo?id=3"),
        ("files/123/content?access_token=s", "files/123/content"),
        ("a.jpg?key=cats&page_token=2&tokens=3&author=me", "a.jpg?key=cats&page_token=2&tokens=3&author=me"),
        ("v1/get.php?token=s&w=1", f"v1/get.php?w=1&{digest('token=s')}"),
    ],
)
def test_only_credentials_leave_a_link(link, expected):
    uri = without_credentials(f"https://example.com/{link}")
    assert uri == f"https://example.com/{expected}"
    assert without_credentials(uri) == uri


def test_a_new_token_for_a_file_is_the_same_image(site, encode, store, tmp_path):
    serve_by_token(site)
    assert encode(put(tmp_path / "urls.txt", f"{site.url}/a.jpg?token=secret0")) == {"encoded": 1}
    assert encode(put(tmp_path / "urls.txt", f"{site.url}/a.jpg?token=newsecret0")) == {"unchanged": 1}
    assert column(store, "uri") == [f"{site.url}/a.jpg"]
    assert "secret" not in everything_in(store)


def test_images_that_only_a_token_names_stay_apart(site, encode, store, tmp_path):
    serve_by_token(site)
    for number in range(2):
        urls = put(tmp_path / "urls.csv", f"url,label\n{site.url}/get?token=secret{number},{number}\n")
        assert encode(urls) == {"encoded": 1}
    assert labels_of(store) == {f"{site.url}/get?{digest(f'token=secret{n}')}": str(n) for n in range(2)}
    assert "secret" not in everything_in(store)


def test_the_next_writer_cleans_a_store_and_merges_only_equal_images(site, encode, store, tmp_path, monkeypatch):
    # An earlier release is imitated by storing links under a name that is no credential, and then making it one.
    names = ["a.jpg?t=secret0", "a.jpg?t=newsecret0", "b.jpg?t=secret1", "b.jpg?t=secret2", "gone.jpg?t=secret3"]
    links = [f"{site.url}/{name}" for name in names]
    site.meddle = lambda answer: answer.name != "gone.jpg" and answer.reply(200, image_bytes(int(answer.path[-1])))
    encode(put(tmp_path / "urls.csv", "url,page\n" + "".join(f"{link},{link}\n" for link in links)))
    label(store, put(tmp_path / "l.csv", f"url,label\n{links[1]},a\n{links[2]},b"))
    label(store, put(tmp_path / "l.csv", f"url,label\n{links[3]},c"))
    shutil.rmtree(store / "history")  # which no earlier release wrote
    pattern = r"^http.*[?&]t="
    monkeypatch.setattr("embedstore.formats.legacy.migration.CREDENTIALS_PATTERN", pattern)
    monkeypatch.setattr("embedstore.formats.store.rows.CREDENTIALS_PATTERN", pattern)
    monkeypatch.setattr(credentials, "_may_be_secret", lambda link: "?t=" in link)
    monkeypatch.setattr(credentials, "_is_token", lambda field: field.startswith("t="))

    label(store, put(tmp_path / "l.csv", f"url,label\n{site.url}/b.jpg?{digest('t=secret1')},d"))
    first, second = (f"{site.url}/b.jpg?{digest(f't=secret{n}')}" for n in (1, 2))
    assert labels_of(store) == {f"{site.url}/a.jpg": "a", first: "d", second: "c"}
    assert "secret" not in everything_in(store)
    undo(store)
    assert labels_of(store) == {f"{site.url}/a.jpg": "a", first: "b", second: "c"}


def test_listed_links_that_differ_only_in_their_token_stay_apart(site, encode, store, tmp_path):
    serve_by_token(site)
    links = [f"{site.url}/a.jpg?token=secret{n}" for n in range(4)]
    urls = put(tmp_path / "urls.csv", f"url,label,sku\n{links[0]},x,p\n{links[1]},y,q\n")
    assert encode(urls, *links[2:]) == {"encoded": 4}
    assert encode(urls, *links[2:]) == {"unchanged": 4}
    uris = [f"{site.url}/a.jpg?{digest(f'token=secret{n}')}" for n in range(4)]
    labels = {row["uri"]: row["label"] for row in pq.read_table(store / "embeddings").to_pylist()}
    assert labels == dict(zip(uris, ["x", "y", None, None], strict=True))
    metadata = pq.read_table(store / "metadata").to_pylist()
    assert {row["uri"]: row["sku"] for row in metadata if row["sku"]} == {uris[0]: "p", uris[1]: "q"}
    assert "secret" not in everything_in(store)
