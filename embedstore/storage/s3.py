"""Reads and writes S3 and compatible services. botocore finds the credentials, the region and AWS_ENDPOINT_URL.

s3fs does the reading, the uploads and the globbing. The other methods send S3's requests through s3fs's client,
because they need guarantees that its file methods do not give. Each says which.
"""

import errno
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, BinaryIO

from aiobotocore.session import AioSession

from embedstore.errors import EmbedstoreError, first_line
from embedstore.storage.interface import Entry, Lock
from embedstore.storage.lease import Lease
from embedstore.storage.remote import MAX_REQUESTS, Remote, as_os_errors

CLIENT_CONFIG = {
    "max_pool_connections": MAX_REQUESTS,
    "retries": {"mode": "standard", "max_attempts": 5},
    # Google Cloud Storage knows no x-amz-checksum-crc32 header, and refuses a request that has one.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}

# How many times a request is sent while the server throttles it.
MAX_THROTTLED_ATTEMPTS = 7

# The wait after the nth throttled attempt is this times 2 to the power of n.
BACKOFF_SECONDS = 0.125

# The error codes with which S3 refuses a conditional write.
FAILED_CONDITION_CODES = (
    "PreconditionFailed",  # 412: the object has another version
    "ConditionalRequestConflict",  # 409: two conditional writes raced
    "NoSuchKey",  # 404: If-Match on an object that was deleted
)


class Bucket(Remote):
    """Implements `Storage` for s3:// addresses. An object's version is its ETag."""

    def __init__(self, scheme: str) -> None:
        session = AioSession()
        session.register("needs-retry.s3", _delay_if_throttled)
        super().__init__(scheme, session=session, use_listings_cache=False, config_kwargs=CLIENT_CONFIG)
        self._checked_buckets: set[str] = set()  # those that are known to honour conditional writes

    def is_folder(self, uri: str) -> bool:
        """Returns whether any key lies below `uri`. It lists one key, where s3fs would list the whole folder."""
        try:
            first_entry = next(self._list(uri, recursive=True, MaxKeys=1), None)
        except FileNotFoundError:
            return False
        return first_entry is not None

    def stat(self, uri: str) -> Entry:
        """Describes an object with one request. s3fs's `info` would also succeed for a folder of that name."""
        bucket, key = _split_uri(uri)
        if not key:
            raise FileNotFoundError(errno.ENOENT, "No such bucket, or an empty one", uri)
        with as_os_errors(uri):
            head = self.filesystem.call_s3("head_object", Bucket=bucket, Key=key)
        return uri, head["ContentLength"], head["ETag"].strip('"')

    def read(self, uri: str, limit: int | None = None) -> bytes:
        with as_os_errors(uri):
            # Without max_concurrency=1, s3fs first spends a request on asking for the size.
            return bytes(self.filesystem.cat_file(uri, end=limit, max_concurrency=1))

    @contextmanager
    def writing(self, uri: str) -> Iterator[BinaryIO]:
        """Yields a temporary file on disk, and uploads it if the block ends without an exception.

        A file opened by s3fs would publish what had been written so far, even after an exception.
        """
        with tempfile.NamedTemporaryFile() as staged, open(staged.name, "wb") as file:
            yield file
            file.flush()
            try:
                with as_os_errors(uri):
                    self.filesystem.put_file(staged.name, uri)
            except OSError as error:
                raise EmbedstoreError(f"Cannot write {uri}: {first_line(error)}.") from error

    def create(self, uri: str, data: bytes | memoryview) -> bool:
        folder, _, _ = uri.rpartition("/")
        self._require_conditional_writes(folder)
        return self.put_if(uri, bytes(data), None) is not None

    def remove(self, uri: str) -> None:
        bucket, key = _split_uri(uri)
        with as_os_errors(uri):
            self.filesystem.call_s3("delete_object", Bucket=bucket, Key=key)

    def put_if(self, uri: str, data: bytes, version: str | None) -> str | None:
        """Writes an object only if it is still at `version`, where None means that it must not exist.

        Returns its new version, or None if the condition failed. s3fs's `pipe_file` has a mode only for "must not
        exist", and reports a failure when its retry collides with its first attempt.
        """
        bucket, key = _split_uri(uri)
        condition = {"IfMatch": f'"{version}"'} if version else {"IfNoneMatch": "*"}
        with as_os_errors(uri):
            try:
                response = self.filesystem.call_s3("put_object", Body=data, Bucket=bucket, Key=key, **condition)
                return str(response["ETag"].strip('"'))
            except OSError as error:
                if _error_code(error.__cause__) not in FAILED_CONDITION_CODES:
                    raise

        # A retry after a lost response fails its condition too, although the first attempt stored our bytes.
        current_version, current_data = self.read_versioned(uri)
        return current_version if current_data == data else None

    def read_versioned(self, uri: str) -> tuple[str | None, bytes]:
        """Returns an object's version and the bytes of that version, or `(None, b"")` if it does not exist."""
        try:
            while True:
                entry = self.stat(uri)
                data = self.read(uri)
                if self.stat(uri) == entry:  # so nobody wrote it in between
                    _, _, version = entry
                    return version, data
        except FileNotFoundError:
            return None, b""

    def lock(self, root: str, folders: Sequence[str]) -> AbstractContextManager[Lock]:
        self._require_conditional_writes(root)
        return Lease(self, root, folders)

    def _require_conditional_writes(self, folder: str) -> None:
        """Refuses a bucket that accepts conditions and then ignores them, as some S3-compatible services do.

        It finds out by making writes that must fail.
        """
        bucket, _ = _split_uri(folder)
        if bucket in self._checked_buckets:
            return

        def try_write(version: str | None) -> bool:
            return self.put_if(f"{folder}/.probe", uuid.uuid4().bytes, version) is not None

        wrong_version = "0" * 32
        can_create_twice = try_write(None) and try_write(None)
        if can_create_twice or try_write(wrong_version):
            raise EmbedstoreError(
                f"The bucket {bucket} ignores conditional writes (If-None-Match and If-Match), so two runs could "
                "overwrite each other's work. Write the store to a disk, or to a bucket that honours them."
            )
        self._checked_buckets.add(bucket)

    def _list(self, folder: str, *, recursive: bool, **options: Any) -> Iterator[Entry]:
        """Yields the objects in a folder, page by page. s3fs's listing would hold a whole bucket in memory."""
        bucket, key = _split_uri(folder)
        prefix = f"{key}/" if key else ""
        if not recursive:
            options["Delimiter"] = "/"
        while True:
            with as_os_errors(folder):
                page = self.filesystem.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **options)
            for item in page.get("Contents", []):
                yield f"s3://{bucket}/{item['Key']}", item["Size"], item["ETag"].strip('"')
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]


def _split_uri(uri: str) -> tuple[str, str]:
    """Returns the bucket and the key of an s3:// address."""
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def _error_code(error: BaseException | None) -> object:
    """Returns S3's code from an error of botocore's, or None from any other error."""
    response = getattr(error, "response", None) or {}
    return response.get("Error", {}).get("Code")


def _delay_if_throttled(response: tuple[Any, dict[str, Any]] | None, attempts: int, **_: object) -> float | None:
    """Returns the seconds that botocore should wait before it retries a throttled request, and otherwise None.

    botocore retries a 503 itself, but not the 429 with which R2 and Google Cloud Storage throttle.
    """
    if not response or attempts >= MAX_THROTTLED_ATTEMPTS:
        return None
    http_response, parsed_body = response
    if http_response.status_code == 429 or "ServiceUnavailable" in str(parsed_body.get("Error")):
        return float(BACKOFF_SECONDS * 2**attempts)
    return None
