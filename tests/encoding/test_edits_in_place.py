"""Images whose bytes change while their size, date or address stays the same."""

import hashlib
import os
import shutil

import pytest
from support import column, image_bytes, labels_of, put, vectors, write_tar
from test_histories import LoaderInProcess

from embedstore.storage import disk


def bitmap(seed):
    return image_bytes(seed, format="BMP")  # all of one size


def set_date_back(path):
    os.utime(path, (1000, 1000))
    return path


def write_source(kind, folder, seed):
    """Writes `a.bmp` with that picture and an unvarying `b.bmp`, always with the same sizes and dates."""
    members = {"a.bmp": bitmap(seed), "b.bmp": bitmap(1)}
    if kind == "tar":
        return set_date_back(write_tar(folder / "images.tar", members))
    for name, data in members.items():
        set_date_back(put(folder / name, data))
    if kind == "manifest":
        return put(folder / "list.txt", "a.bmp\nb.bmp\n")
    return folder


@pytest.mark.parametrize("kind", ["folder", "manifest", "tar"])
def test_an_edit_that_keeps_size_and_date_gets_the_new_vector(kind, encode, store, tmp_path):
    encode(write_source(kind, tmp_path / "in", seed=0))
    source = write_source(kind, tmp_path / "in", seed=2)
    assert encode(source) == {"encoded": 1, "unchanged": 1}
    encode(source, out=tmp_path / "fresh")
    assert vectors(store) == pytest.approx(vectors(tmp_path / "fresh"), abs=1e-3)


def test_a_copy_to_another_disk_is_hashed_once_and_not_encoded(photos, encode, store, tmp_path, monkeypatch):
    encode(photos)
    before = vectors(store)
    moved = shutil.copytree(photos, tmp_path / "moved")
    shutil.rmtree(photos)
    assert encode(moved, labels="folders") == {"moved": 3, "unchanged": 3, "relabelled": 3}
    assert (vectors(store) == before).all()
    assert labels_of(store)["foxes/fox.jpg"] == "foxes"
    monkeypatch.setattr("embedstore.encoding.run.local_workers", None)  # so that no image can be read
    assert encode(moved) == {"unchanged": 3}


def test_a_store_without_change_times_is_not_encoded_again(photos, encode, store, tmp_path, monkeypatch):
    tar = write_tar(tmp_path / "a.tar", {"a.bmp": bitmap(7), "b.bmp": bitmap(8)})
    with monkeypatch.context() as earlier:
        earlier.setattr(disk, "source_entry", lambda uri, stat: (uri, stat.st_size, str(stat.st_mtime_ns)))
        earlier.setattr("embedstore.encoding.workers.loaders.Child", LoaderInProcess)
        encode(photos, tar)
    assert not any("+" in version for version in column(store, "version"))
    assert encode(photos, tar) == {"unchanged": 5}
    assert all("+" in version for version in column(store, "version"))


def test_refresh_reads_everything_and_encodes_what_differs(photos, encode, store, site, tmp_path):
    site.files |= {"a.bmp": bitmap(5), "b.bmp": bitmap(6)}
    links = put(tmp_path / "links.txt", f"{site.url}/a.bmp\n{site.url}/b.bmp\n")
    tar = write_tar(tmp_path / "a.tar", {"c.bmp": bitmap(7)})
    encode(photos, links, tar)
    site.files["a.bmp"] = bitmap(8)
    assert encode(photos, links, tar, refresh=True) == {"encoded": 1, "unchanged": 5}
    assert hashlib.sha256(bitmap(8)).hexdigest() in column(store, "content_hash")
    assert encode(photos, links, tar) == {"unchanged": 6}
