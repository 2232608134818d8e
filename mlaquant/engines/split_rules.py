"""Whether an engine would put each expert where a split has it, and the flags that make it do so.

Engines leave an expert that they do not find uninitialised, so any other placement loads silently wrong.
"""

import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from mlaquant.checkpoint.files import KTRANSFORMERS_LOAD, SGLANG_MAP
from mlaquant.config.target import TargetConfig
from mlaquant.engines.deployment import Deployment
from mlaquant.engines.judge import Verdict, obstacles, verdicts
from mlaquant.engines.placement import SplitLayout
from mlaquant.models import Architecture
from mlaquant.utils.engine_names import ENGINES, KTRANSFORMERS, LLAMA_CPP, SERVERS, SGLANG, VLLM
from mlaquant.utils.errors import InputError
from mlaquant.utils.faults import Fault, launch_with

RULE, FIX = "split-placement", "split the checkpoint again, with the --engine, --ep and --eplb of the launch"
MOUNT = "/model"
"""Where the commands for several nodes expect each node's folder."""
_GPUS_IN_A_NODE = 8


@dataclass(frozen=True)
class SplitDeployment:
    """A split, and how an engine is to serve it."""

    layout: SplitLayout
    architecture: Architecture
    target: TargetConfig
    folder: str = MOUNT
    """Where the engine finds its node's folder."""
    has_loads: bool = False

    @classmethod
    def of(cls, layout: SplitLayout, architecture: Architecture, target: TargetConfig) -> "SplitDeployment":
        """For a new split. Refuse what the settings alone rule out."""
        if layout.ranks_per_node is None:
            size = max(size for size in range(1, _GPUS_IN_A_NODE + 1) if layout.ranks % size == 0)
            layout = replace(layout, ranks_per_node=size)
        layout.check(architecture.experts)
        if target.ep not in (None, layout.ranks):
            raise InputError(f"--ep {target.ep} differs from --ranks {layout.ranks}. They are the same number.")
        if target.tp and (layout.ranks % target.tp or architecture.heads % target.tp):
            raise InputError(f"--tp {target.tp} must divide --ranks {layout.ranks} and the {architecture.heads} heads.")
        deployment = cls(layout, architecture, target)
        deployment.require_target(verdicts(deployment.faults()))
        return deployment

    @property
    def tp(self) -> int:
        """The ranks that share one replica of attention."""
        return self.target.tp or math.gcd(self.ep, self.architecture.heads)

    @property
    def ep(self) -> int:
        return self.target.ep or self.layout.ranks

    @property
    def nodes(self) -> int:
        """A rank's own folder serves only where the rank is a node by itself."""
        return self.layout.nodes if self.layout.ranks_per_node or self.layout.all_experts else self.layout.ranks

    def spread(self, whole: Deployment) -> Deployment:
        return replace(whole, tp=self.tp, ep=self.ep, redundant=self.layout.redundant)

    def require_target(self, found: Mapping[str, Verdict]) -> None:
        """Raise unless the named engines load it or, with only --eplb, one of the servers does."""
        if (self.target.engine or self.target.eplb) and (problems := obstacles(found, self.target.engine)):
            raise InputError("\n  ".join(["The split would not load, or would load wrongly.", *problems]))

    def faults(self) -> Iterator[Fault]:
        layout, family = self.layout, self.architecture.family
        moving = {VLLM: self._vllm_eplb, SGLANG: self._vllm_eplb or layout.placement != "linear"}
        even = layout.evening_redundancy(self.architecture.experts)
        for engine in SERVERS:
            if even != layout.redundant and (moving[engine] or engine == SGLANG):
                effect = f"the slots do not divide evenly among {layout.ranks} ranks (use --redundant {even})"
                yield self._fault(engine, effect)
            if moving[engine] and engine not in family.moves_experts:
                yield self._fault(engine, f"it neither moves nor replicates the experts of {family.title}")
        yield from self._vllm_faults()
        if moving[SGLANG]:
            yield self._flags(SGLANG, f"--init-expert-location {self._path(SGLANG_MAP)}", "for the placement")
        if not layout.all_experts and self.nodes > 1:
            for engine in (engine for engine in ENGINES if engine not in SERVERS):
                yield self._fault(engine, "it needs every expert in one folder (use --all-experts)")
        yield replace(self._fault(LLAMA_CPP, "it was not run on a split", blocks=False), unknown=True)
        if self.has_loads:
            flags = f"--kt-expert-placement-strategy frequency --init-expert-location {self._path(KTRANSFORMERS_LOAD)}"
            yield self._flags(KTRANSFORMERS, flags, "so that --kt-num-gpu-experts takes the busiest")

    def _path(self, name: str) -> str:
        return shlex.quote(f"{self.folder}/{name}")

    def _fault(self, engine: str, effect: str, blocks: bool = True) -> Fault:
        return Fault(RULE, "placement", effect, FIX, (engine,), blocks, self.layout.placement)

    def _flags(self, engine: str, flags: str, why: str) -> Fault:
        return launch_with(RULE, "placement", f"launch with {{}}, {why}", engine, flags)

    def _vllm_faults(self) -> Iterator[Fault]:
        placement = self.layout.placement
        if self.layout.ranks > 1:
            yield self._flags(VLLM, "--enable-ep-weight-filter", "so that each rank reads only its own experts")
        if placement == "linear":
            return
        if placement == "balanced":
            why = "it takes no placement from a file"
        elif self._vllm_eplb:
            why = "it falls back from round-robin to linear under EPLB"
        elif self.architecture.router_groups == 1:
            why = "it falls back from round-robin to linear with one expert group"
        elif self.tp < self.ep:
            why = "its default all-to-all backend falls back from round-robin to linear where --tp is below --ranks"
        else:
            yield self._flags(VLLM, "--expert-placement-strategy round_robin", "for the placement")
            return
        if self.layout.all_experts:
            yield self._fault(VLLM, f"it will place the experts linearly, since {why}", blocks=False)
        else:
            yield self._fault(VLLM, f"{why} (use --placement linear, or --all-experts)")

    @property
    def _vllm_eplb(self) -> bool:
        """It has replicas only under EPLB."""
        return self.target.eplb or bool(self.layout.redundant)
