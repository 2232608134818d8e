"""Rules about the small files beside the weights, and about what the manifest records."""

import json
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from mlaquant.checkpoint.files import CONFIG, INDEX, MANIFEST, MODELOPT_CONFIG
from mlaquant.checkpoint.location import Location
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.side_files.card import PICTURES
from mlaquant.checkpoint.side_files.model_files import READ_BY_TRANSFORMERS, is_read_by_engines, model_files
from mlaquant.utils.errors import InputError
from mlaquant.utils.faults import Fault

_MARK_BYTES = 4
_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken", "tekken.json")
_LFS_POINTER = b"version https://git-lfs"


def manifest_faults(folder: Path) -> Iterator[Fault]:
    """It reads every file. The card and its pictures are the user's to remove."""
    fix = "copy it again, or run the command that wrote the folder again with --overwrite"
    try:
        if not (manifest := Manifest.load(folder)):
            return
        model, known = model_files(folder, manifest.shards)[0], manifest.checksums
    except InputError as error:
        yield Fault("file-changed", MANIFEST, "no file can be verified", "copy it again", detail=str(error))
        return
    if not manifest.complete:
        yield Fault("file-changed", MANIFEST, "the job that writes this folder did not finish", "run it again")
    needed = [x for x in manifest.files if x in known or x in model or is_read_by_engines(x)]
    for name in needed:
        if not (folder / name).is_file() and not name.lower().endswith(PICTURES):
            yield Fault("file-changed", name, f"it is missing, and {MANIFEST} lists it", fix)
    for name in manifest.changed_files(folder):
        if name in needed:
            yield Fault("file-changed", name, f"it does not match its checksum in {MANIFEST}", fix)
    for name in manifest.unverified:
        effect = "it had been changed or removed in the checkpoint that this one was made from"
        yield Fault("file-changed", name, effect, "restore it there and use --overwrite, or pass the gates with it")


def encoding_faults(source: Location, to_serve: bool) -> Iterator[Fault]:
    """We read text as an editor saved it, and engines only as plain UTF-8. So it blocks once an engine is named."""
    effect = "engines read it as plain UTF-8, so they refuse or misread it"
    for name in (CONFIG, INDEX, MODELOPT_CONFIG, *READ_BY_TRANSFORMERS):
        if (source.size(name) or 0) < _MARK_BYTES:
            continue
        if (encoding := json.detect_encoding(source.first_bytes(name, _MARK_BYTES))) != "utf-8":
            detail = "it has a byte order mark" if encoding == "utf-8-sig" else f"it is {encoding.upper()}"
            yield Fault(
                "file-encoding", name, effect, "save it as UTF-8 without a mark", blocks=to_serve, detail=detail
            )


def tokenizer_faults(source: Location) -> Iterator[Fault]:
    """Only warnings, since a server can be given another folder's tokenizer, and a draft needs none."""
    effect = "text cannot be tokenized, unless the engine is given a tokenizer from elsewhere"
    fix = "copy the source's tokenizer files here; in a git clone, run 'git lfs pull'"
    names = [name for name in source.file_names() if any(fnmatchcase(name, pattern) for pattern in _VOCABULARIES)]
    if not names:
        yield Fault("tokenizer-missing", _VOCABULARIES[0], effect, fix, blocks=False, detail="no file has a vocabulary")
    for name in names:
        if (source.size(name) or 0) < len(_LFS_POINTER) or source.first_bytes(name, len(_LFS_POINTER)) == _LFS_POINTER:
            detail = "it is empty, or a Git LFS pointer"
            yield Fault("tokenizer-missing", name, effect, fix, blocks=False, detail=detail)
