"""Classes in a tree. Only the leaves have prototypes, so an index and its answers keep the rest in their footers."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class Tree:
    """A hierarchy of classes. It is empty, and false, if the classes are a flat list."""

    parents: Mapping[str, str] = field(default_factory=dict)  # class id -> parent's id, for each class that has one
    names: Mapping[str, str] = field(default_factory=dict)  # class id -> names, for the inner classes

    def __bool__(self) -> bool:
        return bool(self.parents)

    def line(self, class_id: str) -> list[str]:
        """Returns the ids on the path from the top of the tree down to this class."""
        upward = [class_id]
        while upward[-1] in self.parents:
            upward.append(self.parents[upward[-1]])
        return upward[::-1]

    def footer(self) -> dict[str, str]:
        """Returns the footer fields that store the tree."""
        return {"tree": json.dumps(asdict(self))} if self else {}

    @classmethod
    def of(cls, footer: Mapping[str, str]) -> "Tree":
        """Reads the tree from a footer."""
        return cls(**json.loads(footer.get("tree", "{}")))
