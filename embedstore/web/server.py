"""Runs the web server, which is Waitress."""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from waitress import create_server, wasyncore

from embedstore.errors import EmbedstoreError, first_line
from embedstore.web.access import Guarded
from embedstore.web.connections import MAX_CONNECTIONS, MAX_HEADER_BYTES, Connection
from embedstore.web.limits import MAX_BODY_BYTES

THREADS = 96  # More than uploads and searches can hold together, so that some stay free for the pages and /health.
IDLE_SECONDS = 30  # Before a silent connection is closed. A client also has this long to send its headers.
SHUTDOWN_SECONDS = 60  # For the requests in flight, once the server is told to stop.
POLL_SECONDS = 0.2
BUFFER_BYTES = 1 << 17  # A request or an answer that is larger waits in a temporary file.
MAX_UNSENT_BYTES = 1 << 29  # Only a download that is this far ahead of its client makes its thread wait.

Serve = Callable[[Callable[[], None]], None]  # Calls its argument once the server is up, then serves until Ctrl-C.


@contextmanager
def listening(app: Guarded, host: str, port: int) -> Iterator[tuple[str, Serve]]:
    """Opens the port, and yields the server's address and a function that serves. Leaving stops the server."""
    sockets: dict[int, Any] = {}  # all that Waitress watches, by descriptor
    server = _create_server(app, _bind(host, port), sockets)
    stopping = threading.Event()
    thread = threading.Thread(target=_run, args=[server, sockets, stopping], name="server")

    def serve(ready: Callable[[], None]) -> None:
        # Another thread serves, so that Ctrl-C finds this one idle, and not in the middle of a connection.
        thread.start()
        with suppress(KeyboardInterrupt):
            ready()
            while thread.is_alive():
                time.sleep(POLL_SECONDS)

    try:
        yield f"http://{_host_for_url(host)}:{server.effective_port}", serve
    finally:
        stopping.set()
        server.pull_trigger()
        if thread.is_alive():
            thread.join()
        server.task_dispatcher.shutdown()
        wasyncore.close_all(sockets)


def _run(server: Any, sockets: dict[int, Any], stopping: threading.Event) -> None:
    """Serves until `stopping` is set, and then finishes the requests in flight."""
    poll = partial(wasyncore.loop, POLL_SECONDS, use_poll=True, map=sockets, count=1)
    while not stopping.is_set():
        poll()
    server.del_channel()
    server.socket.close()
    deadline = time.monotonic() + SHUTDOWN_SECONDS
    while time.monotonic() < deadline and any(connection.is_busy for connection in server.active_channels.values()):
        poll()


def _bind(host: str, port: int) -> socket.socket:
    """Returns a socket that listens on the port."""
    is_ipv6 = ":" in host
    try:
        return socket.create_server(
            (host, port),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6(),
        )
    except (OSError, OverflowError) as error:
        message = f"Cannot listen on port {port} of {host} ({first_line(error)}). Choose another."
        raise EmbedstoreError(message) from None


def _create_server(app: Guarded, listener: socket.socket, sockets: dict[int, Any]) -> Any:
    """Returns a server that has its limits set."""
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It warns of each request that waits for a thread.
    server = create_server(
        app,
        map=sockets,
        sockets=[listener],
        ident="embedstore",
        threads=THREADS,
        connection_limit=MAX_CONNECTIONS + 8,  # `Connection` makes room before this is reached, if it can.
        channel_timeout=IDLE_SECONDS,
        cleanup_interval=1,
        max_request_header_size=MAX_HEADER_BYTES,
        max_request_body_size=MAX_BODY_BYTES + 1,  # the first size that is refused
        recv_bytes=1 << 16,
        inbuf_overflow=BUFFER_BYTES,
        outbuf_overflow=BUFFER_BYTES,
        outbuf_high_watermark=MAX_UNSENT_BYTES,
        clear_untrusted_proxy_headers=False,  # `Access` reads them, and grants nothing by them.
        log_socket_errors=False,
    )
    server.channel_class = partial(Connection, app.access)
    return server


def _host_for_url(host: str) -> str:
    if host in ("0.0.0.0", "::"):  # every interface
        return socket.gethostname()
    if ":" in host:  # IPv6
        return f"[{host}]"
    return host
