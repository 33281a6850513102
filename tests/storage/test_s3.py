"""Against moto or, with EMBEDSTORE_TEST_S3=http://127.0.0.1:PORT, against a real server."""

import os
import threading
import time
import uuid

import boto3
import numpy as np
import pytest
from s3_server import Server
from support import MEMBERS, image_bytes, make_store, unit, vectors, write_dataset, write_tar, write_zip

import embedstore
from embedstore import EmbedstoreError
from embedstore.formats.store.writer import lock_store
from embedstore.storage import lease, locations

REAL = os.environ.get("EMBEDSTORE_TEST_S3")
needs_moto = pytest.mark.skipif(bool(REAL), reason="meddles with the server")


@pytest.fixture(scope="module")
def server():
    server = Server()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", REAL or server.url)
        patch.setattr(lease, "MIN_WRITE_INTERVAL_SECONDS", 0)
        locations._storage.cache_clear()
        yield server
    server.close()


class Bucket:
    def __init__(self):
        self.client, self.name = boto3.client("s3"), f"test-{uuid.uuid4().hex}"
        self.client.create_bucket(Bucket=self.name)

    def __truediv__(self, key):
        return f"s3://{self.name}/{key}"

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return self / key


@pytest.fixture
def bucket(server):
    server.meddle = lambda *_: None
    bucket = Bucket()
    for name, data in MEMBERS.items():
        bucket.put(f"photos/{name}", data)
    bucket.put("photos-too/elk.jpg", image_bytes(3))
    return bucket


def test_the_main_job_with_everything_in_a_bucket(bucket, encode, photos, store):
    remote, index, predictions = bucket / "store", bucket / "index", bucket / "p.parquet"
    assert encode(bucket / "photos/", out=remote, labels="folders") == {"encoded": 3}
    bucket.put("photos/birds/owl.jpg", image_bytes(1) + b"changed")
    assert encode(bucket / "photos", out=remote) == {"encoded": 1, "unchanged": 2}
    embedstore.build_prototypes(store=remote, templates="bare", out=index)
    embedstore.classify(remote, index=index, out=predictions)
    assert embedstore.evaluate(predictions).classes["count"].to_pylist() == [2, 1]
    assert embedstore.verify(remote).faults == {}

    encode(photos)
    found = embedstore.sql("SELECT embedding FROM embeddings ORDER BY path", store=remote)["embedding"].to_pylist()
    np.testing.assert_allclose(found, vectors(store), atol=2e-3)


def test_containers_and_manifests_in_a_bucket(bucket, encode, tmp_path):
    for write, name in ((write_tar, "0.tar"), (write_zip, "a.zip"), (write_dataset, "a.parquet")):
        bucket.put(f"shards/{name}", write(tmp_path / name, MEMBERS).read_bytes())
    manifest = bucket.put("list.csv", f"path\nphotos/birds/hen.jpg\n{bucket / 'photos-too/elk.jpg'}\n".encode())
    assert encode(bucket / "shards/*", manifest) == {"encoded": 4, "reused": 7}
    assert encode(bucket / "shards/*", manifest) == {"unchanged": 11}
    assert encode(bucket.put("short.zip", b"PK"), manifest) == {"unchanged": 2, "failed": 1}


def test_a_collection_that_went_into_a_bucket_is_recognised(bucket, photos, encode, tmp_path):
    encode(photos, labels="folders")
    photos.rename(tmp_path / "gone")
    assert encode(bucket / "photos") == {"moved": 3, "reused": 3}


def test_a_missing_bucket_or_prefix_is_named(bucket, encode):
    for source in ("s3://no-such-bucket", "s3://no-such-bucket/photos", bucket / "phot"):
        with pytest.raises(EmbedstoreError, match="does not exist"):
            encode(source)


@needs_moto
def test_pages_throttling_and_dropped_connections_are_survived(bucket, server, encode, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    faults = {
        ("GET", "continuation-token"): "throttle",
        ("GET", "hen.jpg"): "drop",
        ("GET", "owl.jpg"): "throttle",
        ("GET", "fox.jpg"): "too many",
        ("PUT", "failures.parquet"): "too many",
        ("PUT", "part-000000"): "drop the answer",
        ("PUT", ".lock"): "drop the answer",
    }

    def once_each(method, path, query):
        return next((faults.pop(key) for key in list(faults) if key[0] == method and key[1] in path + query), None)

    server.meddle = once_each
    assert encode(bucket / "photos", out=bucket / "store") == {"encoded": 3}
    assert (faults, embedstore.verify(bucket / "store").images) == ({}, 3)


@needs_moto
def test_images_are_fetched_side_by_side(bucket, server, encode):
    together = threading.Barrier(3)  # no image is served until all three have been asked for

    def hold_images(method, path, _):
        if method == "GET" and path.endswith(".jpg"):
            together.wait(20)

    server.meddle = hold_images
    assert encode(bucket / "photos") == {"encoded": 3}
    assert not together.broken


def test_a_second_coordinator_is_refused_while_the_first_lives(bucket, encode, monkeypatch):
    monkeypatch.setattr(lease, "TERM_SECONDS", 4.0)
    with lock_store(bucket / "store"), pytest.raises(EmbedstoreError, match="Another run"):
        encode(bucket / "photos", out=bucket / "store")


def test_a_coordinator_that_was_taken_for_dead_cannot_publish(bucket, encode, monkeypatch):
    monkeypatch.setattr(lease, "TERM_SECONDS", 0.5)
    encode(bucket / "photos", out=(remote := bucket / "store"))
    with monkeypatch.context() as patch:
        patch.setattr(lease.Lease, "_keep_renewing", lambda _: None)
        paused = lock_store(remote)
        stale = paused.__enter__()
    assert encode(bucket / "photos-too", out=remote) == {"encoded": 1}

    part = f"{remote}/embeddings/part-000000.parquet"
    with pytest.raises(EmbedstoreError, match="Another run"):
        stale.publish(f"{remote}/embeddings/part-000001.parquet", b"late")
    monkeypatch.setattr(stale, "_renew", lambda *_: None)  # as if it had been paused just after renewing
    with pytest.raises(EmbedstoreError, match="Another run"):
        stale.publish(part, b"late")
    paused.__exit__(None, None, None)
    assert embedstore.verify(remote) == embedstore.Verification(parts=1, images=4, faults={})


@needs_moto
def test_a_renewal_that_landed_without_an_answer_does_not_lose_the_lock(bucket):
    with lock_store(bucket / "store") as lock:
        known = lock._lock_version
        lock._renew()
        lock._lock_version, lock._renewal_started_at = known, 0  # as if that answer had never come
        lock.publish(bucket / "store/embeddings/part.parquet", b"mine")
        assert lock.read(bucket / "store/embeddings/part.parquet") == b"mine"


@needs_moto
def test_the_lock_is_written_at_most_once_a_second_and_no_crc32_header_is_sent(bucket, server, encode, monkeypatch):
    monkeypatch.setattr(lease, "MIN_WRITE_INTERVAL_SECONDS", 1.1)
    writes = []
    server.headers.clear()
    server.meddle = lambda method, path, _: (
        writes.append(time.monotonic()) if (method, path[-5:]) == ("PUT", ".lock") else None
    )
    encode(bucket / "photos", out=bucket / "store")
    assert len(writes) >= 2
    assert np.diff(writes).min() > 1
    assert not [name for name in server.headers if "CHECKSUM" in name]


def test_a_store_in_a_bucket_is_indexed_and_searched_through_the_cache(bucket, tiny_model):
    from embedstore.models.checkpoint import open_checkpoint

    matrix = unit(np.random.default_rng(0).normal(size=(400, 32)))
    remote = make_store(bucket / "store", matrix, space=open_checkpoint(str(tiny_model)).space)
    assert embedstore.build_search(remote).indexed == 400
    hits = embedstore.Searcher(remote).search(matrix[5], 3, where="width = 1")
    assert hits["path"].to_pylist() == [f"{n:06}.jpg" for n in np.argsort(-matrix @ matrix[5])[:3]]


@needs_moto
@pytest.mark.parametrize("header", ["HTTP_IF_MATCH", "HTTP_IF_NONE_MATCH"])
def test_a_bucket_that_ignores_a_condition_is_refused_before_any_write(header, server, bucket, encode, monkeypatch):
    monkeypatch.setattr(server, "ignored", [header])
    with pytest.raises(EmbedstoreError, match="ignores conditional writes"):
        encode(bucket / "photos", out=bucket / "store")
    written = bucket.client.list_objects_v2(Bucket=bucket.name, Prefix="store/")["Contents"]
    assert [each["Key"] for each in written] == ["store/.probe"]


def test_labels_in_a_bucket_have_a_history(bucket, encode):
    encode(bucket / "photos", out=(remote := bucket / "store"))
    embedstore.label(remote, "folders")
    assert embedstore.info(remote).labels == {"birds": 2, "foxes": 1}
    assert (embedstore.undo(remote).images, embedstore.info(remote).labels) == (3, {})
