"""The built-in families. Each module here has a table `FAMILIES`, by `model_type`."""

import json
import re
from collections.abc import Mapping
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from mlaquant.models.config import FAMILY_KEY, buildable
from mlaquant.models.described import described_family
from mlaquant.models.family import Family
from mlaquant.utils.errors import InputError

FAMILIES: dict[str, Family] = {
    model_type: family
    for module in iter_modules(__path__)
    for model_type, family in import_module(f"{__name__}.{module.name}").FAMILIES.items()
}
_COUNTS_EXPERTS = re.compile(r'"\w*expert\w*": (?!null|false|0\b)')
_ABSURD_DEPTH = re.compile(r'"(\w*(?:layers|depth))": \d{4}')


class Unsupported(InputError):
    """A model type that is not built in, and cannot be derived."""


def family_of(config: Mapping[str, Any], origin: str) -> Family:
    """The family of a config: the one that it describes, or else a built-in one, or else one derived for it."""
    if (description := config.get(FAMILY_KEY)) is not None:
        try:
            return described_family(description, str(config.get("model_type")), FAMILIES)
        except InputError as error:
            raise InputError(f"{origin}: '{FAMILY_KEY}': {error}") from error
    model_type = config.get("model_type")
    if isinstance(model_type, str) and model_type in FAMILIES:
        return FAMILIES[model_type].variant(config)
    refusal = f"{origin}: model_type {model_type!r} is not supported"
    text = json.dumps(buildable(config), sort_keys=True)
    if not isinstance(model_type, str) or not _COUNTS_EXPERTS.search(text):
        raise Unsupported(f"{refusal}. Its config names no experts, and mlaquant takes only mixtures of experts.")
    if absurd := _ABSURD_DEPTH.search(text):
        raise InputError(f"{origin}: '{absurd[1]}' is past the limit of 999 layers.")
    from mlaquant.models.derived.derive import derive  # it brings in transformers

    try:
        return derive(text)
    except InputError as error:
        hint = "A recipe can describe its tensors under 'family:', with no change to mlaquant; docs/models.md shows how"
        raise Unsupported(f"{refusal}: {error}. {hint}.") from error
