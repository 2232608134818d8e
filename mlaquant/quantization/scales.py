"""Which input and KV cache scales a checkpoint gets, and under what names."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product

from mlaquant.formats.fp8 import FP8
from mlaquant.formats.nvfp4 import idle_input_scale, reciprocal_shape
from mlaquant.formats.quant_config_writer import Assignment
from mlaquant.formats.scheme import MODELOPT
from mlaquant.formats.tensors import TensorSpec
from mlaquant.models import split_layer
from mlaquant.quantization.steps import Ones, Scale, Scales


def scale_steps(assignment: Assignment, cached: Iterable[int]) -> list[Scales | Ones]:
    """`cached` holds the layers whose KV cache gets scales."""
    architecture, modelopt = assignment.architecture, assignment.layout == MODELOPT
    layers = defaultdict[int | None, dict[TensorSpec, Scale]](dict)
    idle = defaultdict[int | None, list[TensorSpec]](list)

    def add(name: str, shape: tuple[int, ...], scale: Scale) -> None:
        layers[split_layer(name)[0]][TensorSpec(name, "F32", shape)] = scale

    for module, scheme in assignment.schemes.items():
        if not scheme.static_inputs:
            if part := idle_input_scale(architecture, module, scheme.format, scheme.layout):
                idle[split_layer(module)[0]].append(TensorSpec(f"{module}.{part}", "F32", () if modelopt else (1,)))
            continue
        scale = Scale(architecture.input_place(module), scheme.format, reciprocal=not modelopt)
        if modelopt:
            add(f"{module}.input_scale", (), scale)
        else:
            add(f"{module}.input_global_scale", reciprocal_shape(module), scale)
    for layer in cached:
        for attention, part in product(architecture.attentions(layer), "kv"):
            scale = Scale(f"{attention}.{part}", FP8)
            if modelopt and not architecture.family.quirks.sglang_fuses_kv_scales:
                add(f"{attention}.{part}_proj.{part}_scale", (), scale)
            else:
                add(f"{attention}.{part}_scale", (1,), scale)
    return [*map(Scales, layers.values()), *map(Ones, idle.values())]
