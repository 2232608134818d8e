"""Precision by layer: the schemes that each part of a model may take, what each costs, and the best choice of them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mlaquant.algorithms.knapsack import least_loss
from mlaquant.checkpoint.sensitivity import Sensitivity
from mlaquant.checkpoint.weights import Weight, module_of
from mlaquant.config.options import Default
from mlaquant.config.recipe import Recipe
from mlaquant.engines import Deployment, Verdict, group_verdicts, needs_one_format
from mlaquant.engines.support import support_for
from mlaquant.formats.bf16 import BF16
from mlaquant.formats.fp8 import FP8
from mlaquant.formats.layouts import Packed, packed_specs
from mlaquant.formats.nvfp4 import NVFP4
from mlaquant.formats.registry import weight_only_schemes
from mlaquant.formats.scheme import COMPRESSED_TENSORS, Scheme
from mlaquant.formats.tensors import FLOATS
from mlaquant.models import Role, split_layer
from mlaquant.quantization.assignment import misfit
from mlaquant.quantization.cost.sample import Sample
from mlaquant.quantization.cost.serving import Layout, gpus_sharing
from mlaquant.quantization.passthrough import passes_through
from mlaquant.quantization.selection import select

PLAIN = BF16.scheme(COMPRESSED_TENSORS)
_COLLAPSE = 4
"""What attention counts for more, in a format in which it may collapse, if `guided` cannot run."""
_HEADER_BYTES = 70
"""A tensor's entry in a shard's header, beside its name."""

Choice = list[Scheme]
"""For each of a menu's parts."""


def candidates() -> list[Scheme]:
    """The quantized schemes that a mix is made of."""
    found = [x for x in weight_only_schemes() if x.layout == COMPRESSED_TENSORS and not x.format.config_args(x)[1]]
    return [*found, FP8.scheme(COMPRESSED_TENSORS)]


def typical_error(scheme: Scheme) -> float:
    """A scheme's loss over that of INT4 in groups of 32, about as in docs/benchmarks.md."""
    if not scheme.packs_codes:
        return 0.25 if scheme.is_quantized else 0
    if scheme.format is NVFP4:
        return 0.75
    return float(4.0 ** (4 - scheme.format.bits) * (scheme.group_size / 32) ** 0.3)


class Part(NamedTuple):
    """Matrices that take one scheme: a scheme group, a shared expert or, where the engines say so, all experts."""

    role: Role
    groups: dict[str, dict[str, Weight]]
    """The sample's matrices, by their scheme groups."""
    is_selected: bool
    """Whether the recipe itself asks to quantize it."""

    @property
    def matrices(self) -> dict[str, Weight]:
        return {module: matrix for group in self.groups.values() for module, matrix in group.items()}


@dataclass(frozen=True)
class Menu:
    """What a recipe leaves open. Without a `sensitivity`, each weight counts by how often a token meets it."""

    sample: Sample
    recipe: Recipe
    uniform: Mapping[str, Scheme]
    """The schemes of one uniform choice. What is not chosen here stays as it is there."""
    deployment: Deployment
    layout: Layout
    engines: Sequence[str]
    sure: Sequence[str]
    """The engines that must be known to load the choice. The others only must not refuse it."""
    vllm_formats: bool = False
    """Whether it offers the formats that SGLang does not know."""
    sensitivity: Sensitivity | None = None

    @cached_property
    def parts(self) -> list[Part]:
        recipe, weights = self.recipe, self.sample.source.weights
        architecture = replace(self.deployment.architecture, open_mtp=recipe.quantize_mtp)
        roles = {module: architecture.role(module) for module in map(module_of, weights)}
        is_open = isinstance(recipe.scope, Default)
        widest = select(architecture, roles, recipe.override({"scope": "all"}) if is_open else recipe)
        unselected, found = select(architecture, roles, recipe).reasons, dict[str, Part]()
        for module, role in roles.items():
            matrix = weights.get(f"{module}.weight")
            if module in widest.reasons or module in widest.labels or not matrix or not _is_matrix(matrix):
                continue
            name = group = architecture.scheme_group(module)
            if role is Role.SHARED:
                name = module.rpartition(".")[0]
            elif role is Role.EXPERT and needs_one_format(self.deployment, self.engines):
                name = str(role)
            part = found.setdefault(name, Part(role, defaultdict(dict), module not in unselected))
            part.groups[group][module] = matrix
        return list(found.values())

    @cached_property
    def options(self) -> list[list[Scheme]]:
        """For each part. One layer's experts are never left unquantized, so that something is."""
        verdicts = dict[tuple[Any, ...], bool]()

        def is_taken(part: Part, scheme: Scheme) -> bool:
            shapes = {module: matrix.shape for module, matrix in part.matrices.items()}
            key = scheme, part.role, frozenset((re.sub(r"\d+", "", module), x) for module, x in shapes.items())
            if key not in verdicts:  # layers are alike
                found = group_verdicts(self.deployment, shapes, scheme)
                verdicts[key] = self.is_as_sure(found)
            return verdicts[key] and not any(misfit(*item, scheme) for item in part.matrices.items())

        first = next((part for part in self.parts if part.role is Role.EXPERT), None)
        options = []
        for part in self.parts:
            wished = [x for x in self._wished(part) if x.is_quantized or part is not first]
            known = (x for x in wished if len(wished) == 1 or self._loss(part, x) is not None)
            options.append([x for x in known if is_taken(part, x)] or [self._uniform(part)])
        return options

    def is_as_sure(self, found: Mapping[str, Verdict]) -> bool:
        return all(found[x].loads or (found[x].loads is None and x not in self.sure) for x in self.engines)

    @property
    def is_open(self) -> bool:
        return any(len(schemes) > 1 for schemes in self.options)

    def measured(self) -> Iterator[str]:
        """The scheme groups that the measuring pass is for."""
        return (group for part in self.parts for group in part.groups if self._is_in_decoder(group))

    def best(self, budgets: Sequence[float]) -> Choice | None:
        """The choice that loses least within these bytes, on disk and on each GPU."""
        limited = [index for index, budget in enumerate(budgets) if budget < np.inf]
        tables = [table[:, [0, *(1 + index for index in limited)]] for table in self._tables]
        found = least_loss(tables, [budgets[index] for index in limited])
        return None if found is None else [schemes[x] for schemes, x in zip(self.options, found, strict=True)]

    def smallest(self) -> Choice:
        rows = (np.lexsort((table[:, 0], table[:, 1]))[0] for table in self._tables)
        return [schemes[row] for schemes, row in zip(self.options, rows, strict=True)]

    def as_uniform(self) -> Choice:
        return list(map(self._uniform, self.parts))

    def costs(self, choice: Choice) -> list[float]:
        """Its bytes on disk and on each GPU."""
        return list(map(sum, zip(*map(self._costs, self.parts, choice), strict=True)))

    def loss(self, choice: Choice) -> float:
        return sum(self._loss(*pair) or 0 for pair in zip(self.parts, choice, strict=True))

    def usual_loss(self) -> float:
        """That of all routed experts in NVFP4."""
        scheme, experts = NVFP4.scheme(COMPRESSED_TENSORS), (x for x in self.parts if x.role is Role.EXPERT)
        return sum(
            self._rounding(group, matrices, scheme) or 0 for x in experts for group, matrices in x.groups.items()
        )

    def predicted_kl(self, choice: Choice) -> float | None:
        """None unless every matrix that the decoder's logits depend on is measured, or unchanged."""
        chosen = {module for part in self.parts for module in part.matrices}
        others = [{module: self.sample.source.weights[f"{module}.weight"]} for module in self.uniform.keys() - chosen]
        changes = any(self._rounds(group, self.uniform[next(iter(group))]) for group in others)
        unknown = any(self._loss(*pair) is None for pair in zip(self.parts, choice, strict=True))
        return None if not self.sensitivity or changes or unknown else self.sensitivity.kl(self.loss(choice))

    def shares(self, choice: Choice) -> dict[str, float]:
        """Of the parts' weights, by label."""
        counts = Counter[str]()
        for part, scheme in zip(self.parts, choice, strict=True):
            counts[scheme.label] += self.sample.numel(part.matrices.items())
        return {label: count / counts.total() for label, count in counts.most_common()}

    def settings(self, choice: Choice, rest: str | None) -> dict[str, Any]:
        """As a recipe's keys, with as few entries in `layer_format` as the scopes allow."""
        recipe, pairs = self.recipe, list(zip(self.parts, choice, strict=True))
        shares = self.shares(choice)
        _, own = max(pairs, key=lambda pair: (pair[1].is_quantized, pair[0].is_selected, shares[pair[1].label]))

        def entries(scope: str) -> dict[str, str]:
            def unnamed(part: Part) -> Scheme:
                if part.is_selected or scope == "all":
                    return own
                in_fp8 = FP8.scheme(COMPRESSED_TENSORS)
                fits = rest == FP8.name and not any(misfit(*item, in_fp8) for item in part.matrices.items())
                return in_fp8 if fits else PLAIN

            return {group: x.label for part, x in pairs if x.label != unnamed(part).label for group in part.groups}

        scopes = [str(recipe.scope), *["all"] * isinstance(recipe.scope, Default)]
        scope = min(scopes, key=lambda scope: len(entries(scope)))
        named = dict(recipe.layer_format or {}) | entries(scope)
        sized = {"group_size": own.group_size} if len(own.format.group_sizes) > 1 else {}
        settings = {"format": own.name, **sized, "scope": scope, "rest": rest, "layer_format": named}
        return {key: value for key, value in settings.items() if value}

    @cached_property
    def _tables(self) -> list[Any]:
        return [
            np.array([[self._loss(part, x) or 0, *self._costs(part, x)] for x in schemes], float)
            for part, schemes in zip(self.parts, self.options, strict=True)
        ]

    def _wished(self, part: Part) -> list[Scheme]:
        """What the recipe allows."""
        recipe = self.recipe
        if not any(map(self._is_in_decoder, part.groups)):
            return []  # nothing measures a head or a draft
        if part.is_selected and recipe.format_given:
            own = recipe.scheme
            sizes = [recipe.group_size] if recipe.group_size else own.format.group_sizes
            return [Scheme(own.format, size, COMPRESSED_TENSORS, own.static_inputs) for size in sizes]
        is_asked = (part.role is not Role.EXPERT and part.is_selected) or not isinstance(recipe.scope, Default)
        offered = [x for x in candidates() if self.vllm_formats or support_for(x.format).sglang_experts]
        return offered + [PLAIN] * (not is_asked and (part.role is Role.EXPERT or recipe.rest != FP8.name))

    def _is_in_decoder(self, group: str) -> bool:
        layer, _ = split_layer(group)
        return layer is not None and layer < self.deployment.architecture.layers

    def _uniform(self, part: Part) -> Scheme:
        return self.uniform.get(next(iter(part.matrices)), PLAIN)

    def _rounds(self, group: Mapping[str, Weight], scheme: Scheme) -> bool:
        """Whether the logits change."""
        in_draft = self.deployment.architecture.mtp_prefix(next(iter(group)))
        return scheme.is_quantized and not in_draft and not passes_through(group, scheme)

    def _loss(self, part: Part, scheme: Scheme) -> float | None:
        """None where the measuring pass has no figure."""
        losses = [self._rounding(name, x, scheme) for name, x in part.groups.items() if self._rounds(x, scheme)]
        if None in losses:
            return None
        may_collapse = part.role is Role.ATTENTION and scheme.format.attention_collapses
        is_guided = self.recipe.method in (None, "guided") and self.sample.source.architecture.family.runs
        return sum(filter(None, losses)) * (_COLLAPSE if may_collapse and not is_guided else 1)

    def _rounding(self, group: str, matrices: Mapping[str, Weight], scheme: Scheme) -> float | None:
        if self.sensitivity:
            return self.sensitivity.losses.get(group, {}).get(scheme.label)
        architecture, weights = self.deployment.architecture, self.sample.numel(matrices.items())
        is_routed = architecture.role(next(iter(matrices))) is Role.EXPERT
        uses = architecture.experts_per_token / architecture.experts if is_routed else 1
        return typical_error(scheme) * weights * uses

    def _costs(self, part: Part, scheme: Scheme) -> tuple[float, float]:
        disk = gpu = 0.0
        for module, matrix in part.matrices.items():
            if scheme.is_quantized:
                sizes = [spec.nbytes for spec in packed_specs(module, matrix.shape, scheme)]
            else:
                sizes = [2 * matrix.numel if isinstance(matrix, Packed) else matrix.nbytes]
            copies, architecture = self.sample.copies(module), self.deployment.architecture
            disk += copies * (sum(sizes) + len(sizes) * (_HEADER_BYTES + len(module)))
            if not architecture.mtp_prefix(module):
                gpu += copies * sum(sizes) / gpus_sharing(architecture, module, self.layout)
        return disk, gpu


def _is_matrix(weight: Weight) -> bool:
    return len(weight.shape) == 2 and bool(weight.numel) and (isinstance(weight, Packed) or weight.dtype in FLOATS)
