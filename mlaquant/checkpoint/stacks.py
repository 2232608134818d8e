"""Tensors that hold several of the experts' matrices, or their scales, cut into those of each matrix."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from mlaquant.formats.fp8 import BLOCK, block_grid
from mlaquant.formats.tensors import FLOATS, Strided, TensorRef
from mlaquant.models import Architecture, split_layer
from mlaquant.models.linears import Stack
from mlaquant.utils.errors import InputError

EXPERT_KEYS = "If experts were pruned or narrowed, correct their count or '{0.expert_width_key}' in config.json."
_ALIASES = {"qscale_weight": "weight_scale_inv", "qscale_act": "input_scale", "activation_scale": "input_scale"}
"""Mistral's names for the parts of an FP8 matrix."""
_PARTS = {"": "weight", "_blocks": "weight", "_scale_inv": "weight_scale_inv", "_activation_scale": "input_scale"}
_PARTS |= dict.fromkeys(("_scale", "_scales", "_weight_scale"), "weight_scale") | {"_input_scale": "input_scale"}
"""By what follows a stack's name."""
_OF_STACK = re.compile(f"(.*?)({'|'.join(_PARTS)})")
FUSED = {"w13": ("gate_proj", "up_proj"), "w2": ("down_proj",)}
"""vLLM's names for an expert's matrices, where their rows alternate."""
_OF_FUSED = re.compile(rf"(.+\.experts\.\d+)\.({'|'.join(FUSED)})_(weight_packed|weight_scale)")


def unstack(tensor: TensorRef, architecture: Architecture) -> Iterator[tuple[str, TensorRef]]:
    """A tensor under its common name or, if it serves several matrices, its share for each."""
    family = architecture.family
    common = family.naming.common(tensor.name)
    module, _, last = common.rpartition(".")
    if last in _ALIASES:
        yield f"{module}.{_ALIASES[last]}", tensor
    elif last == "weight_scale_inv" and not tensor.shape:  # transformers' name for a whole matrix's scale
        yield f"{module}.weight_scale", tensor
    elif "_weight_" in last and (fused := _OF_FUSED.fullmatch(common)) and len(tensor.shape) == 2:
        stack = Stack(FUSED[fused[2]], interleaved=fused[2] == "w13")
        yield from ((f"{fused[1]}.{x}.{fused[3]}", part) for x, part in _shares(tensor, stack))
    elif found := _stack_of(common, last, architecture):
        yield from _matrices(tensor, *found, architecture)
    else:
        yield common, tensor


def _stack_of(common: str, last: str, architecture: Architecture) -> tuple[str, Stack, str] | None:
    """The experts' module, the stack, and the ending that tells which part of it the tensor is."""
    family, match = architecture.family, _OF_STACK.fullmatch(last) if "_proj_" in last else None
    start = common.removesuffix(ending := match[2] if match else "")
    name = next((name for name in family.stacks if start.endswith(f".{name}")), None)
    known = not family.derived or family.mtp_names or split_layer(common)[0] in range(architecture.layers)
    if name is None or not known:
        return None
    return start.removesuffix(name) + family.experts, family.stacks[name], ending


def _matrices(
    tensor: TensorRef, experts: str, stack: Stack, ending: str, architecture: Architecture
) -> Iterator[tuple[str, TensorRef]]:
    count, naming = architecture.experts, architecture.family.naming
    stack, sides = _layout(tensor, stack, ending, architecture)
    whole = replace(tensor, shape=(count, *sides))
    in_blocks = architecture.config.section("quantization_config").get("weight_block_size")
    part = _PARTS["_scale" if ending == "_scale_inv" and not in_blocks else ending]
    for expert in range(count):
        for projection, share in _shares(whole.rows(expert * sides[0], (expert + 1) * sides[0]), stack):
            name = f"{experts}.{expert}.{projection}.{part}"
            yield name, replace(share, name=naming.on_disk(name)) if ending or tensor.dtype not in FLOATS else share


def _layout(tensor: TensorRef, stack: Stack, ending: str, architecture: Architecture) -> tuple[Stack, tuple[int, ...]]:
    """How an expert's part lies in the tensor, and its shape there."""
    (rows, columns), count = architecture.expert_shape(stack.projections[0]), len(stack.projections)
    sides, shape = (rows * count, columns), tensor.shape
    if ending in ("_blocks", "_scales"):  # MXFP4, which is never transposed
        stack, sides = stack._replace(transposed=False), (sides[0], columns // (2 if ending == "_blocks" else 32))
        shape = (*shape[:2], math.prod(shape[2:]))
    elif ending and tensor.numel == architecture.experts:
        return stack._replace(transposed=False), (1, 1)
    elif ending and (grid := block_grid(sides)) in (shape[1:], shape[:0:-1]):
        if count > 1 and (stack.interleaved or rows % BLOCK):
            raise InputError(f"{tensor.name} has blocks that lie across the gate and up projections.")
        sides = grid
    elif ending and len(shape) == 3:  # a scale for each row, or for each group in it
        sides = (sides[0], shape[1 if stack.transposed else 2])
    if stack.either_way and shape[1:] != (sides[::-1] if stack.transposed else sides):
        stack = stack._replace(transposed=not stack.transposed)
    if shape != (expected := (architecture.experts, *(sides[::-1] if stack.transposed else sides))):
        order = "inputs, outputs" if stack.transposed else "outputs, inputs"
        raise InputError(
            f"{tensor.name} has the shape {list(tensor.shape)}, but the config says {list(expected)} "
            f"(experts, {order}). {EXPERT_KEYS.format(architecture.family)}"
        )
    return stack, expected[1:]


def _shares(matrix: TensorRef, stack: Stack) -> Iterator[tuple[str, TensorRef]]:
    """Each projection's rows of one expert's matrix. A single scale serves them all."""
    rows, columns = matrix.shape[::-1] if stack.transposed else matrix.shape
    count = len(stack.projections)
    for index, projection in enumerate(stack.projections):
        if rows == 1:
            yield projection, matrix
        elif stack.transposed or stack.interleaved:
            place = matrix.path, matrix.offset + index * matrix.nbytes // count
            strides = (index, count) if stack.interleaved else (index * rows // count, 1)
            spec = matrix.name, matrix.dtype, (rows // count, columns)
            yield projection, Strided(*spec, *place, matrix, stack.transposed, *strides)
        else:
            yield projection, matrix.rows(index * rows // count, (index + 1) * rows // count)
