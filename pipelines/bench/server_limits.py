"""Measures a running `serve` beside slow clients and under the costliest uploads. `browsing` calls it."""

import io
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import imagecodecs
import numpy as np
import psutil
import tifffile
import urllib3
from PIL import Image

from embedstore.images.memory import DECODING_BYTES, footprint
from embedstore.web.limits import MAX_BODY_BYTES, MAX_IMAGES, MAX_PIXELS, MAX_UPLOADS

SLOW_CONNECTIONS = 200
TRICKLE_SECONDS = 0.25  # between the bytes that each of them sends
KINDS = ("rgba.png", "animated.png", "16-bit.png", "float.tif", "cmyk.jpg", "rgba.webp", "rgb.heif", "16-bit.jxl")


def measure_health(address: str) -> None:
    """Prints the time of /health beside connections that trickle their headers, and then their uploads."""
    url = urlsplit(address)
    beginnings = {
        "headers, with no token": b"GET / HTTP/1.1\r\nX-Slow: ",
        "uploads": f"POST {url.path}api/classify HTTP/1.1\r\nHost: x\r\nContent-Length: 99999\r\n\r\n".encode(),
    }
    for name, beginning in beginnings.items():
        with ExitStack() as stack:
            clients = [
                stack.enter_context(socket.create_connection((url.hostname, url.port))) for _ in range(SLOW_CONNECTIONS)
            ]
            milliseconds = []
            for data in [beginning, *[b"x"] * 9]:
                for client in clients:
                    client.sendall(data)
                milliseconds += [_time_health(address) for _ in range(10)]
                time.sleep(TRICKLE_SECONDS)
        print(
            f"/health beside {SLOW_CONNECTIONS} slow {name}: "
            f"{np.median(milliseconds):.1f} ms, and at most {max(milliseconds):.1f} ms"
        )


def _time_health(address: str) -> float:
    """Returns the milliseconds that /health takes on a new connection."""
    started = time.perf_counter()
    with urllib3.PoolManager(retries=False) as pool:
        assert pool.request("GET", urljoin(address, "/health")).status == 200
    return 1000 * (time.perf_counter() - started)


def draw(kind: str, side: int) -> bytes:
    """Returns a square image of that kind, which is plain so that its file is small."""
    file = io.BytesIO()
    size = (side, side)
    if kind == "16-bit.png":
        return bytes(imagecodecs.png_encode(np.full((*size, 4), 999, np.uint16), level=1))
    if kind == "16-bit.jxl":
        return bytes(imagecodecs.jpegxl_encode(np.full((*size, 4), 999, np.uint16), effort=1))
    if kind == "float.tif":
        tifffile.imwrite(file, np.full((*size, 4), 0.5), photometric="rgb", compression="zlib")
    elif kind == "cmyk.jpg":
        Image.new("CMYK", size).save(file, "jpeg", progressive=True)
    elif kind == "rgb.heif":
        Image.new("RGB", size, "red").save(file, "heif", enc_params={"preset": "ultrafast"})
    else:
        image = Image.new("RGBA", size, (200, 30, 30, 128))
        exif = Image.Exif()
        exif[274] = 6  # It has to be turned upright.
        frames = [Image.new("RGBA", size, "blue")] if kind == "animated.png" else []
        image.save(file, kind.rpartition(".")[2], exif=exif, save_all=bool(frames), append_images=frames, method=0)
    return file.getvalue()


def largest_uploads(folder: Path) -> dict[str, bytes]:
    """Returns an image of each kind, nearly as large as the server accepts. They are kept in the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for kind in KINDS:
        if not (folder / kind).exists():
            pixels = min(MAX_PIXELS, 0.99 * DECODING_BYTES / footprint(draw(kind, 64)).bytes_per_pixel)
            (folder / kind).write_bytes(draw(kind, int(pixels**0.5)))
    return {kind: (folder / kind).read_bytes() for kind in KINDS}


def measure_uploads(address: str, server_pid: int, uploads: dict[str, bytes]) -> None:
    """Prints how far the server's memory rises above idle while several clients upload at once."""
    small = draw("rgba.png", 64)
    padded = small.ljust(MAX_BODY_BYTES - 1000, b"\0")
    large_and_padded = uploads["rgba.png"].ljust(MAX_BODY_BYTES - 1000, b"\0")
    rounds = {
        "8 PNGs of 64 megapixels": [[uploads["rgba.png"]]] * 8,
        f"{MAX_UPLOADS} bodies of 64 MB": [[padded]] * MAX_UPLOADS,
        "the largest of each kind, with other uploads": [
            *([upload] for upload in uploads.values()),
            [large_and_padded],
            [small] * MAX_IMAGES,
        ],
    }
    server = psutil.Process(server_pid)
    idle = server.memory_info().rss
    print(f"The idle server: {idle / 1e6:,.0f} MB")
    for name, requests in rounds.items():
        Path(f"/proc/{server_pid}/clear_refs").write_text("5")  # resets the kernel's record of the peak
        statuses = _upload_together(address, requests)
        print(f"{name}: statuses {set(statuses)}, peak {(_peak_memory(server_pid) - idle) / 1e6:,.0f} MB above idle")


def _upload_together(address: str, requests: list[list[bytes]]) -> list[int]:
    """Sends each list of images as one request, all at once, and returns the statuses."""
    bodies = {}  # Equal requests share their body.
    for images in requests:
        if id(images) not in bodies:
            bodies[id(images)] = urllib3.encode_multipart_formdata([("image", ("a", image)) for image in images])

    def send(images: list[bytes]) -> int:
        body, content_type = bodies[id(images)]
        headers = {"Content-Type": content_type}
        answer = urllib3.request(
            "POST", f"{address}api/classify", body=body, headers=headers, retries=False, timeout=600
        )
        assert answer.status != 200 or not any(row["error"] for row in answer.json())
        return answer.status

    with ThreadPoolExecutor(len(requests)) as clients:
        return list(clients.map(send, requests))


def _peak_memory(pid: int) -> int:
    """Returns the most resident memory that the process has had, in bytes."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return 1024 * int(fields["VmHWM"].split()[0])
