"""Keeps an object in a child process, and calls its methods. Run as a module, this file is that child.

These are plain subprocesses because multiprocessing's would run the user's main script again, and its pools cannot
say which task killed a worker. A child ends when its pipe closes, so `kill -9` of the parent leaves no orphan.

The parent sends pickles of (call id, method, arguments). The child sends (call id, result or exception), or
(None, (level, message)) for a log record.
"""

import itertools
import logging
import os
import pickle
import pkgutil
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from embedstore.errors import EmbedstoreError

CONSTRUCTOR_CALL = 0  # the id of the first call, which names a class in place of a method
MAX_CONCURRENT_CALLS = 256  # the threads on which a child answers


class ChildDied(Exception):
    """The child crashed, was killed or took too long. The message completes a sentence about the culprit."""


class Child:
    """The parent's handle on a process that holds `kind(*arguments)`."""

    def __init__(
        self, kind: type, *arguments: object, descriptors: Sequence[int] = (), environment: Mapping[str, str] = {}
    ) -> None:
        """The child inherits the file `descriptors`, and has `environment` on top of this process's."""
        python_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=descriptors,
            env={**os.environ, **environment, "PYTHONPATH": python_path},
            start_new_session=True,  # Ctrl-C is the coordinator's to handle
        )
        self._call_ids = itertools.count(CONSTRUCTOR_CALL)
        self._unanswered: dict[int, Future[Any]] = {}  # by call id
        self._send_lock = threading.Lock()
        self._exit_status: int | None = None
        self._started = self._send(f"{kind.__module__}:{kind.__name__}", arguments)
        threading.Thread(target=self._listen, name="child", daemon=True).start()

    def call(self, method: str, *arguments: object, timeout: float | None = None) -> Any:
        """Calls a method of the child's object, and returns its result. Any number of threads may call at once."""
        try:
            self._started.result()
        except ChildDied:
            if self._exit_status is not None and self._exit_status > 0:  # not a signal, and no image is to blame
                raise RuntimeError("A child process could not start. Its traceback is above.") from None
            raise
        try:
            return self._send(method, arguments).result(timeout)
        except TimeoutError:
            self.kill()
            raise ChildDied(f"took over {timeout} s") from None

    def kill(self) -> None:
        self._process.kill()

    def _send(self, method: str, arguments: Sequence[object]) -> Future[Any]:
        """Sends a call, and returns the future of its answer."""
        future: Future[Any] = Future()
        with self._send_lock:
            if self._exit_status is not None:
                raise ChildDied(f"crashed its process (status {self._exit_status})")
            call_id = next(self._call_ids)
            self._unanswered[call_id] = future
            with suppress(OSError):  # the child is dead, as `_listen` will find
                assert self._process.stdin
                self._process.stdin.write(pickle.dumps((call_id, method, arguments), protocol=5))
                self._process.stdin.flush()
        return future

    def _listen(self) -> None:
        """Hands each answer to its caller until the child ends, and then fails the calls that still wait."""
        assert self._process.stdin and self._process.stdout
        with suppress(EOFError, OSError, pickle.UnpicklingError), self._process.stdout as answers:
            while True:
                call_id, answer = pickle.load(answers)
                if call_id is None:
                    level, message = answer
                    logging.getLogger("embedstore").log(level, message)
                elif isinstance(answer, Exception):
                    self._unanswered.pop(call_id).set_exception(answer)
                else:
                    self._unanswered.pop(call_id).set_result(answer)

        status = self._process.wait()
        with self._send_lock, suppress(OSError):
            self._exit_status = status
            for future in self._unanswered.values():
                future.set_exception(ChildDied(f"crashed its process (status {status})"))
            self._process.stdin.close()


class Server(logging.Handler):
    """The child's end, which answers calls. It is also a log handler, so that what it logs is logged in the parent."""

    def __init__(self) -> None:
        super().__init__()
        self._answers = os.fdopen(os.dup(1), "wb")  # a copy of standard output, which `serve` silences
        self._send_lock = threading.Lock()
        self._served: object = None

    def serve(self) -> None:
        """Answers calls, each on a thread, until the parent closes the pipe. Then ends the process."""
        logger = logging.getLogger("embedstore")
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        # Codecs print their complaints, which would garble our answers and the user's progress bar.
        for descriptor in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)

        threads = ThreadPoolExecutor(MAX_CONCURRENT_CALLS)
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                call_id, method, arguments = pickle.load(sys.stdin.buffer)
                threads.submit(self._answer, call_id, method, arguments)
        os._exit(0)  # without waiting for a call that hangs

    def emit(self, record: logging.LogRecord) -> None:
        self._send(None, (record.levelno, record.getMessage()))

    def _answer(self, call_id: int, method: str, arguments: Sequence[object]) -> None:
        """Makes one call and sends its result. A user's mistake is sent as it is, and a bug with its traceback."""
        answer: object = None
        try:
            if call_id == CONSTRUCTOR_CALL:
                kind = pkgutil.resolve_name(method)
                self._served = kind(*arguments)
            else:
                answer = getattr(self._served, method)(*arguments)
        except EmbedstoreError as error:
            answer = error
        except BaseException:
            answer = RuntimeError(f"A child process failed:\n{traceback.format_exc()}")
        self._send(call_id, answer)

    def _send(self, call_id: int | None, answer: object) -> None:
        with self._send_lock:
            self._answers.write(pickle.dumps((call_id, answer), protocol=5))
            self._answers.flush()


if __name__ == "__main__":
    Server().serve()
