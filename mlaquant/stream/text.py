"""From a text file to windows of tokens."""

import io
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from transformers import AutoTokenizer

from mlaquant.checkpoint.files import read_json
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.errors import InputError, explained
from mlaquant.stream.model import build_config

SMOKE_TEXT = Path(__file__).with_name("smoke.txt")
DEFAULT_SAMPLES, DEFAULT_SEQ_LEN, SMOKE_SEQ_LEN = 32, 2048, 256
_RECORD_FILES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow")
# Cutting a text changes only its last few tokens, so a start this much longer than needed reads as the whole.
_SPARE_TOKENS = 1024


@dataclass(frozen=True)
class Windows:
    ids: Tensor
    """int64 [samples, seq_len]"""
    smoke_test: bool

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.ids.numpy().tobytes())


def load_tokenizer(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    folder, name = checkpoint.location.folder, checkpoint.location.name
    settings = folder / "tokenizer_config.json"
    own_code = settings.is_file() and "auto_map" in read_json(settings)
    if own_code and not trust_remote_code:
        raise InputError(
            f"The tokenizer of {name} is Python code in the checkpoint ('auto_map' in {settings.name}). "
            "Read it, then pass --trust-remote-code to run it."
        )
    config = build_config(checkpoint)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trust_remote_code)
    except Exception as error:  # tokenizers raises plain Exceptions
        raise InputError(
            f"The tokenizer of {name} does not load; check tokenizer.json and {settings.name}. {error}"
        ) from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # transformers makes up an empty one
        raise InputError(f"{name} has no tokenizer. Copy the model's tokenizer.json and {settings.name} there.")
    return tokenizer


def load_windows(
    checkpoint: Checkpoint,
    text: str | os.PathLike[str] | None,
    samples: int | None,
    seq_len: int | None,
    trust_remote_code: bool,
) -> Windows:
    """The first consecutive windows of a text, without special tokens. No text means the built-in one."""
    path = SMOKE_TEXT if text is None else Path(text).expanduser()
    label = "The built-in text" if text is None else str(path)
    if path.suffix.lower() in _RECORD_FILES:
        raise InputError(f"{path} is a file of records, and only plain text is read. Save its text as .txt.")
    if (samples is not None and samples < 1) or (seq_len is not None and seq_len < 2):
        raise InputError("--samples must be at least 1, and --seq-len at least 2.")
    config = build_config(checkpoint)
    context = config.max_position_embeddings
    if seq_len and seq_len > context:
        raise InputError(f"--seq-len {seq_len} is past the model's 'max_position_embeddings', {context}.")
    length = seq_len or min(SMOKE_SEQ_LEN if text is None else DEFAULT_SEQ_LEN, context)

    tokenizer = load_tokenizer(checkpoint, trust_remote_code)
    tokens = _first_tokens(path, tokenizer, (samples or DEFAULT_SAMPLES) * length)
    if seq_len is None and samples is None:
        length = max(2, min(length, len(tokens)))
    count = len(tokens) // length
    if count < (samples or 1):
        raise InputError(
            f"{label} has {len(tokens)} tokens, or {count} windows of {length}, but {samples or 1} are "
            "needed. Give a longer text, or lower --samples or --seq-len."
        )
    if max(tokens) >= config.vocab_size:
        raise InputError(
            f"The tokenizer of {checkpoint.location.name} gives the id {max(tokens)}, past the model's "
            f"'vocab_size' of {config.vocab_size}. It belongs to another model."
        )
    return Windows(torch.tensor(tokens[: count * length]).view(count, length), smoke_test=text is None)


def _first_tokens(path: Path, tokenizer: Any, count: int) -> list[int]:
    text, step = "", 5 * (count + _SPARE_TOKENS)
    with explained(f"reading {path}"), path.open("rb") as raw:
        file = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)))  # UTF-8, or what a BOM says
        while True:
            try:
                more = file.read(step)
            except UnicodeError as error:
                raise InputError(f"{path} is not UTF-8 or UTF-16 text ({error}). Save it as UTF-8.") from error
            text += more
            tokens: list[int] = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
            if len(more) < step or len(tokens) >= count + _SPARE_TOKENS:
                return tokens[:count]
            step *= 2
