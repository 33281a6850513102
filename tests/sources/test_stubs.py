"""Files that stand in for an image, and pictures in formats that cannot be read."""

import pytest
from support import image_bytes, put, rows, vectors, write_tar, write_zip

from embedstore import EmbedstoreError, encode_images

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 2768\n".encode()
STUB = b"bplist00"


def failures(store):
    return {row["path"]: row["error"].partition(":")[0] for row in rows(store, "failures")}


@pytest.mark.parametrize("kind", ["folder", "manifest"])
def test_a_stub_is_named_and_its_image_keeps_its_row(kind, photos, encode, store, caplog):
    manifest = put(photos / "list.txt", "birds/hen.jpg\nbirds/owl.jpg\nfoxes/fox.jpg\n")
    source = photos if kind == "folder" else manifest
    encode(source)
    before = vectors(store)
    (photos / "birds/hen.jpg").unlink()
    put(photos / "birds/.hen.jpg.icloud", STUB)
    put(photos / "birds/owl.jpg", POINTER)
    put(photos / "foxes/.fox.jpg.icloud", STUB)  # left over beside the image
    put(photos / ".letter.pages.icloud", STUB)

    assert encode(source, prune=True) == {"unchanged": 1, "failed": 2}
    assert failures(store) == {"birds/hen.jpg": "an iCloud stub", "birds/owl.jpg": "a Git LFS pointer"}
    assert "Each is an iCloud stub" in caplog.text
    assert "Each is a Git LFS pointer" in caplog.text
    assert (vectors(store) == before).all()

    put(photos / "birds/hen.jpg", 0)
    put(photos / "birds/owl.jpg", 1)
    assert encode(source) == {"unchanged": 1, "reused": 2}
    assert failures(store) == {}


def test_stubs_in_and_of_archives_are_named(encode, store, tmp_path):
    archive = write_zip(tmp_path / "a.zip", {"a.jpg": image_bytes(0), "x/.b.jpg.icloud": STUB, "c.jpg": POINTER})
    assert encode(archive, put(tmp_path / "b.tar", POINTER)) == {"encoded": 1, "failed": 3}
    assert failures(store) == {"x/b.jpg": "an iCloud stub", "c.jpg": "a Git LFS pointer", "b.tar": "a Git LFS pointer"}


def test_strict_refuses_dicom_and_pdf_whatever_their_names(photos, store, tiny_model, tmp_path):
    dicom = bytes(128) + b"DICM"
    files = {"IM0001": dicom, "1.2.840.7": dicom, "scan.pdf": b"%PDF-1.7", "scan": b"%PDF-1.7"}
    for name, data in files.items():
        put(photos / name, data)
    tar = write_tar(tmp_path / "a.tar", {"a.jpg": image_bytes(0)} | files)
    skipped = encode_images([photos, tar], out=store, model=tiny_model).skipped
    assert skipped == {"DICOM": 4, ".pdf": 2, "PDF": 2}
    with pytest.raises(EmbedstoreError, match=r"cannot be read: .*DICOM"):
        encode_images(photos, out=store, strict=True)
