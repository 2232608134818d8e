"""The sample of a source from its headers or from its config alone."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mlaquant.checkpoint.files import CONFIG, MODELOPT_CONFIG, read_json
from mlaquant.checkpoint.headers import BadHeader
from mlaquant.checkpoint.index import Incomplete
from mlaquant.checkpoint.location import Location, locate
from mlaquant.checkpoint.reader import Checkpoint, open_checkpoint, require_merged
from mlaquant.config.recipe import Recipe
from mlaquant.models import FAMILY_KEY, Architecture, family_of, text_config
from mlaquant.models.config import with_keys
from mlaquant.quantization.cost.headers import made_up_weights
from mlaquant.quantization.cost.sample import MAX_EXPERTS, Sample, sample_of, telling_experts
from mlaquant.utils.errors import InputError, MlaquantError, explained

MAX_LAYERS = 1024
SHARD_BYTES = 5 * 10**9
"""Of a source whose files are not known."""
_COUNT_OF_SAMPLE = re.compile(r"(?<=\(and )\d+ more(?=\))|[\d,]+ (?=matrices go)")


def without_counts(message: str) -> str:
    """A message about the sample, without the counts that are not the whole model's."""
    return _COUNT_OF_SAMPLE.sub(lambda found: "others" if found[0].endswith("more") else "", message)


def open_sample(source: str | os.PathLike[str], recipe: Recipe) -> Sample:
    """From the headers, if all shards are on this machine, and otherwise from the config. No weight is downloaded."""
    path, name = Path(source).expanduser(), os.fspath(source)
    if path.is_file():
        return sample_at(Location(name, path.parent), recipe, path)
    if path.suffix == ".json" and not path.exists():
        raise InputError(f"{path} does not exist. Give a config file, a folder or a Hub id.")
    return sample_at(locate(source), recipe)


def sample_at(location: Location, recipe: Recipe, config_file: Path | None = None) -> Sample:
    path = config_file or location.folder / CONFIG
    with explained(f"reading {path}"):
        config = read_json(path) | ({} if recipe.family is None else {FAMILY_KEY: dict(recipe.family)})
    if "model_type" not in config and FAMILY_KEY not in config:
        raise InputError(f"{path} has no 'model_type', so it is no model's config. Give the model's {CONFIG}.")
    config = with_keys(config, family_of(config, str(path)).release_keys(text_config(config)))
    architecture = Architecture.from_config(config, str(path))
    if architecture.layers + architecture.mtp_layers > MAX_LAYERS or architecture.experts > MAX_EXPERTS:
        raise InputError(f"{path} is past the limit of {MAX_LAYERS} layers and {MAX_EXPERTS} experts in a layer.")
    experts, notes = telling_experts(architecture, recipe), []

    if not config_file:
        require_merged(location, config)
    if path.name == CONFIG and location.shard_names():
        try:
            whole = open_checkpoint(replace(location, repo=None), recipe.family)
        except InputError as error:
            if not isinstance(error, Incomplete) and not isinstance(error.__cause__, BadHeader):
                raise
            notes.append(f"The weights cannot be read yet, so this follows the config: {error}")
        else:
            return sample_of(whole.with_mtp_names() if recipe.quantize_mtp else whole, recipe).pruned(recipe)

    side, shard_bytes = path.with_name(path.name.removesuffix(CONFIG).removesuffix("json") + MODELOPT_CONFIG), 0
    if location.repo:
        with suppress(MlaquantError):  # offline: the cache has the config
            sizes = location.listing()
            shard_bytes = max((size for file, size in sizes.items() if file.endswith(".safetensors")), default=0)
            location.download({file: size for file, size in sizes.items() if file == MODELOPT_CONFIG})
    with explained(f"reading {side}"):
        side_config = read_json(side) if side.is_file() else {}
    if architecture.family.described:
        notes.append("The family is described by a recipe: its config's keys are read as DeepSeek's or Qwen's")
    try:
        weights = made_up_weights(config, side_config, architecture, experts)
    except InputError as error:
        raise InputError(f"{path}: {architecture.family.naming.in_text(str(error))}") from error
    made_up = Checkpoint(location, config, architecture, [], weights, [])
    made_up = made_up.with_mtp_names() if recipe.quantize_mtp else made_up
    return Sample(made_up, experts, False, shard_bytes or SHARD_BYTES, notes).pruned(recipe)
