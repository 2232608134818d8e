"""Finding a checkpoint: a folder, or a Hub id written `org/name[@revision]`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mlaquant.checkpoint.files import CONFIG, MANIFEST
from mlaquant.errors import InputError, ResourceError

FOREIGN_WEIGHTS = ("*.bin", "*.bin.index.json", "*.pt", "*.pth", "*.ckpt", "*.gguf", "*.h5", "*.msgpack")
"""Weights in other formats, which are neither downloaded, opened nor copied."""
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", re.ASCII)


@dataclass(frozen=True)
class Location:
    """A folder that holds at least the config. For a Hub id, `fetch` brings the rest."""

    name: str
    folder: Path
    repo: str | None = None

    @property
    def commit(self) -> str | None:
        return self.folder.name if self.repo else None  # the Hub cache names a snapshot by its commit

    def fetch(self) -> None:
        if self.repo:
            from huggingface_hub import snapshot_download

            with _hub_errors(self.name):
                snapshot_download(self.repo, revision=self.commit, ignore_patterns=list(FOREIGN_WEIGHTS))


def locate(source: str | os.PathLike[str]) -> Location:
    """A folder that exists wins over a Hub id of the same spelling."""
    name = os.fspath(source)
    path = Path(name).expanduser()
    if path.is_dir():
        if (path / CONFIG).is_file():
            return Location(name, path)
        if (path / MANIFEST).is_file():
            raise InputError(f"{path} has no {CONFIG}: its job did not finish. Run that command again.")
        raise InputError(f"{path} has no {CONFIG}, so it is not a checkpoint folder.")
    if path.exists():
        raise InputError(f"{path} is a file. Give the folder that holds {CONFIG} and the weights.")
    hub_id = _HUB_ID.fullmatch(name)
    if not hub_id:
        raise InputError(f"'{name}' is neither a folder nor a Hub id of the form org/name[@revision].")

    from huggingface_hub import hf_hub_download

    with _hub_errors(name):
        config = hf_hub_download(hub_id[1], CONFIG, revision=hub_id[2])
    return Location(name, Path(config).parent, hub_id[1])


@contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError as error:
        raise InputError(f"'{name}' is neither a folder nor a valid Hub id: {error}") from error
    except Exception as error:  # the HTTP client's classes differ between versions of huggingface_hub
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (400, 401, 403, 404):
            raise InputError(
                f"'{name}' is not a folder here, and the Hub has no such checkpoint for you (HTTP {status}). "
                "Check the name and revision; for a private or gated model, run 'hf auth login'."
            ) from error
        # Other errors' texts may hold signed addresses, which are as good as a token.
        reason = getattr(error, "strerror", None) or (f"HTTP {status}" if status else type(cause or error).__name__)
        raise ResourceError(
            f"'{name}' is not a folder here, and could not be downloaded from the Hub ({reason}). "
            "Run the same command again to resume."
        ) from error
