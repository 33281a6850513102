"""Adapts Waitress's connections, so that a client without the token can take up neither disk nor the last connection.

Waitress reads each request whole before a thread gets it, and buffers each answer, so a slow client holds no thread.
"""

import json
import time
from typing import Any

from waitress.channel import HTTPChannel
from waitress.parser import HTTPRequestParser
from waitress.receiver import ChunkedReceiver
from waitress.utilities import BadRequest, Error, RequestEntityTooLarge

from embedstore.web.access import Access
from embedstore.web.limits import MAX_BODY_BYTES
from embedstore.web.visitor import Role

MAX_CONNECTIONS = 400  # Each may have a temporary file too, and a process often has only 1,024 descriptors.
MAX_HEADER_BYTES = 1 << 16


class _JsonError(Error):
    """One of Waitress's own refusals, in the form that the API's errors have."""

    def __init__(self, error: Error) -> None:
        is_too_large = isinstance(error, RequestEntityTooLarge)
        super().__init__(f"A body can have at most {MAX_BODY_BYTES >> 20} MB." if is_too_large else error.body)
        self.code = error.code
        self.reason = error.reason

    def to_response(self, ident: str | None = None) -> tuple[str, list[tuple[str, str]], bytes]:
        body = json.dumps({"error": self.body}).encode()
        return f"{self.code} {self.reason}", [("Content-Type", "application/json")], body


class _Request(HTTPRequestParser):
    """A request that is being received. A stranger's body is read to its end, and dropped."""

    def __init__(self, adjustments: Any, access: Access) -> None:
        super().__init__(adjustments)
        self.started = time.time()
        self.is_admitted = False
        self._access = access

    def parse_header(self, header_plus: bytes) -> None:
        super().parse_header(header_plus)
        environ = {f"HTTP_{name}": value for name, value in self.headers.items()} | {"PATH_INFO": self.path}
        self.is_admitted = self._access.role_of(environ) is not Role.STRANGER
        if self.body_rcv is not None and not self.is_admitted:
            self.body_rcv.getbuf().append = lambda data: None

    def received(self, data: bytes) -> int:
        consumed: int = super().received(data)
        body = self.body_rcv
        # Waitress would keep a chunk's size line and the trailer in memory, however long they are.
        if isinstance(body, ChunkedReceiver) and len(body.control_line) + len(body.trailer) > MAX_HEADER_BYTES:
            self.error: Error | None = BadRequest("A chunk's header or trailer is too long.")
            self.completed = True
        if self.error:
            self.error = _JsonError(self.error)
            self.expect_continue = False  # or Waitress would ask for the body that it has refused
        return consumed


class Connection(HTTPChannel):
    """A client's connection. When there are too many, the one that has waited longest for nothing is closed."""

    def __init__(self, access: Access, *arguments: Any, **options: Any) -> None:
        self.parser_class = lambda adjustments: _Request(adjustments, access)
        super().__init__(*arguments, **options)
        connections = list(self.server.active_channels.values())
        if len(connections) <= MAX_CONNECTIONS:
            return
        idle = [other for other in connections if other is not self and not other.is_busy]
        if idle:
            min(idle, key=lambda other: other.last_activity).handle_close()

    @property
    def is_busy(self) -> bool:
        """Whether an admitted request is arriving, or any is being answered."""
        is_receiving = self.request is not None and self.request.is_admitted
        return bool(is_receiving or self.requests or self.total_outbufs_len)

    def received(self, data: bytes) -> bool:
        result: bool = super().received(data)
        if self.request is not None and not self.request.is_admitted:
            self.last_activity = self.request.started  # so trickling does not put off the timeout
        return result
