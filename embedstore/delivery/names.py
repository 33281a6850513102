"""Chooses the names of exported folders and files."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath
from urllib.parse import unquote

from embedstore.formats.answers import NONE, NOT_SURE
from embedstore.formats.tree import Tree
from embedstore.sources.fetch import container_of, file_and_fragment
from embedstore.sources.items import HEAD_BYTES, IMAGE_MAGIC, named_as_image
from embedstore.storage.locations import storage_for
from embedstore.tables.reading import nfc

MAX_NAME_BYTES = 200  # of the 255 that file systems allow


def folder_names(classes: Mapping[str, str], tree: Tree) -> dict[str, str]:
    """Returns each class's folder, by id.

    Classes that would share a folder, even if only on a disk that ignores letter case, each get a digest.
    """
    flat_folders = {class_id: _class_folder(class_id, names) for class_id, names in classes.items()}
    folders = dict(flat_folders)
    for class_id in classes:
        if class_id in tree.parents:
            levels = [flat_folders[ancestor].rpartition("/")[2] for ancestor in tree.line(class_id)]
            folders[class_id] = "/".join(levels)

    uses = Counter(folder.casefold() for folder in [*folders.values(), NONE, NOT_SURE])
    for class_id, folder in folders.items():
        if uses[folder.casefold()] > 1:
            folders[class_id] = f"{folder}-{_digest(class_id)}"
    return folders


def file_name(uri: str, data: bytes | None, taken: Collection[str]) -> str:
    """Returns the image's name, with a digest if that is taken, and with its format's suffix if it lacks one.

    `taken` holds case-folded names. `data` is the image's bytes, if they have been read.
    """
    file, fragment = file_and_fragment(uri)
    name = _base_name(file)
    if fragment:  # a.jpg#xywh=10,40,120,100 becomes a_10_40_120_100.png
        name = "_".join([PurePosixPath(name).stem, *re.findall(r"\d+", fragment)]) + ".png"
    if not named_as_image(name):
        head = data or storage_for(uri).read(uri, HEAD_BYTES)
        if magic := IMAGE_MAGIC.match(head):
            name = f"{name}.{magic.lastgroup}"

    preferred = PurePosixPath(_safe_name(name))
    name = preferred.name
    attempt = 0
    while name.casefold() in taken:
        attempt += 1
        digest = _digest(f"{attempt}{uri}")
        name = f"{preferred.stem}-{digest}{preferred.suffix}"
    return name


def _class_folder(class_id: str, names: str) -> str:
    """Returns a class's folder, ignoring any tree. `names` holds the class's names, separated by |."""
    name = names.partition("|")[0]
    # If the name is only the id put into words, the id is how the user wrote it, and `men/shoes` nests.
    if _letters(name) == _letters(class_id):
        return "/".join(map(_safe_name, class_id.split("/")))
    return _safe_name(name)


def _letters(text: str) -> str:
    """Returns only the letters and digits, case-folded."""
    return re.sub(r"[\W_]", "", text.casefold())


def _base_name(uri: str) -> str:
    """Returns the last component of an image's path, whether it is in a container, on the web or in a folder."""
    if container := container_of(uri):
        path = uri[len(container) + 1 :]
    elif uri.startswith("http"):
        path = unquote(uri.partition("?")[0])
    else:
        path = uri
    return path.rstrip("/").rpartition("/")[2]


def _safe_name(name: str) -> str:
    """Returns the name as one path component that Windows accepts too, and that is neither hidden nor `..`."""
    safe = re.sub(r'[\x00-\x1f<>:"/\\|?*]|^\.|[. ]$', "_", nfc(name)) or "_"
    return safe.encode()[-MAX_NAME_BYTES:].decode(errors="ignore")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
