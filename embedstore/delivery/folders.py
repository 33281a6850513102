"""Copies or links images into a folder for each class.

A journal in the root folder lists the files that an export has made. Only those are ever replaced or removed, and
only if nobody has changed them since.
"""

import functools
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from embedstore.delivery.names import file_name
from embedstore.errors import EmbedstoreError
from embedstore.formats.store.fragments import Kind
from embedstore.sources.fetch import container_of, fetch, file_and_fragment, recall_credentials
from embedstore.sources.items import kind_of_file, named_as_image, suffix
from embedstore.storage.disk import Disk, sweep
from embedstore.storage.locations import scheme_of, storage_for
from embedstore.tables.reading import nfc

JOURNAL = ".embedstore-export.jsonl"

Contents = bytes | BinaryIO | None  # of an image, of a video, or of a file that is only linked to


class Origin(NamedTuple):
    """Says what an exported file is made from. The file is up to date while this stays the same."""

    is_link: bool
    version: str | None  # of the image or its container, and None if that is gone


def sort_into(
    root: Path,
    wanted: Mapping[str, Sequence[str]],
    sources: Iterable[str],
    content_hashes: Mapping[str, str],
    *,
    link: bool,
) -> list[str]:
    """Puts each image into its folders below `root`, and returns the uris of the images that cannot be read.

    `wanted` has each image's folders, and `content_hashes` those that are known, both by uri.
    """
    all_folders = {folder for folders in wanted.values() for folder in folders}
    _check_folders(root, all_folders, sources)
    sweep(*{root / folder for folder in all_folders})
    has_web_images = any(uri.startswith("http") for uri in wanted)
    recall_credentials(sources if has_web_images else ())

    origins = _current_origins(wanted, content_hashes, link=link)
    missing, stale = _compare_with_journal(root, wanted, origins)
    to_link = {uri for uri in missing if origins[uri].is_link and origins[uri].version}
    to_copy = missing.keys() - to_link
    only_to_remove = stale.keys() - missing.keys()

    root.mkdir(parents=True, exist_ok=True)
    taken_names = functools.cache(_names_in)  # each set is updated as files come and go
    with (root / JOURNAL).open("a", encoding="utf-8", buffering=1) as journal:
        journal.write("\n")  # a kill may have cut the last line short
        # An old copy may be the last one, so it is removed only once the image has been read again.
        for uri, data in _read_images(to_copy, without_reading=to_link | only_to_remove):
            for file in stale.get(uri, ()):
                _remove_file(file, taken_names(file.parent))
            for folder in missing.pop(uri, ()):
                file = _create_file(root / folder, uri, data, taken_names(root / folder))
                entry = [f"{folder}/{file.name}", uri, origins[uri], _stamp(file)]
                journal.write(json.dumps(entry) + "\n")
    return list(missing)


def _check_folders(root: Path, folders: Iterable[str], sources: Iterable[str]) -> None:
    """Raises if a folder would lie outside `root`, or inside a source."""
    source_paths = set(sources)
    for folder in folders:
        path = root / folder
        real_path = path.resolve()
        if not real_path.is_relative_to(root):
            raise EmbedstoreError(f"{path} is a link that leads out of {root}. Export to another folder.")
        for parent in (real_path, *real_path.parents):
            if parent.as_posix() in source_paths:
                raise EmbedstoreError(f"{path} would be inside the source {parent}. Export to a folder outside it.")


def _current_origins(uris: Iterable[str], content_hashes: Mapping[str, str], *, link: bool) -> dict[str, Origin]:
    """Returns the origin that each image's files must have to be up to date. Each container is looked at once."""
    files = {uri: container_of(uri) or file_and_fragment(uri)[0] for uri in uris}
    versions = {file: _version(file, content_hashes.get(file)) for file in set(files.values())}
    return {uri: Origin(link and _can_link(uri), versions[file]) for uri, file in files.items()}


def _compare_with_journal(
    root: Path, wanted: Mapping[str, Sequence[str]], origins: Mapping[str, Origin]
) -> tuple[dict[str, list[str]], dict[str, list[Path]]]:
    """Returns the folders that each image is missing from, and each image's outdated files, both by uri."""
    in_place = set()  # pairs of uri and folder
    stale = defaultdict(list)
    for name, (uri, recorded_origin) in _read_journal(root).items():
        if uri not in wanted:
            continue
        folder = name.rpartition("/")[0]
        is_gone = not origins[uri].version  # then this copy may be the last one, so it stays
        if folder in wanted[uri] and (is_gone or recorded_origin == list(origins[uri])):
            in_place.add((uri, folder))
        elif not is_gone:
            stale[uri].append(root / name)

    missing = {}
    for uri, folders in wanted.items():
        if missing_folders := [folder for folder in folders if (uri, folder) not in in_place]:
            missing[uri] = missing_folders
    return missing, stale


def _read_journal(root: Path) -> dict[str, tuple[str, object]]:
    """Returns the uri and origin of each exported file that is still as it was made, by its path below `root`."""
    journal = root / JOURNAL
    if not journal.exists():
        return {}
    entries = {}
    for line in journal.read_text("utf-8").splitlines():
        with suppress(ValueError, OSError):  # the line is blank or cut short, or the file is gone
            name, uri, origin, stamp = json.loads(line)
            file = root / name
            if stamp == _stamp(file) and file.parent.resolve().is_relative_to(root):
                entries[name] = uri, origin
    return entries


def _read_images(uris: Collection[str], without_reading: Iterable[str]) -> Iterator[tuple[str, Contents]]:
    """Yields each of `without_reading` with None, and then each of `uris` that can be read with its contents."""
    for uri in sorted(without_reading):
        yield uri, None
    videos = {uri for uri in uris if _is_video_file(uri)}
    yield from fetch(sorted(set(uris) - videos))
    for uri in sorted(videos):
        try:
            stream = storage_for(uri).open(uri)
        except (OSError, EmbedstoreError):
            continue
        with stream:
            yield uri, stream


def _is_video_file(uri: str) -> bool:
    """Returns whether a uri may be a video outside any container, which need not fit in memory."""
    if container_of(uri) or file_and_fragment(uri)[1] or named_as_image(uri):
        return False
    return kind_of_file(uri) is Kind.FRAMES or suffix(uri) == "ts"


def _names_in(folder: Path) -> set[str]:
    """Returns the case-folded names of the files in a folder."""
    return {nfc(file.name).casefold() for file in folder.glob("*")}


def _remove_file(file: Path, taken: set[str]) -> None:
    """Removes a file and frees its name. Its folder is removed too, if that is now empty."""
    file.unlink()
    taken.discard(nfc(file.name).casefold())
    with suppress(OSError):
        file.parent.rmdir()


def _create_file(folder: Path, uri: str, data: Contents, taken: set[str]) -> Path:
    """Writes a copy of the image under a free name, or a link to it if `data` is None. Returns the new file."""
    folder.mkdir(parents=True, exist_ok=True)
    file = folder / file_name(uri, data if isinstance(data, bytes) else None, taken)
    taken.add(file.name.casefold())
    if data is None:
        file.symlink_to(uri)
        return file
    with Disk().writing(str(file)) as copy:
        if isinstance(data, bytes):
            copy.write(data)
        else:
            data.seek(0)
            shutil.copyfileobj(data, copy)
    with suppress(OSError):  # only a file on a disk has dates to keep
        original = os.stat(uri)
        os.utime(file, ns=(original.st_atime_ns, original.st_mtime_ns))
    return file


def _can_link(uri: str) -> bool:
    """Returns whether the image is a file of its own on a local disk."""
    return not scheme_of(uri) and not container_of(uri) and not file_and_fragment(uri)[1]


def _version(uri: str, content_hash: str | None) -> str | None:
    """Returns a text that changes when the file does, or None if the file is gone.

    Web servers are not asked. Their images change when the bytes that were classified do.
    """
    if uri.startswith("http"):
        return content_hash or "unversioned"
    try:
        return str(storage_for(uri).stat(uri)[1:])
    except (OSError, EmbedstoreError):
        return None


def _stamp(file: Path) -> list[int]:
    """Returns the size and modification time, which show whether anyone has changed an exported file."""
    stat = file.lstat()
    return [stat.st_size, stat.st_mtime_ns]
