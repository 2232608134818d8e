"""Buffers of activations, with a row for each token: on the device, or in a file of the work folder."""

import os
import shutil
from collections.abc import Container
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from mlaquant.checkpoint.files import PARTIAL, checksum
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.formats.tensors import DTYPES, TensorRef
from mlaquant.utils.devices import wait_for_stream

_COPY_BYTES = 64 * 2**20


class FileBuffer:
    """Reads and writes slices of rows as a tensor does. A slice that is read is a copy."""

    def __init__(self, stored: TensorRef, io: TensorIO) -> None:
        self._stored, self._io = stored, io

    def __getitem__(self, rows: slice) -> Tensor:
        return self._io.load(self._stored.rows(rows.start, rows.stop))

    def __setitem__(self, rows: slice, values: Tensor) -> None:
        place = self._stored.rows(rows.start, rows.stop)
        self._io.store(values.to(DTYPES[place.dtype]), place.path, place.offset)


ActivationBuffer = Tensor | FileBuffer


class WorkFolder:
    """Holds scratch buffers, and saved ones that outlive a kill. A saved file's name ends in its checksum.

    Nothing here is needed for a correct result: what is missing or damaged is computed again.
    Buffers on the device are saved and fetched in the background, through one spare copy.
    """

    def __init__(
        self, folder: Path, job: str, shape: tuple[int, int], on_device: Container[str], device: torch.device
    ) -> None:
        self._root, self._folder, self.shape = folder, folder / job, shape
        self._io, self._spare_io = TensorIO(device), TensorIO(device)
        self._on_device, self._resident, self._verified = on_device, "spare" in on_device, set[Path]()
        self._mover, self._committer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._moving: Future[None] | None = None
        self._commits: list[Future[None]] = []
        self._spare_holds: str | None = None

    def open(self) -> int:
        """Drop what other jobs left, and return the bytes that this one has saved. A job's name may end in `/rank`."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for other in self._root.iterdir():
            if not self._folder.is_relative_to(other) and other.is_dir():
                shutil.rmtree(other, ignore_errors=True)  # another rank may be at it too
        for path in self._folder.glob(f"*{PARTIAL}"):
            path.unlink()
        return sum(path.stat().st_size for path in self._folder.iterdir())

    def close(self) -> None:
        self._mover.shutdown()
        self._committer.shutdown()

    def scratch(self, name: str, dtype: str, shape: tuple[int, int] | None = None) -> ActivationBuffer:
        """Allocate an uninitialized buffer, by default in the shape of the saved ones."""
        if name in self._on_device:
            return torch.empty(shape or self.shape, dtype=DTYPES[dtype], device=self._io.device)
        return FileBuffer(self._create(name, dtype, shape), self._io)

    def save(self, name: str, rows: ActivationBuffer, keep: int | None = None) -> None:
        """Save a buffer under a name `kind-number`. With `keep`, only the newest so many of the kind stay."""
        stored = self._create(name, "BF16")
        if self._resident and isinstance(rows, Tensor):
            self._finish_moving()
            self._spare.copy_(rows)
            self._move(name, self._spare, FileBuffer(stored, self._spare_io))
        else:
            self._copy(rows, FileBuffer(stored, self._io))
        self._commits.append(self._committer.submit(self._commit, name, self._moving, keep))

    def has(self, name: str) -> bool:
        return name == self._spare_holds or self._find(name) is not None

    def prefetch(self, name: str) -> None:
        """Start to read a saved buffer that `load` will soon ask for."""
        if self._resident and name != self._spare_holds and (stored := self._find(name)):
            self._finish_moving()
            self._move(name, FileBuffer(stored, self._spare_io), self._spare)

    def load(self, name: str, target: ActivationBuffer) -> bool:
        if name == self._spare_holds:
            self._finish_moving()
            self._copy(self._spare, target)
        elif stored := self._find(name):
            self._copy(FileBuffer(stored, self._io), target)
        else:
            return False
        return True

    @cached_property
    def _spare(self) -> Tensor:
        return torch.empty(self.shape, dtype=torch.bfloat16, device=self._io.device)

    def _move(self, name: str, source: ActivationBuffer, target: ActivationBuffer) -> None:
        def move() -> None:
            with self._spare_io.stream():
                self._copy(source, target)
                wait_for_stream(self._io.device)

        wait_for_stream(self._io.device)
        self._moving, self._spare_holds = self._mover.submit(move), name

    def _finish_moving(self) -> None:
        if self._moving:
            self._moving.result()

    def _commit(self, name: str, written: Future[None] | None, keep: int | None) -> None:
        if written:
            written.result()
        partial = self._folder / f"{name}{PARTIAL}"
        self._verified.add(partial.replace(partial.with_suffix(f".{checksum(partial)}")))
        if keep:
            saved = [x for x in self._folder.glob(f"{name.partition('-')[0]}-*") if x.suffix != PARTIAL]
            for path in sorted(saved, key=lambda path: path.stat().st_mtime_ns)[:-keep]:
                path.unlink()

    def _find(self, name: str) -> TensorRef | None:
        while self._commits:
            self._commits.pop().result()
        for path in self._folder.glob(f"{name}.*"):
            if path in self._verified or path.suffix == f".{checksum(path)}":
                self._verified.add(path)
                return TensorRef(name, "BF16", self.shape, path, 0)
            path.unlink()
        return None

    def _copy(self, source: ActivationBuffer, target: ActivationBuffer) -> None:
        count, step = self.shape[0], max(1, _COPY_BYTES // (2 * self.shape[1]))
        for rows in (slice(start, min(start + step, count)) for start in range(0, count, step)):
            target[rows] = source[rows]

    def _create(self, name: str, dtype: str, shape: tuple[int, int] | None = None) -> TensorRef:
        stored = TensorRef(name, dtype, shape or self.shape, self._folder / f"{name}{PARTIAL}", 0)
        stored.path.touch()
        os.truncate(stored.path, stored.nbytes)
        return stored
