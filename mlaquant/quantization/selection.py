"""Which modules a recipe quantizes, and why each of the others is left alone."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mlaquant.config.recipe import Recipe
from mlaquant.formats.bf16 import BF16
from mlaquant.models import Architecture, Naming, Role, split_layer
from mlaquant.utils.errors import InputError, first_of

SCOPES = {
    "experts": {Role.EXPERT},
    "mlp": {Role.EXPERT, Role.SHARED, Role.DENSE},
    "all": {Role.EXPERT, Role.SHARED, Role.DENSE, Role.ATTENTION},
}
ALWAYS_KEPT = {
    Role.ROUTER: "engines read them unquantized",
    Role.EMBEDDING: "engines read them unquantized",
    Role.NORM: "engines read them unquantized",
    Role.MTP: "drafts stay exact; --quantize-mtp takes their linears",
    Role.FIXED: "engines read them unquantized, or fuse them each in its own way",
    Role.VISION: "only the language model is quantized",
    Role.UNKNOWN: "not a linear layer of this family",
}
_ON_REQUEST = {
    Role.KV_B: "MLA absorbs it into attention; --include takes it",
    Role.RECURRENT: "its state accumulates rounding errors; --include takes its linears",
    Role.HEAD: "its error reaches the logits directly; --include takes it",
}
SPARED = (_ON_REQUEST[Role.KV_B], _ON_REQUEST[Role.RECURRENT])
"""The reasons of linears that are never rounded unasked, but that engines do load quantized."""
ASKED = ("--exclude", "--layer-format")
"""The reasons of modules that the recipe names."""


class Selection(NamedTuple):
    reasons: dict[str, str]
    """For each module that stays as it is."""
    labels: dict[str, str]
    """For each module that --layer-format quantizes."""
    warnings: list[str]


def select(architecture: Architecture, roles: Mapping[str, Role], recipe: Recipe) -> Selection:
    """--exclude wins over --layer-format, and that over --include and --scope."""
    roles = {m: Role.FIXED if x is Role.RECURRENT and not architecture.linear(m) else x for m, x in roles.items()}
    patterns = [*recipe.include, *recipe.exclude, *(recipe.layer_format or ())]
    group_of = {m: architecture.scheme_group(m) for m, role in roles.items() if patterns and role not in ALWAYS_KEPT}
    members = defaultdict(list)
    for module, group in group_of.items():
        members[group].append(module)
    naming = architecture.family.naming
    named = _named(set(filter(is_name, patterns)), roles, group_of, naming)
    warnings: list[str] = []

    def chosen_by(flag: str, pattern: str, quantizes: bool) -> set[str]:
        if not (matched := named[pattern] if is_name(pattern) else matching(pattern, roles, naming)):
            raise InputError(
                f"{flag} '{pattern}' matches no module. Patterns are globs over whole names, "
                f"such as {min(group_of, default='lm_head')} or '*.experts'."
            )
        usable = {module for module in matched if module in group_of}
        if not usable and quantizes:
            role = roles[matched[0]]
            raise InputError(
                f"{flag} '{pattern}' matches only {first_of(matched)}, and {role} are never quantized: "
                f"{ALWAYS_KEPT[role]}. Drop the pattern."
            )
        whole = {module for group in {group_of[x] for x in usable} for module in members[group]}
        if added := sorted(whole - usable):
            warnings.append(
                f"{flag} '{pattern}' also covers {first_of(added)}: engines need one format for the "
                "matrices that they fuse, and for all experts of a layer"
            )
        return whole

    included = set().union(*(chosen_by("--include", pattern, True) for pattern in recipe.include))
    excluded = set().union(*(chosen_by("--exclude", pattern, False) for pattern in recipe.exclude))
    labels: dict[str, str] = {}
    for pattern, label in (recipe.layer_format or {}).items():
        labels |= dict.fromkeys(chosen_by("--layer-format", pattern, label != BF16.name), label)
    kept, takes_tree = {}, architecture.family.mtp_names and architecture.family.speculates(architecture)
    for module, role in roles.items():
        if role is Role.MTP and split_layer(module)[0] is None and not takes_tree:
            kept[module] = "drafts stay exact"
        elif role in ALWAYS_KEPT:
            kept[module] = ALWAYS_KEPT[role]
        elif module in excluded:
            kept[module] = "--exclude"
        elif labels.get(module) == BF16.name:
            kept[module] = "--layer-format"
        elif module not in included and module not in labels and role not in SCOPES[recipe.scope]:
            kept[module] = _ON_REQUEST.get(role, outside_scope(recipe))
    if len(kept) == len(roles):
        advice = "".join(f" {warning}." for warning in warnings)
        narrower = "--layer-format" if "--layer-format" in kept.values() else "--exclude"
        raise InputError(f"Nothing is left to quantize: widen --scope, or narrow {narrower}.{advice}")
    return Selection(kept, {module: label for module, label in labels.items() if module not in kept}, warnings)


def outside_scope(recipe: Recipe) -> str:
    """The reason of the modules that --rest applies to."""
    return f"outside --scope {recipe.scope}"


def is_name(pattern: str) -> bool:
    """Whether a glob has no wildcard."""
    return set("*?[").isdisjoint(pattern)


def _named(
    names: set[str], modules: Iterable[str], group_of: Mapping[str, str], naming: Naming
) -> defaultdict[str, list[str]]:
    """As `matching`, for hundreds of names in one pass. The name of a fused group, such as `gate_up_proj`, counts."""
    found = defaultdict(list)
    for module in modules if names else ():
        spellings = {module, naming.on_disk(module)}
        if group := group_of.get(module):
            spellings |= {group, naming.on_disk(group)}
        for name in list(spellings):
            while name := name.rpartition(".")[0]:
                spellings.add(name)
        for name in spellings & names:
            found[name].append(module)
    return found


def matching(pattern: str, modules: Mapping[str, Role], naming: Naming) -> list[str]:
    """The modules that a glob matches, or that lie inside one that it matches, by either of their names."""
    either = re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}")
    return [module for module in modules if either.match(module) or (naming and either.match(naming.on_disk(module)))]
