"""Which files of a folder are sent, and what they change in a repository."""

import hashlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import CommitOperationAdd, RepoFile

from mlaquant.checkpoint.card import CARD
from mlaquant.checkpoint.files import CONFIG, MANIFEST, is_working_file
from mlaquant.checkpoint.location import is_foreign
from mlaquant.errors import InputError

THREADS = 8
MAX_FILES = 25_000
"""The Hub's limit on the large files of one commit."""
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


def files_to_send(folder: Path) -> tuple[list[str], dict[str, str]]:
    """Their names, and those left out, each with the reason."""
    names, left_out = [], {}
    for parent, folders, files in os.walk(folder):
        for path in [Path(parent, name) for name in folders + files]:
            name = path.relative_to(folder).as_posix()
            if reason := _reason_to_leave(path):
                left_out[name] = reason
                folders[:] = [x for x in folders if x != path.name]
            elif not name.isprintable():
                raise InputError(f"{folder} holds {name!a}, which cannot be a name on the Hub. Rename it.")
            elif path.is_file():
                names.append(name)
        if len(names) > MAX_FILES:
            raise InputError(f"{folder} holds more than {MAX_FILES:,} files, the most that one commit takes.")
    return sorted(names), dict(sorted(left_out.items()))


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


def _reason_to_leave(path: Path) -> str | None:
    if is_working_file(path.name):
        return "a working file of mlaquant's"
    if path.name.startswith(".") or path.name in ("__pycache__", "lost+found"):
        return "hidden, or a tool's"
    if is_foreign(path.name):
        return "weights in another format"
    if not path.is_file() and (path.is_symlink() or not path.is_dir()):
        return "not a regular file"
    return None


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
