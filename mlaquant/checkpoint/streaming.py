"""A Hub checkpoint whose shards come only as they are read, into a folder of the job's own.

Its small files go to the Hub's cache as usual. Shards that are in that cache already are read there, and left there.
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

from mlaquant.checkpoint.files import checksum, flush, leaves_folder
from mlaquant.checkpoint.headers import BadHeader, Header, read_header
from mlaquant.checkpoint.location import Location, Range, hub_errors
from mlaquant.checkpoint.recorded import Recorded
from mlaquant.checkpoint.remote import RETRY_SECONDS, RemoteLocation
from mlaquant.checkpoint.shard_store import ShardStore, StreamedRef
from mlaquant.utils.errors import InputError, ResourceError, explained
from mlaquant.utils.retry import retry

_ARRIVING = ".arriving"


@dataclass(kw_only=True)
class StreamedLocation(RemoteLocation):
    needs_ranges: ClassVar[bool] = False  # only headers are read by range
    scratch: Path
    _headers: dict[str, Header] = field(default_factory=dict, repr=False)
    """Of the shards that are streamed, to hold against the files when they arrive."""

    @cached_property
    def store(self) -> ShardStore:
        names = [name for name in self.sizes if name.endswith(".safetensors") and not (self.folder / name).is_file()]
        if outside := list(filter(leaves_folder, names)):
            raise InputError(f"{self.name} lists a file outside its folder: {outside[0]}.")
        return ShardStore({self.scratch / name: self.sizes[name] for name in names}, self._download_shard)

    @cached_property
    def _recorded(self) -> Recorded:
        return Recorded.of(self.folder)

    def fetch(self, only: str = "*") -> None:
        small = {name: size for name, size in self.sizes.items() if not name.endswith(".safetensors")}
        retry(partial(self.download, small), RETRY_SECONDS)

    def prefetch(self, layer: int | None) -> None:
        self.store.prefetch(layer)

    def local_file(self, name: str) -> Path:
        return self.folder / name  # `fetch` has brought it

    def read_headers(self, shards: Sequence[str]) -> tuple[dict[str, Header], dict[str, BadHeader]]:
        headers, damaged = super().read_headers(shards)
        for name in filter(self._is_streamed, headers):
            path = self.scratch / name
            headers[name] = {
                key: StreamedRef(x.name, x.dtype, x.shape, path, x.offset, self.store)
                for key, x in headers[name].items()
            }
            self._headers[name] = headers[name]
        return headers, damaged

    def shard_error(self, name: str, error: BadHeader) -> InputError:
        return super().shard_error(name, error) if self._is_streamed(name) else Location.shard_error(self, name, error)

    def _is_streamed(self, name: str) -> bool:
        return self.scratch / name in self.store.sizes

    def _read_range(self, wanted: Range) -> bytes:
        return Location._read_range(self, wanted) if wanted[0].is_file() else super()._read_range(wanted)

    def _download_shard(self, path: Path) -> None:
        from huggingface_hub import hf_hub_download

        name = path.relative_to(self.scratch).as_posix()
        arrived = self.scratch / _ARRIVING / name

        def download() -> None:
            assert self.repo
            with hub_errors(self.name):
                hf_hub_download(self.repo, name, revision=self.commit, local_dir=self.scratch / _ARRIVING)
            if name in self._recorded.shards and checksum(arrived) != self._recorded.shards[name]:
                raise InputError(f"{name} of {self.name} does not match its checksum. Push that checkpoint again.")
            flush(arrived)  # a resumed run trusts a shard that has its name
            path.parent.mkdir(parents=True, exist_ok=True)
            arrived.replace(path)

        if not path.exists():
            retry(download, RETRY_SECONDS)
            if _layout(read_header(path)) != _layout(self._headers[name]):
                path.unlink()
                raise ResourceError(f"{name} of {self.name} arrived with another header. Run the same command again.")


def _layout(header: Header) -> dict[str, object]:
    return {name: (x.dtype, x.shape, x.offset) for name, x in header.items()}


@contextmanager
def streamed(location: Location, folder: Path) -> Iterator[StreamedLocation]:
    """Stream a Hub checkpoint through `folder`. After a failure, the shards stay for the next run."""
    assert location.commit
    scratch = folder / location.commit
    source = StreamedLocation.of(location, scratch=scratch)
    with explained(f"making {folder}; --work-dir chooses another place"):
        scratch.mkdir(parents=True, exist_ok=True)
        for stale in [scratch / _ARRIVING, *(x for x in folder.iterdir() if x != scratch and x.is_dir())]:
            shutil.rmtree(stale, ignore_errors=True)
    with closing(source.store):
        yield source
