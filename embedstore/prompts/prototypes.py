"""Classes, backgrounds and templates: checked first, and then made into an index."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embedstore.errors import EmbedstoreError
from embedstore.formats.footer import Space
from embedstore.formats.index import Index, is_index, read_index
from embedstore.formats.store.reader import Store
from embedstore.formats.tree import Tree
from embedstore.prompts.classes import Class, backgrounds, gather_classes
from embedstore.prompts.ensemble import Ensemble, can_approximate, count_prompts, prompts_of
from embedstore.prompts.templates import gather_templates
from embedstore.prompts.trees import arrange
from embedstore.prompts.vocabulary import with_vocabulary
from embedstore.storage.locations import Location, absolute, listed


@dataclass(frozen=True)
class Prompts:
    classes: list[Class]
    backgrounds: list[Class]
    templates: list[str]
    tree: Tree
    allow_none: bool = False

    @classmethod
    def gather(
        cls,
        classes: Location | Sequence[Location] | None,
        templates: Location | None,
        template: Sequence[str],
        background: Sequence[str],
        *,
        store: Store | None = None,
        tree: bool = False,
        allow_none: bool = False,
    ) -> "Prompts":
        texts = gather_templates(templates, listed(template))
        chosen, above = arrange(gather_classes(classes, store), texts, by_slashes=tree)
        others = backgrounds(listed(background), chosen)
        count_prompts(chosen + others, texts)
        return cls(chosen, others, texts, above, allow_none)

    @classmethod
    def unless(
        cls,
        index: Location | Sequence[Location] | None,
        classes: Location | Sequence[Location] | None,
        templates: Location | None,
        template: Sequence[str],
        background: Sequence[str],
        allow_none: bool,
    ) -> "Prompts | None":
        """For those who take either an index or what to build one from."""
        indexes = listed(index) if index else []
        if isinstance(index, list | tuple) and indexes and not any(is_index(absolute(each)) for each in indexes):
            raise EmbedstoreError(f"{indexes[0]} is not an index. An index is a path: give a list of names as classes.")
        if bool(index) == bool(classes) or (index and (templates or template or background)):
            raise EmbedstoreError("Give either --index, or classes: --class NAME for each, or --classes FILE.")
        for each in indexes if allow_none else ():
            if not read_index(each).allow_none:
                raise EmbedstoreError(f"{each} was built without --allow-none. Give that to build-prototypes.")
        return None if index else cls.gather(classes, templates, template, background, allow_none=allow_none)

    def examples(self) -> list[str]:
        texts = self.templates
        return [prompts_of([each], [texts[n % len(texts)]])[0] for n, each in enumerate(self.classes[:3])]

    def index(self, space: Space, ensemble: Ensemble, *, fast: bool = False) -> Index:
        rows = self.classes + self.backgrounds
        approximate = fast and can_approximate(rows, self.templates)
        index = Index(
            space,
            ids=[each.id for each in rows],
            names=["|".join(each.names) for each in rows],
            prototypes=(ensemble.approximate if approximate else ensemble.exact)(rows, self.templates),
            bias=np.zeros(len(rows), np.float32),
            background=np.arange(len(rows)) >= len(self.classes),
            templates=self.templates,
            temperature=ensemble.encoder.temperature,
            approximate=approximate,
            tree=self.tree,
        )
        return with_vocabulary(index, ensemble.encoder, allow_none=True) if self.allow_none else index
