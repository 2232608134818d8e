"""Whether each engine would look for experts where a split has them. `split` obeys the same rules."""

from collections.abc import Iterator

from mlaquant.checkpoint.split_manifest import SplitManifest
from mlaquant.config.target import TargetConfig
from mlaquant.engines.placement import SplitLayout
from mlaquant.engines.split_rules import FIX, RULE, SplitDeployment
from mlaquant.models import Architecture
from mlaquant.utils.faults import Fault


def as_written(split: SplitManifest, architecture: Architecture, target: TargetConfig) -> SplitDeployment:
    # A rank's own folder is judged as that, though nodes have folders too.
    per_node = None if split.serves and len(split.serves) == 1 else split.ranks_per_node
    layout = SplitLayout(
        ranks=split.ranks,
        redundant=split.physical_experts - split.experts,
        placement=split.placement,
        ranks_per_node=per_node,
        all_experts=split.all_experts,
    )
    return SplitDeployment(layout, architecture, target)


def placement_faults(split: SplitDeployment) -> Iterator[Fault]:
    asked, ranks = split.target.ep, split.layout.ranks
    if asked and asked != ranks and not _also_serves(split, asked):
        effect = f"the split is for {ranks} ranks: others would leave the experts that their folders lack uninitialised"
        yield Fault(RULE, f"--ep {asked}", effect, FIX)
    yield from split.faults()


def _also_serves(deployment: SplitDeployment, ranks: int) -> bool:
    """Whether each of another count of ranks would find its slots in its node's folder."""
    layout = deployment.layout
    if layout.all_experts or deployment.nodes == 1:
        return True
    even = (deployment.architecture.experts + layout.redundant) % ranks == 0
    return even and ranks % deployment.nodes == 0 and layout.placement != "round-robin"
