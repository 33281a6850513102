"""What the values of the user's columns cannot tell: which of them `attach` has set or dropped, and which manifests
have been joined. As with labels, a source never undoes what the user did."""

import json
from dataclasses import asdict, dataclass, field

from embedstore.files.locations import storage_for


@dataclass
class History:
    columns: dict[str, str] = field(default_factory=dict)  # name in lower case -> "attached" or "dropped"
    manifests: dict[str, list[str | int]] = field(default_factory=dict)  # uri -> its stamp, and its number of rows

    @classmethod
    def of(cls, root: str) -> "History":
        storage, file = storage_for(root), _file(root)
        return cls(**json.loads(storage.read(file))) if storage.exists(file) else cls()

    def was(self, fate: str, name: str) -> bool:
        return self.columns.get(name.lower()) == fate

    def save(self, root: str) -> None:
        with storage_for(root).writing(_file(root)) as stream:
            stream.write(json.dumps(asdict(self)).encode())


def _file(root: str) -> str:
    return f"{root}/metadata/.history.json"
