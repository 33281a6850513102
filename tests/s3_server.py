"""moto on loopback, behind a layer that can delay, throttle and drop requests."""

import logging
import socket
import threading

from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

SLOW_DOWN = "<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class Server:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.meddle = lambda method, path, query: None  # may wait, or answer "throttle", "drop" or "drop the answer"
        self.headers = set()
        self.ignored = []  # headers, as WSGI names them
        self._moto = DomainDispatcherApplication(create_backend_app)
        self._one_at_a_time = threading.Lock()  # moto checks a condition and writes in two steps
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _answer(self, environ, start_response):
        fault = self.meddle(environ["REQUEST_METHOD"], environ["PATH_INFO"], environ["QUERY_STRING"])
        self.headers.update(environ)
        for header in self.ignored:
            environ.pop(header, None)
        if fault == "too many":  # as R2 says it
            return Response("<Error><Code>ServiceUnavailable</Code></Error>", 429)(environ, start_response)
        if fault == "throttle":
            return Response(SLOW_DOWN, 503)(environ, start_response)
        with self._one_at_a_time:
            body = [] if fault == "drop" else list(self._moto(environ, start_response))
        if fault:
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError
        return body

    def close(self):
        self._server.shutdown()
