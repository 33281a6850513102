import json
import os
import re
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import urllib3
from support import COMMAND, HOSTILE, column, given_labels, image_bytes, put, wait_for

from embedstore import Classifier, Embedder, Searcher, label
from embedstore.models.image_encoder import ImageEncoder
from embedstore.web.filters import MAX_FILTERS, OPERATORS

JSON = {"Content-Type": "application/json"}


def call(address, route, method="GET", **options):
    return urllib3.request(method, address + route, retries=False, **options)


def uploads(*images):
    return [("image", ("a.jpg", each)) for each in images]


def test_the_api_gives_what_the_python_classes_give(start, store, index, photos):
    address, images = start(), [image_bytes(1), b"not an image"]
    for route, method in (("classify", Classifier(index).predict), ("tag", Classifier(index).tag)):
        assert call(address, f"api/{route}", "POST", fields=uploads(*images)).json() == method(images).to_pylist()
    assert call(address, "api/search?q=an+owl&top_k=3").json() == Searcher(store).search("an owl", 3).to_pylist()
    cheap = json.dumps([{"column": "price", "op": "<", "value": 2.5}])
    hits = call(address, "api/search", "POST", fields=[*uploads(images[0]), ("filters", cheap)]).json()
    assert hits[0]["price"] == 1 and sorted(hit["price"] for hit in hits) == [0, 1, 2]
    as_text = call(address, "api/search", fields={"q": str(photos / f"{HOSTILE}1.jpg")}).json()
    assert as_text[0]["score"] < 0.9
    description = call(address, "openapi.json").json()
    assert description["paths"].keys() == {"/health", "/api/search", "/api/classify", "/api/tag"}
    filters = description["components"]["schemas"]["Filters"]
    assert (filters["maxItems"], filters["items"]["properties"]["op"]["enum"]) == (MAX_FILTERS, list(OPERATORS))


def test_what_is_not_allowed_is_refused(start, store, tmp_path, monkeypatch):
    address, uri = start(), column(store, "uri")[0]
    root = address.rsplit("/", 2)[0]
    assert {call(root, path).status for path in ("/", "/api/search?q=a", "/wrong/", "/static/common.js")} == {401}
    assert (
        call(root, "/health").status == call(root, "/about", headers={"Authorization": "Bearer secret"}).status == 200
    )
    assert call(address, "pictures/240", fields={"uri": uri}).status == 200
    assert call(address, "pictures/240", fields={"uri": str(put(tmp_path / "private.jpg", 1))}).status == 404
    wrong = [("price; --", "=", 1), ("price", "OR", 1), ("price", "<", "1 OR true"), ("price", "=", [1]), ([], [], 1)]
    bodies = [{"q": "a", "filters": [dict(zip(("column", "op", "value"), x, strict=True))]} for x in wrong]
    bodies += [{}, [], {"q": 1}, {"q": "a" * 1001}, {"q": "\ud800"}, {"q": "a", "filters": "price < 1"}]
    bodies += [{"q": "a", "top_k": each} for each in (0, 1001, "many", 1.5)]
    for body in [*map(json.dumps, bodies), "[" * 100_000]:
        assert call(address, "api/search", "POST", body=body, headers=JSON).status == 400
    assert call(address, "labels", "POST", json=[{"uri": uri, "label": "no class", "replaces": None}]).status == 400
    assert call(address, "api/tag", "POST", fields=uploads(*[b"x"] * 65)).status == 413
    assert call(address, "api/tag", "POST", headers={"Content-Length": str(1 << 30)}).status == 413
    monkeypatch.setattr("embedstore.web.limits.MAX_PIXELS", 100)
    assert call(address, "api/tag", "POST", fields=uploads(image_bytes(1))).status == 413
    monkeypatch.setattr("embedstore.web.request_params._model_slots", threading.Semaphore(0))
    assert call(address, "api/search?q=a").status == 503
    assert {call(start(read_only=True), route, "POST", json=[]).status for route in ("labels", "suggested")} == {403}
    assert "--index" in call(start(index=None), "api/classify", "POST").json()["error"]


def test_new_rows_are_seen_and_every_copy_gets_the_label(start, store, encode, photos):
    address = start()
    assert len(call(address, "api/search?q=a&top_k=99").json()) == 70
    copy = put(photos / "copy.jpg", 3)
    encode(photos)
    assert call(address, "labels", "POST", json=[{"uri": str(copy), "label": "c1", "replaces": None}]).status == 200
    hits = call(
        address, "api/search", "POST", json={"q": "a", "filters": [{"column": "label", "op": "=", "value": "c1"}]}
    )
    assert {hit["path"] for hit in hits.json()} == {"copy.jpg", f"{HOSTILE}3.jpg"}


def test_a_copy_keeps_a_label_of_its_own_and_review_finds_new_rows(start, store, encode, photos, tmp_path):
    address, uris = start(), column(store, "uri")
    assert len(call(address, "suggested", "POST", json={}).json()["cards"]) == 24
    new, copy = (str(put(photos / f"{name}.jpg", 99)) for name in ("new", "copy"))
    encode(photos)
    assert len(call(address, "suggested", "POST", json={"skipped": uris}).json()["cards"]) == 1
    label(store, put(tmp_path / "l.csv", "path,label\ncopy.jpg,c2"))
    assert call(address, "labels", "POST", json=[{"uri": new, "label": "c1", "replaces": None}]).json() == {new: "c1"}
    half = json.dumps([{"uri": copy, "label": "\ud83d", "replaces": "c2"}])
    assert call(start(index=None), "labels", "POST", body=half, headers=JSON).status == 400
    assert given_labels(store) == {"copy.jpg": "c2", "new.jpg": "c1"}


def test_threads_that_wait_for_the_model_share_a_batch(tiny_model, monkeypatch):
    embedder, images, sizes, embed = Embedder(tiny_model), [image_bytes(n) for n in range(6)], [], ImageEncoder.embed
    expected = embedder.images(images)

    def slowly(self, pixels):
        sizes.append(len(pixels))
        wait_for(lambda: sum(sizes) + len(embedder._model._waiting) == 6)
        return embed(self, pixels)

    monkeypatch.setattr(ImageEncoder, "embed", slowly)
    with ThreadPoolExecutor(6) as threads:
        np.testing.assert_allclose(np.concatenate(list(threads.map(embedder.images, images))), expected, atol=1e-2)
    assert len(sizes) <= 2


def test_sigterm_finishes_the_requests_in_flight(store, index):
    command, environment = [*COMMAND, "serve", store, "--index", index, "--port", "0"], {"EMBEDSTORE_TOKEN": "a/b"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        port = int(re.search(r":(\d+)/", process.stdout.readline())[1])
        body, kind = urllib3.encode_multipart_formdata(uploads(image_bytes(1)))
        head = f"POST /api/classify HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer a/b\r\nContent-Type: {kind}\r\n"
        with socket.create_connection(("127.0.0.1", port), 60) as client:
            client.sendall(f"{head}Expect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n".encode())
            assert b"100" in client.recv(100)
            process.send_signal(signal.SIGTERM)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1.5)
            client.sendall(body)
            assert b'"prediction"' in client.makefile("rb").read()
        assert process.wait(60) == 0
