"""Loads a model's tokenizer, without transformers where that gives the same ids.

transformers takes about 7 s to import and to load SigLIP 2's tokenizer, and SentencePiece takes 0.1 s.
"""

import json
import re
import string
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from embedstore.errors import EmbedstoreError, first_line
from embedstore.models.family import Tokenizer, read_json, require_tokenizer
from embedstore.storage.cache import Cache

Clean = Callable[[str], str]

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
PUNCTUATION = re.compile(
    r"""
    (?P<in_name>
        [#$%*+<=>@\\^~]                 # C++, C#, 5%, <5 mm
      | (?<=\d) [-.,:] (?=\d)           # 3.5, 16:9, 3-5
      | (?<=[\w+]) [&/] (?=[\w-])       # R&B, 1/2, +/-
      | (?<![\w.-]) - (?=[.$]?\d)       # -5
      | (?<![\w.)"']) \. (?=\w)         # .22, .NET
      | (?<=[\w+]) - (?![\w-])          # the blood group A-
      | (?<=\d) ['"]+ (?![^\W\dx])      # 5' and 5", but not 1990's
    )
    | [!"&'(),\-./:;?\[\]`{|}]
    """,
    re.VERBOSE,
)
QUOTATION = re.compile(r"""(?<![^\s(])(['"])(.*?)\1(?![\w'"])""")
TAG = re.compile(r"<([^\s<>]+)>")  # as special tokens are written
# The first SigLIP was trained without any punctuation. These are its tokenizers, in transformers and in open_clip.
TOKENIZERS_WITHOUT_PUNCTUATION = ("SiglipTokenizer", "T5Tokenizer", "T5TokenizerFast")
SENTENCEPIECE_FILES = {"GemmaTokenizer": "tokenizer.model", "SiglipTokenizer": "spiece.model"}
TOKENIZER_FILES = ("*token*", "*.model", "vocab.*", "merges.txt", "config.json")


def canonical(prompt: str) -> str:
    """Returns the prompt in lower case, with only the punctuation that is part of a name, as in `3.5 mm` or `C++`.

    SigLIP misreads the capitals and the full stop of a prompt like "Pink Primrose."
    """
    text = prompt.replace("_", " ")
    text = QUOTATION.sub(r"\2", text)  # or the closing mark of "route 66" would be read as inches
    text = PUNCTUATION.sub(r"\g<in_name>", text)
    text = TAG.sub(r" \1 ", text)
    return " ".join(text.lower().split())


def _without_punctuation(clean: Clean, prompt: str) -> str:
    """Cleans the prompt, and then deletes the punctuation that `clean` has kept."""
    return " ".join(clean(prompt).translate(NO_PUNCTUATION).split())


def load_tokenizer(folder: Path, clean: Clean = str) -> Tokenizer:
    """Loads the tokenizer in a model's folder. It passes each prompt through `clean` first."""
    require_tokenizer(folder)
    config = read_json(folder / "tokenizer_config.json")
    tokenizer_class = config.get("tokenizer_class", "")
    model_file = SENTENCEPIECE_FILES.get(tokenizer_class)
    is_canonical = clean is canonical
    if clean is not str and tokenizer_class in TOKENIZERS_WITHOUT_PUNCTUATION:
        clean = partial(_without_punctuation, clean)
    # Canonical text can hold no special token such as <eos>, which transformers would treat in its own way.
    if model_file and (folder / model_file).exists() and is_canonical and _has_plain_settings(config):
        return SentencePieceTokenizer(folder / model_file, config, clean)
    return FastTokenizer.cached(folder, clean) or _load_and_cache(folder, clean)


class SentencePieceTokenizer:
    """Tokenizes for SigLIP and SigLIP 2, with SentencePiece alone."""

    def __init__(self, file: Path, config: dict[str, Any], clean: Clean) -> None:
        from sentencepiece import SentencePieceProcessor

        try:
            self._model = SentencePieceProcessor(str(file))
        except (OSError, RuntimeError) as error:
            raise EmbedstoreError(f"Cannot load the tokenizer {file}: {first_line(error)}") from error
        self._clean = clean
        self._end_id: int = self._model.piece_to_id(config["eos_token"])
        self.pad_id: int = self._model.piece_to_id(config["pad_token"])
        # Runs of "▁" are the only added tokens that canonical text can hold. transformers cuts a text at them.
        runs = sorted((token for token in _added_tokens(config) if set(token) == {"▁"}), reverse=True)
        self._separator = re.compile(f"({'|'.join(runs)})") if runs else None

    def encode(self, prompts: Sequence[str], length: int) -> list[list[int]]:
        sequences = []
        for prompt in prompts:
            text = self._clean(prompt)
            pieces = self._separator.split(text) if self._separator else [text]
            ids = [token for piece in pieces for token in self._model.encode(piece)]
            sequences.append([*ids[: length - 1], self._end_id])
        return sequences


class FastTokenizer:
    """Runs the `tokenizers` object that transformers built. That is cached, so transformers runs only once."""

    def __init__(self, definition: str, pad_id: int, clean: Clean) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        self._tokenizer.no_padding()
        self._clean = clean
        self.pad_id = pad_id

    @classmethod
    def cached(cls, folder: Path, clean: Clean) -> "FastTokenizer | None":
        """Returns the folder's tokenizer from the cache, or None if it is not there."""
        key = _cache_key(folder)
        if saved := Cache("tokenizers").get([key]).get(key):
            pad_id, _, definition = saved.decode().partition(" ")
            return cls(definition, int(pad_id), clean)
        return None

    def encode(self, prompts: Sequence[str], length: int) -> list[list[int]]:
        self._tokenizer.enable_truncation(length)
        # One at a time, since a batch would start threads, and the library then warns in every forked child.
        return [self._tokenizer.encode(self._clean(prompt)).ids for prompt in prompts]


class TransformersTokenizer:
    """Runs transformers' own tokenizer: on first use, and always for the few that it implements in Python."""

    def __init__(self, tokenizer: Any, clean: Clean) -> None:
        self._tokenizer = tokenizer
        self._clean = clean
        self.pad_id: int = tokenizer.pad_token_id or 0

    def encode(self, prompts: Sequence[str], length: int) -> list[list[int]]:
        texts = [self._clean(prompt) for prompt in prompts]
        return list(self._tokenizer(texts, truncation=True, max_length=length)["input_ids"])


def load_with_transformers(folder: Path, **options: Any) -> Any:
    """Returns the folder's `AutoTokenizer`. Code in the folder is never run."""
    from transformers import AutoTokenizer

    require_tokenizer(folder)
    try:
        with quiet_transformers():
            return AutoTokenizer.from_pretrained(folder, padding_side="right", trust_remote_code=False, **options)
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise EmbedstoreError(f"Cannot load the tokenizer in {folder}: {first_line(error)}") from error


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silences transformers' progress bars, and its warnings about a config that the user can do nothing about."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _added_tokens(config: dict[str, Any]) -> list[str]:
    return [token["content"] for token in config.get("added_tokens_decoder", {}).values()]


def _has_plain_settings(config: dict[str, Any]) -> bool:
    """Says whether a prompt's ids are just its pieces and an end token, as in Google's own checkpoints."""
    has_added_words = any(token.strip("▁ \t\n") and canonical(token) == token for token in _added_tokens(config))
    is_gemma = config["tokenizer_class"] == "GemmaTokenizer"  # which by default adds a start token and no end token
    adds_start = config.get("add_bos_token", is_gemma)
    adds_end = config.get("add_eos_token", not is_gemma)
    names_its_tokens = all(isinstance(config.get(name), str) for name in ("eos_token", "pad_token"))
    return not has_added_words and not adds_start and adds_end and names_its_tokens


def _load_and_cache(folder: Path, clean: Clean) -> Tokenizer:
    """Loads a tokenizer with transformers, and saves it for `FastTokenizer.cached` if it is a fast one."""
    tokenizer = load_with_transformers(folder)
    if tokenizer.is_fast:
        definition = tokenizer.backend_tokenizer.to_str()
        pad_id = tokenizer.pad_token_id or 0
        Cache("tokenizers").put({_cache_key(folder): f"{pad_id} {definition}".encode()})
    return TransformersTokenizer(tokenizer, clean)


def _cache_key(folder: Path) -> str:
    """Returns a key that changes with the tokenizer's files and with the libraries that read them."""
    files = sorted({file for pattern in TOKENIZER_FILES for file in folder.glob(pattern)})
    stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return json.dumps([metadata.version("transformers"), metadata.version("tokenizers"), stamps])
