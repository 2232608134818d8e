"""What serving a result takes on each GPU, in the layouts that the engines' rules allow."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from mlaquant.checkpoint.ngram import is_looked_up
from mlaquant.checkpoint.weights import module_of
from mlaquant.config.options import MAX_TOKENS
from mlaquant.config.recipe import Recipe
from mlaquant.engines import Deployment, deployment_verdicts
from mlaquant.engines.evidence import has_loaded
from mlaquant.models import EMBEDDING, Architecture, Role
from mlaquant.models.kv_cache import cache_size
from mlaquant.quantization.cost.work import Work
from mlaquant.utils.engine_names import SERVERS

COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
USABLE, WORKSPACE_BYTES, CACHED_TOKENS = 0.9, 2 * 2**30, 32768


class Layout(NamedTuple):
    """With fewer ranks in `tp` than GPUs, attention runs in several replicas."""

    gpus: int
    tp: int
    ep: int


def layouts(recipe: Recipe, gpus: int) -> Iterator[Layout]:
    """Those of so many GPUs, the simplest first."""
    ways = [] if recipe.eplb and gpus > 1 else [(gpus, 1)]
    ways += [(tp, gpus) for tp in sorted({*COUNTS, gpus, recipe.tp or 1}, reverse=True) if gpus % tp == 0]
    ways += [(gpus, recipe.ep)] if recipe.ep and recipe.tp == gpus else []
    for tp, ep in dict.fromkeys(ways):
        if recipe.tp in (None, tp) and recipe.ep in (None, ep):
            yield Layout(gpus, tp, ep)


def room(gib: float) -> int:
    """What a GPU has for weights and the KV cache."""
    return int(USABLE * gib * 2**30) - WORKSPACE_BYTES


def longest_context(architecture: Architecture) -> int | None:
    longest = architecture.config.number("max_position_embeddings") or architecture.config.number("model_max_length")
    return longest if longest > 0 else None


def context_of(recipe: Recipe, architecture: Architecture) -> int:
    return int(recipe.context or min(CACHED_TOKENS, longest_context(architecture) or CACHED_TOKENS))


def _spread(architecture: Architecture, module: str) -> str | None:
    """The field of a `Layout` by which a module is divided, if any."""
    linear = architecture.linear(module)
    if linear.role is Role.EXPERT if linear else architecture.mtp_prefix(module) and ".experts." in module:
        return "gpus"
    is_cut = linear.split if linear else module == EMBEDDING or _is_mixer(module, architecture.role(module))
    return "tp" if is_cut else None


def gpus_sharing(architecture: Architecture, module: str, layout: Layout) -> int:
    return layout._asdict().get(_spread(architecture, module) or "", 1)  # type: ignore[no-any-return]


class _Weights(Counter[str | None]):
    """Bytes by their `_spread`."""

    def on_one_gpu(self, layout: Layout) -> int:
        return self[None] + self["tp"] // layout.tp + self["gpus"] // layout.gpus


@dataclass(frozen=True)
class Serving:
    deployment: Deployment
    model: _Weights
    drafts: _Weights
    """Engines load them only to speculate."""
    _caches: dict[int, Callable[[int], int]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, work: Work) -> "Serving":
        architecture, model, drafts = work.plan.deployment.architecture, _Weights(), _Weights()
        for name, size in work.weight_bytes.items():
            if is_looked_up(name):  # engines keep these in the host's memory
                continue
            module = module_of(name)
            (drafts if architecture.mtp_prefix(module) else model)[_spread(architecture, module)] += size
        return cls(work.plan.deployment, model, drafts)

    def needed(self, layout: Layout, tokens: int, speculating: bool = False) -> int:
        """The weights and the KV cache on one GPU."""
        size = self.model.on_one_gpu(layout) + (cache := self._cache(layout.tp)(tokens))
        if speculating:
            size += self.drafts.on_one_gpu(layout) + cache // max(1, len(self.deployment.architecture.cached_layers))
        return size

    def most_tokens(self, layout: Layout, free: int) -> int:
        """How many the KV cache can hold, where a GPU has `free` bytes for it and the weights."""
        return bisect_right(range(1, MAX_TOKENS + 1), free - self.model.on_one_gpu(layout), key=self._cache(layout.tp))

    @cached_property
    def servers(self) -> list[str]:
        """Those that may load it."""
        return [engine for engine in SERVERS if self._loads[engine] is not False]

    def is_in_doubt(self, engines: Sequence[str]) -> bool:
        """Whether one of these is known to load other outputs of the model, but not this one."""
        return any(self._loads[x] is None and has_loaded(self.deployment.architecture, x) for x in engines)

    def engines(self, layout: Layout, recipe: Recipe) -> list[str]:
        """The servers that may load it so. There are none if one that the recipe names does not."""
        engines = replace(self, deployment=replace(self.deployment, tp=layout.tp, ep=layout.ep)).servers
        return engines if set(SERVERS).intersection(recipe.engine) <= set(engines) else []

    def fewest(self, gib: float, recipe: Recipe) -> Layout | None:
        """The simplest layout of the fewest GPUs of this size that serve it."""
        tokens, counts = context_of(recipe, self.deployment.architecture), {*COUNTS, recipe.tp or 1, recipe.ep or 1}
        possible = (layout for gpus in sorted(counts) for layout in layouts(recipe, gpus))
        return next((x for x in possible if self.needed(x, tokens) <= room(gib) and self.engines(x, recipe)), None)

    @cached_property
    def _loads(self) -> dict[str, bool | None]:
        return {engine: verdict.loads for engine, verdict in deployment_verdicts(self.deployment).items()}

    def _cache(self, tp: int) -> Callable[[int], int]:
        if tp not in self._caches:
            self._caches[tp] = cache_size(self.deployment.architecture, tp, self.deployment.kv_cache)
        return self._caches[tp]


def _is_mixer(module: str, role: Role) -> bool:
    """Attention that mlaquant never quantizes, and engines divide by heads all the same."""
    return role in (Role.RECURRENT, Role.FIXED) and "attn." in module and "indexer" not in module
