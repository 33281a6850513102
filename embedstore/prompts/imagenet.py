"""ImageNet's class names and OpenAI's templates for them, read from the libraries that ship them."""

import functools
import importlib.util
import runpy
from pathlib import Path
from typing import Any


def openai_templates(name: str) -> list[str]:
    return [template("{label}") for template in _open_clip_metadata()[name]]


def imagenet_names() -> list[str]:
    return list(_open_clip_metadata()["IMAGENET_CLASSNAMES"])


@functools.cache
def wordnet_names() -> dict[str, str]:
    """`n01440764` -> `tench`. ImageNet's 1,000 have OpenAI's names, which tell a crane from a crane."""
    folder = _package("timm") / "data" / "_info"
    lemmas = (line.split("\t") for line in (folder / "imagenet_synset_to_lemma.txt").read_text("utf-8").splitlines())
    thousand = (folder / "imagenet_synsets.txt").read_text("utf-8").split()
    curated = dict(zip(thousand, imagenet_names(), strict=True))
    return {synset: names.partition(",")[0] for synset, names in lemmas} | curated


@functools.cache
def _open_clip_metadata() -> dict[str, Any]:
    return runpy.run_path(str(_package("open_clip") / "zero_shot_metadata.py"))


def _package(name: str) -> Path:
    """Found, not imported: either of them would bring in torch, for five seconds."""
    spec = importlib.util.find_spec(name)
    if not spec or not spec.origin:
        raise ModuleNotFoundError(f"No module named {name!r}")
    return Path(spec.origin).parent
