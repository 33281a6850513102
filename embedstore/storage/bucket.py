"""S3 and its look-alikes, through s3fs. Credentials, region and AWS_ENDPOINT_URL are found by botocore."""

import errno
import io
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any, BinaryIO

import s3fs
from botocore.exceptions import BotoCoreError

from embedstore.errors import EmbedstoreError, first_line
from embedstore.storage.interface import A, B, Entry, Lock, is_hidden
from embedstore.storage.lease import Lease

REQUESTS = 32  # at once, in each process: 640 a second at 50 ms each
READ_AHEAD = 16 << 20


@contextmanager
def _as_os_errors(uri: str) -> Iterator[None]:
    """s3fs translates what the server answers. This adds what kept it from answering, and says which object."""
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, "No such bucket or key", uri) from error
    except (OSError, BotoCoreError, *s3fs.core.S3_RETRYABLE_ERRORS) as error:
        raise OSError(errno.EIO, first_line(error), uri) from error


def _address(uri: str) -> dict[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


class Bucket:
    def __init__(self) -> None:
        # botocore backs off and retries on throttling and refused connections; s3fs, when a body is cut short.
        self.filesystem = s3fs.S3FileSystem(
            use_listings_cache=False,
            config_kwargs={"max_pool_connections": REQUESTS, "retries": {"mode": "standard", "max_attempts": 5}},
        )
        self._threads = ThreadPoolExecutor(REQUESTS, "s3")

    def absolute(self, location: str) -> str:
        return location.rstrip("/")

    def exists(self, uri: str) -> bool:
        try:
            self.stat(uri)
        except FileNotFoundError:
            return self.is_folder(uri)
        return True

    def is_folder(self, uri: str) -> bool:
        try:
            return any(True for _ in self._list(uri, MaxKeys=1))
        except FileNotFoundError:
            return False

    def stat(self, uri: str) -> Entry:
        if not _address(uri)["Key"]:
            raise FileNotFoundError(errno.ENOENT, "No such bucket, or an empty one", uri)
        with _as_os_errors(uri):
            head = self.filesystem.call_s3("head_object", **_address(uri))
        return uri, head["ContentLength"], head["ETag"].strip('"')

    def glob(self, pattern: str) -> list[str]:
        with _as_os_errors(pattern):
            return [f"s3://{name}" for name in sorted(self.filesystem.glob(pattern))]

    def open(self, uri: str) -> BinaryIO:
        """Reads are pinned to the ETag at opening, so a replaced object is an error, never a blend of two."""
        with _as_os_errors(uri):
            return io.BufferedReader(_Object(uri, self.filesystem.open(uri, block_size=READ_AHEAD)))

    def read(self, uri: str, limit: int | None = None) -> bytes:
        with _as_os_errors(uri):
            # Without max_concurrency=1, s3fs first spends a request on asking for the size.
            return bytes(self.filesystem.cat_file(uri, end=limit, max_concurrency=1))

    def files_in(self, folder: str) -> list[Entry]:
        try:
            return [entry for entry in self._list(folder, Delimiter="/") if not is_hidden(entry[0].rpartition("/")[2])]
        except FileNotFoundError:
            return []

    def walk(self, root: str, wanted: Callable[[str], bool]) -> Iterator[Entry]:
        for entry in self._list(root):
            names = entry[0][len(root) + 1 :].split("/")
            if names[-1] and wanted(names[-1]) and not any(map(is_hidden, names)):
                yield entry

    def map(self, request: Callable[[A], B], arguments: Sequence[A]) -> list[B]:
        return list(self._threads.map(request, arguments))

    @contextmanager
    def writing(self, uri: str) -> Iterator[BinaryIO]:
        with tempfile.NamedTemporaryFile() as staged, open(staged.name, "wb") as file:
            yield file
            file.flush()
            try:
                with _as_os_errors(uri):
                    self.filesystem.put_file(staged.name, uri)
            except OSError as error:
                raise EmbedstoreError(f"Cannot write {uri}: {first_line(error)}.") from error

    def put_if(self, uri: str, data: bytes, version: str | None) -> str | None:
        """Write only if the object is still at `version` (None: absent). Returns its new version, None if it was not.

        S3 answers a failed condition with 412, a race between two conditional writes with 409, and If-Match on a
        deleted object with 404. A retry after a lost answer fails its condition too, against our own bytes.
        """
        condition = {"IfMatch": f'"{version}"'} if version else {"IfNoneMatch": "*"}
        with _as_os_errors(uri):
            try:
                answer = self.filesystem.call_s3("put_object", Body=data, **_address(uri), **condition)
                return str(answer["ETag"].strip('"'))
            except OSError as error:
                code = getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
                if code not in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                    raise
        current, found = self.read_versioned(uri)
        return current if found == data else None

    def read_versioned(self, uri: str) -> tuple[str | None, bytes]:
        """An object's bytes with the version that they belong to, or None and nothing."""
        try:
            while True:
                before, data = self.stat(uri), self.read(uri)
                if before == self.stat(uri):
                    return before[2], data
        except FileNotFoundError:
            return None, b""

    def lock(self, root: str, folders: Sequence[str]) -> AbstractContextManager[Lock]:
        return Lease(self, root, folders)

    def _list(self, folder: str, **options: Any) -> Iterator[Entry]:
        """Page by page: s3fs's own listing would hold a whole bucket in memory."""
        bucket, key = _address(folder).values()
        while True:
            with _as_os_errors(folder):
                page = self.filesystem.call_s3("list_objects_v2", Bucket=bucket, Prefix=key and f"{key}/", **options)
            for item in page.get("Contents", []):
                yield f"s3://{bucket}/{item['Key']}", item["Size"], item["ETag"].strip('"')
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]


class _Object(io.RawIOBase):
    """s3fs's file, failing with `OSError` as any other file does."""

    def __init__(self, uri: str, file: Any) -> None:
        self._uri = uri
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            return int(self._file.seek(offset, whence))
        except ValueError as error:  # before the start, which is where zipfile looks in a file that is too short
            raise OSError(errno.EINVAL, str(error), self._uri) from error

    def readinto(self, buffer: Any) -> int:
        with _as_os_errors(self._uri):
            return int(self._file.readinto(buffer))
