"""Web addresses, against a server on loopback."""

import threading
import time

import pytest
from support import MEMBERS, column, image_bytes, labels_of, put, write_dataset, write_tar, write_zip

from embedstore import EmbedstoreError
from embedstore.files import web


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
