"""Small files: JSON in and out, and writes that a crash cannot leave half done."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from mlaquant.utils.errors import InputError, ResourceError
from mlaquant.utils.parsing import parse_json

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"
PARAMS, CONSOLIDATED = "params.json", "consolidated"
"""Mistral's own config, and how the names of its shards and their index begin."""
MANIFEST = "mlaquant.json"
EXPERT_LOAD, EXPERT_LOAD_VERSION = "mlaquant-expert-load.json", 1
SPLIT_MANIFEST = "mlaquant-split.json"
SGLANG_MAP, KTRANSFORMERS_LOAD = "sglang-expert-location.json", "ktransformers-expert-load.pt"
LOCK = ".mlaquant.lock"
PARTIAL = ".mlaquant-partial"
"""The ending of a file that is still being written. Engines do not glob it."""
REPORT_MARK = "<!-- Written by mlaquant validate -->"
"""Near the start of a page, JUnit file or summary."""
LOGITS_FORMAT = "mlaquant-logits"
"""The first value in a file from --save-logits."""
MAX_JSON_BYTES = 256 * 2**20
_SPARE_BYTES = 16 * 2**20


def read_json(path: Path) -> dict[str, Any]:
    require_small(path)
    try:
        value = parse_json(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object.")
    return value


def require_small(path: Path) -> None:
    """Refuse a file that is too large to read whole."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(f"{path} is larger than the limit of 256 MiB.")


def leaves_folder(name: str) -> bool:
    """Whether a file name from an index, a manifest or the Hub points outside."""
    return Path(name).is_absolute() or ".." in Path(name).parts


def is_report(path: Path) -> bool:
    return _opens_with(path, REPORT_MARK)


def holds_figures(path: Path) -> bool:
    """Whether `validate` wrote it, so that it is true only of the files that were measured."""
    return is_report(path) or _opens_with(path, f'"format": "{LOGITS_FORMAT}"')


def _opens_with(path: Path, mark: str) -> bool:
    with path.open("rb") as file:
        return mark.encode() in file.read(256)


def is_working_file(name: str) -> bool:
    return name.startswith(".mlaquant") or name.endswith((PARTIAL, ".mlaquant-work"))


def unhidden(names: list[str]) -> list[str]:
    """Drop names that start with a dot, such as macOS's `._` files, as the engines' glob does."""
    return [name for name in names if not name.startswith(".")]


def numbered_shards(count: int, consolidated: bool = False) -> list[str]:
    stem = CONSOLIDATED if consolidated else "model"
    return [f"{stem}-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]


def json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def write_json(path: Path, value: object) -> None:
    write_whole(path, json_bytes(value))


def write_whole(path: Path, data: bytes) -> None:
    partial_of(path).write_bytes(data)
    publish(path)


def partial_of(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL)


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    """A bare file descriptor."""
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def flush(path: Path) -> None:
    """Wait until a file or folder is on the disk."""
    with opened(path, os.O_RDONLY) as descriptor:
        os.fsync(descriptor)


def publish(path: Path) -> None:
    """Give a finished partial file its name, durably."""
    flush(partial_of(path))
    partial_of(path).replace(path)
    flush(path.parent)


def require_room(folder: Path, size: int, note: str = "") -> None:
    needed, free = size + _SPARE_BYTES, shutil.disk_usage(folder).free
    if free < needed:
        raise ResourceError(
            f"Too little disk for {folder}: it needs {needed / 1e6:,.0f} MB and {free / 1e6:,.0f} MB are free. "
            f"Make room, or choose another disk. {note}".strip()
        )


def checksum(path: Path) -> str:
    """The file's XXH3, as `xxhsum -H3` prints it."""
    digest, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(path.stat().st_size, 8 * 2**20)))
    with path.open("rb") as file:
        while count := file.readinto(buffer):  # hashlib.file_digest's small reads would starve the workers
            digest.update(buffer[:count])
    return digest.hexdigest()


def digest_of(value: object) -> str:
    """A short hash of anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
