"""From a scheme and its matrices to steps. Fused groups that are alike share one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.weights import Weight
from mlaquant.config.quantization import SOLVERS
from mlaquant.formats.integer import Integer
from mlaquant.formats.layouts import Packed, packed_specs
from mlaquant.formats.scheme import DEEPSEEK_FP8, Scheme
from mlaquant.formats.tensors import TensorRef
from mlaquant.models import Architecture, Role, layer_prefix, split_layer
from mlaquant.models.derived.family import Derived
from mlaquant.quantization.passthrough import Convert, Copy, only_packed, passes_through
from mlaquant.quantization.steps import Encode, Plain, Quantize, Step
from mlaquant.utils.errors import InputError

BATCH_WEIGHTS = 2**25
"""What a worker holds at once, unless one fused group is larger. Decoded to float32, they count twice."""

Group = dict[str, Weight]


def steps_for(
    source: Checkpoint, architecture: Architecture, matrices: Group, scheme: Scheme, method: str
) -> Sequence[Step]:
    """The steps that write these matrices in a scheme. FP8 has no scales to search: it is solved or just rounded."""
    if not scheme.is_quantized:
        return [Plain(packed_specs(m, x.shape, scheme)[0], {f"{m}.weight": x}) for m, x in matrices.items()]
    if scheme.layout == DEEPSEEK_FP8:
        return [Copy({module: matrix}, scheme) for module, matrix in only_packed(matrices).items()]
    groups = _fused(architecture, matrices)
    fuses = architecture.family.fuses_experts and isinstance(scheme.format, Integer)
    fused = {name: groups.pop(name) for name in list(groups) if fuses and ".experts." in name}
    passed = {name: group for name, group in groups.items() if passes_through(group, scheme)}
    if not scheme.packs_codes and not (method in SOLVERS and scheme.group_size):
        return [Copy(only_packed(x), scheme) if name in passed else Encode(x, scheme) for name, x in groups.items()]
    rounded = {name: group for name, group in groups.items() if name not in passed}
    if method == "modelopt" and (rounded or fused) and not scheme.format.in_modelopt:
        raise InputError(f"--method modelopt does not write {scheme.format.title}. Choose another --method.")
    interleaved = [replace(step, fused=True) for step in _batches(source, fused, scheme, method)]
    return [*interleaved, *_batches(source, rounded, scheme, method), *_passthrough_batches(passed, scheme)]


def _fused(architecture: Architecture, matrices: Mapping[str, Weight]) -> dict[str, Group]:
    groups: dict[str, Group] = defaultdict(dict)
    for module, matrix in matrices.items():
        groups[architecture.fused_group(module)][module] = matrix
    return groups


def _batches(source: Checkpoint, groups: Mapping[str, Group], scheme: Scheme, method: str) -> list[Quantize]:
    """Batch the fused groups of a layer that have the same shapes and the same norm before them."""
    alike = defaultdict(list)
    for name, group in groups.items():
        gain = _gain(source, group) if method == "search" else (None, 0.0)
        kind = source.architecture.input_place(name) if method in SOLVERS else None  # the solver's batches are runs
        alike[gain, kind, split_layer(name)[0], tuple(matrix.shape for matrix in group.values())].append(group)
    return [
        Quantize(run, gain, scheme, method, offset) for ((gain, offset), *_), x in alike.items() for run in _runs(x)
    ]


def _passthrough_batches(groups: Mapping[str, Group], scheme: Scheme) -> list[Quantize | Copy]:
    """Batch the fused groups of a layer whose tensors have the same shapes and types."""
    alike = defaultdict(list)
    for name, group in groups.items():
        forms = tuple((x.shape, *(part.dtype for part in x.parts)) for x in group.values())
        alike[split_layer(name)[0], forms].append(group)
    steps: list[Quantize | Copy] = []
    for run in (run for batch in alike.values() for run in _runs(batch)):
        matrices = only_packed({module: matrix for group in run for module, matrix in group.items()})
        converts = next(iter(matrices.values())).format.needs_conversion
        steps.append(Convert(run, None, scheme, "search") if converts else Copy(matrices, scheme))
    return steps


def _runs(batch: list[Group]) -> Iterator[list[Group]]:
    """Cut a list of groups of one shape into batches that a worker can hold."""
    weights = sum(2 * x.numel if isinstance(x, Packed) else x.numel for x in batch[0].values())
    size = max(1, BATCH_WEIGHTS // weights)
    return (batch[start : start + size] for start in range(0, len(batch), size))


def _gain(source: Checkpoint, group: Group) -> tuple[TensorRef | None, float]:
    """The weight of the norm that feeds a fused group, if one does, and what that norm adds to it."""
    (module, matrix), architecture = next(iter(group.items())), source.architecture
    (layer, _), linear, family = split_layer(module), architecture.linear(module), architecture.family
    norm, offset = None, family.norm_offset
    if layer is not None and linear and linear.norm:
        norm = layer_prefix(layer) + linear.norm
    elif isinstance(family, Derived) and linear and linear.split != "inputs":
        from mlaquant.layerwise.input_norms import input_norms  # it brings in transformers

        reader = architecture.scheme_group(module) if linear.role is Role.EXPERT else module
        norm, offset = input_norms(family).get(reader, (None, 0.0))
    gain = source.weights.get(f"{norm}.weight")
    return gain if isinstance(gain, TensorRef) and gain.shape == matrix.shape[1:] else None, offset
