"""Reads files at http:// and https:// addresses, without overloading their hosts.

urllib3 does the pooling, the limit on each host's connections, the retries and the decompression. This module adds
what urllib3 does not guarantee:

- The proxy is chosen from the environment, and chosen again at each redirect. urllib3 reads no proxy variables, and
  follows a redirect through the proxy that it started with.
- A download has a deadline. urllib3's timeout is for one read, so a server that trickles bytes would never meet it.
- No request goes to a link-local address, and a public link cannot redirect into a private network.
- Every failure is an `OSError`, and no message holds a credential.
"""

import errno
import functools
import io
import os
import shutil
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO
from urllib.parse import unquote, urljoin

import urllib3
from urllib3.util import Url, parse_url

from embedstore.storage.credentials import with_digest, without_credentials, without_digest
from embedstore.storage.http_response import (
    CHUNK_BYTES,
    ResumableDownload,
    Revision,
    as_os_errors,
    close_response,
    validator_of,
    version_of,
)
from embedstore.storage.interface import A, B, Entry, PathFilter, ReadOnly
from embedstore.storage.networks import GUARDED_POOLS, RedirectGuard, addresses_behind_proxy, guarded

# The requests that this process makes at once, over all hosts.
MAX_REQUESTS = 128

# The connections to one host. All the loader processes of a worker share this limit.
MAX_HOST_CONNECTIONS = 64

# The environment variable in which a worker tells its loaders how many of them share that limit.
PROCESSES = "EMBEDSTORE_FETCHING_PROCESSES"

# The seconds to wait for a connection, and then for each read.
TIMEOUT = urllib3.Timeout(connect=10, read=15)

# The time that `Web.download` allows for the whole body of a response.
MAX_DOWNLOAD_SECONDS = 60

# The redirects that one request follows.
MAX_REDIRECTS = 5

# A failed connection or read is retried once. A server that says it is busy or broken is retried four times.
RETRY = urllib3.Retry(
    total=None,
    connect=1,
    read=1,
    other=0,
    status=4,
    status_forcelist=(429, 500, 502, 503, 504),
    backoff_factor=0.25,
    retry_after_max=30,
    raise_on_status=False,
)

NO_PROXY = ""
NOT_MODIFIED = 304

# The hosts behind a proxy whose addresses are remembered.
MAX_CACHED_HOSTS = 4096


class Web(ReadOnly):
    """Implements `Storage` for web servers, which have files but no folders."""

    def __init__(self, scheme: str) -> None:
        processes = int(os.environ.get(PROCESSES, 1))
        self._pool_options: dict[str, Any] = {
            "num_pools": MAX_REQUESTS,
            "maxsize": max(1, MAX_HOST_CONNECTIONS // processes),
            # A request waits for one of its host's connections. It keeps its place while it backs off.
            "block": True,
            "timeout": TIMEOUT,
        }
        direct_pool = urllib3.PoolManager(**self._pool_options)
        direct_pool.pool_classes_by_scheme = GUARDED_POOLS
        self._pools_by_proxy = {NO_PROXY: direct_pool}
        self._addresses_behind_proxy = functools.lru_cache(MAX_CACHED_HOSTS)(addresses_behind_proxy)
        self._pools_lock = threading.Lock()
        self._threads = ThreadPoolExecutor(MAX_REQUESTS, scheme)
        self._links_with_credentials: dict[str, str] = {}  # by uri
        self._proxies = urllib.request.getproxies_environment()

    def absolute(self, location: str) -> str:
        """Returns the address without its credentials. This process remembers them, and sends them with requests."""
        uri = without_credentials(location)
        if uri != location:
            self._links_with_credentials[uri] = location
            self._links_with_credentials[without_credentials(with_digest(location))] = location
        return uri

    def exists(self, uri: str) -> bool:
        try:
            self.stat(uri)
        except FileNotFoundError:
            return False
        return True

    def is_folder(self, uri: str) -> bool:
        return False

    def stat(self, uri: str) -> Entry:
        """Returns the size and version from the headers of a GET, because a signed link refuses HEAD."""
        response = self.get(uri)
        close_response(response)
        return uri, response.length_remaining or 0, version_of(response)

    def glob(self, pattern: str) -> list[str]:
        return [pattern]

    def open(self, uri: str) -> BinaryIO:
        response = self.get(uri)
        if response.headers.get("Content-Encoding", "identity") == "identity":
            return io.BufferedReader(ResumableDownload(uri, response, self.get), CHUNK_BYTES)

        # The length and the ranges of this response count compressed bytes. So it is unpacked whole, to allow seeking.
        try:
            with as_os_errors(uri):
                file = tempfile.TemporaryFile()  # noqa: SIM115
                shutil.copyfileobj(response, file)
        finally:
            close_response(response)
        file.seek(0)
        return file

    def read(self, uri: str, limit: int | None = None) -> bytes:
        data, _ = self.download(uri, limit)
        return data

    def download(self, uri: str, limit: int | None) -> tuple[bytes, Revision]:
        """Returns up to `limit` bytes of a file, and what is needed to ask later whether it has changed."""
        response = self.get(uri)
        try:
            with as_os_errors(uri):
                data = _read_body(response, uri, limit)
        finally:
            close_response(response)
        return data, _revision_of(response, uri)

    def is_unchanged(self, uri: str, revision: Revision) -> bool:
        """Asks whether a file is still the one that was downloaded, without downloading it."""
        response = self.get(uri, condition=revision.validator)
        is_not_modified = response.status == NOT_MODIFIED
        if is_not_modified:
            response.drain_conn()  # so that the connection is used again
        close_response(response)

        current = _revision_of(response, uri)
        if current.redirected_to != revision.redirected_to:
            return False
        return is_not_modified or current.validator == revision.validator  # a server may ignore the condition

    def files_in(self, folder: str) -> list[Entry]:
        return []

    def walk(self, root: str, path_filter: PathFilter) -> Iterator[Entry]:
        return iter(())

    def map(self, request: Callable[[A], B], arguments: Sequence[A]) -> list[B]:
        return list(self._threads.map(request, arguments))

    def get(self, uri: str, start: int = 0, *, condition: str | None = None) -> urllib3.BaseHTTPResponse:
        """Requests a file from the byte `start` on, and returns the response with its body still unread.

        With the header `condition`, the response may be NOT_MODIFIED.

        Redirects are followed here, because each step may need another proxy, and must not get the password.
        """
        link = without_digest(self._links_with_credentials.get(uri, uri))
        headers = {"User-Agent": "embedstore"}
        if start:
            headers["Range"] = f"bytes={start}-"
        expected_statuses = [200, 206]
        if condition:
            name, _, value = condition.partition(": ")
            headers[name] = value
            expected_statuses.append(NOT_MODIFIED)

        with as_os_errors(uri), guarded() as guard:
            for _ in range(MAX_REDIRECTS + 1):
                response = self._request(link, headers, guard)
                location = response.get_redirect_location()
                if not location:
                    break
                close_response(response)
                guard.note_redirect()
                link = urljoin(link, location)  # which keeps a password only if the location names no host
        response.url = link

        if response.status not in expected_statuses:
            close_response(response)
            code = errno.ENOENT if response.status in (404, 410) else errno.EIO
            raise OSError(code, f"HTTP {response.status} {response.reason}", without_credentials(uri))
        return response

    def _request(self, link: str, headers: dict[str, str], guard: RedirectGuard) -> urllib3.BaseHTTPResponse:
        """Sends one GET, with retries. A password in the link is sent as an Authorization header."""
        address = parse_url(link)
        proxy = self._proxy_for(address)
        if proxy != NO_PROXY and address.host:  # a direct connection asks the guard itself
            server_addresses = self._addresses_behind_proxy(address.host)
            guard.check(address.host, server_addresses)
            guard.note_server(address.host, server_addresses)
        pool = self._pool_for(proxy)
        if address.auth:
            headers = headers | urllib3.make_headers(basic_auth=unquote(address.auth))
        url = address._replace(auth=None).url
        return pool.request("GET", url, headers=headers, retries=RETRY, redirect=False, preload_content=False)

    def _proxy_for(self, address: Url) -> str:
        """Returns the proxy that the environment names for an address, or NO_PROXY."""
        host = address.netloc or ""
        if urllib.request.proxy_bypass_environment(host, self._proxies):  # type: ignore[attr-defined]
            return NO_PROXY
        return self._proxies.get(address.scheme or "", NO_PROXY)

    def _pool_for(self, proxy: str) -> urllib3.PoolManager:
        """Returns the pool of connections that go through a proxy, and creates it on first use."""
        with self._pools_lock:
            if proxy not in self._pools_by_proxy:
                address = parse_url(proxy if "://" in proxy else f"http://{proxy}")
                login = urllib3.make_headers(proxy_basic_auth=unquote(address.auth)) if address.auth else {}
                pool = urllib3.ProxyManager(address.url, proxy_headers=login, **self._pool_options)
                self._pools_by_proxy[proxy] = pool
            return self._pools_by_proxy[proxy]


def _revision_of(response: urllib3.BaseHTTPResponse, uri: str) -> Revision:
    """Returns where the request for `uri` ended, and the validator of the file there."""
    final_uri = without_credentials(str(response.url))
    was_redirected = without_digest(final_uri) != without_digest(without_credentials(uri))
    redirected_to = final_uri.partition("?")[0] if was_redirected else None
    return Revision(redirected_to, validator_of(response))


def _read_body(response: urllib3.BaseHTTPResponse, uri: str, limit: int | None) -> bytes:
    """Returns the body of a response, or its first `limit` bytes. Gives up after MAX_DOWNLOAD_SECONDS."""
    deadline = time.monotonic() + MAX_DOWNLOAD_SECONDS
    chunks = []
    size = 0
    while limit is None or size < limit:
        chunk = response.read1(CHUNK_BYTES)
        if not chunk:
            break
        if time.monotonic() > deadline:
            reason = f"the download took over {MAX_DOWNLOAD_SECONDS} s"
            raise TimeoutError(errno.ETIMEDOUT, reason, without_credentials(uri))
        chunks.append(chunk)
        size += len(chunk)
    return b"".join(chunks)[:limit]
