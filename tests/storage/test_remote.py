"""Hugging Face, Google Cloud Storage and Azure through their real clients, against look-alikes on loopback."""

import os
import subprocess
import sys

import pytest
from support import MEMBERS, image_bytes, labels_of, run, write_tar
from web_server import as_azure, as_gcs, as_hub

from embedstore.models.checkpoint import open_checkpoint


def pointing_at(site, tmp_path):
    """The environment in which each client knows no other server, and looks for no credentials."""
    azure = f"DefaultEndpointsProtocol=http;AccountName=test;AccountKey=dGVzdA==;BlobEndpoint={site.url}/test;"
    return os.environ | {
        "HF_ENDPOINT": site.url,
        "HF_HOME": str(tmp_path / "hf"),
        "STORAGE_EMULATOR_HOST": site.url,
        "FSSPEC_GS": '{"token": "anon", "project": "test"}',
        "FSSPEC_GCS": '{"token": "anon", "project": "test"}',
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "NO_GCE_CHECK": "true",
        "AZURE_STORAGE_CONNECTION_STRING": azure,
    }


@pytest.mark.parametrize(
    ("root", "server"), [("hf://datasets/a/b", as_hub), ("gs://bucket", as_gcs), ("az://bucket", as_azure)]
)
def test_folders_and_shards_are_read_and_changes_are_seen(root, server, site, store, tiny_model, tmp_path):
    site.meddle, site.files = server, {f"photos/{name}": data for name, data in MEMBERS.items()}
    site.files["shards/0.tar"] = write_tar(tmp_path / "0.tar", {"elks/elk.jpg": image_bytes(3)}).read_bytes()
    command = ["encode-images", f"{root}/photos", f"{root}/shards/*.tar", "--out", store, "--labels", "folders"]
    result = run(*command, "--model", tiny_model, env=pointing_at(site, tmp_path))
    assert result.stdout == "4 encoded, 0 unchanged, 0 reused, 0 failed\n", result.stderr
    assert labels_of(store) == {name: name.partition("/")[0] for name in [*MEMBERS, "elks/elk.jpg"]}
    site.files["photos/birds/hen.jpg"] = image_bytes(3)
    assert run(*command, env=pointing_at(site, tmp_path)).stdout == "0 encoded, 3 unchanged, 1 reused, 0 failed\n"
    assert "x-goog-storage-gcsfs-features" not in site.headers  # which is where gcsfs puts its telemetry


def test_a_download_that_the_hub_breaks_off_is_finished_by_the_next_run(site, tiny_model, tmp_path):
    site.files = {file.name: file.read_bytes() for file in tiny_model.iterdir()}
    script = "from embedstore.models.checkpoint import *; print(open_checkpoint('a/b').space.id)"

    def open_model():
        return subprocess.run(
            [sys.executable, "-c", script], env=pointing_at(site, tmp_path), capture_output=True, text=True
        )

    def fail_after_the_small_files(answer):
        return (
            answer.reply(503)
            if any("tokenizer.json" in name for name in site.asked) and "api/" in answer.name
            else as_hub(answer)
        )

    site.meddle = fail_after_the_small_files
    broken = open_model()
    site.meddle = as_hub
    assert open_model().stdout.strip() == open_checkpoint(str(tiny_model)).space.id
    assert "has no weights" not in broken.stderr


def test_many_shards_on_the_hub_take_few_api_calls_and_its_rate_limit_is_waited_for(site, store, tiny_model, tmp_path):
    site.files = {
        f"data/{n:02}.tar": write_tar(tmp_path / "a.tar", {"a.jpg": image_bytes(n)}).read_bytes() for n in range(40)
    }
    site.meddle = lambda answer: (
        answer.reply(429, RateLimit='"api";r=0;t=1') if site.asked.total() == 1 else as_hub(answer)
    )
    source = "hf://datasets/a/b/data/{00..39}.tar"
    result = run("encode-images", source, "--out", store, "--model", tiny_model, env=pointing_at(site, tmp_path))
    assert (result.stdout[:10], "Waiting 2 s" in result.stderr) == ("40 encoded", True), result.stderr
    assert sum(count for name, count in site.asked.items() if name.startswith("api/")) < 20
