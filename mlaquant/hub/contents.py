"""Which files of a folder are sent, and what they change in a repository."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import CommitOperationAdd, RepoFile

from mlaquant.checkpoint.files import CONFIG, INDEX, MANIFEST, MAX_JSON_BYTES, checksum, json_bytes, read_json, unhidden
from mlaquant.checkpoint.headers import LENGTH_BYTES
from mlaquant.checkpoint.index import read_index
from mlaquant.checkpoint.location import Location, is_foreign
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.side_files.card import CARD
from mlaquant.checkpoint.side_files.copies import cleaned
from mlaquant.checkpoint.side_files.local_paths import home_folder_in, text_without_paths
from mlaquant.checkpoint.side_files.model_files import is_read_by_engines, model_files
from mlaquant.utils.errors import InputError

THREADS = 8
MAX_FILES = 10_000
"""The Hub's limit on the entries of one folder."""
_VOCABULARIES = ("tokenizer.json", "vocab.json", ".model")
_READ_BY_ENGINES = (
    "*config.json",
    "*.index.json",
    "tokenizer*",
    "*.model",
    "*.tiktoken",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "modeling_*.py",
    "configuration_*.py",
    "tokenization_*.py",
    "mlaquant*.json",
)


@dataclass(frozen=True)
class State:
    exists: bool = False
    private: bool | None = None
    head: str | None = None
    files: dict[str, RepoFile] = field(default_factory=dict)
    new_branch: bool = False
    """If so, `head` and `files` are those of the main branch, from which it will start."""


@dataclass(frozen=True)
class Changes:
    added: list[str]
    changed: list[str]
    unchanged: list[str]
    stale: list[str]
    """Files of an earlier model that these do not replace."""
    kept: list[str]
    """The repository's other files."""
    replaces_model: bool

    @property
    def any(self) -> bool:
        return bool(self.added or self.changed or self.stale)


def files_to_send(location: Location, include: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Their names, and those left out, each with the reason."""
    folder, shards = location.folder, unhidden(location.shard_names())
    with suppress(InputError, FileNotFoundError):  # `check` reports it
        shards = [name for name in set(read_index(folder / INDEX).values()) if (folder / name).is_file()] or shards
    if not (folder / INDEX).exists() and "model.safetensors" in shards:
        shards = ["model.safetensors"]
    names, left_out = model_files(folder, shards, include)
    if odd := [name for name in names if not name.isprintable()]:
        raise InputError(f"{folder} holds {odd[0]!a}, which cannot be a name on the Hub. Rename it.")
    if len(names) > MAX_FILES:
        raise InputError(f"{folder} has more than {MAX_FILES:,} files to send, the Hub's limit for a folder.")
    return names, left_out


def rewritten_files(folder: Path, names: Sequence[str]) -> dict[str, bytes]:
    """Those that are sent otherwise than they lie here: as `quantize` would have written them."""
    files = {name: data for name in names if (data := cleaned(folder, name)) is not None}
    if MANIFEST in names and (manifest := Manifest.load(folder)):
        record = _texts_without_paths(stored := read_json(folder / MANIFEST))
        private = {x for x in manifest.files if x not in (*names, CARD, *manifest.shards) and not is_read_by_engines(x)}
        record["files"] = [name for name in manifest.files if name not in private]
        record["source"]["side_files"] = {x: y for x, y in manifest.source.side_files.items() if x not in private}
        recorded = {x: y for x, y in manifest.recorded().items() if x not in (*private, *manifest.shards)}
        sound = [name for name in files if recorded.get(name) in (None, checksum(folder / name))]
        if sound or manifest.checksums:
            record["checksums"] = recorded | {name: xxhash.xxh3_64_hexdigest(files[name]) for name in sound}
        if record != stored:
            files[MANIFEST] = json_bytes(record)
    return files


def paths_that_stay(folder: Path, names: Sequence[str], rewritten: Mapping[str, bytes]) -> Iterator[str]:
    """A sentence for each file that holds a local path where none can be taken out."""
    for name in names:
        if name == CARD or name.endswith(_VOCABULARIES) or not (folder / name).stat().st_size:
            continue
        with (folder / name).open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
            if name.endswith(".safetensors"):
                length = min(int.from_bytes(data.read(LENGTH_BYTES), "little"), MAX_JSON_BYTES)
                if text_without_paths(header := data.read(length).decode(errors="replace")) != header:
                    yield f"The metadata of {name} holds a local path. Save the shard without it."
            elif found := home_folder_in(rewritten.get(name, data)):
                yield f"{name} holds a local path, in {found!a}. Take it out."


def _texts_without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _texts_without_paths(x) for key, x in value.items()}
    if isinstance(value, list):
        return list(map(_texts_without_paths, value))
    return text_without_paths(value) if isinstance(value, str) else value


def compare(ours: Mapping[str, CommitOperationAdd], theirs: Mapping[str, RepoFile]) -> Changes:
    common = [name for name in ours if name in theirs]
    with ThreadPoolExecutor(THREADS) as pool:
        same = dict(zip(common, pool.map(lambda name: _same(ours[name], theirs[name]), common), strict=True))
    changed, others = [name for name in common if not same[name]], sorted(theirs.keys() - ours.keys())
    stale = [name for name in others if _belongs_to_a_model(name)]
    holds_model = CONFIG in theirs or any(map(_holds_weights, theirs))
    return Changes(
        added=[name for name in ours if name not in theirs],
        changed=changed,
        unchanged=[name for name in common if same[name]],
        stale=stale,
        kept=[name for name in others if name not in stale],
        replaces_model=holds_model and any(name not in (CARD, MANIFEST) for name in changed + stale),
    )


def _holds_weights(name: str) -> bool:
    """KTransformers loads the safetensors of subfolders too."""
    return name.endswith(".safetensors") or ("/" not in name and is_foreign(name))


def _belongs_to_a_model(name: str) -> bool:
    return _holds_weights(name) or ("/" not in name and any(fnmatchcase(name, x) for x in _READ_BY_ENGINES))


def _same(ours: CommitOperationAdd, theirs: RepoFile) -> bool:
    """The Hub knows a large file by its SHA-256, and a small one by its id in git."""
    if ours.upload_info.size != theirs.size:
        return False
    if theirs.lfs:
        return ours.upload_info.sha256.hex() == theirs.lfs.sha256
    blob = hashlib.new("sha256" if len(theirs.blob_id) == 64 else "sha1", b"blob %d\0" % theirs.size)
    with ours.as_file() as file:
        blob.update(file.read())
    return blob.hexdigest() == theirs.blob_id
