"""Folders as they are on a shared drive."""

import pytest
from support import column, image_bytes, put, write_zip

from embedstore import EmbedstoreError, encode_images

JUNK = ["#recycle", "a/#snapshot", "@Recycle", "a/@eaDir", "$Recycle.Bin", ".@__thumb", "x.photoslibrary/resources"]


def test_system_folders_are_skipped_and_counted_unless_named(tiny_model, encode, store, tmp_path, caplog):
    for n, name in enumerate([*JUNK, "a", "x.photoslibrary/originals", "resources"]):
        put(tmp_path / "drive" / name / "1.jpg", n)
    for name in ("notes.txt", "more.TXT", "logo.svg", "README"):
        put(tmp_path / "drive" / name, "text")
    skipped = encode_images(tmp_path / "drive", out=store, model=tiny_model).skipped
    assert column(store, "path") == ["a/1.jpg", "resources/1.jpg", "x.photoslibrary/originals/1.jpg"]
    assert skipped == {".txt": 2, ".svg": 1, "no suffix": 1} | {f"{name.removeprefix('a/')}/": 1 for name in JUNK}
    assert encode(tmp_path / "drive/#recycle") == {"encoded": 1}


def test_rows_from_a_system_folder_are_pruned_only_when_it_is_excluded(photos, encode, monkeypatch, caplog):
    put(photos / "#recycle/old/1.jpg", 9)
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("embedstore.sources.path_filter._system_name", lambda _: None)
        encode(photos)
    assert encode(photos, prune=True) == {"unchanged": 3}
    assert "1 rows are from recycle bins" in caplog.text
    assert encode(photos, prune=True, exclude=[r"\#recycle"]) == {"unchanged": 3, "pruned": 1}


@pytest.mark.parametrize("kind", ["folder", "zip", "manifest"])
def test_exclude_follows_the_rules_of_gitignore(kind, encode, store, tmp_path):
    members = {
        name: image_bytes(n) for n, name in enumerate(["a.jpg", "a_s.jpg", "b/a.jpg", "b/k_s.jpg", "c/tmp/a.jpg"])
    }
    for name, data in members.items():
        put(tmp_path / "in" / name, data)
    sources = {
        "zip": write_zip(tmp_path / "a.zip", members),
        "manifest": put(tmp_path / "in/l.txt", "\n".join(members)),
    }
    encode(source := sources.get(kind, tmp_path / "in"), exclude=["*_s.jpg", "!k_s.jpg", "tmp/", "/a.jpg"])
    assert column(store, "path") == ["b/a.jpg", "b/k_s.jpg"]
    assert encode(source) == {"encoded": 3, "unchanged": 2}


@pytest.mark.parametrize("name", ["logo.svg", "a.CR3", "clip.mp4"])
def test_strict_fails_on_a_picture_that_cannot_be_read_and_not_on_a_note(name, photos, encode, tmp_path):
    put(photos / "notes.txt", "")
    assert encode(photos, strict=True) == {"encoded": 3}
    put(photos / name, "x")
    for source in (photos, write_zip(tmp_path / "a.zip", {"a.jpg": image_bytes(0), name: b"x"})):
        with pytest.raises(EmbedstoreError, match="cannot be read"):
            encode(source, strict=True)
    assert encode(photos, strict=True, exclude=name) == {"unchanged": 3}
