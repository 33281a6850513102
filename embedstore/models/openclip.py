"""Both towers of an open_clip checkpoint, run by open_clip itself."""

from collections.abc import Sequence
from typing import Any

import open_clip
from torch import Tensor

from embedstore.models.checkpoint import Checkpoint
from embedstore.models.engine import Engine


def _load(checkpoint: Checkpoint) -> Any:
    return open_clip.create_model(f"local-dir:{checkpoint.folder}", require_pretrained=True).eval()


class OpenClipVision:
    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        self._engine = engine
        self._visual = _load(checkpoint).visual.to(engine.device)

    def __call__(self, pixels: Tensor) -> Tensor:
        with self._engine.autocast():
            output = self._visual(pixels.permute(0, 3, 1, 2).float())
        pooled: Tensor = output[0] if isinstance(output, tuple) else output  # CoCa also returns its tokens
        return pooled


class OpenClipText:
    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        self._engine = engine
        self._model = _load(checkpoint)
        del self._model.visual
        self._model.to(engine.device)
        self._tokenizer = open_clip.get_tokenizer(f"local-dir:{checkpoint.folder}")
        self.length = self._tokenizer.context_length
        self.temperature = float(self._model.logit_scale.detach().neg().exp())

    def too_long(self, prompts: Sequence[str]) -> list[bool]:
        """A prompt that was cut reads differently once it is given room for one more token."""
        roomier = self._tokenizer(list(prompts), context_length=self.length + 1)
        return list((self._tokenizer(list(prompts)) != roomier[:, :-1]).any(1).tolist())

    def __call__(self, prompts: Sequence[str]) -> Tensor:
        with self._engine.autocast():
            vectors: Tensor = self._model.encode_text(self._tokenizer(list(prompts)).to(self._engine.device))
        return vectors
