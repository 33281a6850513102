"""build-prototypes: class names and templates to an index."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from embedstore.errors import a_few, check_choice
from embedstore.files.locations import Location, listed
from embedstore.formats.index import Index, write_index
from embedstore.formats.store.reader import Store
from embedstore.models import PRECISIONS
from embedstore.models.checkpoint import DEFAULT_MODEL, checkpoint_for, open_checkpoint
from embedstore.models.text_encoder import PromptEncoder
from embedstore.prompts.classes import backgrounds, gather_classes
from embedstore.prompts.ensemble import count_prompts, ensemble, prompts_of
from embedstore.prompts.templates import gather_templates

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PrototypeSummary:
    classes: int
    templates: int
    prompts: int
    encoded: int
    """The prompts that were not in the cache."""


def build_prototypes(
    *,
    out: Location,
    classes: Location | None = None,
    class_names: Sequence[str] = (),
    store: Location | None = None,
    templates: Location | None = None,
    template: Sequence[str] = (),
    background: Sequence[str] = (),
    model: Location | None = None,
    average: str = "unit",
    device: str = "auto",
    precision: str = "auto",
    progress: Callable[[int, int], None] | None = None,
) -> PrototypeSummary:
    """Write the index `out`, with a prototype for each class: the mean of its names in every template.

    The classes are those of the file `classes` and of `class_names`, or else the labels of `store`, which also
    decides the model. `templates` is a set's name or a file, and `template` adds single ones. An image that is
    nearer to a `background` than to every class is not `accepted`.
    """
    check_choice("average", average, ("unit", "raw"))
    check_choice("precision", precision, PRECISIONS)
    opened = Store.open(store) if store else None
    chosen = gather_classes(classes, listed(class_names), opened)
    texts = gather_templates(templates, listed(template))
    rows = chosen + backgrounds(listed(background), chosen)
    if (prompts := count_prompts(rows, texts)) > 50_000:
        log.warning("%s prompts may take hours on a CPU. --templates openai-7 needs fewer.", f"{prompts:,}")
    if opened:
        checkpoint = checkpoint_for(opened.space, model, holder=opened.root)
    else:
        checkpoint = open_checkpoint(str(model or DEFAULT_MODEL))

    examples = [prompts_of([each], [texts[n % len(texts)]])[0] for n, each in enumerate(chosen[:3])]
    log.info("Prompts such as %s", a_few(examples))
    encoder = PromptEncoder(checkpoint, device=device, precision=precision)
    index = Index(
        checkpoint.space,
        ids=[each.id for each in rows],
        names=["|".join(each.names) for each in rows],
        prototypes=ensemble(rows, texts, encoder, raw=average == "raw", progress=progress),
        bias=np.zeros(len(rows), np.float32),
        background=np.arange(len(rows)) >= len(chosen),
        templates=texts,
        temperature=encoder.temperature,
    )
    write_index(index, out)
    return PrototypeSummary(len(chosen), len(texts), prompts, encoder.encoded)
