"""A Hub checkpoint whose shards come only as they are read, into a folder of the job's own.

Its small files go to the Hub's cache as usual. Shards that are in that cache already are read there, and left there.
"""

import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from mlaquant.checkpoint.files import flush
from mlaquant.checkpoint.location import Location, hub_errors
from mlaquant.checkpoint.shard_store import ShardStore
from mlaquant.checkpoint.tensors import DTYPES, Stored, read_header
from mlaquant.errors import InputError, ResourceError, explained

T = TypeVar("T")
RETRY_SECONDS = (0.1, 0.5, 2.0)
"""huggingface_hub itself resumes a download that breaks off. These are for when it gives up."""
_MAX_HEADER_BYTES = 10**8  # safetensors' own limit
_CONNECTIONS = 8
_ARRIVING = ".arriving"


@dataclass(frozen=True, kw_only=True, eq=False)
class Streamed(Location):
    sizes: Mapping[str, int]
    """Of every file on the Hub."""
    scratch: Path

    @cached_property
    def store(self) -> ShardStore:
        names = [name for name in self.sizes if name.endswith(".safetensors") and not (self.folder / name).is_file()]
        if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
            raise InputError(f"{self.name} lists a file outside its folder: {outside[0]}.")
        return ShardStore({self.scratch / name: self.sizes[name] for name in names}, self._download_shard)

    def fetch(self, only: str = "*") -> None:
        small = {name: size for name, size in self.sizes.items() if not name.endswith(".safetensors")}
        _patiently(partial(self.download, small))

    def shard_names(self) -> list[str]:
        return sorted(name for name in self.sizes if name.endswith(".safetensors") and "/" not in name)

    def shard_size(self, name: str) -> int | None:
        return self.sizes.get(name)

    def header(self, name: str) -> dict[str, Stored]:
        path = self.scratch / name
        return (
            _parse_header(path, self._headers[path], self.sizes[name])
            if path in self._headers
            else super().header(name)
        )

    def reach(self, layer: int | None) -> None:
        self.store.reach(layer)

    @cached_property
    def _headers(self) -> dict[Path, bytes]:
        def fetch(path: Path) -> bytes:
            size = 8 + int.from_bytes(_patiently(partial(self._start_of, path, 8)), "little")
            fits = size <= min(self.store.sizes[path], _MAX_HEADER_BYTES)
            return _patiently(partial(self._start_of, path, size)) if fits else b""

        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            return dict(zip(self.store.sizes, pool.map(fetch, self.store.sizes), strict=True))

    def _start_of(self, path: Path, count: int) -> bytes:
        """A server that ignores the range is cut off after it."""
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

        assert self.repo
        if self.store.sizes[path] < count:
            return b""
        url, data = hf_hub_url(self.repo, path.relative_to(self.scratch).as_posix(), revision=self.commit), b""
        headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
        with (
            hub_errors(self.name),
            http_stream_backoff("GET", url, headers=headers, follow_redirects=True, timeout=60) as response,
        ):
            response.raise_for_status()
            for piece in response.iter_bytes():
                if len(data := data + piece) >= count:
                    return data[:count]
            raise ConnectionError

    def _download_shard(self, path: Path) -> None:
        from huggingface_hub import hf_hub_download

        name = path.relative_to(self.scratch).as_posix()

        def download() -> None:
            assert self.repo
            with hub_errors(self.name):
                hf_hub_download(self.repo, name, revision=self.commit, local_dir=self.scratch / _ARRIVING)
            flush(self.scratch / _ARRIVING / name)  # a resumed run trusts a shard that has its name
            path.parent.mkdir(parents=True, exist_ok=True)
            (self.scratch / _ARRIVING / name).replace(path)

        if not path.exists():
            _patiently(download)
            if read_header(path) != self.header(name):
                path.unlink()
                raise ResourceError(f"{name} of {self.name} arrived with another header. Run the same command again.")


@contextmanager
def streamed(location: Location, folder: Path) -> Iterator[Streamed]:
    """`folder` is the job's own. After a failure, its shards stay for the next run."""
    assert location.commit
    scratch, sizes = folder / location.commit, _patiently(location.listing)
    source = Streamed(location.name, location.folder, location.repo, sizes=sizes, scratch=scratch)
    with explained(f"making {folder}; --work-dir chooses another place"):
        scratch.mkdir(parents=True, exist_ok=True)
        for stale in [scratch / _ARRIVING, *(x for x in folder.iterdir() if x != scratch and x.is_dir())]:
            shutil.rmtree(stale, ignore_errors=True)
    with closing(source.store):
        yield source


def _patiently(attempt: Callable[[], T]) -> T:
    for seconds in RETRY_SECONDS:
        try:
            return attempt()
        except ResourceError:
            time.sleep(seconds)
    return attempt()


def _parse_header(path: Path, data: bytes, size: int) -> dict[str, Stored]:
    """Enough checks to plan by. safetensors makes the rest once the shard has arrived."""
    tensors = {}
    try:
        for name, entry in json.loads(data[8:]).items():
            if name != "__metadata__":
                start, end = entry["data_offsets"]
                if entry["dtype"] not in DTYPES:
                    raise InputError(f"{name} in {path.name} has the unsupported type {entry['dtype']}.")
                tensors[name] = stored = Stored(name, entry["dtype"], tuple(entry["shape"]), path, len(data) + start)
                whole = all(type(x) is int and x >= 0 for x in (start, *stored.shape))
                if not whole or stored.nbytes != end - start or len(data) + end > size:
                    raise ValueError(f"{name} does not fit its place")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path.name} on the Hub is cut short or is no safetensors file ({error}).") from error
    return tensors
