"""A source with only a few of each layer's routed experts, which stand for the others.

A trillion-parameter model has some 10^5 matrices, and planning them all takes longer than `plan` may. Engines need
one format for all experts of a layer, so what becomes of one becomes of all.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from mlaquant.checkpoint.pruned import layer_of
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.weights import Weight
from mlaquant.config.recipe import Recipe
from mlaquant.formats.tensors import TensorSpec
from mlaquant.models import Architecture, Naming, Role, layer_prefix
from mlaquant.quantization.pruning import pruned_anyhow
from mlaquant.quantization.selection import is_name, matching

MAX_EXPERTS = 16384
_OF_EXPERT = re.compile(r"\.experts\.(\d+)\.")


@dataclass(frozen=True)
class Sample:
    source: Checkpoint
    """Its architecture is the whole model's."""
    experts: list[int]
    from_headers: bool
    shard_bytes: int
    notes: list[str]
    _copies: dict[str, float] = field(default_factory=dict, init=False, repr=False, compare=False)

    def copies(self, name: str) -> float:
        """How many tensors or modules of the whole model one of the sample stands for, by either of its names."""
        if name not in self._copies:  # a budget asks again for each format
            self._copies[name] = self._counted(name)
        return self._copies[name]

    def _counted(self, name: str) -> float:
        architecture, family = self.source.architecture, self.source.architecture.family
        name = family.naming.common(name)
        routed = _OF_EXPERT.search(name) or name.endswith(family.stacked or ())
        in_draft = architecture.mtp_prefix(name) and architecture.config.number(family.draft_count_key)
        return (in_draft or architecture.experts) / len(self.experts) if routed else 1

    def source_copies(self, name: str) -> float:
        """As `copies`, in the source before --prune."""
        whole, own = self.source.unpruned.architecture, self.source.architecture
        was_pruned = _OF_EXPERT.search(name) and layer_of(name, own) in self.source.kept_experts
        return self.copies(name) * (whole.experts / own.experts if was_pruned else 1)

    def pruned(self, recipe: Recipe) -> "Sample":
        """With the sizes that the recipe's --prune gives, in the place of those of any other share."""
        if not recipe.prune and not self.source.parent:
            return self
        source = pruned_anyhow(self.source, recipe)
        experts = [expert for expert in self.experts if expert < source.architecture.experts]
        return replace(self, source=_with_only(source, experts), experts=experts)

    def count(self, names: Iterable[str]) -> int:
        return round(sum(map(self.copies, names)))

    def numel(self, weights: Iterable[tuple[str, Weight]]) -> int:
        """Scales do not count, although those of DeepSeek V4.1's tables are weights by themselves."""
        return round(sum(self.copies(name) * x.numel for name, x in weights if not name.endswith(".embed.exponents")))

    def nbytes(self, tensors: Iterable[tuple[str, Weight | TensorSpec]]) -> int:
        return round(sum(self.copies(name) * tensor.nbytes for name, tensor in tensors))


def sample_of(whole: Checkpoint, recipe: Recipe) -> Sample:
    experts = telling_experts(whole.architecture, recipe)
    largest = max(whole.location.size(shard) or 0 for shard in whole.shards)
    return Sample(_with_only(whole, experts), experts, True, largest, [])


def _with_only(source: Checkpoint, experts: list[int]) -> Checkpoint:
    kept = {n: x for n, x in source.weights.items() if not (e := _OF_EXPERT.search(n)) or int(e[1]) in experts}
    return replace(source, weights=kept)


def telling_experts(architecture: Architecture, recipe: Recipe) -> list[int]:
    """Expert 0 and, since a glob that matches one expert takes its whole layer, the first that each matches there."""
    family, found, mark = architecture.family, {0}, str(10 * MAX_EXPERTS)
    patterns = [*recipe.include, *recipe.exclude, *(recipe.layer_format or ())]
    named = (_OF_EXPERT.search(f"{family.naming.common(pattern)}.") for pattern in patterns if is_name(pattern))
    found.update(int(x[1]) for x in named if x and len(x[1]) < len(mark) and int(x[1]) < architecture.experts)
    patterns = [pattern for pattern in patterns if not is_name(pattern) and re.search(r"[\d?\[]", pattern)]
    for layer in range(architecture.layers + architecture.mtp_layers) if patterns else ():
        common = [f"{layer_prefix(layer)}{family.experts}.{mark}.{projection}" for projection in family.expert_linears]
        forms = [name.split(mark) for name in {*common, *map(family.naming.on_disk, common)}]
        names = {f"{start}{expert}{end}": expert for expert in range(architecture.experts) for start, end in forms}
        roles = dict.fromkeys(names, Role.EXPERT)
        for pattern in patterns:
            found.update(names[name] for name in matching(pattern, roles, Naming())[:1])
    return sorted(found)
