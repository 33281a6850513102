"""Reads English negations, such as "no dog" or "a street without cars".

A model takes "no dog" for a text about dogs. So it is shown only the things that a negation names, and the negation is
applied to their scores. Words in quotes, and names such as "no parking sign", are not negations.
"""

import logging
import re
from dataclasses import dataclass

log = logging.getLogger(__name__)

QUOTED = r"""["“][^"“”]+["”]|(?<!\w)['\u2018][^'\u2018\u2019]+['\u2019](?!\w)"""
NEGATOR = re.compile(
    r"(?<![\w-])(?:(?:no|not|non|without|neither)[\s_-]+|(?:is|are|does|do)n['\u2019]t\s+)(?=\S)", re.IGNORECASE
)
# Names and idioms that contain a negator. "No stop sign" is a negation, and "no parking sign" is a kind of sign.
FIXED_NAME = re.compile(
    r"""\b(?:
        no[\s_-]+(?!(?:stop|road|street|traffic|neon|warning|exit|yield|shop|speed|visible|a)\b)
            (?:(?!(?:no|or|and|on|in|at|near|with)\b)[\w-]+\s+){1,3}(?:sign|symbol|zone|notice)s?
        | (?:an?|the)\s+no(?=[\s-])
        | no[\s_-]+(?:parking(?!\s+(?:lot|meter|space))|entry|passing|overtaking|stopping|trespassing|waiting
            |(?:u|left|right)[\s-]turn|bake|knead|man['\u2019]?s\s+land|\d+)
        | non[\s_-]+(?:stick|slip|fiction|alcoholic|woven|dairy|profit|stop)
        | do\s+not\s+(?:enter|disturb|cross|touch)
        | (?:forget|touch)\s+me\s+not
        | not\s+only
    )\b""",
    re.IGNORECASE | re.VERBOSE,
)
LITERAL = re.compile(f"{QUOTED}|{FIXED_NAME.pattern}", FIXED_NAME.flags)
# The words that only join a negator to what comes before it, as in "a street that has no cars".
TRAILING_LINKS = re.compile(
    r"(?:[\s,;:(]|\b(?:with|but|and|or|that|which|who|where|there|is|are|has|have|having|does|do|shows?|showing"
    r"|contains?|containing|of|an?|the)\b)+$",
    re.IGNORECASE,
)
LEADING_LINKS = re.compile(r"^(?:(?:any|of|have|having|show|showing|contain|containing)\s+)+", re.IGNORECASE)
ANY_IMAGE = re.compile(
    r"(?:(?:an?|the|all|any)\s+)?(?:(?:photo|photograph|image|picture)s?|anything|everything|something|it|this)",
    re.IGNORECASE,
)
ALTERNATIVES = re.compile(r",?\s+(?:or|nor)\s+|,\s+", re.IGNORECASE)
CONTRAST = re.compile(r",?\s+but\s+", re.IGNORECASE)


@dataclass(frozen=True)
class Negation:
    """What a text asks for: an image of `subject`, or any image if that is empty, that shows nothing of `absent`."""

    subject: str
    absent: tuple[str, ...]

    def __str__(self) -> str:
        things = " or ".join(map(repr, self.absent))
        if self.subject:
            return f"{self.subject!r} without {things}"
        return f"anything but {things}"


def parse_negation(text: str) -> Negation | None:
    """Returns the negation in a text, or None if the text is to be taken literally."""
    negators = _negators(text)
    if not negators:
        return None
    subjects = [_without_links(text[: negators[0].start()])]
    absent = []
    ends = [negator.start() for negator in negators[1:]] + [len(text)]
    for negator, end in zip(negators, ends, strict=True):
        phrase, *contrasts = CONTRAST.split(_without_links(text[negator.end() : end]))
        subjects += contrasts  # "not a dog but a cat"
        if negator[0].lower().startswith("non"):
            subjects.append(phrase.partition(" ")[2])  # a "non-red car" is still a car
        absent += ALTERNATIVES.split(LEADING_LINKS.sub("", phrase))

    absent = [thing for thing in absent if thing]
    if not absent:
        return None
    subject = " ".join(words for words in subjects if words and not ANY_IMAGE.fullmatch(words))
    return Negation(subject, tuple(dict.fromkeys(absent)))


def unquoted(text: str) -> str:
    """Removes the quotes around a whole text, if they are there to keep a negator literal."""
    if NEGATOR.search(text) and re.fullmatch(QUOTED, text.strip()):
        return text.strip()[1:-1]
    return text


def log_reading(text: str) -> None:
    """Tells the user how a text with a negator is read."""
    if negation := parse_negation(text):
        log.info("Reading %r as %s. For the words themselves, put them in quotes: '\"%s\"'", text, negation, text)
    elif NEGATOR.search(text):
        log.info("Reading %r as a name, and not as a negation.", unquoted(text))


def _negators(text: str) -> list[re.Match[str]]:
    """Returns the negators that are neither in quotes nor part of a name."""
    negators = list(NEGATOR.finditer(text))
    if not negators:
        return []
    literal_spans = [range(*literal.span()) for literal in LITERAL.finditer(text)]
    return [negator for negator in negators if not any(negator.start() in span for span in literal_spans)]


def _without_links(phrase: str) -> str:
    return TRAILING_LINKS.sub("", phrase.rstrip(" .!?)")).strip()
