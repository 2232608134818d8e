"""Sources that are quantized already: what is copied, what is rounded a second time, and what to say of it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from mlaquant.checkpoint.files import MODELOPT_CONFIG
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.weights import Weight, module_of
from mlaquant.config.quantization import SOLVERS
from mlaquant.config.recipe import Recipe
from mlaquant.formats.base import Format
from mlaquant.formats.fp8 import FP8
from mlaquant.formats.layouts import Packed
from mlaquant.formats.quant_config import UnknownFormat, declare
from mlaquant.formats.scheme import COMPRESSED_TENSORS, MODELOPT, Scheme
from mlaquant.models import Architecture, text_config
from mlaquant.utils.errors import InputError, first_of


def declared_four_bits(config: Mapping[str, Any]) -> Format | None:
    """The 4-bit format that a config declares. Only the tensors tell for sure: BF16 copies often keep such a config."""
    try:
        encodings = declare(text_config(config), {}).encodings
    except (InputError, UnknownFormat):
        return None
    return next((x.format for x in encodings if x.format.bits < 8), None)


def require_format(name: str, recipe: Recipe, stored: Format | None, group_size: int | None = None) -> None:
    """Refuse a source in a 4-bit format unless --format says what to do with it."""
    if not stored or recipe.format_given:
        return
    lossless = stored.passthrough_format.options
    flags = f"--format {' or '.join(lossless)}"
    if group_size in stored.group_sizes[1:]:
        flags += f" --group-size {group_size}"
    choice = f"Choose one: {flags} {stored.passthrough_note}; another --format" if lossless else "Any --format"
    raise InputError(
        f"{name} is quantized already, to {stored.title}, so rounding it again saves nothing by itself. "
        f"{choice} rounds it again."
    )


def first_four_bit(source: Checkpoint) -> Packed | None:
    return next((x for x in source.weights.values() if isinstance(x, Packed) and x.is_narrow), None)


def has_fp8_linears(source: Checkpoint) -> bool:
    return any(isinstance(x, Packed) and x.format.is_fp8 and ".experts." not in n for n, x in source.weights.items())


def keeping_fp8(source: Checkpoint, recipe: Recipe) -> Iterator[Recipe]:
    """The recipe with the settings that it leaves open for keeping the source's FP8. Those that keep most come first.

    The layout changes for that only if an engine is named. A budget weighs --rest itself. A recipe that names a layout
    and no target is taken as it is, since that is how an output's manifest and card repeat it.
    """
    if recipe.rest not in (None, FP8.name) or (recipe.has_budget and not recipe.rest) or not has_fp8_linears(source):
        return
    if recipe.layout and not (recipe.engine or recipe.has_budget):
        return
    architecture, family, kept = source.architecture, source.architecture.family, replace(recipe, rest=FP8.name)
    if not (recipe.engine or kept.scheme.layout == recipe.scheme.layout or family.quirks.experts_beside_fp8):
        return
    if (
        not (recipe.mtp_dtype or recipe.quantize_mtp)
        and kept.scheme.layout != MODELOPT
        and not family.quirks.experts_beside_fp8
        and fp8_drafts(architecture, source.weights)
    ):
        yield replace(kept, mtp_dtype=FP8.name)
    if not recipe.rest:
        yield kept


def fp8_drafts(architecture: Architecture, weights: Mapping[str, Weight]) -> list[str]:
    """The linears in block FP8 of the MTP layers that are stored as further layers."""
    scheme = FP8.scheme(COMPRESSED_TENSORS)
    drafts = {module_of(n): x for n, x in weights.items() if isinstance(x, Packed) and architecture.mtp_prefix(n)}
    return [m for m, x in drafts.items() if architecture.linear(m) and x.format.passes_through(x, scheme)]


def without_idle_data(recipe: Recipe, measures: bool) -> tuple[Recipe, list[str]]:
    """The recipe for a job that rounds no weight, and a warning if it had data, which stays only if it `measures`."""
    if not recipe.calibration:
        return recipe, []
    plain = replace(recipe, method="search") if recipe.chosen_method in SOLVERS else recipe
    note = "The source's quantized weights are carried over as they are, so calibration has nothing to do"
    if measures:
        return plain, [f"{note} for them; the data only measures activations"]
    return plain.without_data(), [f"{note}, and is skipped"]


def source_warnings(source: Checkpoint, rounded: Iterable[tuple[Weight, Scheme]]) -> Iterator[str]:
    """`rounded` holds the matrices that are rounded."""
    again = Counter((x.title, scheme.title) for x, scheme in rounded if isinstance(x, Packed) and x.is_narrow)
    for (stored, target), count in again.items():
        yield (
            f"Double rounding: {count:,} matrices go from {stored} to {target}. The two errors add up; "
            "'validate' measures the second"
        )
    if source.activation_scales:
        yield f"The source's activation scales are dropped: {first_of(x.name for x in source.activation_scales)}"
    yield from (f"The source's {change}" for change in source.changes)
    plain = not any(isinstance(weight, Packed) for weight in source.weights.values())
    if plain and (source.location.folder / MODELOPT_CONFIG).exists():
        yield f"The source's {MODELOPT_CONFIG} is replaced: none of its tensors is quantized"
