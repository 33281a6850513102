"""Finds a model's folder in Hugging Face's cache on disk."""

from pathlib import Path


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Returns the cached folder of a model, or None if the cache holds no config of it."""
    from huggingface_hub import try_to_load_from_cache

    for config_name in ("config.json", "open_clip_config.json"):
        config_path = try_to_load_from_cache(name, config_name, revision=revision)
        if isinstance(config_path, str):
            return Path(config_path).parent
    return None


def config_folder(name: str) -> Path:
    """Returns a folder that holds the config.json of a backbone. The file is downloaded only once."""
    from huggingface_hub import hf_hub_download

    if Path(name).is_dir():
        return Path(name)
    if folder := cached_snapshot(name, None):
        return folder
    return Path(hf_hub_download(name, "config.json")).parent
