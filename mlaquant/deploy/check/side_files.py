"""Rules about the small files beside the weights, from their names and first bytes."""

import json
from collections.abc import Iterator
from fnmatch import fnmatchcase

from mlaquant.checkpoint.files import CONFIG, INDEX, MODELOPT_CONFIG
from mlaquant.checkpoint.resaved import READ_BY_TRANSFORMERS
from mlaquant.deploy.check.findings import Fault
from mlaquant.deploy.check.sources import Folder

_MARK_BYTES = 4
_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
_LFS_POINTER = b"version https://git-lfs"


def encoding_faults(source: Folder) -> Iterator[Fault]:
    """We read text as an editor saved it, and engines only as plain UTF-8."""
    effect = "engines read it as plain UTF-8, so they refuse or misread it"
    for name in (CONFIG, INDEX, MODELOPT_CONFIG, *READ_BY_TRANSFORMERS):
        if (source.size(name) or 0) < _MARK_BYTES:
            continue
        if (encoding := json.detect_encoding(source.start(name, _MARK_BYTES))) != "utf-8":
            detail = "it has a byte order mark" if encoding == "utf-8-sig" else f"it is {encoding.upper()}"
            yield Fault("file-encoding", name, effect, "save it as UTF-8 without a mark", blocks=False, detail=detail)


def tokenizer_faults(source: Folder) -> Iterator[Fault]:
    """Only warnings, since a server can be given another folder's tokenizer, and a draft needs none."""
    effect = "text cannot be tokenized, unless the engine is given a tokenizer from elsewhere"
    fix = "copy the source's tokenizer files here; in a git clone, run 'git lfs pull'"
    names = [name for name in source.names() if any(fnmatchcase(name, pattern) for pattern in _VOCABULARIES)]
    if not names:
        yield Fault("tokenizer-missing", _VOCABULARIES[0], effect, fix, blocks=False, detail="no file has a vocabulary")
    for name in names:
        if (source.size(name) or 0) < len(_LFS_POINTER) or source.start(name, len(_LFS_POINTER)) == _LFS_POINTER:
            detail = "it is empty, or a Git LFS pointer"
            yield Fault("tokenizer-missing", name, effect, fix, blocks=False, detail=detail)
