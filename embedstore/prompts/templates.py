"""Prompt templates: the built-in sets, and the user's own."""

import re
from collections.abc import Sequence

from embedstore.errors import EmbedstoreError
from embedstore.prompts.imagenet import openai_templates
from embedstore.storage.locations import Location, absolute, storage_for
from embedstore.tables.reading import read_lines

PLACEHOLDER = re.compile(r"\{(?:label|c|)\}", re.IGNORECASE)
PARENT = re.compile(r"\{parent\}", re.IGNORECASE)
EITHER = re.compile(f"{PLACEHOLDER.pattern}|{PARENT.pattern}", re.IGNORECASE)

OPENAI = {"openai-80": "OPENAI_IMAGENET_TEMPLATES", "openai-7": "SIMPLE_IMAGENET_TEMPLATES"}
OURS = {
    "single": ["a photo of a {label}"],
    "bare": ["{label}"],
    "pets": [
        "a photo of a {label}, a type of pet",
        "a portrait of a pet {label}",
        "our {label} at home",
        "a {label}, a breed kept as a pet",
    ],
    "food": [
        "a plate of {label}",
        "{label}, as served in a restaurant",
        "a close-up of homemade {label}",
        "a photo of a dish called {label}",
    ],
    "aircraft": [
        "a {label} aircraft in flight",
        "a {label} aircraft on the runway",
        "a plane spotter's photo of a {label}",
        "a side view of a {label} airplane",
    ],
    "flowers": [
        "a {label} in bloom",
        "a close-up of a {label} flower",
        "a {label} flowering in a garden",
        "a botanical photo of a {label} blossom",
    ],
    "satellite": [
        "a satellite image of {label}",
        "an aerial view of {label}",
        "{label} seen from orbit",
        "a remote sensing tile that shows {label}",
    ],
    "documents": [
        "a scanned {label}",
        "a page of a {label}",
        "a photocopy of a {label} document",
        "a document of the type {label}",
    ],
}
SETS = (*OPENAI, *OURS)


def gather_templates(named: Location | None, given: Sequence[str] = ()) -> list[str]:
    """A set or a file, then those `given`. With neither, `openai-80`."""
    templates = [*(_read(named or "openai-80") if named or not given else []), *given]
    for template in templates:
        if not PLACEHOLDER.search(template):
            raise EmbedstoreError(f"The template {template!r} has no place for the class name. Add {{label}}.")
    return templates


def fill(template: str, name: str, parent: str = "") -> str:
    """A class without a parent is its own."""
    # A function, so that a backslash in the name stays one.
    prompt = EITHER.sub(lambda found: parent or name if PARENT.match(found[0]) else name, template)
    return " ".join(prompt.split())  # a pasted no-break space is a space


def _read(named: Location) -> list[str]:
    if (name := str(named).lower()) in SETS:
        return OURS.get(name) or openai_templates(OPENAI[name])
    if not storage_for(file := absolute(named)).exists(file):
        raise EmbedstoreError(f"{named} is neither a file nor a template set. The sets are: {', '.join(SETS)}.")
    if not (templates := list(read_lines(file))):
        raise EmbedstoreError(f"{file} is empty. Expected one template a line.")
    return templates
