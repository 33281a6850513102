"""Images copied or linked into a folder for each class.

A journal in the folder lists the files that are ours. Only those are ever replaced or removed, and only while they
are as we left them.
"""

import functools
import hashlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from embedstore.errors import EmbedstoreError
from embedstore.formats.answers import NONE, NOT_SURE
from embedstore.formats.tree import Tree
from embedstore.sources.fetch import container_of, fetch, recall_credentials
from embedstore.sources.items import HEAD_BYTES, IMAGE_MAGIC, named_as_image
from embedstore.storage.disk import Disk, sweep
from embedstore.storage.locations import scheme_of, storage_for
from embedstore.tables.reading import nfc

JOURNAL = ".embedstore-export.jsonl"
LONGEST_NAME = 200  # bytes, of the 255 that file systems allow

Place = tuple[str, str]  # an image's uri, and a folder below the root


def folder_names(classes: Mapping[str, str], tree: Tree) -> dict[str, str]:
    """By id. Classes that would share a folder, on a disk that ignores case too, get a digest each."""

    def folder(key: str, name: str) -> str:
        # Where the name is only the id put into words, the id is how the user wrote it, and `men/shoes` nests.
        is_spoken_id = re.sub(r"[\W_]", "", name.casefold()) == re.sub(r"[\W_]", "", key.casefold())
        return "/".join(map(_safe, key.split("/"))) if is_spoken_id else _safe(name)

    own = {key: folder(key, each.partition("|")[0]) for key, each in classes.items()}
    names = {
        key: "/".join(own[x].rpartition("/")[2] for x in tree.line(key)) if key in tree.parents else own[key]
        for key in own
    }
    sharing = Counter(name.casefold() for name in [*names.values(), NONE, NOT_SURE])
    return {key: name if sharing[name.casefold()] == 1 else f"{name}-{_digest(key)}" for key, name in names.items()}


def sort_into(root: Path, wanted: Mapping[str, Sequence[str]], sources: Iterable[str], *, link: bool) -> list[str]:
    """`wanted` has each image's folders, by uri. Returns the images that cannot be read."""
    _check(root, {folder for folders in wanted.values() for folder in folders}, sources)
    sweep(*{root / folder for folders in wanted.values() for folder in folders})
    recall_credentials(sources if any(uri.startswith("http") for uri in wanted) else ())
    ours = _read_journal(root)
    # What a file must have been made from to be up to date. Containers are asked about once.
    holders = {uri: container_of(uri) or uri for uri in wanted}
    versions = {holder: _version(holder) for holder in set(holders.values())}
    origins = {uri: [link and _can_link(uri), versions[holder]] for uri, holder in holders.items()}

    done, stale = set[Place](), defaultdict(list)
    for name, (uri, origin, _) in ours.items():
        folder = name.rpartition("/")[0]
        # A copy of an image that is gone may be the last one, and stays.
        if uri in wanted and folder in wanted[uri] and (origin == origins[uri] or not origins[uri][1]):
            done.add((uri, folder))
        elif uri in wanted and origins[uri][1]:
            stale[uri].append(root / name)
    missing = {uri: left for uri, folders in wanted.items() if (left := [f for f in folders if (uri, f) not in done])}
    links = {uri for uri in missing if all(origins[uri])}

    root.mkdir(parents=True, exist_ok=True)
    taken = functools.cache(lambda folder: {nfc(file.name).casefold() for file in folder.glob("*")})
    with (root / JOURNAL).open("a", encoding="utf-8", buffering=1) as journal:
        journal.write("\n")  # a kill may have cut the last line short
        # An old copy may be the last one, so it goes only once the image has been read again.
        for uri, data in _contents(links | (stale.keys() - missing.keys()), missing.keys() - links):
            for file in stale[uri]:
                file.unlink()
                taken(file.parent).discard(nfc(file.name).casefold())
                with suppress(OSError):  # unless it is empty now
                    file.parent.rmdir()
            for folder in missing.pop(uri, ()):
                file = _place(root / folder, uri, data, taken(root / folder))
                journal.write(json.dumps([f"{folder}/{file.name}", uri, origins[uri], _stamp(file)]) + "\n")
    return list(missing)


def _check(root: Path, folders: Iterable[str], sources: Iterable[str]) -> None:
    roots = set(sources)
    for folder in folders:
        if not (real := (root / folder).resolve()).is_relative_to(root):
            raise EmbedstoreError(f"{root / folder} is a link that leads out of {root}. Export to another folder.")
        if inside := next((each for each in (real, *real.parents) if each.as_posix() in roots), None):
            raise EmbedstoreError(
                f"{root / folder} would be inside the source {inside}. Export to a folder outside it."
            )


def _read_journal(root: Path) -> dict[str, tuple[str, object, object]]:
    ours = {}
    for line in (root / JOURNAL).read_text("utf-8").splitlines() if (root / JOURNAL).exists() else ():
        with suppress(ValueError, OSError):
            name, uri, origin, stamp = json.loads(line)
            if stamp == _stamp(root / name) and (root / name).parent.resolve().is_relative_to(root):
                ours[name] = uri, origin, stamp
    return ours


def _contents(unread: Iterable[str], copies: set[str]) -> Iterator[tuple[str, bytes | None]]:
    yield from ((uri, None) for uri in sorted(unread))
    yield from fetch(sorted(copies))


def _place(folder: Path, uri: str, data: bytes | None, taken: set[str]) -> Path:
    """Under its own name if that is free, in any letter case, and with the suffix of its format if it lacks one."""
    folder.mkdir(parents=True, exist_ok=True)
    holder = container_of(uri)
    inner = uri[len(holder) + 1 :] if holder else unquote(uri.partition("?")[0]) if uri.startswith("http") else uri
    own = inner.rstrip("/").rpartition("/")[2]
    format = None if named_as_image(own) else IMAGE_MAGIC.match(data or storage_for(uri).read(uri, HEAD_BYTES))
    name = PurePosixPath(_safe(f"{own}.{format.lastgroup}" if format else own))
    names = (name.name if not n else f"{name.stem}-{_digest(f'{n}{uri}')}{name.suffix}" for n in count())
    file = folder / next(name for name in names if name.casefold() not in taken)
    taken.add(file.name.casefold())
    if data is None:
        file.symlink_to(uri)
    else:
        Disk().publish(str(file), data)
        with suppress(OSError):  # only a file on a disk has dates to keep
            os.utime(file, ns=((original := os.stat(uri)).st_atime_ns, original.st_mtime_ns))
    return file


def _safe(name: str) -> str:
    """One part of a path, which Windows accepts too, and which is neither hidden nor `..`."""
    plain = re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$', "_", nfc(name)) or "_"
    return plain.encode()[-LONGEST_NAME:].decode(errors="ignore")


def _can_link(uri: str) -> bool:
    return not scheme_of(uri) and not container_of(uri)


def _version(uri: str) -> str | None:
    try:
        return "unversioned" if uri.startswith("http") else str(storage_for(uri).stat(uri)[1:])
    except (OSError, EmbedstoreError):
        return None


def _stamp(file: Path) -> list[int]:
    return [(stat := file.lstat()).st_size, stat.st_mtime_ns]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
