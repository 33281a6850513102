"""A checkpoint's tensors by name, mapped from disk, so that the tower that is not wanted is never read."""

import pickle
import zipfile
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from embedstore.errors import EmbedstoreError, first_line


class Weights:
    def __init__(self, tensors: dict[str, torch.Tensor], prefix: str = "") -> None:
        self._tensors = tensors
        self._prefix = prefix

    @classmethod
    def open(cls, files: Sequence[Path]) -> "Weights":
        tensors: dict[str, torch.Tensor] = {}
        for file in files:
            try:
                if file.suffix == ".safetensors":
                    tensors |= load_file(file)
                else:
                    tensors |= torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            except (SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
                raise EmbedstoreError(f"{file} is damaged ({first_line(error)}). Download it again.") from error
        return cls(tensors)

    def __truediv__(self, name: str) -> "Weights":
        return Weights(self._tensors, f"{self._prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self:
            raise EmbedstoreError(f"The model has no tensor {self._prefix}{name}. Expected both towers of a CLIP.")
        return self._tensors[self._prefix + name]

    def pair(self, name: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        """A layer's weight, and its bias if it has one."""
        return self[f"{name}.weight"], self._tensors.get(f"{self._prefix}{name}.bias")
