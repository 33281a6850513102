"""ImageNet's class names and OpenAI's templates for them, read from the libraries that ship them."""

import functools
import importlib.util
import runpy
from pathlib import Path
from typing import Any


def openai_templates(name: str) -> list[str]:
    """Returns the set of templates that open_clip calls `name`. It keeps each as a function of the class name."""
    return [template("{label}") for template in _open_clip_metadata()[name]]


def imagenet_names() -> list[str]:
    """Returns OpenAI's names for the 1,000 classes of ImageNet, in order."""
    return list(_open_clip_metadata()["IMAGENET_CLASSNAMES"])


@functools.cache
def wordnet_names() -> dict[str, str]:
    """Returns a name for each WordNet id, such as `tench` for `n01440764`."""
    folder = _package_folder("timm") / "data" / "_info"
    names = {}
    for line in (folder / "imagenet_synset_to_lemma.txt").read_text("utf-8").splitlines():
        synset, lemmas = line.split("\t")
        names[synset] = lemmas.partition(",")[0]
    # ImageNet's 1,000 get OpenAI's names, which tell the crane that is a bird from the one that is a machine.
    imagenet_synsets = (folder / "imagenet_synsets.txt").read_text("utf-8").split()
    names.update(zip(imagenet_synsets, imagenet_names(), strict=True))
    return names


@functools.cache
def _open_clip_metadata() -> dict[str, Any]:
    return runpy.run_path(str(_package_folder("open_clip") / "zero_shot_metadata.py"))


def _package_folder(name: str) -> Path:
    """Finds a package without importing it. Both timm and open_clip would bring in torch, for five seconds."""
    spec = importlib.util.find_spec(name)
    if not spec or not spec.origin:
        raise ModuleNotFoundError(f"No module named {name!r}")
    return Path(spec.origin).parent
