"""The uniform settings that a recipe leaves open for a budget, in the order of their loss.

That order is of the losses in docs/benchmarks.md: a wider scope loses less than larger groups, and those less than an
FP8 cache.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.config.gpus import lacks_fp8
from mlaquant.config.options import Default
from mlaquant.config.recipe import Recipe
from mlaquant.formats.layouts import Packed
from mlaquant.formats.registry import format_options
from mlaquant.quantization.menu import candidates
from mlaquant.quantization.selection import SCOPES
from mlaquant.quantization.sources import first_four_bit
from mlaquant.utils.engine_names import VLLM

Settings = dict[str, Any]


def weight_settings(source: Checkpoint, recipe: Recipe) -> Iterator[Settings]:
    """A source's 4-bit codes and its FP8 cost nothing to keep, and so come first."""
    scopes, in_fp8 = SCOPES if isinstance(recipe.scope, Default) else [recipe.scope], has_fp8(source)
    for format, scope, rest in product(_formats(source, recipe), scopes, _rests(source, recipe)):
        if scope != "all" or rest != "fp8" or recipe.rest or in_fp8:  # or nothing would be left for it
            yield format | {"scope": scope} | ({"rest": rest} if rest else {})


def cache_settings(source: Checkpoint, recipe: Recipe) -> list[Settings]:
    family = source.architecture.family
    needs_scales = replace(recipe, kv_cache="fp8").scales_cache(family)
    has_scales = not needs_scales or recipe.calibration or (recipe.allows_data and family.runs)
    is_open = recipe.fit and not recipe.kv_cache and not family.quirks.own_kv_cache
    return [{}, {"kv_cache": "fp8"}] if is_open and has_scales and not _on_old_gpus(recipe) else [{}]


def has_fp8(source: Checkpoint) -> bool:
    return any(isinstance(x, Packed) and x.format.is_fp8 for x in source.weights.values())


def _formats(source: Checkpoint, recipe: Recipe) -> list[Settings]:
    names = [recipe.format] if recipe.format_given else [x.name for x in candidates() if x.format.bits == 4]
    formats: list[Settings] = []
    for name in dict.fromkeys(names):
        sizes = [recipe.group_size] if recipe.group_size else format_options()[name].group_sizes
        has_choice = len(format_options()[name].group_sizes) > 1
        formats += [{"format": name, "group_size": x} for x in sizes] if has_choice else [{"format": name}]
    if packed := first_four_bit(source):
        own, size = packed.format.passthrough_format.options, packed.group_size
        formats.sort(key=lambda x: x["format"] not in own or x.get("group_size", size) != size)
    return formats


def _rests(source: Checkpoint, recipe: Recipe) -> list[str | None]:
    needs_data = replace(recipe, rest="fp8").scales_rest(source.architecture.family)
    if recipe.rest or (needs_data and not (recipe.calibration or recipe.allows_data)):
        return [recipe.rest]
    is_taken = not _on_old_gpus(recipe) or set(recipe.engine) == {VLLM}  # it has an FP8 kernel for those too
    return ["fp8", None] if is_taken and has_fp8(source) else [None, "fp8"]


def _on_old_gpus(recipe: Recipe) -> bool:
    return bool(recipe.gpus and lacks_fp8(recipe.gpus.capability))
