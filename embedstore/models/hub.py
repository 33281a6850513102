"""Finds a model's files, and downloads them from Hugging Face if they are not on disk yet."""

import fnmatch
from pathlib import Path

from embedstore.errors import EmbedstoreError, first_line
from embedstore.models.families import FAMILIES
from embedstore.models.family import Family, read_json
from embedstore.models.hub_cache import cached_snapshot
from embedstore.storage.cache import Cache

SMALL_FILES = ("*.json", "*.model", "*.txt")
USUAL_FILES = ("model.safetensors", "preprocessor_config.json", "tokenizer.json", "tokenizer_config.json")


def locate(model: str, revision: str | None, *, cached_only: bool = False) -> tuple[str, str | None, Path]:
    """Returns a model's name as a store records it, its commit (None for a local folder), and its folder."""
    if Path(model).is_dir():
        folder = Path(model).resolve()
        return str(folder), None, folder
    if model.startswith(("/", ".", "~")):
        raise EmbedstoreError(f"The model folder {model} does not exist. If it has moved, name it with --model.")
    name = model.removeprefix("hf-hub:")
    folder = from_hub(name, revision, cached_only=cached_only)
    return name, folder.name, folder


def weight_files(folder: Path, family: Family) -> list[Path]:
    """Returns the files that match the first of the family's patterns to match any."""
    for pattern in family.WEIGHTS:
        if files := sorted(folder.glob(pattern)):
            return files
    return []


def from_hub(name: str, revision: str | None, *, cached_only: bool = False) -> Path:
    """Returns the snapshot's folder, whose name is the commit. A model that is on disk needs no network."""
    cached = None
    try:
        cached = cached_snapshot(name, revision)
        if cached and (cached_only or (_has_weights(cached) and _is_complete(cached))):
            return cached
        if cached_only:
            raise FileNotFoundError("it is not in the cache")
        return _download(name, revision)
    except Exception as error:  # the hub's errors and those of its HTTP client share no base class
        if cached and _has_weights(cached):
            return cached
        raise EmbedstoreError(
            f"The model {name} is not a folder, and Hugging Face did not serve it ({first_line(error)}). "
            "Check the name, the network and HF_TOKEN."
        ) from error


def _download(name: str, revision: str | None) -> Path:
    """Downloads the configs and the tokenizer, then the one copy of the weights that will be used."""
    import huggingface_hub as hub

    # When the hub fails, snapshot_download returns whatever is cached without a word. So it is checked against a list.
    names = [file.rfilename for file in hub.model_info(name, revision=revision).siblings or []]

    def fetch(patterns: tuple[str, ...], revision: str | None) -> Path:
        wanted = [file for pattern in patterns for file in fnmatch.filter(names, pattern)]
        folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
        if missing := [file for file in wanted if not (folder / file).exists()]:
            raise ConnectionError(f"{missing[0]} did not arrive")
        return folder

    folder = fetch(SMALL_FILES, revision)
    if pattern := _weights_pattern(folder, names):
        fetch((pattern,), folder.name)
    Cache("snapshots").put({str(folder): _file_listing(folder)})
    return folder


def _weights_pattern(folder: Path, repository_files: list[str]) -> str | None:
    """Returns the pattern of the weights to download, given a folder that already holds the configs."""
    for family in FAMILIES:
        if family.recognises(folder):
            for pattern in family.WEIGHTS:
                if fnmatch.filter(repository_files, pattern):
                    return pattern
    return None


def _has_weights(folder: Path) -> bool:
    return any(family.recognises(folder) and weight_files(folder, family) for family in FAMILIES)


def _is_complete(folder: Path) -> bool:
    """Says whether the hub has no file that we would prefer to those in a cached folder.

    Another program may have cached only what it needed. A repository's other layout, or its other copy of the
    weights, would make a different space.
    """
    if Cache("snapshots").get([str(folder)]) == {str(folder): _file_listing(folder)}:
        return True
    # SigLIP's own repositories have one layout. A CLIP may have been converted from open_clip, whose config decides.
    config = read_json(folder / "config.json")
    is_siglip = config.get("model_type") in ("siglip", "siglip2") and "auto_map" not in config
    return is_siglip and all((folder / name).exists() for name in USUAL_FILES)


def _file_listing(folder: Path) -> bytes:
    return " ".join(sorted(file.name for file in folder.iterdir())).encode()
