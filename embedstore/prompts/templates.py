"""Prompt templates: the built-in sets, and the user's own."""

import re
from collections.abc import Sequence

from embedstore.errors import EmbedstoreError
from embedstore.prompts.imagenet import openai_templates
from embedstore.storage.locations import Location, absolute, storage_for
from embedstore.tables.reading import read_lines

LABEL_PLACEHOLDER = re.compile(r"\{(?:label|c|)\}", re.IGNORECASE)  # {label}, {c} or {}
PARENT_PLACEHOLDER = re.compile(r"\{parent\}", re.IGNORECASE)
ANY_PLACEHOLDER = re.compile(f"{LABEL_PLACEHOLDER.pattern}|{PARENT_PLACEHOLDER.pattern}", re.IGNORECASE)

# OpenAI's sets, each with the name that open_clip keeps it under.
OPENAI_SETS = {"openai-80": "OPENAI_IMAGENET_TEMPLATES", "openai-7": "SIMPLE_IMAGENET_TEMPLATES"}
OUR_SETS = {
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
SETS = (*OPENAI_SETS, *OUR_SETS)
DEFAULT_SET = "openai-80"


def gather_templates(set_or_file: Location | None, extra: Sequence[str] = ()) -> list[str]:
    """Returns the templates of a set or a file, followed by `extra`. With neither, it returns the default set."""
    templates = []
    if set_or_file or not extra:
        templates += _read_templates(set_or_file or DEFAULT_SET)
    templates += extra
    for template in templates:
        if not LABEL_PLACEHOLDER.search(template):
            raise EmbedstoreError(f"The template {template!r} has no place for the class name. Add {{label}}.")
    return templates


def plainest_template(templates: Sequence[str]) -> str:
    """Returns the shortest template that begins with "a photo of", or the shortest of all if none does."""
    photo_templates = [template for template in templates if template.lower().startswith("a photo of ")]
    return min(photo_templates or templates, key=len)


def fill(template: str, name: str, parent: str = "") -> str:
    """Puts a class's name and its parent's into a template. A class without a parent stands in for its parent."""

    # A function rather than a string, so that a backslash in the name stays one.
    def replacement(placeholder: re.Match[str]) -> str:
        if parent and PARENT_PLACEHOLDER.match(placeholder[0]):
            return parent
        return name

    prompt = ANY_PLACEHOLDER.sub(replacement, template)
    return " ".join(prompt.split())  # a pasted no-break space is a space


def _read_templates(set_or_file: Location) -> list[str]:
    """Returns the templates of a built-in set, or of a file with one on each line."""
    name = str(set_or_file).lower()
    if name in OUR_SETS:
        return OUR_SETS[name]
    if name in OPENAI_SETS:
        return openai_templates(OPENAI_SETS[name])
    file = absolute(set_or_file)
    if not storage_for(file).exists(file):
        raise EmbedstoreError(f"{set_or_file} is neither a file nor a template set. The sets are: {', '.join(SETS)}.")
    templates = list(read_lines(file))
    if not templates:
        raise EmbedstoreError(f"{file} is empty. Expected one template a line.")
    return templates
