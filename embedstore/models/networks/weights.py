"""Reads a checkpoint's tensors by name. They are mapped from disk, so a tower that is not wanted is never read."""

import json
import pickle
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from embedstore.errors import EmbedstoreError, first_line

NUMPY_TYPES = {"F32": "<f4", "F16": "<f2", "I64": "<i8"}  # by their names in a safetensors file


class Weights:
    """Holds tensors by name. `weights / "encoder"` is a view of those whose names start with `encoder.`."""

    def __init__(self, tensors: Mapping[str, Any], prefix: str = "") -> None:
        self._tensors = tensors
        self._prefix = prefix

    @classmethod
    def for_torch(cls, files: Sequence[Path]) -> "Weights":
        """Opens safetensors files or torch's pickles as torch tensors."""
        import torch
        from safetensors.torch import load_file

        tensors: dict[str, torch.Tensor] = {}
        for file in files:
            try:
                if file.suffix == ".safetensors":
                    tensors |= load_file(file)
                else:
                    saved = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
                    tensors |= saved.get("state_dict", saved)  # a training run's checkpoint holds more
            except (SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
                raise _damaged(file, error) from error
        return cls(tensors)

    @classmethod
    def for_numpy(cls, files: Sequence[Path]) -> "Weights":
        """Maps the arrays. safetensors' own NumPy reader would copy them, and a vocabulary alone can be 1 GB."""
        arrays = {}
        for file in files:
            data = np.asarray(np.memmap(file, np.uint8, "r"))
            # A safetensors file is the header's length in 8 bytes, the header in JSON, and then the tensors.
            header_end = 8 + int(data[:8].view("<u8")[0])
            header = json.loads(data[8:header_end].tobytes())
            header.pop("__metadata__", None)
            for name, entry in header.items():
                start, end = entry["data_offsets"]
                values = data[header_end + start : header_end + end].view(NUMPY_TYPES[entry["dtype"]])
                arrays[name] = values.reshape(entry["shape"])
        return cls(arrays)

    def renamed(self, rules: Mapping[str, str]) -> "Weights":
        """Applies each rule, a regular expression and its replacement. A name that then ends in `.T` is transposed."""
        tensors = {}
        for name, tensor in self._tensors.items():
            for pattern, replacement in rules.items():
                name = re.sub(pattern, replacement, name)
            if name.endswith(".T"):
                tensors[name.removesuffix(".T")] = tensor.T
            else:
                tensors[name] = tensor
        return Weights(tensors)

    def __truediv__(self, name: str) -> "Weights":
        return Weights(self._tensors, f"{self._prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise EmbedstoreError(f"The model has no tensor {self._prefix}{name}. Expected both towers of a CLIP.")
        return self._tensors[self._prefix + name]

    def pair(self, name: str) -> tuple[Any, Any]:
        """Returns a layer's weight, and its bias or None."""
        return self[f"{name}.weight"], self._tensors.get(f"{self._prefix}{name}.bias")


def numpy_can_read(files: Sequence[Path]) -> bool:
    """Says whether `Weights.for_numpy` can open the files. NumPy has no bfloat16, and cannot read torch's pickles."""
    for file in files:
        if file.suffix != ".safetensors":
            return False
        try:
            with safe_open(file, "numpy") as tensors:
                types = {tensors.get_slice(name).get_dtype() for name in list(tensors.keys())}
        except SafetensorError as error:
            raise _damaged(file, error) from error
        if not types <= NUMPY_TYPES.keys():
            return False
    return True


def _damaged(file: Path, error: Exception) -> EmbedstoreError:
    return EmbedstoreError(f"{file} is damaged ({first_line(error)}). Download it again.")
