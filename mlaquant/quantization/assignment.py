"""Which scheme each matrix gets. A job's steps and its quantization config both follow from this map."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from mlaquant.checkpoint.weights import Weight
from mlaquant.config.recipe import Recipe
from mlaquant.formats.bf16 import BF16
from mlaquant.formats.fp8 import FP8
from mlaquant.formats.int4 import INT4
from mlaquant.formats.layouts import Packed
from mlaquant.formats.mxfp8 import MXFP8
from mlaquant.formats.nvfp4 import NVFP4
from mlaquant.formats.quant_config_writer import Assignment
from mlaquant.formats.registry import weight_only_schemes
from mlaquant.formats.scheme import DEEPSEEK_FP8, MODELOPT, Scheme
from mlaquant.formats.tensors import FLOATS, TensorRef
from mlaquant.models import Architecture, Role
from mlaquant.quantization.selection import ASKED, SPARED, outside_scope, select
from mlaquant.quantization.sources import fp8_drafts
from mlaquant.utils.errors import InputError, first_of

Matrices = Mapping[str, Weight]


class Assigned(NamedTuple):
    assignment: Assignment
    reasons: dict[str, str]
    """For each module that neither --format nor --layer-format quantizes."""
    warnings: list[str]


def assign_schemes(
    architecture: Architecture, matrices: Matrices, roles: Mapping[str, Role], recipe: Recipe
) -> Assigned:
    """--format or --layer-format for the modules that the recipe selects, then --rest for those outside its scope."""
    reasons, labels, warnings = select(architecture, roles, recipe)
    # With no shared experts, vLLM needs their empty matrices on the ignore list, and SGLang stops at their tensors.
    reasons |= dict.fromkeys(empty_modules(matrices, roles), "it is empty")
    chosen = [module for module in matrices if module not in reasons]
    beside_fp8 = _keeps_fp8_config(architecture, recipe, {roles[module] for module in chosen})
    scheme, by_label = recipe.scheme, recipe.layer_schemes
    if beside_fp8:
        scheme = replace(scheme, layout=MODELOPT)
        by_label = dict.fromkeys(by_label, scheme)

    schemes = {module: by_label[labels[module]] if module in labels else scheme for module in chosen}
    alike = defaultdict[tuple[Scheme, bool], dict[str, Weight]](dict)
    for module in chosen:
        alike[schemes[module], module in labels][module] = matrices[module]
    for (own, labelled), members in alike.items():
        _require_quantizable(members, own, labelled)
    if beside_fp8:
        schemes |= _as_released(architecture, matrices, reasons, recipe)
    elif recipe.rest_scheme:
        schemes |= dict.fromkeys(_rest(architecture, matrices, reasons, recipe, recipe.rest_scheme), recipe.rest_scheme)
    if recipe.mtp_dtype == FP8.name:
        drafts = fp8_drafts(architecture, {f"{module}.weight": x for module, x in matrices.items()})
        if not drafts or scheme.layout == MODELOPT or recipe.quantize_mtp:
            raise InputError(
                "--mtp-dtype fp8 keeps MTP layers that the source has in block FP8 as further layers. It needs the "
                "compressed-tensors layout, and no --quantize-mtp. Drop it."
            )
        architecture = replace(architecture, open_mtp=True)
        schemes |= dict.fromkeys(drafts, FP8.scheme(scheme.layout))
    assignment = Assignment(architecture, list(matrices), schemes, scheme.layout, bool(recipe.kv_cache), beside_fp8)
    return Assigned(assignment, reasons, warnings)


def empty_modules(matrices: Matrices, roles: Mapping[str, Role]) -> list[str]:
    return [module for module, matrix in matrices.items() if not matrix.numel and roles[module] is Role.SHARED]


def misfit(module: str, matrix: Weight, scheme: Scheme) -> str | None:
    """Why a matrix cannot be stored in a scheme, as words that follow its name."""
    (rows, columns), size = matrix.shape, scheme.group_size
    if not size or (isinstance(matrix, Packed) and matrix.format.passes_through(matrix, scheme)):
        return None  # engines took the source's blocks as they are
    if columns % size:
        return f"has {columns} inputs, which groups of {size} do not divide"
    # Engines stack the scale grids of a fused group, so only its last matrix may end in a partial block.
    if scheme.format is FP8 and rows % size and not module.endswith("_with_mqa"):
        return f"has {rows} outputs, which blocks of {size} do not divide"
    return None


def _require_quantizable(matrices: Matrices, scheme: Scheme, labelled: bool) -> None:
    for module, matrix in matrices.items():
        if isinstance(matrix, TensorRef) and matrix.dtype not in FLOATS:
            raise InputError(f"{module}.weight is {matrix.dtype}, but only BF16, FP16 and FP32 are quantized.")
    if not (uneven := {module: why for module, x in matrices.items() if (why := misfit(module, x, scheme))}):
        return
    first, why = next(iter(uneven.items()))
    if labelled:
        raise InputError(f"{first_of(uneven)} {why}. Give it another --layer-format than {scheme.label}.")
    near = (x for x in weight_only_schemes() if x.format in (NVFP4, INT4, scheme.format))
    fitting = [x.flags for x in near if not any(misfit(*item, x) for item in matrices.items())]
    raise InputError(
        f"{first_of(uneven)} {why}. Leave it unquantized with --exclude '{first}'"
        + (f", or use one of: {'; '.join(fitting)}." if fitting else ".")
    )


def _rest(
    architecture: Architecture, matrices: Matrices, reasons: dict[str, str], recipe: Recipe, scheme: Scheme
) -> list[str]:
    """The modules that --rest converts. A fused group that the blocks do not fit gets that as its reason instead."""
    rest = {
        module: matrix
        for module, matrix in matrices.items()
        if reasons.get(module) == outside_scope(recipe) and (isinstance(matrix, Packed) or matrix.dtype in FLOATS)
    }
    if not scheme.is_quantized:
        return [module for module, x in rest.items() if isinstance(x, Packed) or x.dtype != BF16.title]
    if block := scheme.group_size:
        # Engines took the source's blocks as they are, in kv_b_proj and linear attention too.
        copied = {m for m, x in matrices.items() if isinstance(x, Packed) and x.format.passes_through(x, scheme)}
        rest |= {module: x for module, x in matrices.items() if module in copied and reasons.get(module) in SPARED}
        misfits = {architecture.fused_group(module) for module, x in rest.items() if misfit(module, x, scheme)}
        for module in [module for module in rest if architecture.fused_group(module) in misfits]:
            reasons[module] = f"{scheme.title} blocks of {block} do not divide it"
            del rest[module]
    if not rest and not recipe.layer_format:  # which may have taken them all
        raise InputError(f"--rest {recipe.rest} finds no linear {outside_scope(recipe)} that it fits. Drop it.")
    return list(rest)


def _keeps_fp8_config(architecture: Architecture, recipe: Recipe, quantized: set[Role]) -> bool:
    """The engines' V4 classes take NVFP4 experts, in the modelopt layout, only under the release's FP8 config."""
    fits = MODELOPT in recipe.scheme.format.layouts and recipe.layout in (None, MODELOPT) and quantized == {Role.EXPERT}
    uniform = all(x == recipe.scheme or not x.is_quantized for x in recipe.layer_schemes.values())
    return fits and uniform and architecture.family.quirks.experts_beside_fp8


def _as_released(
    architecture: Architecture, matrices: Matrices, reasons: Mapping[str, str], recipe: Recipe
) -> dict[str, Scheme]:
    """What such a checkpoint keeps bit for bit: --rest fp8, and the draft's experts, which engines build so."""
    packed = {module: x for module, x in matrices.items() if isinstance(x, Packed) and module in reasons}
    schemes = {}
    if recipe.rest_scheme and recipe.rest_scheme.is_quantized:
        linears = {m: x for m, x in packed.items() if (x.has_blocks or x.format is MXFP8) and reasons[m] not in ASKED}
        if not linears:
            title = architecture.family.title
            raise InputError(f"--rest fp8 keeps the FP8 linears of {title}, and this has none. Drop it.")
        schemes = {module: x.format.scheme(DEEPSEEK_FP8) for module, x in linears.items()}
    for module, matrix in packed.items():
        if architecture.mtp_prefix(module) and ".experts." in module:
            schemes.setdefault(module, Scheme(matrix.format, 0, DEEPSEEK_FP8))
    return schemes
