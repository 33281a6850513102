"""A web server on loopback, and the few requests of Hugging Face, Google Cloud Storage and Azure that we make."""

import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

COMMIT = "c" * 40


class Site(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Answer)
        self.files, self.asked, self.headers, self.has_ranges = {}, Counter(), set(), True
        self.meddle = lambda answer: None  # may answer by itself, and then returns True
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        """A client that has read enough hangs up."""


class Answer(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        address = urlsplit(self.path)
        self.name, self.query = unquote(address.path[1:]), dict(parse_qsl(address.query))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.asked[self.name] += 1
        self.server.headers.update(map(str.lower, self.headers))
        if not self.server.meddle(self):
            self.send_file(self.name, ETag='W/"1"')

    do_HEAD = do_POST = do_GET

    def send_file(self, name, **headers):
        if (data := self.server.files.get(name)) is None:
            return self.reply(404, X_Error_Code="EntryNotFound", x_ms_error_code="BlobNotFound")
        wanted = re.match(r"bytes=(\d+)-(\d*)", self.headers.get("x-ms-range") or self.headers.get("Range", ""))
        if not (wanted and self.server.has_ranges):
            return self.reply(200, data, **headers)
        start, stop = int(wanted[1]), min(len(data), int(wanted[2] or len(data)) + 1)
        return self.reply(206, data[start:stop], Content_Range=f"bytes {start}-{stop - 1}/{len(data)}", **headers)

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
        return True

    def log_message(self, *_):
        pass


def _tag(data):
    return hashlib.sha1(data).hexdigest()


def _below(files, prefix, *, deep):
    """The files, and the folders, that a listing of `prefix` holds."""
    names = [name for name in files if name.startswith(prefix)]
    folders = sorted(
        {prefix + name[len(prefix) :].partition("/")[0] + "/" for name in names if "/" in name[len(prefix) :]}
    )
    return (names, []) if deep else ([name for name in names if "/" not in name[len(prefix) :]], folders)


def as_hub(answer):
    """One repository, whatever its name."""
    files = answer.server.files
    if found := re.search(r"/resolve/\w+/(.*)", answer.name):
        return answer.send_file(found[1], ETag=f'"{_tag(files.get(found[1], b""))}"', X_Repo_Commit=COMMIT)
    entries = [{"type": "file", "path": name, "size": len(data), "oid": _tag(data)} for name, data in files.items()]
    folders = {name.rsplit("/", depth)[0] for name in files for depth in range(1, name.count("/") + 1)}
    entries += [{"type": "directory", "path": name, "oid": COMMIT} for name in folders]
    if "/paths-info/" in answer.name:
        paths = [value for _, value in parse_qsl(answer.body.decode())]
        return answer.reply(200, [entry for entry in entries if entry["path"] in paths])
    if found := re.search(r"/tree/\w+/?(.*)", answer.name):
        prefix, deep = found[1] and f"{found[1]}/", answer.query.get("recursive", "").lower() == "true"
        inside = [
            each
            for each in entries
            if each["path"].startswith(prefix) and (deep or "/" not in each["path"][len(prefix) :])
        ]
        return answer.reply(200, inside) if inside else answer.send_file(None)
    return answer.reply(200, {"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})


def as_gcs(answer):
    files = answer.server.files

    def described(name):
        return {
            "kind": "storage#object",
            "name": name,
            "bucket": "bucket",
            "size": str(len(files[name])),
            "etag": _tag(files[name]),
        }

    name = answer.name.partition("/b/bucket/o")[2][1:]
    if not name:
        names, folders = _below(files, answer.query.get("prefix", ""), deep=not answer.query.get("delimiter"))
        return answer.reply(200, {"kind": "storage#objects", "items": list(map(described, names)), "prefixes": folders})
    return answer.reply(200, described(name)) if name in files and "alt" not in answer.query else answer.send_file(name)


def as_azure(answer):
    files, date = answer.server.files, "Mon, 01 Jan 2024 00:00:00 GMT"
    if answer.query.get("comp") == "list":
        names, folders = _below(files, answer.query.get("prefix", ""), deep=not answer.query.get("delimiter"))
        blobs = "".join(
            f"<Blob><Name>{name}</Name><Properties><Last-Modified>{date}</Last-Modified><Etag>{_tag(files[name])}</Etag>"
            f"<Content-Length>{len(files[name])}</Content-Length><BlobType>BlockBlob</BlobType></Properties></Blob>"
            for name in names
        ) + "".join(f"<BlobPrefix><Name>{name}</Name></BlobPrefix>" for name in folders)
        page = f'<EnumerationResults ContainerName="bucket"><Blobs>{blobs}</Blobs><NextMarker/></EnumerationResults>'
        return answer.reply(200, page.encode(), Content_Type="application/xml")
    if "restype" in answer.query:
        return answer.reply(200)
    name = answer.name.partition("bucket/")[2]
    return answer.send_file(
        name, ETag=f'"{_tag(files.get(name, b""))}"', Last_Modified=date, x_ms_blob_type="BlockBlob"
    )
