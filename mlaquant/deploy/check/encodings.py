"""Text files that we read as an editor saved them, and engines only as plain UTF-8."""

import json
from collections.abc import Iterator

from mlaquant.checkpoint.files import CONFIG, INDEX, MODELOPT_CONFIG
from mlaquant.checkpoint.resaved import READ_BY_TRANSFORMERS
from mlaquant.deploy.check.findings import Fault
from mlaquant.deploy.check.sources import Folder

_MARK_BYTES = 4


def encoding_faults(source: Folder) -> Iterator[Fault]:
    effect = "engines read it as plain UTF-8, so they refuse or misread it"
    for name in (CONFIG, INDEX, MODELOPT_CONFIG, *READ_BY_TRANSFORMERS):
        if (source.size(name) or 0) < _MARK_BYTES:
            continue
        if (encoding := json.detect_encoding(source.start(name, _MARK_BYTES))) != "utf-8":
            detail = "it has a byte order mark" if encoding == "utf-8-sig" else f"it is {encoding.upper()}"
            yield Fault("file-encoding", name, effect, "save it as UTF-8 without a mark", blocks=False, detail=detail)
