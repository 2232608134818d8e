"""Which scheme each matrix gets. A job's steps and its quantization config both follow from this map."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from mlaquant.checkpoint.weights import Weight
from mlaquant.config.recipe import Recipe
from mlaquant.formats.bf16 import BF16
from mlaquant.formats.layouts import Packed
from mlaquant.formats.mxfp8 import MXFP8
from mlaquant.formats.quant_config_writer import Assignment
from mlaquant.formats.registry import weight_only_schemes
from mlaquant.formats.scheme import DEEPSEEK_FP8, MODELOPT, Scheme
from mlaquant.formats.tensors import FLOATS, TensorRef
from mlaquant.models import Architecture, Role
from mlaquant.quantization.selection import SPARED, outside_scope, select
from mlaquant.utils.errors import InputError, first_of

Matrices = Mapping[str, Weight]


class Assigned(NamedTuple):
    assignment: Assignment
    reasons: dict[str, str]
    """For each module that --format does not apply to."""
    warnings: list[str]


def assign_schemes(
    architecture: Architecture, matrices: Matrices, roles: Mapping[str, Role], recipe: Recipe
) -> Assigned:
    """--format for the modules that the recipe selects, then --rest for those outside its scope."""
    reasons, warnings = select(architecture, roles, recipe)
    # With no shared experts, vLLM needs their empty matrices on the ignore list, and SGLang stops at their tensors.
    reasons |= dict.fromkeys(empty_modules(matrices, roles), "it is empty")
    chosen = {module: matrix for module, matrix in matrices.items() if module not in reasons}
    beside_fp8 = _keeps_fp8_config(architecture, recipe, {roles[module] for module in chosen})
    scheme = replace(recipe.scheme, layout=MODELOPT) if beside_fp8 else recipe.scheme
    _require_quantizable(chosen, scheme)

    schemes = dict.fromkeys(chosen, scheme)
    if beside_fp8:
        schemes |= _as_released(architecture, matrices, reasons, recipe)
    elif recipe.rest_scheme:
        schemes |= dict.fromkeys(_rest(architecture, matrices, reasons, recipe, recipe.rest_scheme), recipe.rest_scheme)
    assignment = Assignment(architecture, list(matrices), schemes, scheme.layout, bool(recipe.kv_cache), beside_fp8)
    return Assigned(assignment, reasons, warnings)


def empty_modules(matrices: Matrices, roles: Mapping[str, Role]) -> list[str]:
    return [module for module, matrix in matrices.items() if not matrix.numel and roles[module] is Role.SHARED]


def _require_quantizable(matrices: Matrices, scheme: Scheme) -> None:
    for module, matrix in matrices.items():
        if isinstance(matrix, TensorRef) and matrix.dtype not in FLOATS:
            raise InputError(f"{module}.weight is {matrix.dtype}, but only BF16, FP16 and FP32 are quantized.")
    widths = {matrix.shape[1] for matrix in matrices.values()}
    if uneven := [module for module, matrix in matrices.items() if matrix.shape[1] % scheme.group_size]:
        fitting = [x.flags for x in weight_only_schemes() if all(width % x.group_size == 0 for width in widths)]
        raise InputError(
            f"{first_of(uneven)} has {matrices[uneven[0]].shape[1]} inputs, which groups of {scheme.group_size} "
            f"do not divide. Leave it unquantized with --exclude '{uneven[0]}'"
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
        # Engines stack the scale grids of a fused group, so only its last matrix may end in a partial block.
        misfits = {
            architecture.fused_group(module)
            for module, matrix in rest.items()
            if module not in copied
            and (matrix.shape[1] % block or (matrix.shape[0] % block and not module.endswith("_with_mqa")))
        }
        for module in [module for module in rest if architecture.fused_group(module) in misfits]:
            reasons[module] = f"{scheme.title} blocks of {block} do not divide it"
            del rest[module]
    if not rest:
        raise InputError(f"--rest {recipe.rest} finds no linear {outside_scope(recipe)} that it fits. Drop it.")
    return list(rest)


def _keeps_fp8_config(architecture: Architecture, recipe: Recipe, quantized: set[Role]) -> bool:
    """The engines' V4 classes take NVFP4 experts, in the modelopt layout, only under the release's FP8 config."""
    fits = MODELOPT in recipe.scheme.format.layouts and recipe.layout in (None, MODELOPT) and quantized == {Role.EXPERT}
    return fits and architecture.family.quirks.experts_beside_fp8


def _as_released(
    architecture: Architecture, matrices: Matrices, reasons: Mapping[str, str], recipe: Recipe
) -> dict[str, Scheme]:
    """What such a checkpoint keeps bit for bit: --rest fp8, and the draft's experts, which engines build so."""
    packed = {module: x for module, x in matrices.items() if isinstance(x, Packed) and module in reasons}
    schemes = {}
    if recipe.rest_scheme and recipe.rest_scheme.is_quantized:
        linears = {m: x for m, x in packed.items() if (x.has_blocks or x.format is MXFP8) and reasons[m] != "--exclude"}
        if not linears:
            title = architecture.family.title
            raise InputError(f"--rest fp8 keeps the FP8 linears of {title}, and this has none. Drop it.")
        schemes = {module: x.format.scheme(DEEPSEEK_FP8) for module, x in linears.items()}
    for module, matrix in packed.items():
        if architecture.mtp_prefix(module) and ".experts." in module:
            schemes.setdefault(module, Scheme(matrix.format, 0, DEEPSEEK_FP8))
    return schemes
