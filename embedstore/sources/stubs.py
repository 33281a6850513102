"""Recognises the small files that stand in for an image that has not been downloaded."""

from embedstore.storage.disk import ICLOUD_STUB

LFS_POINTER = "a Git LFS pointer: download the file with `git lfs pull`"
ANNEX_POINTER = "a git-annex pointer: download the file with `git annex get`"
STUB_ERRORS = (ICLOUD_STUB, LFS_POINTER, ANNEX_POINTER)

MAX_POINTER_BYTES = 512  # a pointer has about 130
POINTER_STARTS = {
    b"version https://git-lfs.github.com/spec/": LFS_POINTER,
    b"version https://hawser.github.com/spec/": LFS_POINTER,
    b"/annex/objects/": ANNEX_POINTER,
}


def pointer_error(head: bytes) -> str | None:
    """Returns the text of the failure if a file begins as a pointer does, and otherwise None."""
    for start, error in POINTER_STARTS.items():
        if head.startswith(start):
            return error
    return None
