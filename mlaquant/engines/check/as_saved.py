"""What a training tool left unlike a release. Each cause is reported once, and the other rules look past it."""

from dataclasses import replace
from typing import Any

from mlaquant.checkpoint.finetuned.stale import as_released
from mlaquant.engines.check.shards import Contents
from mlaquant.models import Architecture, Unsupported
from mlaquant.utils.engine_names import ENGINES
from mlaquant.utils.errors import InputError
from mlaquant.utils.faults import Fault


def as_read(config: dict[str, Any], contents: Contents) -> tuple[dict[str, Any], Contents, list[Fault]]:
    """The config and the tensors as `quantize` reads them."""
    if contents.lost or not contents.tensors:
        return config, contents, []
    try:
        Architecture.from_config(config, "config.json")
    except Unsupported:
        return config, contents, []
    try:
        saved = as_released(config, contents.tensors, "config.json")
    except InputError as error:
        fault = Fault("tensor-names", "*", "no engine loads these tensors", "save the model again", detail=str(error))
        return config, replace(contents, tensors={}), [fault]
    faults = []
    for change in saved.changes:
        effect = (
            "the load stops, or builds another model" if change.fails_in else "some loaders stop at it, or misread it"
        )
        fix = "quantize it, which writes the release's names and keys"
        engines = change.fails_in or ENGINES
        faults.append(Fault(change.rule, change.subject, effect, fix, engines, bool(change.fails_in), change.found))
    return saved.config, replace(contents, tensors=saved.tensors), faults
