"""`--prune`: how many experts stay, and which. Sizes and plans need only the first, so they take any experts."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from mlaquant.checkpoint.location import Location
from mlaquant.checkpoint.pruned import HASH_TABLE, routed_layers, with_count, without_experts
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.config.quantization import QuantizationConfig
from mlaquant.models import Architecture, layer_prefix, misfit_routing
from mlaquant.utils.errors import InputError

_LEAST_ALIGNED, _ALIGNMENT = 64, 4
"""FlashInfer's routing kernels take only multiples of 4. Among so many experts, that hardly moves the share."""


def kept_count(architecture: Architecture, recipe: QuantizationConfig) -> int:
    """The count nearest to the share that suits the router's groups, the expert-parallel ranks and the kernels."""
    experts, groups, ep = architecture.experts, architecture.router_groups, recipe.parallelism["ep"]
    if not recipe.prune:
        return experts
    alignment = _ALIGNMENT if experts >= _LEAST_ALIGNED else 1
    step, top_k = math.lcm(groups, ep, alignment), architecture.experts_per_token
    chosen_groups = min(groups, architecture.config.number("topk_group") or groups)
    routable = [
        count
        for count in range(step, experts, step)
        if count // groups * chosen_groups >= top_k and not any(misfit_routing(architecture.config, count))
    ]
    wanted = experts * (1 - float(str(recipe.prune).removesuffix("%")) / 100)
    if (count := step * math.floor(wanted / step + 0.5)) in routable:
        return count
    needs = [f"each token takes {top_k}"]
    needs += [f"the router needs {groups} equal groups, of which it takes {chosen_groups}"] if groups > 1 else []
    needs += [f"{ep} expert-parallel ranks need equal shares"] if ep > 1 else []
    needs += [f"the engines' kernels need a multiple of {alignment}"] if alignment > 1 else []
    way_out = "Drop --prune"
    if routable:
        shares = dict.fromkeys(_share(x, experts) for x in (routable[-1], routable[0]))
        way_out = f"Give {'from ' * (len(shares) > 1)}{' to '.join(shares)}"
    left = "none of" if count >= experts else f"all but {count} of"
    raise InputError(
        f"--prune {recipe.prune} would remove {left} the {experts} experts: {'; '.join(needs)}. {way_out}."
    )


def pruned_anyhow(source: Checkpoint, recipe: QuantizationConfig) -> Checkpoint:
    """The source with its first experts, which has the sizes that --prune gives. It may be a `Sample`'s source."""
    if not recipe.prune:
        return source.unpruned
    first = range(kept_count(source.unpruned.architecture, recipe))
    return without_experts(source.unpruned, dict.fromkeys(routed_layers(source.unpruned), first))


def pruned_architecture(
    location: Location, config: dict[str, Any], architecture: Architecture, recipe: QuantizationConfig
) -> Architecture:
    """From the config alone, so that a share which cannot be had is refused before any download."""
    if not recipe.prune:
        return architecture
    return with_count(Checkpoint(location, config, architecture, [], {}, []), kept_count(architecture, recipe))[1]


def best_experts(scores: Sequence[float], count: int, groups: int) -> list[int]:
    """So many with the highest scores, equally many from each group. Of equals, the first stay."""
    size = len(scores) // groups
    members = (range(start, start + size) for start in range(0, len(scores), size))
    return sorted(x for group in members for x in sorted(group, key=lambda x: -scores[x])[: count // groups])


def scored_drafts(source: Checkpoint) -> int:
    """How many MTP layers can be run, under the names of `with_mtp_names`."""
    architecture, named = source.architecture, source.with_mtp_names()
    if architecture.family.derived or architecture.family.own_model:
        return 0
    joins = ("eh_proj",) if architecture.streams == 1 else ("e_proj", "h_proj")
    needed = ("enorm", "hnorm", *joins, architecture.family.routers[0])
    count = 0
    while all(f"{layer_prefix(architecture.layers + count)}{x}.weight" in named.weights for x in needed):
        count += 1
    return count


def removed_share(source: Checkpoint) -> str | None:
    """The share that was removed. Given as --prune, it leaves as many experts."""
    return _share(source.architecture.experts, source.parent.architecture.experts) if source.parent else None


def pruning_warnings(source: Checkpoint) -> Iterator[str]:
    if not source.parent:
        return
    yield (
        f"Each layer keeps {source.architecture.experts} of its {source.parent.architecture.experts} experts. What "
        "the calibration text does not use may be lost, and a short text does not show that: validate on your own tasks"
    )
    if any(name.endswith(HASH_TABLE) for name in source.weights):
        yield "In the layers that route by token id, a token whose expert is pruned gets one that never learned it"
    if max(source.kept_experts) >= source.architecture.layers + scored_drafts(source.parent):
        yield "The MTP layer cannot be run here, so it keeps its first experts, and fewer of its drafts may be accepted"


def _share(kept: int, experts: int) -> str:
    return f"{100 * (experts - kept) / experts:.5g}%"
