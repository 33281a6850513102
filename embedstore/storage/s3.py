"""S3 and its look-alikes, through s3fs. Credentials, region and AWS_ENDPOINT_URL are found by botocore."""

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
from embedstore.storage.remote import REQUESTS, Remote, as_os_errors

CLIENT = {
    "max_pool_connections": REQUESTS,
    "retries": {"mode": "standard", "max_attempts": 5},
    # Google Cloud Storage knows no x-amz-checksum-crc32 header, and refuses a request that has one.
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
}


def _address(uri: str) -> dict[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _error_code(error: BaseException | None) -> object:
    return (getattr(error, "response", None) or {}).get("Error", {}).get("Code")


def _retry_when_busy(response: tuple[Any, dict[str, Any]] | None, attempts: int, **_: object) -> float | None:
    """The seconds to wait. botocore retries a 503 itself, but not the 429 that R2 and GCS throttle with."""
    if (
        response
        and attempts < 7
        and (response[0].status_code == 429 or "ServiceUnavailable" in str(response[1].get("Error")))
    ):
        return float(0.125 * 2**attempts)
    return None


class Bucket(Remote):
    def __init__(self, scheme: str) -> None:
        session = AioSession()
        session.register("needs-retry.s3", _retry_when_busy)
        super().__init__(scheme, session=session, use_listings_cache=False, config_kwargs=CLIENT)
        self._probed: set[str] = set()  # the buckets that are known to honour conditional writes

    def is_folder(self, uri: str) -> bool:
        try:
            return any(True for _ in self._list(uri, deep=True, MaxKeys=1))
        except FileNotFoundError:
            return False

    def stat(self, uri: str) -> Entry:
        if not _address(uri)["Key"]:
            raise FileNotFoundError(errno.ENOENT, "No such bucket, or an empty one", uri)
        with as_os_errors(uri):
            head = self.filesystem.call_s3("head_object", **_address(uri))
        return uri, head["ContentLength"], head["ETag"].strip('"')

    def read(self, uri: str, limit: int | None = None) -> bytes:
        with as_os_errors(uri):
            # Without max_concurrency=1, s3fs first spends a request on asking for the size.
            return bytes(self.filesystem.cat_file(uri, end=limit, max_concurrency=1))

    @contextmanager
    def writing(self, uri: str) -> Iterator[BinaryIO]:
        with tempfile.NamedTemporaryFile() as staged, open(staged.name, "wb") as file:
            yield file
            file.flush()
            try:
                with as_os_errors(uri):
                    self.filesystem.put_file(staged.name, uri)
            except OSError as error:
                raise EmbedstoreError(f"Cannot write {uri}: {first_line(error)}.") from error

    def create(self, uri: str, data: bytes | memoryview) -> bool:
        self._require_conditional_writes(uri.rpartition("/")[0])
        return self.put_if(uri, bytes(data), None) is not None

    def remove(self, uri: str) -> None:
        with as_os_errors(uri):
            self.filesystem.call_s3("delete_object", **_address(uri))

    def put_if(self, uri: str, data: bytes, version: str | None) -> str | None:
        # S3 answers a failed condition with 412, a race between two conditional writes with 409, and If-Match on a
        # deleted object with 404. A retry after a lost answer fails its condition too, against our own bytes.
        condition = {"IfMatch": f'"{version}"'} if version else {"IfNoneMatch": "*"}
        with as_os_errors(uri):
            try:
                answer = self.filesystem.call_s3("put_object", Body=data, **_address(uri), **condition)
                return str(answer["ETag"].strip('"'))
            except OSError as error:
                if _error_code(error.__cause__) not in (
                    "PreconditionFailed",
                    "ConditionalRequestConflict",
                    "NoSuchKey",
                ):
                    raise
        current, found = self.read_versioned(uri)
        return current if found == data else None

    def read_versioned(self, uri: str) -> tuple[str | None, bytes]:
        try:
            while True:
                before, data = self.stat(uri), self.read(uri)
                if before == self.stat(uri):
                    return before[2], data
        except FileNotFoundError:
            return None, b""

    def lock(self, root: str, folders: Sequence[str]) -> AbstractContextManager[Lock]:
        self._require_conditional_writes(root)
        return Lease(self, root, folders)

    def _require_conditional_writes(self, folder: str) -> None:
        """Makes writes that must fail. Some look-alikes of S3 accept the conditions, and then ignore them."""
        bucket = _address(folder)["Bucket"]
        if bucket in self._probed:
            return

        def is_written(version: str | None) -> bool:
            return self.put_if(f"{folder}/.probe", uuid.uuid4().bytes, version) is not None

        is_created_twice = is_written(None) and is_written(None)
        if is_created_twice or is_written("0" * 32):
            raise EmbedstoreError(
                f"The bucket {bucket} ignores conditional writes (If-None-Match and If-Match), so two runs could "
                "overwrite each other's work. Write the store to a disk, or to a bucket that honours them."
            )
        self._probed.add(bucket)

    def _list(self, folder: str, *, deep: bool, **options: Any) -> Iterator[Entry]:
        """Page by page: s3fs's own listing would hold a whole bucket in memory."""
        bucket, key = _address(folder).values()
        options |= {} if deep else {"Delimiter": "/"}
        while True:
            with as_os_errors(folder):
                page = self.filesystem.call_s3("list_objects_v2", Bucket=bucket, Prefix=key and f"{key}/", **options)
            for item in page.get("Contents", []):
                yield f"s3://{bucket}/{item['Key']}", item["Size"], item["ETag"].strip('"')
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]
