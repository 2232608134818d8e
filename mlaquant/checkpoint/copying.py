"""Moving files and tensors' bytes as they are."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from mlaquant.checkpoint.files import opened, partial_of, publish
from mlaquant.checkpoint.tensors import Spec, Stored
from mlaquant.checkpoint.writer import ShardWriter
from mlaquant.errors import InputError


@dataclass(frozen=True)
class Joined:
    """A tensor whose bytes are those of others, end to end."""

    dtype: str
    shape: tuple[int, ...]
    parts: Sequence[Stored]


Contents = Stored | Joined


def link_or_copy(source: Path, target: Path) -> bool:
    """Whether the file system allowed a hard link, which stores the bytes once."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_of(target)
    partial.unlink(missing_ok=True)
    try:
        os.link(source.resolve(), partial)
    except OSError:
        shutil.copyfile(source, partial)
        publish(target)
        return False
    partial.replace(target)
    partial.unlink(missing_ok=True)  # renaming does nothing where both names are of one file already
    return True


def write_shard(path: Path, tensors: Mapping[str, Contents]) -> None:
    """The kernel moves the bytes, so they pass through none of our memory."""
    writer = ShardWriter(path, [Spec(name, x.dtype, x.shape) for name, x in tensors.items()])
    partial_of(path).unlink(missing_ok=True)  # it may be a link that a killed job left
    writer.create()
    paths = {part.path for tensor in tensors.values() for part in tensor.parts}
    with ExitStack() as stack:
        target = stack.enter_context(opened(partial_of(path), os.O_WRONLY))
        sources = {x: stack.enter_context(opened(x, os.O_RDONLY)) for x in paths}
        for name, tensor in tensors.items():
            os.lseek(target, writer.offset(name), os.SEEK_SET)
            for part in tensor.parts:
                _send(target, sources[part.path], part)
    publish(path)


def _send(target: int, source: int, stored: Stored) -> None:
    position, end = stored.offset, stored.offset + stored.nbytes
    while position < end:
        if not (count := os.sendfile(target, source, position, end - position)):
            raise InputError(f"{stored.path} was cut short while {stored.name} was being read.")
        position += count
