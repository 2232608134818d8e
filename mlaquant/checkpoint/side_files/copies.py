"""What a copy of a small file holds: plain UTF-8 for engines, no local path, and no figures of other files."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import xxhash

from mlaquant.checkpoint.files import CONFIG, INDEX, checksum, json_bytes, partial_of, publish, require_small
from mlaquant.checkpoint.side_files.card import CARD, without_figures
from mlaquant.checkpoint.side_files.local_paths import without_paths
from mlaquant.checkpoint.side_files.model_files import READ_BY_TRANSFORMERS, is_read_by_engines
from mlaquant.utils.errors import explained
from mlaquant.utils.parsing import open_text, parse_json

_TEXTS = (".json", ".jinja", ".txt", ".py", ".tiktoken", "tiktoken.model")


def cleaned(folder: Path, name: str) -> bytes | None:
    """A file that engines read as plain UTF-8, and a config without local paths. None if it is so already."""
    if not name.endswith(_TEXTS) or not (is_read_by_engines(name) or name.endswith(".py")):
        return None
    require_small(path := folder / name)
    stored = path.read_bytes()
    data = _recoded(path) if _needs_recoding(path) else stored
    if name.endswith("config.json") or (name == INDEX and (b"/" in data or b"\\" in data)):
        with suppress(ValueError):  # it is for those who load the file to report
            if (plain := without_paths(settings := parse_json(data))) != settings:
                data = json_bytes(plain)
    return None if data == stored else data


@contextmanager
def as_plain_utf8(folder: Path) -> Iterator[Path]:
    """The folder for transformers, which reads only plain UTF-8: itself, or a stand-in of links and recoded files."""
    paths = list(folder.iterdir())
    recode = [x for x in paths if x.name in (CONFIG, *READ_BY_TRANSFORMERS) and x.is_file() and _needs_recoding(x)]
    if not recode:
        yield folder
        return
    with TemporaryDirectory(prefix="mlaquant-") as scratch:
        with explained(f"copying the tokenizer of {folder}"):
            for path in paths:
                if path in recode:
                    Path(scratch, path.name).write_bytes(_recoded(path))
                else:
                    Path(scratch, path.name).symlink_to(path.absolute())
        yield Path(scratch)


def _needs_recoding(path: Path) -> bool:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) != "utf-8"


def _recoded(path: Path) -> bytes:
    require_small(path)
    with open_text(path) as file:
        return file.read().encode()


def stage_side_file(source: Path, name: str, folder: Path) -> Path:
    """Write the partial file of a copy."""
    target, data = folder / name, without_figures(source) if name == CARD else cleaned(source, name)
    if name == CONFIG and isinstance(config := parse_json(data or (source / name).read_bytes()), dict):
        data = json_bytes(config) if config.pop("transformers_weights", None) else data  # a copy has its own index
    target.parent.mkdir(parents=True, exist_ok=True)
    if data is None:
        shutil.copyfile(source / name, partial_of(target))
    else:
        partial_of(target).write_bytes(data)
    return target


def copy_side_files(source: Path, names: Iterable[str], folder: Path) -> None:
    """Copy those that are not there yet. They are never linked, so that editing one leaves the source alone."""
    for name in names:
        if not (folder / name).exists():
            publish(stage_side_file(source, name, folder))


def side_checksum(source: Path, name: str) -> str:
    """A side file's checksum, without our figures: validating a checkpoint must not outdate what was made from it."""
    card = without_figures(source) if name == CARD else None
    return checksum(source / name) if card is None else xxhash.xxh3_64_hexdigest(card)
