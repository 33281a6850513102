"""Web addresses, against a server on loopback."""

import gzip
import threading
import time

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import MEMBERS, column, image_bytes, labels_of, put, rows, write_dataset, write_tar, write_zip
from web_server import Site

from embedstore import EmbedstoreError, label
from embedstore.storage import http as web
from embedstore.vectors import with_columns


def table(site, tmp_path, names):
    return put(tmp_path / "urls.csv", "url,label\n" + "".join(f"{site.url}/{name},x\n" for name in names))


def test_urls_are_fetched_once_and_dead_links_are_failures(site, encode, store, tmp_path):
    site.files = {"a.jpg": image_bytes(0), "photo": image_bytes(1), "page.jpg": b"<html>"}
    urls = table(site, tmp_path, ["a.jpg", "photo?id=3", "page.jpg", "gone.jpg"])
    assert encode(urls) == {"encoded": 2, "failed": 2}
    assert labels_of(store) == {f"{site.url}/a.jpg": "x", f"{site.url}/photo?id=3": "x"}
    assert column(store, "size") == [len(image_bytes(0)), len(image_bytes(1))]
    assert column(store, "error", "failures") == ["cannot read: HTTP 404 Not Found", "not an image in a known format"]
    assert encode(urls) == {"unchanged": 2, "failed": 2}
    assert site.asked == {"a.jpg": 1, "photo": 1, "page.jpg": 2, "gone.jpg": 2}


def test_retry_after_is_honoured(site):
    site.files, times = {"a": b"x"}, []
    site.meddle = lambda answer: (
        times.append(time.monotonic()) or (len(times) == 1 and answer.reply(429, Retry_After=1))
    )
    assert web.Web("http").read(f"{site.url}/a") == b"x"
    assert times[1] - times[0] >= 1


def test_a_host_gets_its_share_of_connections_and_no_more(site, monkeypatch):
    monkeypatch.setenv(web.PROCESSES, "16")
    site.files, together, ports = {"a": b"x"}, threading.Barrier(4), set()
    site.meddle = lambda answer: ports.add(answer.client_address) or together.wait(20) is None
    storage = web.Web("http")
    assert storage.map(storage.read, [f"{site.url}/a"] * 40) == [b"x"] * 40
    assert len(ports) == 4


def test_a_silent_server_and_an_endless_file_are_given_up_on(site, monkeypatch):
    monkeypatch.setattr(web, "TIMEOUT", 0.2)
    site.files = {"large": bytes(20 << 20)}
    site.meddle = lambda answer: answer.path == "/silent" and time.sleep(2)
    with pytest.raises(OSError, match="timed out"):
        web.Web("http").read(f"{site.url}/silent")
    assert len(web.Web("http").read(f"{site.url}/large", 1000)) == 1000


@pytest.mark.parametrize("has_ranges", [True, False])
def test_containers_stream_from_a_web_server(has_ranges, site, encode, tmp_path):
    site.has_ranges = has_ranges
    for write, name in ((write_tar, "0.tar"), (write_tar, "1.tar"), (write_zip, "a.zip"), (write_dataset, "a.parquet")):
        site.files[name] = write(tmp_path / name, MEMBERS).read_bytes()
    sources = [f"{site.url}/{name}" for name in ("{0..1}.tar", "a.zip?signature=x", "a.parquet")]
    assert encode(*sources) == {"encoded": 3, "reused": 9}
    assert encode(*sources) == {"unchanged": 12}
    with pytest.raises(EmbedstoreError, match="does not exist"):
        encode(f"{site.url}/2.tar")


def test_a_download_that_is_cut_goes_on_where_it_stopped(site):
    site.files = {"a": (data := bytes(range(256)) * 20_000)}

    def cut_the_first(answer):
        answer.close_connection = site.asked["a"] == 1
        return answer.close_connection and answer.reply(200, data[:1_500_000], ETag='W/"1"', Content_Length=len(data))

    site.meddle = cut_the_first
    with web.Web("http").open(f"{site.url}/a") as file:
        assert file.read() == data
    assert site.asked["a"] == 2


@pytest.mark.parametrize(
    "headers", [{"Location": each} for each in ("http://[bad", "http://127.0.0.1:99999/", "file:///etc/hosts", "/odd")]
)
def test_nothing_that_a_server_sends_ends_the_job(headers, site, encode, store, tmp_path):
    site.files = {"a.jpg": image_bytes(0)}
    site.meddle = lambda answer: answer.name == "odd" and answer.reply(302, **headers)
    urls = table(site, tmp_path, [*(f"odd?{n}" for n in range(40)), "a.jpg"])  # more than a host has connections
    assert encode(urls) == {"encoded": 1, "failed": 40}


@pytest.mark.parametrize(
    "query",
    [
        "X-Amz-Algorithm=A&X-Amz-Credential=secret&X-Amz-Date={0}&v=1&X-Amz-Signature=secret{0}",
        "v=1&AWSAccessKeyId=secret&Expires={0}&Signature=secret{0}",
        "X-Goog-Credential=secret&v=1&X-Goog-Signature=secret{0}",
        "sv=2024&se={0}&sp=r&sig=secret{0}&v=1",
        "Expires={0}&Signature=secret{0}&Key-Pair-Id=secret&v=1",
    ],
    ids=["S3", "S3 v2", "GCS", "Azure", "CloudFront"],
)
def test_credentials_are_sent_and_never_stored(query, site, encode, store, tmp_path):
    site.files = {"a.jpg": image_bytes(0), "0.tar": write_tar(tmp_path / "0.tar", MEMBERS).read_bytes()}
    site.meddle = lambda answer: (
        ("secret" not in answer.path or answer.headers["Authorization"] != "Basic bWU6c2VjcmV0") and answer.reply(403)
    )
    host = site.url.replace("//", "//me:secret@")
    for signing, expected in ((1, {"encoded": 3, "reused": 1, "failed": 1}), (2, {"unchanged": 4, "failed": 1})):
        urls = put(tmp_path / "urls.txt", "".join(f"{host}/{name}.jpg?{query.format(signing)}\n" for name in "ab"))
        assert encode(urls, f"{host}/0.tar?{query.format(signing)}") == expected
    assert f"{site.url}/a.jpg?v=1" in column(store, "uri")
    assert "secret" not in str(rows(store) + rows(store, "failures"))


def test_rows_that_were_stored_with_their_signatures_become_one(small_parts, site, encode, store, tmp_path):
    site.files, links = {"a.jpg": image_bytes(0)}, [f"{site.url}/a.jpg?sv=1&sig=secret{n}" for n in range(7)]
    encode(put(tmp_path / "urls.txt", "\n".join(link.replace("sig", "gis") for link in links[:6])))
    label(store, put(tmp_path / "l.csv", f"url,label\n{links[5].replace('sig', 'gis')},mine"))
    for file in store.glob("embeddings/*"):  # as an earlier release had them
        old = pq.read_table(file)
        pq.write_table(
            with_columns(old, **{x: pc.replace_substring(old[x], "gis", "sig") for x in ("uri", "path")}), file
        )
    (store / "history/state.json").unlink()  # which no earlier release wrote
    assert encode(put(tmp_path / "urls.txt", links[6])) == {"unchanged": 1}
    assert labels_of(store) == {f"{site.url}/a.jpg": "mine"}


def test_links_that_all_end_at_one_picture_are_failures(site, encode, store, tmp_path):
    site.files = {"gone.png": image_bytes(0), "new.jpg": image_bytes(1)}
    targets = {"dead": "/gone.png", "moved": "/new.jpg"}
    site.meddle = lambda answer: (
        answer.name in targets and answer.reply(302, Location=f"{targets[answer.name]}?{answer.path}")
    )
    urls = table(site, tmp_path, [*(f"dead?{n}" for n in range(6)), "moved?1", "moved?2"])
    assert encode(urls) == {"encoded": 1, "reused": 1, "failed": 6}
    assert encode(urls) == {"unchanged": 2, "failed": 6}
    assert {*column(store, "error", "failures")} == {f"it redirects to {site.url}/gone.png, as many other links do"}
    assert encode(table(site, tmp_path, ["dead?new", "moved?1"])) == {"unchanged": 1, "failed": 1}


def test_a_gzip_encoded_answer_is_read_whole(site):
    data = b"url\n" * 100_000
    site.meddle = lambda answer: answer.reply(200, gzip.compress(data), Content_Encoding="gzip")
    with web.Web("http").open(f"{site.url}/a") as file:
        assert file.read() == web.Web("http").read(f"{site.url}/a") == data


def test_the_proxy_variables_are_honoured(site, monkeypatch):
    site.files = {"a": b"direct"}
    with Site() as proxy:
        proxy.meddle = lambda answer: answer.reply(
            200, f"{answer.path} {answer.headers['Proxy-Authorization']}".encode()
        )
        for name in ("http_proxy", "no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//a:b@"))
        assert web.Web("http").read(f"{site.url}/a") == f"{site.url}/a Basic YTpi".encode()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert web.Web("http").read(f"{site.url}/a") == b"direct"
        proxy.shutdown()
