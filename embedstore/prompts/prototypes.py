"""Checks the classes, backgrounds and templates, and then makes them into an index."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from embedstore.errors import EmbedstoreError
from embedstore.formats.footer import Space
from embedstore.formats.index import Index, is_index, read_index
from embedstore.formats.store.reader import Snapshot
from embedstore.formats.tree import Tree
from embedstore.prompts.classes import Class, described, gather_backgrounds, gather_classes
from embedstore.prompts.complements import Complements
from embedstore.prompts.ensemble import Ensemble, can_approximate, count_prompts, prompts_of
from embedstore.prompts.example_folders import with_examples
from embedstore.prompts.negation import log_reading, unquoted
from embedstore.prompts.rebuild import backgrounds_of, classes_of, index_named_as, warn_of_lost_examples
from embedstore.prompts.templates import gather_templates, plainest_template
from embedstore.prompts.trees import arrange
from embedstore.prompts.vocabulary import embed_vocabulary, with_vocabulary
from embedstore.storage.locations import Location, absolute, listed


@dataclass(frozen=True)
class Prompts:
    """Everything that an index is built from, apart from the model."""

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
        store: Snapshot | None = None,
        examples: Sequence[Location] = (),
        tree: bool = False,
        allow_none: bool = False,
    ) -> "Prompts":
        """Reads and checks the options of build-prototypes. `templates` is a set or a file, and `template` a list.

        If `classes` is an index, its templates, backgrounds and `allow_none` are the defaults.
        """
        earlier = index_named_as(classes)
        if earlier:
            named = classes_of(earlier)
            template = template if templates or template else earlier.templates
            background = background or backgrounds_of(earlier)
            allow_none = allow_none or earlier.allow_none
        else:
            named = gather_classes(classes, store) if classes or not examples else []
        all_templates = gather_templates(templates, listed(template))
        all_classes = [replace(class_, id=unquoted(class_.id)) for class_ in named]
        if examples:
            all_classes = with_examples(all_classes, examples)
        if earlier:
            warn_of_lost_examples(earlier, all_classes)
        leaves, class_tree = arrange(all_classes, all_templates, by_slashes=tree)
        backgrounds = gather_backgrounds(listed(background), leaves)
        prompts = cls(leaves, backgrounds, all_templates, class_tree, allow_none)
        shown = [described(row) for row in prompts.text_rows]
        count_prompts(shown, all_templates)  # refuses too many before a model is loaded
        for class_ in shown:
            for name in class_.names:
                log_reading(name)
        return prompts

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
        """Gathers the prompts for a command that takes either an index or classes. Returns None if it got an index."""
        indexes = listed(index) if index else []
        is_list = isinstance(index, list | tuple)
        if is_list and indexes and not any(is_index(absolute(path)) for path in indexes):
            raise EmbedstoreError(f"{indexes[0]} is not an index. An index is a path: give a list of names as classes.")
        has_prompt_options = classes or templates or template or background
        if (index and has_prompt_options) or not (index or classes):
            raise EmbedstoreError("Give either --index, or classes: --class NAME for each, or --classes FILE.")
        if not index:
            return cls.gather(classes, templates, template, background, allow_none=allow_none)
        if allow_none:
            for path in indexes:
                if not read_index(path).allow_none:
                    raise EmbedstoreError(f"{path} was built without --allow-none. Give that to build-prototypes.")
        return None

    @property
    def text_rows(self) -> list[Class]:
        """The classes that are not defined by example images, and then the backgrounds."""
        return [class_ for class_ in self.classes if not class_.examples] + self.backgrounds

    def first_prompts(self) -> list[str]:
        """Returns the prompts to show the user: those of the first class, if any, in the plainest template."""
        template = plainest_template(self.templates)
        first_rows = [described(row) for row in self.text_rows[:1]]
        return prompts_of(Complements(first_rows).to_encode[:1], [template])

    def index(self, space: Space, ensemble: Ensemble, *, fast: bool = False) -> Index:
        """Returns an index that is ready to classify. No class may have examples."""
        index = self.text_index(space, ensemble, fast=fast)
        if self.allow_none:
            return with_vocabulary(index, ensemble.encoder, allow_none=True)
        return index

    def text_index(self, space: Space, ensemble: Ensemble, *, fast: bool = False) -> Index:
        """Encodes the prompts, and returns an index with the `text_rows` and no rule for "none of these"."""
        rows = self.text_rows
        complements = Complements([described(row) for row in rows])
        approximate = fast and can_approximate(complements.to_encode, self.templates)
        build_prototypes = ensemble.approximate if approximate else ensemble.exact
        encoded = np.empty((0, space.dimension), np.float32)
        if rows:
            encoded = build_prototypes(complements.to_encode, self.templates)
        index = Index(
            space,
            ids=[row.id for row in rows],
            names=["|".join(map(unquoted, row.names)) for row in rows],
            prototypes=encoded,
            bias=np.zeros(len(rows), np.float32),
            background=np.arange(len(rows)) >= len(rows) - len(self.backgrounds),
            templates=self.templates,
            temperature=ensemble.encoder.temperature,
            approximate=approximate,
            tree=self.tree,
            descriptions={class_.id: class_.description for class_ in self.classes if class_.description},
        )
        return complements.apply(index, lambda: embed_vocabulary(ensemble.encoder))
