"""Which modules a recipe quantizes, and why each of the others is left alone."""

import fnmatch
import re
from collections.abc import Mapping

from mlaquant.config.recipe import Recipe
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


def select(architecture: Architecture, roles: Mapping[str, Role], recipe: Recipe) -> tuple[dict[str, str], list[str]]:
    """The reason for each module that stays as it is, and warnings. --exclude wins over --include."""
    roles = {m: Role.FIXED if x is Role.RECURRENT and not architecture.linear(m) else x for m, x in roles.items()}
    candidates = {module for module, role in roles.items() if role not in ALWAYS_KEPT}
    warnings: list[str] = []

    def chosen_by(flag: str, pattern: str) -> set[str]:
        matched = matching(pattern, roles, architecture.family.naming)
        if not matched:
            raise InputError(
                f"{flag} '{pattern}' matches no module. Patterns are globs over whole names, "
                f"such as {min(candidates, default='lm_head')} or '*.experts'."
            )
        usable = candidates.intersection(matched)
        if not usable and flag == "--include":
            role = roles[matched[0]]
            raise InputError(
                f"--include '{pattern}' matches only {first_of(matched)}, and {role} are never quantized: "
                f"{ALWAYS_KEPT[role]}. Drop the pattern."
            )
        groups = {architecture.scheme_group(module) for module in usable}
        whole = {module for module in candidates if architecture.scheme_group(module) in groups}
        if added := sorted(whole - usable):
            warnings.append(
                f"{flag} '{pattern}' also covers {first_of(added)}: engines need one format for the "
                "matrices that they fuse, and for all experts of a layer"
            )
        return whole

    included = set().union(*(chosen_by("--include", pattern) for pattern in recipe.include))
    excluded = set().union(*(chosen_by("--exclude", pattern) for pattern in recipe.exclude))
    kept = {}
    for module, role in roles.items():
        if role is Role.MTP and split_layer(module)[0] is None and not architecture.family.mtp_names:
            kept[module] = "drafts stay exact"
        elif role in ALWAYS_KEPT:
            kept[module] = ALWAYS_KEPT[role]
        elif module in excluded:
            kept[module] = "--exclude"
        elif module not in included and role not in SCOPES[recipe.scope]:
            kept[module] = _ON_REQUEST.get(role, outside_scope(recipe))
    if len(kept) == len(roles):
        advice = "".join(f" {warning}." for warning in warnings)
        raise InputError(f"Nothing is left to quantize: widen --scope, or narrow --exclude.{advice}")
    return kept, warnings


def outside_scope(recipe: Recipe) -> str:
    """The reason of the modules that --rest applies to."""
    return f"outside --scope {recipe.scope}"


def matching(pattern: str, modules: Mapping[str, Role], naming: Naming) -> list[str]:
    """The modules that a glob matches, or that lie inside one that it matches, by either of their names."""
    either = re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}")
    return [module for module in modules if either.match(module) or (naming and either.match(naming.on_disk(module)))]
