"""The web server, and who may use it."""

import hashlib
import hmac
import json
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment
from wsgiref.util import shift_path_info

from cheroot.workers.threadpool import ThreadPool
from cheroot.wsgi import Server
from werkzeug import Response

from embedstore.errors import EmbedstoreError, first_line

THREADS, QUEUE = 48, 256  # a connection beyond both gets a 503
MOST_BYTES = 64 << 20
GRACE = 60  # seconds for the requests in flight, once it is told to stop
REFUSAL = "The token is missing or wrong. If the server was restarted, open the address that it printed."


class Access:
    """A program sends the token in a header. A browser has `key` as the first part of the path, so that an address can
    be sent to a colleague, and another site's page can neither read nor post."""

    def __init__(self, token: str) -> None:
        self._header = f"Bearer {token}".encode()
        self.key = (
            token if re.fullmatch(r"[\w-]{16,}", token, re.ASCII) else hashlib.sha256(self._header).hexdigest()[:32]
        )

    def guard(self, app: WSGIApplication) -> WSGIApplication:
        def guarded(environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
            path, header = (environ.get(name, "").encode("latin-1") for name in ("PATH_INFO", "HTTP_AUTHORIZATION"))
            if hmac.compare_digest(path[1:].partition(b"/")[0], self.key.encode()):
                shift_path_info(environ)
            elif path != b"/health" and not hmac.compare_digest(header, self._header):
                body, headers = json.dumps({"error": REFUSAL}), {"WWW-Authenticate": "Bearer"}
                return Response(body, 401, headers, "application/json")(environ, respond)
            return app(environ, respond)

        return guarded


@contextmanager
def listening(app: WSGIApplication, host: str, port: int) -> Iterator[tuple[str, Callable[[Callable[[], None]], None]]]:
    """The address, and a function that serves until Ctrl-C, after calling its argument."""
    server = Server((host, port), app, THREADS, "embedstore", request_queue_size=QUEUE, shutdown_timeout=GRACE)
    server.requests = ThreadPool(server, THREADS, accepted_queue_size=QUEUE, accepted_queue_timeout=0)
    server.max_request_body_size, server.max_request_header_size, server.keep_alive_conn_limit = (
        MOST_BYTES,
        1 << 16,
        QUEUE,
    )
    try:
        server.prepare()
    except (OSError, OverflowError) as error:
        raise EmbedstoreError(
            f"Cannot listen on port {port} of {host} ({first_line(error)}). Choose another."
        ) from None
    thread = threading.Thread(target=server.serve, name="server")

    def run(ready: Callable[[], None]) -> None:
        thread.start()  # the interrupt then finds this thread idle, and not in the middle of a connection
        with suppress(KeyboardInterrupt):
            ready()
            while thread.is_alive():
                time.sleep(0.2)

    name = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
    try:
        yield f"http://{name}:{server.bind_addr[1]}", run
    finally:
        server.stop()
