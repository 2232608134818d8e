"""How a model's tensors lie on disk, from the mapping by which transformers saves and loads them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key, revert_weight_conversion

from mlaquant.models.derived.meta_model import WEIGHS_INPUTS, MetaModel
from mlaquant.models.linears import STACKS, Stack
from mlaquant.models.names import Naming, layer_prefix, split_layer
from mlaquant.models.shapes import Shapes
from mlaquant.utils.errors import InputError

_OF_FIRST_EXPERT = re.compile(r"(.+)\.0\.(\w+)\.weight")


class Conversion(NamedTuple):
    """transformers' way from some tensors on disk to others of its modules."""

    model: MetaModel
    converter: Any
    first_target: str
    """In the whole model."""
    sources: Sequence[tuple[str, str]]
    """The common name of each, and the converter's pattern for it."""

    def __call__(self, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
        model, converter = self.model, deepcopy(self.converter)
        for (name, pattern), tensor in zip(self.sources, tensors, strict=True):
            converter.add_tensor(self.first_target, name, pattern, tensor)
        results = converter.convert(self.first_target, model=model.whole, config=model.whole.config)
        return {str(model.common(name)): x[0] if isinstance(x, list) else x for name, x in results.items()}


@dataclass
class DiskLayout:
    """`read` fills it in. Names are the common ones, unless said otherwise."""

    model: MetaModel
    experts: Mapping[str, Any]
    """The modules of routed experts, by their names in the whole model."""
    tensors: Shapes = field(default_factory=dict)
    """Those of the language model, but for the routed experts' matrices."""
    others: Shapes = field(default_factory=dict)
    """Those of the towers, as on disk."""
    stacks: dict[str, Stack] = field(default_factory=dict)
    joined: dict[str, tuple[str, ...]] = field(default_factory=dict)
    conversions: dict[str, Conversion] = field(default_factory=dict)
    """By each tensor that they make."""
    _on_disk: dict[str, str] = field(default_factory=dict)
    _projections: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        transforms = get_model_conversion_mapping(self.model.whole, add_legacy=False)
        self._converters = [x for x in transforms if isinstance(x, WeightConverter)]
        self._renamings: list[Any] = [x for x in transforms if not isinstance(x, WeightConverter)]
        self._state = self.model.whole.state_dict()

    def read(self, missaved: Mapping[str, str]) -> None:
        """Save the model as `save_pretrained` would, with one expert in each layer, and follow each tensor back."""
        whole, stacks = self.model.whole, {f"{x}.{y}" for x in self.experts for y in STACKS}
        state = {name: x[:1] if name in stacks else x for name, x in self._state.items()}
        state = {name: x for name, x in state.items() if name not in whole.all_tied_weights_keys}
        sources = defaultdict[str, list[tuple[str, str, Tensor]]](list)
        for disk, tensor in revert_weight_conversion(whole, state).items():
            for wrong, right in missaved.items():
                disk = re.sub(wrong, right, disk)
            target, pattern = self._target(disk, self._converters)
            if target not in state or (common := self.model.common(target)) is None:
                self.others[disk] = tuple(tensor.shape)
            elif target in stacks:
                self._add_experts(disk, target, common, pattern)
            elif pattern:
                sources[target].append((disk, pattern, tensor))
            else:
                self._on_disk[common], self.tensors[common] = disk, tuple(tensor.shape)
        for target, group in sources.items():
            self._add_conversion(target, group)
        for name in state.keys() - stacks:
            common = self.model.common(name)
            if common and not (common in self.tensors or common in self.conversions or self._is_joined(common)):
                raise InputError(f"transformers does not load {name} from what it saves")

    def common(self, disk: str) -> str | None:
        """The common name for any spelling that transformers renames on loading."""
        target, pattern = self._target(disk, self._converters)
        if target not in self._state or (common := self.model.common(target)) is None:
            return None
        return self._source_name(disk, target) if pattern else common

    def naming(self) -> Naming:
        """Tables of modules, so that they hold for the scales of a quantized matrix too."""
        outer, local = dict[str, str](), dict[str, str]()
        for common, disk in self._on_disk.items():
            layer, name = split_layer(common)
            start, _, inner = disk.partition(f".{layer}.")
            if in_layer := bool(inner) and start == outer.setdefault("model.layers", start):
                common, disk = name, inner
            if (end := common.rpartition(".")[2]) in ("weight", "bias") and disk.endswith(f".{end}"):
                common, disk = common.removesuffix(f".{end}"), disk.removesuffix(f".{end}")
            (local if in_layer else outer)[common] = disk
        tables = [{x: y for x, y in table.items() if x != y} for table in (outer, _parents(local) | local)]
        deeper = {disk: disk for common, disk in tables[1].items() if disk.startswith(f"{common}.")}
        naming = Naming(tables[0], deeper | tables[1], {x: y for x, y in self._projections.items() if x != y})
        for common, disk in self._on_disk.items():
            if (naming.on_disk(common), naming.common(disk), naming.on_disk(disk)) != (disk, common, disk):
                raise InputError(f"the name of {disk} follows no rule that holds in every layer")
        return naming

    def towers(self) -> tuple[str, ...]:
        """The widest trees on disk that hold nothing of the language model."""
        taken = {tree for disk in self._on_disk.values() for tree in _trees(disk)}
        return tuple(dict.fromkeys(next((x for x in _trees(name) if x not in taken), name) for name in self.others))

    def _target(self, disk: str, converters: list[Any]) -> tuple[str, str | None]:
        return rename_source_key(disk, self._renamings, converters, self.model.whole.base_model_prefix, self._state)

    def _converter(self, pattern: str | None) -> Any:
        return next((x for x in reversed(self._converters) if pattern in x.source_patterns), None)

    def _source_name(self, disk: str, target: str) -> str:
        """The common name of a tensor that transformers converts: what is left after its renamings."""
        layer, _ = split_layer(common := str(self.model.common(target)))
        if layer is None:
            return common
        return layer_prefix(layer) + self._target(disk, [])[0].partition(f".{layer}.")[2]

    def _is_joined(self, common: str) -> bool:
        return split_layer(common)[1] in self.joined

    def _add_conversion(self, target: str, group: list[tuple[str, str, Tensor]]) -> None:
        names = [self._source_name(disk, target) for disk, _, _ in group]
        for name, (disk, _, tensor) in zip(names, group, strict=True):
            self._on_disk[name], self.tensors[name] = disk, tuple(tensor.shape)
        converter, common = self._converter(group[0][1]), str(self.model.common(target))
        (first, *others), order = converter.operations, converter.source_patterns
        in_rows = type(first).__name__ == "Concatenate" and not first.dim and not others
        if in_rows and len(order) == len(group) and len({self.tensors[name] for name in names}) == 1:
            pieces = {pattern: split_layer(name)[1] for name, (_, pattern, _) in zip(names, group, strict=True)}
            self.joined[split_layer(common)[1]] = tuple(pieces[pattern] for pattern in order)
            return
        sources = [(name, pattern) for name, (_, pattern, _) in zip(names, group, strict=True)]
        conversion = Conversion(self.model, converter, target, sources)
        self.conversions |= dict.fromkeys(conversion(x for _, _, x in group), conversion)

    def _add_experts(self, disk: str, target: str, common: str, pattern: str | None) -> None:
        owner, _, name = target.rpartition(".")
        stack, converter = own_stack(self.experts[owner], name), self._converter(pattern)
        operations = {type(x).__name__: x for x in converter.operations} if converter else {}
        if operations.pop("Concatenate", None):
            stack = stack._replace(projections=(stack.projections[converter.source_patterns.index(pattern)],))
        if operations.pop("MergeModulelist", None):
            if not (found := _OF_FIRST_EXPERT.fullmatch(disk)) or operations or stack.transposed or stack.interleaved:
                raise InputError(f"transformers converts {disk} in a way that is not followed here")
            self._on_disk[common.rpartition(".")[0]], self._projections[stack.projections[0]] = found[1], found[2]
            return
        if transpose := operations.pop("Transpose", None):
            square = len(set(self._state[target].shape[1:])) == 1 and transpose.check_dims  # then it is left as it is
            stack = stack._replace(transposed=stack.transposed == square, either_way=transpose.check_dims)
        if (interleave := operations.get("Interleave")) and interleave.dim == 1 and not interleave.inverse:
            stack = stack._replace(interleaved=bool(operations.pop("Interleave")))
        if operations:
            raise InputError(f"transformers converts {disk} by {min(operations)}, which is not followed here")
        name = self._source_name(disk, target) if converter else common
        self._on_disk[name], self.stacks[split_layer(name)[1]] = disk, stack


def own_stack(experts: Any, name: str) -> Stack:
    """How one of the two stacks is laid out in transformers' module."""
    if type(experts).__name__ == WEIGHS_INPUTS:
        return STACKS[name]._replace(transposed=True)
    interleaved = name == "gate_up_proj" and not experts.is_concatenated
    return STACKS[name]._replace(transposed=experts.is_transposed, interleaved=interleaved)


def _trees(name: str) -> list[str]:
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


def _parents(table: Mapping[str, str]) -> dict[str, str]:
    """The entries for the modules around these, where all inside one agree. Engines' fused matrices need them."""
    found = defaultdict[str, set[str]](set)
    for common, disk in table.items():
        for tree in _trees(common):
            inner = common.count(".") - tree.count(".")
            if disk.count(".") >= inner:
                found[tree].add(disk.rsplit(".", inner)[0])
    single = {tree: names.pop() for tree, names in found.items() if len(names) == 1}
    return {tree: disk for tree, disk in single.items() if [*single.values()].count(disk) == 1 and disk not in table}
