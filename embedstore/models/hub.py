"""A model's files, downloaded from Hugging Face if they are not on disk yet."""

import fnmatch
from pathlib import Path

from embedstore.errors import EmbedstoreError, first_line
from embedstore.models.families import FAMILIES
from embedstore.models.family import Family, read_json
from embedstore.storage.cache import Cache

SMALL_FILES = ("*.json", "*.model", "*.txt")
USUAL_FILES = ("model.safetensors", "preprocessor_config.json", "tokenizer.json", "tokenizer_config.json")


def weight_files(folder: Path, family: Family) -> list[Path]:
    return next((found for pattern in family.WEIGHTS if (found := sorted(folder.glob(pattern)))), [])


def from_hub(name: str, revision: str | None, *, cached_only: bool = False) -> Path:
    """The snapshot's folder, whose name is the commit. A model that is already on disk needs no network."""
    cached = None
    try:
        cached = _cached(name, revision)
        if cached and (cached_only or (_has_weights(cached) and _is_settled(cached))):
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


def config_folder(name: str) -> Path:
    """A folder that holds the config.json of a model that another one is built on. It is downloaded only once."""
    from huggingface_hub import hf_hub_download

    if Path(name).is_dir():
        return Path(name)
    return _cached(name, None) or Path(hf_hub_download(name, "config.json")).parent


def _cached(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(name, file, revision=revision) for file in ("config.json", "open_clip_config.json"))
    return next((Path(file).parent for file in found if isinstance(file, str)), None)


def _download(name: str, revision: str | None) -> Path:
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
    patterns = (pattern for family in FAMILIES if family.recognises(folder) for pattern in family.WEIGHTS)
    if pattern := next((pattern for pattern in patterns if fnmatch.filter(names, pattern)), None):
        fetch((pattern,), folder.name)
    Cache("snapshots").put({str(folder): _names_in(folder)})
    return folder


def _has_weights(folder: Path) -> bool:
    return any(family.recognises(folder) and weight_files(folder, family) for family in FAMILIES)


def _is_settled(folder: Path) -> bool:
    """Whether the hub has nothing that we would rather use. Another program may have cached only what it needed,
    and a repository's other layout, or its other copy of the weights, would make a different space."""
    if Cache("snapshots").get([str(folder)]) == {str(folder): _names_in(folder)}:
        return True
    # SigLIP's own repositories have one layout. A CLIP may have been converted from open_clip, whose config decides.
    config = read_json(folder / "config.json")
    is_siglip = config.get("model_type") in ("siglip", "siglip2") and "auto_map" not in config
    return is_siglip and all((folder / name).exists() for name in USUAL_FILES)


def _names_in(folder: Path) -> bytes:
    return " ".join(sorted(file.name for file in folder.iterdir())).encode()
