"""The options of `split`."""

from dataclasses import MISSING, dataclass

from mlaquant.config.general import OutputConfig
from mlaquant.config.options import Config, Section, option, reuse
from mlaquant.config.target import TargetConfig


@dataclass(frozen=True, kw_only=True)
class PlacementConfig(Config):
    """How the experts are dealt to the ranks."""

    ranks: int | None = option(Section.PLACEMENT, "Also split the output for this many ranks, into OUTPUT-split.", ge=1)
    redundant: int = option(Section.PLACEMENT, "Slots for replicas of experts, over all ranks.", default=0, ge=0)
    placement: str = option(
        Section.PLACEMENT,
        "Which experts each rank gets.",
        default="linear",
        choices=("linear", "round-robin", "balanced"),
    )
    ranks_per_node: int | None = option(
        Section.PLACEMENT, "The GPUs in each machine, which gets a folder. [default: up to 8]", ge=1
    )
    all_experts: bool = option(Section.PLACEMENT, "Let every rank's folder reach every expert.", default=False)
    load: str | None = option(
        Section.PLACEMENT, "Measured load, for balanced. [default: that of calibration]", metavar="FILE"
    )


@dataclass(frozen=True, kw_only=True)
class SplitLayoutConfig(PlacementConfig):
    ranks: int = reuse(PlacementConfig, "ranks", default=MISSING, help="The expert-parallel size.")


@dataclass(frozen=True, kw_only=True)
class SplitConfig(OutputConfig, TargetConfig, SplitLayoutConfig):
    tp: int | None = reuse(
        TargetConfig, "tp", help="The ranks that share attention, in the launch commands. [default: as many as can]"
    )
    ep: int | None = reuse(TargetConfig, "ep", help="If given, it must equal --ranks.")
