"""What vLLM and SGLang build a module as, given a config's ignore list and targets."""

import fnmatch
import glob
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from mlaquant.checkpoint.by_heads import ByHeads
from mlaquant.checkpoint.weights import Weight, module_of
from mlaquant.formats.encoding import Encoding
from mlaquant.formats.fp8 import block_grid, scale_grid
from mlaquant.formats.layouts import Packed
from mlaquant.formats.quant_config import PLAIN, Declared
from mlaquant.formats.quant_config_writer import SGLANG_DRAFT, SGLANG_GLOBAL_ENDINGS, VLLM_MOVED_HEAD
from mlaquant.formats.scheme import COMPRESSED_TENSORS, DEEPSEEK_FP8, MODELOPT
from mlaquant.models import EXPERT_LINEARS, HEAD, Architecture, Role, layer_prefix
from mlaquant.utils.engine_names import SGLANG, VLLM
from mlaquant.utils.errors import InputError

_SGLANG_RENAMES = layer_prefix(61)
"""The one draft layer whose name SGLang changes in the config's lists too."""


class Refused(Exception):
    """The engine raises while it builds the module."""


@dataclass(frozen=True)
class Built:
    """A module under an engine's name for it."""

    name: str
    members: Sequence[str] = ()
    """The modules on disk that it merges, if they are several."""
    experts: bool = False
    mapped: bool = True
    """Whether the model's class names the members. If not, only the ignore list falls back on them."""


def _is_head(name: str) -> bool:
    return name.rpartition(".")[2] in (HEAD, "head")


def _segments(name: str) -> set[str]:
    """Every run of whole dotted segments."""
    words = name.split(".")
    return {".".join(words[start:stop]) for stop in range(len(words) + 1) for start in range(stop)}


def _suffixes(name: str) -> set[str]:
    words = name.split(".")
    return {".".join(words[start:]) for start in range(len(words))}


def _any_glob(patterns: Iterable[str]) -> Callable[[str], object]:
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)").match


def _all_or_none(members: Iterable[str], ignored: Callable[[str], object]) -> bool:
    answers = {bool(ignored(member)) for member in members}
    if len(answers) > 1:
        raise Refused("only some of the matrices that it merges are ignored")
    return any(answers)


class Matcher:
    """Patterns are sorted by kind once, since a list may name every expert of a large model."""

    def __init__(self, declared: Declared, engine: str) -> None:
        self._declared, self._vllm = declared, engine == VLLM
        patterns = list(declared.ignore)
        if declared.method == MODELOPT and self._vllm:  # it reads "name*" as "name" and "name.*"
            stems = {x: x[:-1] for x in patterns if len(x) > 1 and x[-1] == "*" and x[-2] != "."}
            patterns = [x for x in patterns if x not in stems] + [x + end for x in stems.values() for end in ("", ".*")]
        elif declared.method == DEEPSEEK_FP8 and not self._vllm:
            patterns = [start + x.removeprefix("model.") for x in patterns for start in ("", "model.")]
        self._names = set(patterns)
        self._dotless = {x.rstrip(".") for x in patterns}
        self._about_experts = "\n".join(x for x in patterns if "experts" in x)
        self._endings = {x.rpartition(".")[2] for x in patterns}.intersection(SGLANG_GLOBAL_ENDINGS)
        self._regexes = [re.compile(x[3:]) for x in patterns if x.startswith("re:")]
        wild = [x for x in patterns if {"*", "?", "["} & set(x)] if declared.method == MODELOPT else []
        self._wild = _any_glob(wild if self._vllm else ("*".join(map(glob.escape, x.split("*"))) for x in wild))
        self._order = {target: place for place, target in enumerate(declared.targets)}
        self._target_regexes = {x: re.compile(x[3:]) for x in declared.targets if x.startswith("re:")}

    def encoding(self, module: Built) -> Encoding:
        declared = self._declared
        if declared.method == COMPRESSED_TENSORS:
            return self._compressed_tensors(module)
        if declared.method == DEEPSEEK_FP8:
            if module.experts and declared.experts:
                return declared.experts
            return PLAIN if _is_head(module.name) or self._listed(module) else declared.default
        if declared.method is None or self._excluded(module):
            return PLAIN
        return self._mixed(module) if declared.targets else declared.default

    def _listed(self, module: Built) -> bool:
        """The matching without wildcards, which FP8 and modelopt share."""

        def named(name: str) -> bool:
            return name in self._names if self._vllm else not self._dotless.isdisjoint(_segments(name))

        if module.members:
            return named(module.name) or _all_or_none(module.members, named)
        return named(module.name) or ("experts" in module.name and module.name in self._about_experts)

    def _excluded(self, module: Built) -> bool:
        name = module.name
        if self._vllm:
            return self._listed(module) or bool(self._wild(name)) or any(x in name for x in self._names)
        if not module.experts and self._listed(module):
            return True
        words = name.split(".")
        by_ending = any(ending in words[-1] for ending in self._endings)
        return by_ending or any(x in self._names or self._wild(x) for x in (name, *words))

    def _mixed(self, module: Built) -> Encoding:
        listed, name = self._declared.targets, module.name
        if name in listed:
            return listed[name]
        if module.mapped and (found := {listed[member] for member in module.members if member in listed}):
            if len(found) > 1:
                raise Refused("the matrices that it merges are listed with different algorithms")
            return found.pop()
        parents = [f"{name}.", *([name.removesuffix("experts")] if module.experts and self._vllm else [])]
        return next((listed[key] for parent in parents for key in listed if key.startswith(parent)), PLAIN)

    def _compressed_tensors(self, module: Built) -> Encoding:
        if not module.experts:
            return self._one_of_compressed_tensors(module)
        first = {Built(f"{module.name}.0.{projection}", experts=True) for projection in EXPERT_LINEARS}
        if len(found := set(map(self._one_of_compressed_tensors, first))) > 1:
            raise Refused("the projections of expert 0 are given different schemes")
        return found.pop()

    def _one_of_compressed_tensors(self, module: Built) -> Encoding:
        def named(name: str) -> bool:
            return name in self._names if self._vllm else not self._names.isdisjoint(_suffixes(name))

        def ignored(name: str) -> bool:
            return named(name) or any(regex.match(name) for regex in self._regexes)

        name, targets = module.name, self._declared.targets
        if not targets or named(name) or ((self._vllm or not module.mapped) and ignored(name)):
            return PLAIN
        if _all_or_none(module.members, ignored) or ignored(name):
            return PLAIN
        by_name = self._target(name)
        if _is_head(name):
            return targets[by_name] if by_name else PLAIN
        members = [self._target(member) for member in module.members]
        by_members = members[0] if module.mapped and members and all(members) else None
        classes = ("Linear", *(["RoutedExperts" if self._vllm else "FusedMoE"] if module.experts else []))
        by_class = next((kind for kind in reversed(classes) if kind in targets), None)
        if target := by_name or ((by_members or by_class) if self._vllm else (by_class or by_members)):
            return targets[target]
        if self._vllm:
            return PLAIN
        raise Refused("it is neither ignored nor matched by a target")

    def _target(self, name: str) -> str | None:
        found = [target for target, regex in self._target_regexes.items() if regex.match(name)]
        if name in self._order:
            found.append(name)
        return min(found, key=self._order.__getitem__, default=None)


def built_as(unit: Sequence[str], architecture: Architecture, engine: str, method: str | None) -> Iterator[Built]:
    """The names under which the config's lists may reach a fused group, or a layer's experts."""
    first, role = unit[0], architecture.role(unit[0])
    linear, draft = architecture.linear(first), architecture.mtp_prefix(first)
    name, members, experts = architecture.scheme_group(first), [], role is Role.EXPERT
    if linear and linear.fused and not experts:
        if len(unit) == 1 and linear.role is Role.ATTENTION:  # without q_a_proj, kv_a_proj_with_mqa stands alone
            name = first
        else:
            name = f"{first.rpartition('.')[0]}.{linear.fused[0 if engine == VLLM else -1]}"
            members = sorted(unit)
    family = architecture.family
    mapped = engine == VLLM or "gate_up" not in name or family.quirks.sglang_maps_gate_up
    if engine == SGLANG and family.quirks.sglang_unnamed_shared and role is Role.SHARED:
        last, *others = (x.rpartition(".")[2] for x in (name, *members))  # it builds them without a prefix
        yield Built(last, tuple(others), experts, mapped)
        return
    if engine == VLLM and first == HEAD and family.quirks.vllm_moves and method == COMPRESSED_TENSORS:
        yield Built(VLLM_MOVED_HEAD)
        return
    if engine == SGLANG and draft:
        renamed, *others = (SGLANG_DRAFT + x.removeprefix(draft) for x in (name, *members))
        yield Built(renamed, tuple(others), experts, mapped)
    if engine == VLLM and draft and family.quirks.experts_beside_fp8:  # as a further layer
        built, *others = (draft + family.naming.on_disk(x).split(".", 2)[2] for x in (name, *members))
        yield Built(built, tuple(others), experts, mapped)
    elif engine == VLLM or draft in (None, _SGLANG_RENAMES):
        namings = [family.vllm_naming if engine == VLLM else family.sglang_naming]
        if engine != VLLM and (method != COMPRESSED_TENSORS or family.quirks.sglang_takes_disk_names):
            namings.append(family.naming)
        for naming in dict.fromkeys(namings):
            yield Built(naming.on_disk(name), tuple(map(naming.on_disk, members)), experts, mapped)


def fits(encoding: Encoding, weight: Weight | None) -> bool:
    """Whether a weight is stored so, whatever its scale is called."""
    if not isinstance(weight, Packed):
        return encoding == PLAIN
    if weight.format != encoding.format or encoding.zero_points != weight.has_zero_points:
        return False
    if isinstance(encoding.group, int):
        return weight.group_size == encoding.group
    grids = {"tensor": (1, 1), "channel": (weight.shape[0], 1), "block": block_grid(weight.shape)}
    return scale_grid(weight.shape, weight.scales.shape) == grids.get(encoding.group) or isinstance(weight, ByHeads)


def encodings_of(
    weights: Mapping[str, Weight], architecture: Architecture, by_engine: Mapping[str, Declared]
) -> dict[str, Encoding]:
    """For each matrix, what the first engine that can load it builds. Raises if none can load one of the linears."""
    architecture, units = replace(architecture, open_mtp=True), defaultdict[str, dict[str, Weight]](dict)
    for name, weight in weights.items():
        if name.endswith(".weight") and len(weight.shape) == 2:
            units[architecture.scheme_group(module_of(name))][module_of(name)] = weight
    matchers, encodings = {engine: Matcher(x, engine) for engine, x in by_engine.items()}, dict[str, Encoding]()
    for unit in units.values():
        (first, weight), found = next(iter(unit.items())), list[Encoding | Refused]()
        stored, experts = module_of(weight.parts[0].name), architecture.role(first) is Role.EXPERT
        own = Built(re.sub(r"\.\d+\.\w+$", "", stored) if experts else stored, experts=experts)
        for engine, matcher in matchers.items():
            for built in (*built_as(list(unit), architecture, engine, by_engine[engine].method), own):
                try:
                    found.append(matcher.encoding(built))
                except Refused as error:
                    found.append(error)
        fitting = (x for x in found if isinstance(x, Encoding) and all(fits(x, y) for y in unit.values()))
        if encoding := next(fitting, None):
            encodings |= dict.fromkeys(unit, encoding)
        elif architecture.linear(first) and not architecture.mtp_prefix(first):
            kinds = dict.fromkeys(x.title if isinstance(x, Packed) else "unquantized" for x in unit.values())
            verdict = f"declares it {found[0]}" if isinstance(found[0], Encoding) else f"is refused: {found[0]}"
            raise InputError(
                f"{own.name} is {' and '.join(kinds)}, but the quantization config that engines read {verdict}. "
                "They would not run it; 'mlaquant check' says what to correct."
            )
    return encodings
