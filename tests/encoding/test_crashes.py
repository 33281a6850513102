"""What survives when real processes get real signals, crash or hang."""

import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support import column, command_with_checkpoints, put, rows, stored_count, wait_for

from embedstore import verify

SLOW = """
import time, PIL.Image
real_open = PIL.Image.open
def slowly(*arguments, **options):
    time.sleep(0.05)
    return real_open(*arguments, **options)
PIL.Image.open = slowly
"""

CRASHES_OR_HANGS = """
import os, time, PIL.Image
real_open = PIL.Image.open
def crash_or_hang(file, **options):
    if file.getvalue() == b"crash":
        os.abort()
    if file.getvalue() == b"hang":
        time.sleep(600)
    return real_open(file, **options)
PIL.Image.open = crash_or_hang
"""


@pytest.fixture
def many(tmp_path):
    """A folder of 600 distinct images."""
    for seed in range(600):
        put(tmp_path / "many" / f"{seed}.jpg", seed)
    return tmp_path / "many"


def start_encoding(source, store, model, checkpoint_seconds):
    """Starts encode-images in a process of its own."""
    command = command_with_checkpoints(checkpoint_seconds)
    arguments = [*command, "encode-images", source, "--out", store, "--model", model]
    return subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)


def test_rows_written_before_a_kill_survive_it(many, store, tiny_model, encode, in_every_process, tmp_path):
    in_every_process(SLOW)
    process = start_encoding(many, store, tiny_model, 0.1)
    seen = wait_for(lambda: stored_count(store))
    assert "embedstore-batch" in Path(f"/proc/{process.pid}/maps").read_text()  # nameless, so not in /dev/shm
    children = psutil.Process(process.pid).children()
    process.kill()
    process.communicate()
    survivors = rows(store)
    assert seen <= len(survivors) < 600
    wait_for(lambda: not any(child.is_running() and child.status() != "zombie" for child in children))

    in_every_process("")
    assert encode(many) == {"unchanged": len(survivors), "encoded": 600 - len(survivors)}
    assert all(row in rows(store) for row in survivors[:3])
    assert verify(store).faults == {}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_an_interrupt_saves_what_is_done(stop, many, store, tiny_model, in_every_process, tmp_path):
    # The third batch is asked for only once the first has been delivered.
    marker = tmp_path / "decoded"
    in_every_process(SLOW.replace("time.sleep(0.05)", f"time.sleep(0.05); open('{marker}', 'a').write('.')"))
    process = start_encoding(many, store, tiny_model, 1000)
    wait_for(lambda: marker.exists() and marker.stat().st_size > 40)
    assert stored_count(store) == 0
    process.send_signal(stop)
    errors = process.communicate()[1]
    assert (process.returncode, "Traceback" in errors) == (130, False)
    assert 0 < len(column(store, "uri")) < 600


def test_an_image_that_crashes_or_hangs_its_decoder_is_a_failure(photos, encode, store, in_every_process, monkeypatch):
    in_every_process(CRASHES_OR_HANGS)
    put(photos / "crash.jpg", b"crash")
    assert encode(photos) == {"encoded": 3, "failed": 1}
    assert "crashed" in column(store, "error", "failures")[0]

    monkeypatch.setattr("embedstore.encoding.workers.loaders.TIMEOUT", 2)
    put(photos / "crash.jpg", b"hang")
    assert encode(photos) == {"unchanged": 3, "failed": 1}
    assert column(store, "error", "failures") == ["took over 2 s"]
