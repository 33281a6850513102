"""Classes in a tree. Only the leaves have prototypes, so an index and its answers keep the rest in their footers."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field


@dataclass(frozen=True)
class Tree:
    parents: Mapping[str, str] = field(default_factory=dict)  # by id, of each class that has one
    names: Mapping[str, str] = field(default_factory=dict)  # by id, of the inner classes

    def __bool__(self) -> bool:
        return bool(self.parents)

    def line(self, key: str) -> list[str]:
        """From the top of the tree down to that class."""
        line = [key]
        while line[-1] in self.parents:
            line.append(self.parents[line[-1]])
        return line[::-1]

    def footer(self) -> dict[str, str]:
        return {"tree": json.dumps(asdict(self))} if self else {}

    @classmethod
    def of(cls, footer: Mapping[str, str]) -> "Tree":
        return cls(**json.loads(footer.get("tree", "{}")))
