"""A checkpoint's tensors gathered by module. Unlike the reader, this goes on past every fault."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from mlaquant.checkpoint.by_heads import by_heads
from mlaquant.checkpoint.ngram import DTYPE_KEY, FP8_NAME, MODULE, is_table_part, tables_in
from mlaquant.checkpoint.split_reader import CODES
from mlaquant.checkpoint.stacks import unstack
from mlaquant.checkpoint.weights import Weight, module_of
from mlaquant.checkpoint.widths import DeclaredWidths
from mlaquant.engines.check.configs import Quantization
from mlaquant.engines.check.shards import Contents
from mlaquant.formats.layouts import PARTS, Packed, recognise
from mlaquant.formats.registry import readable_formats
from mlaquant.formats.tensors import FLOATS, TensorRef
from mlaquant.models import Architecture, Naming, Role
from mlaquant.utils.engine_names import SERVERS, VLLM
from mlaquant.utils.errors import InputError
from mlaquant.utils.faults import Fault

INPUT_SCALES = ("input_scale", "input_global_scale")
GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
REQUANTIZE = "quantize the source again"
_BESIDE_CODES = re.compile("scale|zero|shape|bias|g_idx")


@dataclass(slots=True)
class Module:
    name: str
    role: Role = Role.UNKNOWN
    parts: dict[str, TensorRef] = field(default_factory=dict)
    weight: Weight | None = None
    """None if it has none, or one that is malformed, unreadable, on another rank or in an unknown format."""
    has_weight: bool = False

    @property
    def storage(self) -> str:
        """How the weight is stored, in words. Matrices can be merged only if these are equal."""
        if not isinstance(weight := self.weight, Packed):
            return "unquantized"
        if len(weight.format.group_sizes) > 1:
            return weight.title
        scale = next(
            part for part in (*GLOBAL_SCALES, "weight_scale", "weight_scale_inv", "scale") if part in self.parts
        )
        return f"{weight.format.title} with {scale}"


@dataclass
class Model:
    config: dict[str, Any]
    architecture: Architecture | None
    """None for a family that is not in the table."""
    partial: bool
    """Whether it is a rank's or a node's folder, which lacks the weights of others' experts."""
    modules: dict[str, Module] = field(default_factory=dict)
    unread_experts: set[str] = field(default_factory=set)
    """The layers whose experts are stacked in a way that could not be taken apart."""
    has_tower: bool = False
    """Whether the config describes a vision tower."""

    @cached_property
    def units(self) -> dict[str, list[Module]]:
        """The matrices that an engine builds as one module, with one scheme: a fused group, or a layer's experts."""
        units = defaultdict(list)
        for module in self.modules.values():
            if self.architecture and module.weight and len(module.weight.shape) == 2:
                units[self.architecture.scheme_group(module.name)].append(module)
        return dict(units)


def gather(model: Model, contents: Contents, quantization: Quantization) -> Iterator[Fault]:
    """Fill in the model's modules."""
    architecture, modules = model.architecture, model.modules
    naming = architecture.family.naming if architecture else Naming()
    common = naming.common

    def module_for(tensor_name: str) -> Module:
        if (name := module_of(tensor_name)) not in modules:
            modules[name] = Module(name, architecture.role(name) if architecture else Role.UNKNOWN)
        return modules[name]

    for stored in contents.tensors.values():
        pieces = [(name := common(stored.name), stored)]
        if (expected := naming.on_disk(name)) != stored.name:
            effect, fix = "the engines' classes expect the release's names", "quantize it, which writes those"
            yield Fault("tensor-unexpected", expected, effect, fix, blocks=False, detail="stored under another name")
        if architecture:
            try:
                pieces = list(unstack(stored, architecture))
            except InputError as error:
                effect, fix = "the experts do not load", "make the config and the tensors agree"
                yield Fault("tensor-shape", stored.name, effect, fix, detail=str(error))
            family = architecture.family
            if family.fuses_experts and stored.dtype == "I32" and name.endswith(".up_proj.weight_packed"):
                effect = "vLLM skips this family's integer experts unless their gate and up rows are one matrix"
                yield Fault("tensor-names", stored.name, effect, REQUANTIZE, (VLLM,))
            whole = pieces[0][0] == name and len(stored.shape) == 3
            if whole and (name.endswith(tuple(family.stacks)) or ("experts" in name and not family.derived)):
                model.unread_experts.add(_layer_of(name))
        for name, tensor in pieces:
            if module_for(name).parts.setdefault(name.rpartition(".")[2], tensor) is not tensor:
                effect, detail = "the copy that happens to be read last wins", "alone, and in a stack of experts"
                yield Fault("tensor-duplicate", name, effect, "remove the stale copy", detail=detail)
    unreadable = {module_for(common(name)).name for name in contents.lost}
    if architecture:
        stacks = tuple(architecture.family.stacks)
        model.unread_experts |= {_layer_of(common(name)) for name in contents.lost if name.endswith(stacks)}

    yield from _table_faults(model)
    if architecture and architecture.family.quirks.mix_no_stacks:
        yield from _stack_faults(contents, architecture)
    size = architecture and architecture.key_head_size
    special = by_heads({name: module.parts for name, module in modules.items()}, size) if size else {}
    widths = DeclaredWidths(model.config, naming)
    for name, module in modules.items():
        parts = {part: tensor for part, tensor in module.parts.items() if part in PARTS}
        codes = CODES if quantization.known_format else [x for x in module.parts if not _BESIDE_CODES.search(x)]
        module.has_weight = name in unreadable or not module.parts.keys().isdisjoint(codes)
        plain = parts.keys() == {"weight"} and parts["weight"].dtype in FLOATS
        if not plain and is_table_part(f"{name}.weight"):
            continue
        if name in unreadable or not module.has_weight or not (plain or quantization.known_format):
            continue
        if name in special:
            module.weight = special[name]
            continue
        with suppress(InputError):
            if plain or all(x.numel for x in parts.values()):
                module.weight = recognise(name, parts, widths(name))
        if module.weight is None and not quantization.unread:
            found = ", ".join(f"{part} {x.dtype} {list(x.shape)}" for part, x in sorted(parts.items()))
            effect = "a misshapen tensor stops the load, and a missing scale stays uninitialised"
            fix = f"restore the codes and scales that docs/reference.md lists, or {REQUANTIZE}"
            detail = f"no whole {readable_formats()} matrix: {found}"
            yield Fault("matrix-malformed", name, effect, fix, detail=detail)


def _stack_faults(contents: Contents, architecture: Architecture) -> Iterator[Fault]:
    """A draft has a loader of its own."""
    family = architecture.family
    names = [x for x in map(family.naming.common, contents.tensors) if not architecture.mtp_prefix(x)]
    stack = next((name for name in names if name.endswith(tuple(family.stacks))), None)
    if stack and any(f".{family.experts}.0." in name for name in names):
        effect = "beside layers with their experts one by one, the loader stops or silently skips some experts"
        yield Fault("tensor-names", stack, effect, REQUANTIZE, family.quirks.mix_no_stacks, detail="a stack")


def _table_faults(model: Model) -> Iterator[Fault]:
    parts = {f"{name}.{part}": x for name, y in model.modules.items() if MODULE in name for part, x in y.parts.items()}
    try:
        tables = tables_in(parts)
    except InputError as error:
        yield Fault("matrix-malformed", MODULE, "the table does not load", REQUANTIZE, detail=str(error))
        return
    if model.config.get(DTYPE_KEY) == FP8_NAME and (plain := [x.name for x in tables if not x.scale]):
        effect = "the table is built in FP8, and has no scale"
        yield Fault("format-mismatch", plain[0], effect, f"remove '{DTYPE_KEY}' from config.json", SERVERS)


def _layer_of(name: str) -> str:
    """The prefix, as `layer_prefix` spells it."""
    return ".".join(name.split(".")[:3]) + "."
