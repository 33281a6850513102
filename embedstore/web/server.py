"""Runs the web server."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from wsgiref.types import WSGIApplication

from cheroot.workers.threadpool import ThreadPool
from cheroot.wsgi import Server

from embedstore.errors import EmbedstoreError, first_line

THREADS = 48  # The requests that are handled at once.
QUEUE_SIZE = 256  # The connections that may wait for a thread. Any more get a 503.
MAX_BODY_BYTES = 64 << 20
MAX_HEADER_BYTES = 1 << 16
SHUTDOWN_SECONDS = 60  # For the requests in flight, once the server is told to stop.

Serve = Callable[[Callable[[], None]], None]  # Calls its argument once the server is up, then serves until Ctrl-C.


@contextmanager
def listening(app: WSGIApplication, host: str, port: int) -> Iterator[tuple[str, Serve]]:
    """Opens the port, and yields the server's address and a function that serves. Leaving stops the server."""
    server = _bind(app, host, port)
    thread = threading.Thread(target=server.serve, name="server")

    def serve(ready: Callable[[], None]) -> None:
        # Another thread serves, so that Ctrl-C finds this one idle, and not in the middle of a connection.
        thread.start()
        with suppress(KeyboardInterrupt):
            ready()
            while thread.is_alive():
                time.sleep(0.2)

    try:
        yield f"http://{_host_for_url(host)}:{server.bind_addr[1]}", serve
    finally:
        server.stop()


def _bind(app: WSGIApplication, host: str, port: int) -> Server:
    """Returns a server that has its limits set and its port open."""
    server = Server(
        (host, port), app, THREADS, "embedstore", request_queue_size=QUEUE_SIZE, shutdown_timeout=SHUTDOWN_SECONDS
    )
    server.requests = ThreadPool(server, THREADS, accepted_queue_size=QUEUE_SIZE, accepted_queue_timeout=0)
    server.max_request_body_size = MAX_BODY_BYTES
    server.max_request_header_size = MAX_HEADER_BYTES
    server.keep_alive_conn_limit = QUEUE_SIZE
    try:
        server.prepare()
    except (OSError, OverflowError) as error:
        message = f"Cannot listen on port {port} of {host} ({first_line(error)}). Choose another."
        raise EmbedstoreError(message) from None
    return server


def _host_for_url(host: str) -> str:
    if host in ("0.0.0.0", "::"):  # every interface
        return socket.gethostname()
    if ":" in host:  # IPv6
        return f"[{host}]"
    return host
