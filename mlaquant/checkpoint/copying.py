"""Moving files and tensors' bytes as they are."""

import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from mlaquant.checkpoint.files import opened, partial_of, publish
from mlaquant.checkpoint.tensors import Spec, Stored
from mlaquant.checkpoint.writer import ShardWriter
from mlaquant.errors import InputError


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


def write_shard(path: Path, tensors: Mapping[str, Stored]) -> None:
    """The kernel moves the bytes, so they pass through none of our memory."""
    writer = ShardWriter(path, [Spec(name, x.dtype, x.shape) for name, x in tensors.items()])
    partial_of(path).unlink(missing_ok=True)  # it may be a link that a killed job left
    writer.create()
    with ExitStack() as stack:
        target = stack.enter_context(opened(partial_of(path), os.O_WRONLY))
        sources = {x: stack.enter_context(opened(x, os.O_RDONLY)) for x in {x.path for x in tensors.values()}}
        for name, stored in tensors.items():
            position, end = stored.offset, stored.offset + stored.nbytes
            os.lseek(target, writer.offset(name), os.SEEK_SET)
            while position < end:
                if not (count := os.sendfile(target, sources[stored.path], position, end - position)):
                    raise InputError(f"{stored.path} was cut short while {stored.name} was being read.")
                position += count
    publish(path)
