"""Lets open_clip itself run those of its towers that are not plain transformers."""

from collections.abc import Sequence
from typing import Any

import open_clip
from torch import Tensor

from embedstore.errors import EmbedstoreError, first_line
from embedstore.models.engine import Engine
from embedstore.models.family import Checkpoint, require_tokenizer
from embedstore.models.hub_cache import config_folder
from embedstore.models.networks.vision import Normalise
from embedstore.models.networks.weights import Weights
from embedstore.models.tokenizer import quiet_transformers
from embedstore.vectors import Vectors

TINY_TEXT_CONFIG = {"layers": 1, "width": 8, "heads": 1, "vocab_size": 8}  # replaces an unwanted text tower


def _load(checkpoint: Checkpoint, *, with_text: bool) -> Any:
    """Loads open_clip's model. Without `with_text`, a text tower that comes from the hub is left out."""
    name = f"local-dir:{checkpoint.folder}"
    text_config = checkpoint.settings["text_cfg"]
    backbone = text_config.get("hf_model_name")
    try:
        with quiet_transformers():
            if not backbone:
                return open_clip.create_model(name, require_pretrained=True).eval()
            if with_text:  # given a name and not a folder, open_clip would ask the hub at every start
                on_disk = {"hf_model_name": str(config_folder(backbone)), "hf_model_pretrained": False}
                return open_clip.create_model(name, require_pretrained=True, text_cfg=text_config | on_disk).eval()
        model = open_clip.create_model(name, load_weights=False, text_cfg=TINY_TEXT_CONFIG)
        weights = Weights.for_torch(checkpoint.weights) / "visual"
        model.visual.load_state_dict({key: weights[key] for key in model.visual.state_dict()})
        return model.eval()
    except Exception as error:  # open_clip's, timm's, transformers' or the hub's
        raise EmbedstoreError(f"open_clip cannot load {checkpoint.space.model}: {first_line(error)}") from error


class OpenClipVision:
    """Embeds images with open_clip's own module. It is an `ImageTower`."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        self._engine = engine
        self._normalise = Normalise(checkpoint.preprocess, engine.device)
        self._visual = _load(checkpoint, with_text=False).visual.to(engine.device)

    def __call__(self, pixels: Tensor, fast: bool = False) -> Tensor:
        with self._engine.autocast():
            output = self._visual(self._normalise(pixels).permute(0, 3, 1, 2))
        pooled: Tensor = output[0] if isinstance(output, tuple) else output  # CoCa also returns its tokens
        return pooled


class BytePairTokenizer:
    """Wraps OpenAI's tokenizer, whose vocabulary comes with open_clip and not with a checkpoint."""

    pad_id = 0

    def __init__(self) -> None:
        self._tokenizer = open_clip.SimpleTokenizer()

    def encode(self, prompts: Sequence[str], length: int) -> list[list[int]]:
        padded = self._tokenizer(list(prompts), context_length=length)
        return [ids[: ids.argmax() + 1].tolist() for ids in padded]  # the end token has the highest id


class OpenClipText:
    """Embeds prompts with open_clip's own module. It is a `TextTower`."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine) -> None:
        if checkpoint.settings["text_cfg"].get("hf_tokenizer_name"):
            require_tokenizer(checkpoint.folder)
        self._engine = engine
        self._model = _load(checkpoint, with_text=True)
        del self._model.visual
        self._model.to(engine.device)
        with quiet_transformers():
            self._tokenizer = open_clip.get_tokenizer(f"local-dir:{checkpoint.folder}")
        self.length = self._tokenizer.context_length
        self.temperature = float(self._model.logit_scale.detach().neg().exp())
        bias = getattr(self._model, "logit_bias", None)
        self.offset = None if bias is None else float(bias.detach())

    def tokens(self, prompts: Sequence[str]) -> list[list[int]]:
        return list(self._tokenizer(list(prompts)).tolist())

    def too_long(self, prompts: Sequence[str]) -> list[bool]:
        """Says which prompts are cut short: those whose ids change once there is room for one more token."""
        longer_ids = self._tokenizer(list(prompts), context_length=self.length + 1)
        ids = self._tokenizer(list(prompts))
        differs = (ids != longer_ids[:, :-1]).any(1)
        return list(differs.tolist())

    def __call__(self, prompts: Sequence[str]) -> Vectors:
        ids = self._tokenizer(list(prompts)).to(self._engine.device)
        with self._engine.autocast():
            return self._engine.to_numpy(self._model.encode_text(ids))
