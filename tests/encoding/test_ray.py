"""A two-node cluster on loopback, with a worker, a node and the coordinator killed in turn."""

import os
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import COMMAND, column, command_with_checkpoints, put, stored_count, vectors, wait_for

from embedstore import EmbedstoreError, encode_images, verify
from embedstore.formats.store.reader import Snapshot

IMAGES = 200
# Decoding image n waits until the file `gate` holds a larger number, so each kill lands on work in flight.
GATED = """
import sys
if sys.orig_argv[-1].endswith("children"):
    import os, time, PIL.Image
    real_open = PIL.Image.open
    def gated(file, **options):
        while int(file.getvalue()[-3:]) >= os.path.getsize({gate!r}):
            open({waiting!r} + "/" + str(os.getppid()), "w").close()
            time.sleep(0.05)
        return real_open(file, **options)
    PIL.Image.open = gated
"""


def kill_tree(process):
    """Kills a process and all its descendants."""
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


class Cluster:
    """A Ray cluster on this machine, whose loaders wait at a gate that the test opens."""

    def __init__(self, tmp_path):
        import ray.cluster_utils

        self.gate = put(tmp_path / "gate", b"")
        self.waiting = tmp_path / "waiting"
        self.waiting.mkdir()
        self.nodes = ray.cluster_utils.Cluster(shutdown_at_exit=False)
        self.processes = []

    def start(self, *arguments):
        process = psutil.Popen([*map(str, arguments)], stdout=subprocess.DEVNULL)
        self.processes.append(process)
        return process

    def add_node(self, **options):
        node = self.nodes.add_node(num_cpus=1, object_store_memory=100_000_000, include_dashboard=False, **options)
        return psutil.Process(node.all_processes["raylet"][0].process.pid)

    def open_gate(self, images):
        os.truncate(self.gate, images)

    def busy_workers(self):
        """Returns the worker processes that wait at the gate now."""
        for file in self.waiting.iterdir():
            file.unlink()
        threading.Event().wait(0.3)
        pids = [int(file.name) for file in self.waiting.iterdir()]
        return [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]


@pytest.fixture
def cluster(tmp_path, monkeypatch, in_every_process):
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:  # short, for its sockets
        # Without this file a head node asks the clouds' metadata services where it is, even with statistics off.
        put(Path(home, "ray_bootstrap_config.yaml"), "max_workers: 0\n")
        monkeypatch.setenv("HOME", home)
        monkeypatch.setenv("RAY_TMPDIR", home)
        cluster = Cluster(tmp_path)
        in_every_process(GATED.format(gate=str(cluster.gate), waiting=str(cluster.waiting)))
        try:
            yield cluster
        finally:
            cluster.open_gate(IMAGES)
            for process in cluster.processes:
                kill_tree(process)
            cluster.nodes.shutdown()


def test_a_run_that_loses_a_worker_a_node_and_its_coordinator_equals_a_plain_one(cluster, tiny_model, store, tmp_path):
    for n in range(IMAGES):
        file = put(tmp_path / f"images/{n:03}.jpg", n)
        put(file, file.read_bytes() + f"{n:03}".encode())
    cluster.add_node(_system_config={"health_check_period_ms": 500, "health_check_timeout_ms": 2000})
    command = [*command_with_checkpoints(0.1), "encode-images", tmp_path / "images", "--out", store]
    command += ["--model", tiny_model, "--precision", "float32", "--ray", cluster.nodes.address]

    assert cluster.nodes.address.startswith("127.0.0.1:")
    coordinator = cluster.start(*command)
    wait_for(cluster.busy_workers)
    second = cluster.add_node()  # joins during the run
    wait_for(lambda: len(cluster.busy_workers()) == 2)

    next(worker for worker in cluster.busy_workers() if second not in worker.parents()).kill()
    wait_for(lambda: len(cluster.busy_workers()) == 2)  # another has taken its place
    kill_tree(second)
    cluster.open_gate(100)
    wait_for(lambda: stored_count(store))
    coordinator.kill()
    assert verify(store).faults == {}

    cluster.open_gate(IMAGES)
    assert cluster.start(*command).wait(120) == 0
    encode_images(tmp_path / "images", out=tmp_path / "plain", model=tiny_model, precision="float32")
    for name in ("uri", "content_hash", "version", "width", "encoder"):
        assert column(store, name) == column(tmp_path / "plain", name)
    np.testing.assert_allclose(vectors(store), vectors(tmp_path / "plain"), atol=1e-5)


def test_regions_made_on_a_cluster_equal_plain_ones(cluster, tiny_model, store, tmp_path):
    for n in range(4):
        file = put(tmp_path / f"images/{n:03}.jpg", n)
        put(file, file.read_bytes() + f"{n:03}".encode())
    cluster.add_node()
    cluster.open_gate(IMAGES)
    command = [*COMMAND, "encode-images", tmp_path / "images", "--out", store, "--regions", "--model", tiny_model]
    assert cluster.start(*command, "--precision", "float32", "--ray", cluster.nodes.address).wait(120) == 0
    encode_images(tmp_path / "images", out=tmp_path / "plain", model=tiny_model, precision="float32", regions=True)
    on_cluster = next(Snapshot.open(store).scan(["path", "regions"]))
    plain = next(Snapshot.open(tmp_path / "plain").scan(["path", "regions"]))
    assert len(on_cluster) == 4 and not on_cluster["regions"].null_count and on_cluster == plain


def test_no_cluster_is_started_on_the_side(photos, encode):
    with pytest.raises(EmbedstoreError, match="starts none"):
        encode(photos, ray="local")


def nodes(*sizes):
    """Describes a node for each pair of CPUs and GPUs, as `ray.nodes` would."""
    return [
        {"NodeID": f"n{n}", "Alive": True, "Resources": {"CPU": cpus, "GPU": gpus}}
        for n, (cpus, gpus) in enumerate(sizes)
    ]


@pytest.mark.parametrize(
    ("sizes", "device", "expected"),
    [
        ([(2, 0), (64, 0), (64, 0)], "auto", {("n0", None): 2, ("n1", None): 64, ("n2", None): 64}),
        ([(0, 0), (8, 0)], "auto", {("n1", None): 8}),
        ([(2, 0), (32, 2)], "auto", {("n1", 0): 16, ("n1", 1): 16}),
        ([(2, 0), (32, 2)], "cpu", {("n0", None): 2, ("n1", None): 32}),
        ([(2, 0)], "cuda", {}),
    ],
)
def test_there_is_a_worker_for_each_gpu_or_else_each_node(sizes, device, expected):
    from embedstore.encoding.workers.cluster import placements

    assert placements(nodes(*sizes), device) == expected


def test_a_head_without_cpus_asks_the_autoscaler_and_gives_up_in_the_end(cluster, photos, encode, monkeypatch, caplog):
    from embedstore.encoding.workers import cluster as cluster_module

    cluster.nodes.add_node(num_cpus=0, object_store_memory=100_000_000, include_dashboard=False)
    monkeypatch.setattr(cluster_module, "MAX_WAIT_SECONDS", 5)
    seen = set()
    real_ask_for = cluster_module.PlaceholderTasks.ask_for

    def watched(*arguments):
        real_ask_for(*arguments)
        ray = cluster_module.ray
        state = ray.autoscaler.v2.sdk.get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)
        for pending in state.pending_resource_requests:
            seen.update(pending.request.resources_bundle)
        constraints = state.cluster_resource_constraints
        assert not any(constraint.resource_requests for constraint in constraints)  # all or nothing

    pytest.importorskip("ray.autoscaler.v2.sdk")
    monkeypatch.setattr(cluster_module.PlaceholderTasks, "ask_for", watched)
    with pytest.raises(EmbedstoreError, match="no room for a worker"):
        encode(photos, ray=cluster.nodes.address)
    assert seen == {"GPU", "CPU"}
    assert "No Ray node has a GPU or a CPU yet" in caplog.text
