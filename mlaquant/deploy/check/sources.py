"""Byte ranges of a checkpoint's files, from a folder or from the Hub."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mlaquant.checkpoint.location import Location, hub_errors
from mlaquant.errors import InputError, ResourceError, explained

Range = tuple[Path, int, int]
"""A file, an offset and a length."""
_CONNECTIONS = 8


class Folder:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.bytes_read = 0

    def shards(self) -> list[str]:
        """What the engines' glob finds."""
        return sorted(path.name for path in self.location.folder.glob("*.safetensors") if path.is_file())

    def size(self, name: str) -> int | None:
        """None if there is no such file."""
        path = self.location.folder / name
        return path.stat().st_size if path.is_file() else None

    def whole(self, name: str) -> Path:
        """Where to read all of a small file."""
        return self.location.folder / name

    def read(self, ranges: Sequence[Range]) -> Iterator[bytes]:
        for (path, _, length), data in zip(ranges, self._fetch(ranges), strict=True):
            if len(data) != length:
                raise InputError(f"{path.name} changed while it was being read. Run the check again.")
            self.bytes_read += length
            yield data

    def _fetch(self, ranges: Sequence[Range]) -> Iterator[bytes]:
        for path, offset, length in ranges:
            with explained(f"reading {path}"), path.open("rb", buffering=0) as file:
                file.seek(offset)
                data = file.read(length)
            yield data


class Hub(Folder):
    """Paths are those that the files would have in the Hub's cache. Only JSON files are put there."""

    def __init__(self, location: Location, repo: str) -> None:
        from huggingface_hub import RepoFile, list_repo_tree

        super().__init__(location)
        self._repo = repo
        with hub_errors(location.name):
            tree = list_repo_tree(repo, revision=location.commit, recursive=True)
            self._sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}

    def shards(self) -> list[str]:
        return sorted(name for name in self._sizes if name.endswith(".safetensors") and "/" not in name)

    def size(self, name: str) -> int | None:
        return self._sizes.get(name)

    def whole(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        with hub_errors(self.location.name):
            return Path(hf_hub_download(self._repo, name, revision=self.location.commit))

    def _fetch(self, ranges: Sequence[Range]) -> Iterator[bytes]:
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            yield from pool.map(self._request, ranges)

    def _request(self, wanted: Range) -> bytes:
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

        path, offset, length = wanted
        name = path.relative_to(self.location.folder).as_posix()
        url = hf_hub_url(self._repo, name, revision=self.location.commit)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}
        with (
            hub_errors(self.location.name),
            http_stream_backoff("GET", url, headers=headers, follow_redirects=True, timeout=60) as response,
        ):
            response.raise_for_status()
            if response.status_code != 206:  # the body is the whole shard: leave it unread
                raise ResourceError(
                    f"The server of {self.location.name} ignores range requests. Download it, and check the folder."
                )
            return response.read()


def open_source(location: Location) -> Folder:
    return Hub(location, location.repo) if location.repo else Folder(location)
