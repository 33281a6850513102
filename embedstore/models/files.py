"""A model's files: where they are, fetched from the hub if need be, and their digests."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from embedstore.cache import Cache
from embedstore.errors import EmbedstoreError, first_line

TRANSFORMERS_TYPES = ("clip", "siglip", "siglip2")
TRAINED = "embedstore"  # the model_type of what `train` writes
# In order of preference.
WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model.bin", "pytorch_model-*-of-*.bin")
OPEN_CLIP_WEIGHTS = (
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.safetensors",
    "open_clip_pytorch_model.bin",
)


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise EmbedstoreError(f"{path} is not valid JSON ({error}). Restore or download the model again.") from None


def is_open_clip(folder: Path) -> bool:
    """Many repositories hold both layouts, and then transformers' is the one we run faster."""
    model_type = read_json(folder / "config.json").get("model_type")
    return model_type not in TRANSFORMERS_TYPES and (folder / "open_clip_config.json").exists()


def weight_files(folder: Path) -> list[Path]:
    return next((found for pattern in _weight_patterns(folder) if (found := sorted(folder.glob(pattern)))), [])


def from_hub(name: str, revision: str | None) -> Path:
    """The snapshot's folder, whose name is the commit. A model that is already on disk needs no network."""
    import huggingface_hub as hub

    try:
        for config in ("config.json", "open_clip_config.json"):
            cached = hub.try_to_load_from_cache(name, config, revision=revision)
            if isinstance(cached, str) and _is_settled(Path(cached).parent):
                return Path(cached).parent
        folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=["*.json", "*.model", "*.txt"]))
        if is_open_clip(folder) or read_json(folder / "config.json").get("model_type") in (
            *TRANSFORMERS_TYPES,
            TRAINED,
        ):
            for pattern in _weight_patterns(folder):
                hub.snapshot_download(name, revision=folder.name, allow_patterns=pattern)
                if any(folder.glob(pattern)):
                    break
            if not hub.constants.HF_HUB_OFFLINE:
                Cache("snapshots").put({str(folder): _names_in(folder)})
    except Exception as error:  # the hub's errors and those of its HTTP client share no base class
        raise EmbedstoreError(
            f"The model {name} is not a folder, and Hugging Face did not serve it ({first_line(error)}). "
            "Check the name, the network and HF_TOKEN."
        ) from error
    return folder


def digest(file: Path) -> str:
    """The file's SHA-256, computed at most once for each version of it."""
    real = file.resolve()
    if real.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", real.name):
        return real.name  # the hub's cache names a large file by this very digest
    stat = real.stat()
    cache, key = Cache("digests"), f"{real} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    if not (known := cache.get([key])):
        with real.open("rb") as stream:
            known = {key: hashlib.file_digest(stream, "sha256").digest()}
        cache.put(known)
    return known[key].hex()


def _weight_patterns(folder: Path) -> tuple[str, ...]:
    return OPEN_CLIP_WEIGHTS if is_open_clip(folder) else WEIGHTS


def _is_settled(folder: Path) -> bool:
    """Whether the hub has nothing that we would rather use. Another program may have cached only what it needed,
    and a repository's other layout, or its other copy of the weights, would make a different space."""
    usual = ("model.safetensors", "preprocessor_config.json", "tokenizer.json", "tokenizer_config.json")
    if not is_open_clip(folder) and all((folder / name).exists() for name in usual):
        return True
    return Cache("snapshots").get([str(folder)]) == {str(folder): _names_in(folder)}


def _names_in(folder: Path) -> bytes:
    return " ".join(sorted(file.name for file in folder.iterdir())).encode()
