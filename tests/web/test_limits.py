"""The server beside slow clients and large uploads, and with the requests that generated clients send."""

import http.client
import io
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import imagecodecs
import numpy as np
import pytest
import tifffile
import urllib3
from PIL import Image
from support import image_bytes, wait_for

from embedstore.images.decode import decode
from embedstore.images.memory import footprint
from embedstore.images.preprocess import BICUBIC, Preprocess
from embedstore.threads import Budget
from embedstore.web.server import THREADS

TOKEN = {"Authorization": "Bearer secret"}
UPLOAD_HEAD = b"POST /api/classify HTTP/1.1\r\nAuthorization: Bearer secret\r\nContent-Length: 9999\r\n\r\nsome"


def call(address, route, method="GET", **options):
    return urllib3.request(method, address + route, retries=False, timeout=60, **options)


def classify(address, image):
    return call(address, "api/classify", "POST", fields={"image": ("a", image)})


def connect(address, first_bytes):
    client = socket.create_connection(("127.0.0.1", urlsplit(address).port), 60)
    client.sendall(first_bytes)
    return client


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def tiff(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **options)
    return file.getvalue()


def test_slow_clients_hold_no_thread_and_strangers_make_room(start, monkeypatch):
    monkeypatch.setattr("embedstore.web.connections.MAX_CONNECTIONS", THREADS + 20)
    address = start()
    with ExitStack() as stack:
        uploads = [stack.enter_context(connect(address, UPLOAD_HEAD)) for _ in range(THREADS + 1)]
        strangers = [stack.enter_context(connect(address, b"GET / HTTP/1.1\r\nX: ")) for _ in range(THREADS + 1)]
        assert call(address, "health").status == call(address, "api/search?q=owl").status == 200
        assert classify(address, image_bytes(1)).status == 200
        assert strangers[0].recv(1) == b""
        uploads[0].sendall(b"x" * 9995)
        assert b" 400 " in uploads[0].recv(100)


def test_refused_bodies_leave_the_connection_usable_and_file_parts_are_parameters(start):
    address = start()
    with closing(http.client.HTTPConnection("127.0.0.1", urlsplit(address).port, 60)) as client:

        def send(route, body, headers):
            client.request("POST", route, body, headers)
            response = client.getresponse()
            return response.status, json.loads(response.read())

        assert send("/api/search", iter([b"x" * 200_000] * 3), {})[0] == 401
        first_socket = client.sock
        cheap = json.dumps([{"column": "price", "op": "<", "value": 2}])
        parts = {"q": "owl", "filters": ("blob", cheap, "application/json")}
        body, content_type = urllib3.encode_multipart_formdata(parts)
        status, hits = send("/api/search", iter([body]), TOKEN | {"Content-Type": content_type})
        assert (status, sorted(hit["price"] for hit in hits), client.sock) == (200, [0, 1], first_socket)

        assert send("/api/search", b" " * (5 << 20), TOKEN | {"Content-Type": "application/json"})[0] == 413
        too_long = TOKEN | {"Content-Length": str(1 << 30), "Expect": "100-continue"}
        assert send("/api/tag", None, too_long) == (413, {"error": "A body can have at most 64 MB."})
    for part in (b"price < 2", b"\xff"):
        assert call(address, "api/search", "POST", fields={"q": "owl", "filters": ("f", part)}).status == 400


def test_uploads_are_decoded_within_the_budget_and_leave_room_for_browsing(start, monkeypatch):
    for module in ("images.memory", "web.limits"):
        monkeypatch.setattr(f"embedstore.{module}.DECODING_BYTES", 1_000_000)
    monkeypatch.setattr("embedstore.images.memory.usable_cores", lambda: 64)
    monkeypatch.setattr("embedstore.web.limits.MAX_UPLOADS", 4)
    decoding, counts, may_finish = [], [], threading.Event()

    def held_decode(*arguments, **options):
        decoding.append(1)
        counts.append(len(decoding))
        may_finish.wait(60)
        decoding.pop()
        return decode(*arguments, **options)

    monkeypatch.setattr("embedstore.models.loaded.decode", held_decode)
    address = start()
    png = saved(Image.new("RGB", (200, 200)), "png")  # Two fit into the budget.
    with ThreadPoolExecutor(5) as clients:
        answers = [clients.submit(classify, address, png) for _ in range(5)]
        wait_for(lambda: len(decoding) == 2 and any(answer.done() for answer in answers))
        assert call(address, "api/search?q=owl").status == 200
        may_finish.set()
    assert sorted(answer.result().status for answer in answers) == [200] * 4 + [503] and max(counts) == 2

    deep = classify(address, tiff(np.zeros((200, 200, 3), np.float32), photometric="rgb", compression="zlib"))
    assert deep.status == 413 and "format and depth" in deep.json()["error"]
    assert classify(address, saved(Image.new("1", (70_000, 1)), "png")).status == 413


def test_the_size_is_read_from_every_kind_of_header():
    image = Image.new("RGB", (300, 280))
    files = [saved(image, format) for format in ("png", "jpeg", "gif", "webp", "tiff", "bmp", "jpeg2000")]
    files.append(imagecodecs.jpegxl_encode(np.asarray(image), effort=1))
    files.append(tiff(np.zeros((280, 300, 9)), photometric="minisblack", planarconfig="contig"))
    icon = saved(image, "ico", sizes=[(16, 16)])
    files.append(icon[:22] + files[0])  # An icon's directory need not tell the truth.
    assert {footprint(file)[:2] for file in files} == {(300, 280)}
    assert footprint(files[-2]).memory > 280 * 300 * 9 * 8
    assert footprint(b"no image").memory == footprint(b"II*\0").memory == 0


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_that_is_decoded_in_strips_gives_the_same_pixels(orientation, monkeypatch):
    exif = Image.Exif()
    exif[274] = orientation
    noise = np.random.default_rng(0).integers(0, 256, (53, 71, 4), np.uint8)
    shape = Preprocess(32, 32, "crop", 32, BICUBIC, (), ())
    for image in (Image.fromarray(noise), Image.fromarray(noise).quantize()):
        png = saved(image, "png", exif=exif)
        whole = decode(png, shape).pixels
        with monkeypatch.context() as patch:
            patch.setattr("embedstore.images.resize.STRIP_PIXELS", 500)
            np.testing.assert_array_equal(decode(png, shape).pixels, whole)


def test_a_large_amount_is_not_overtaken_by_small_ones():
    budget, order = Budget(10), []

    def take(amount):
        with budget.holding(amount):
            order.append(amount)

    with ThreadPoolExecutor(2) as threads, budget.holding(5):
        for waiting, amount in enumerate([99, 1], 1):
            threads.submit(take, amount)
            wait_for(lambda waiting=waiting: len(budget._queue) == waiting)
        assert not order
    assert order == [99, 1]
