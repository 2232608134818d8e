"""Reading a recipe from YAML."""

import re
from pathlib import Path
from typing import Any

import yaml

from mlaquant.config.data import Name
from mlaquant.config.job import JobConfig
from mlaquant.config.options import File, flag_of, key_of, reject_unknown
from mlaquant.config.quantization import QuantizationConfig
from mlaquant.config.recipe import Recipe
from mlaquant.utils.errors import InputError, did_you_mean, explained
from mlaquant.utils.parsing import parse_json, parse_yaml

RECIPE_VERSION = 1
MAX_RECIPE_BYTES = 2**20
_RECORD, _MAX_RECORD_BYTES = "mlaquant.json", 2**27
NAMED_RECIPES = Path(__file__).parents[1] / "recipes"
_INT = "tag:yaml.org,2002:int"
_YAML_HINTS = {
    "alias": "A pattern that starts with * needs quotes in YAML.",
    "character '\\t'": "YAML takes spaces, not tabs.",
    "mapping values are not allowed": "A title needs a # before it, and a value that holds ': ' needs quotes.",
    "unacceptable character": "Save it as UTF-8.",
}


class _Loader(yaml.SafeLoader):
    """PyYAML alone would keep the last of a repeated key, and read 'samples: 0100' as octal, unlike the flag."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if (word := key_of(key.value)) in seen:
                raise InputError(
                    f"'{word}' is given twice, the second time on line {key.start_mark.line + 1}. Keep one."
                )
            seen.add(word)
        return super().construct_mapping(node, deep)

    def integer(self, node: yaml.ScalarNode) -> int:
        return int(node.value) if node.value.isdecimal() else int(self.construct_yaml_int(node))


_Loader.add_implicit_resolver(_INT, re.compile(r"0[0-9]+$"), ["0"])
_Loader.add_constructor(_INT, _Loader.integer)


def recipe_names() -> list[str]:
    return sorted(path.stem for path in NAMED_RECIPES.glob("*.yaml"))


def load_recipe(name: File) -> Recipe:
    """Read a YAML file, one of the recipes that ship with mlaquant, or that of an output or its mlaquant.json."""
    path, names = Path(name), recipe_names()
    if (word := str(name).lower()) not in names and (path / _RECORD).is_file():
        path /= _RECORD
    if path.is_dir() or not path.exists():
        if word not in names:
            raise InputError(
                f"Recipe '{name}' is neither a file nor a named recipe.{did_you_mean(word, names)} "
                f"The named ones: {', '.join(names)}."
            )
        path = NAMED_RECIPES / f"{word}.yaml"
    with explained(f"reading the recipe {path}"), path.open("rb") as file:
        is_record = path.name == _RECORD
        data = file.read(_MAX_RECORD_BYTES if is_record else MAX_RECIPE_BYTES + 1)
    try:
        return _recorded(data) if is_record else _parse(data)
    except (InputError, ValueError) as error:
        hint = next((f"\n{hint}" for words, hint in _YAML_HINTS.items() if words in str(error)), "")
        raise InputError(f"Recipe {path}: {error}{hint}") from error


def resolve_recipe(recipe: Recipe | File | None) -> Recipe:
    """The recipe that a function's `recipe` stands for."""
    if isinstance(recipe, Recipe):
        return recipe
    return Recipe() if recipe is None else load_recipe(recipe)


def _recorded(data: bytes) -> Recipe:
    """The settings that decided an output's bytes. Its calibration data is not among them."""
    record = parse_json(data)
    if (
        not isinstance(record, dict)
        or record.get("command") != "quantize"
        or not isinstance(record.get("recipe"), dict)
    ):
        raise InputError("'mlaquant quantize' did not write it, so it holds no recipe.")
    settings = dict(record["recipe"])
    settings.pop("rename_to", None)  # only a flag
    if len(Recipe().override({"format": settings.get("format")}).scheme.format.group_sizes) < 2:
        settings.pop("group_size", None)
    # It comes with a stranger's checkpoint, so it must not make a job read, write or publish anything else.
    reject_unknown(settings, [key for key in QuantizationConfig.options() if key != "calibration"])
    return Recipe().override(settings)


def _parse(data: bytes) -> Recipe:
    if len(data) > MAX_RECIPE_BYTES:
        raise InputError("It is larger than the limit of 1 MiB.")
    if not isinstance(document := parse_yaml(data, _Loader), dict):
        raise InputError("It must hold lines of 'key: value', such as 'format: int4'.")
    settings = {key_of(key): value for key, value in document.items()}
    if settings.pop("version", RECIPE_VERSION) != RECIPE_VERSION:
        raise InputError(f"This mlaquant reads recipes of 'version: {RECIPE_VERSION}'. Upgrade it.")
    flags_only = JobConfig.options()
    for key in settings:
        if key in (*flags_only, "source", "output"):
            name = flag_of(key) if key in flags_only else key.upper()
            raise InputError(f"A recipe cannot hold '{key}'. Give {name} on the command line.")
    for key in ("calibration", "eval_text"):
        if (value := settings.get(key)) is not None:
            names = value if isinstance(value, list) else [value]
            if not all(isinstance(name, str) for name in names):
                raise InputError(f"'{key}' must be a text, or a list of them: the names of files or Hub data sets.")
            settings[key] = list(map(Name, names))
    return Recipe().override(settings)
