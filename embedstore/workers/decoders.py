"""Decoding in child processes: clear of the GIL, and an image that crashes or hangs a codec takes only a child along.

These are plain subprocesses because multiprocessing's would run the user's main script again, and its pools cannot
say which task killed a worker. A child ends when its pipe closes, so `kill -9` of the parent leaves no orphan.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

TIMEOUT = 120  # seconds for one request


class DecoderDied(Exception):
    def __init__(self, reason: str, method: str) -> None:
        super().__init__(reason)
        self.method = method


class Decoder:
    """The parent's end of one `decoder_main`."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "embedstore.workers.decoder_main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is the coordinator's to handle
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._answers = self._process.stdin, self._process.stdout
        self._started = False

    def call(self, method: str, *arguments: object) -> Any:
        timed_out = threading.Event()

        def give_up() -> None:
            timed_out.set()
            self.kill()

        timer = threading.Timer(TIMEOUT, give_up)
        timer.daemon = True
        timer.start()
        try:
            self._started = self._started or bool(pickle.load(self._answers))
            pickle.dump((method, arguments), self._requests, protocol=5)
            self._requests.flush()
            answer = pickle.load(self._answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self.close()
            if not self._started and status > 0:  # no image is to blame
                raise RuntimeError("A decoder process could not start. Its traceback is above.") from None
            reason = f"took over {TIMEOUT} s" if timed_out.is_set() else f"crashed its decoder (status {status})"
            raise DecoderDied(reason, method) from None
        finally:
            timer.cancel()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> int:
        with suppress(OSError):
            self._requests.close()
        self._answers.close()
        return self._process.wait()


class Decoders:
    """Up to `limit` of them, started as they are needed."""

    def __init__(self, limit: int) -> None:
        self._places = threading.Semaphore(limit)
        self._lock = threading.Lock()
        self._idle: list[Decoder] = []
        self._busy: set[Decoder] = set()
        self._closed = False

    @contextmanager
    def borrow(self) -> Iterator[Decoder]:
        with self._places:
            with self._lock:
                if self._closed:
                    raise RuntimeError("The run has ended.")
                self._busy.add(decoder := self._idle.pop() if self._idle else Decoder())
            try:
                yield decoder
                self._idle.append(decoder)
            finally:
                with self._lock:
                    self._busy.discard(decoder)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for decoder in [*self._busy, *self._idle]:
                decoder.kill()
            for decoder in self._idle:
                decoder.close()
