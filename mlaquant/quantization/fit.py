"""Settings against a budget: whether they fit, and how they lie on the GPUs."""

import math
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

from mlaquant.config.gpus import Gpus
from mlaquant.config.options import flags_of
from mlaquant.config.recipe import Recipe
from mlaquant.formats.registry import labelled_scheme
from mlaquant.formats.scheme import Scheme
from mlaquant.quantization.cost.sample import Sample
from mlaquant.quantization.cost.serving import COUNTS, Layout, Serving, context_of, layouts, room
from mlaquant.quantization.cost.work import Work
from mlaquant.quantization.menu import Menu
from mlaquant.quantization.plan import make_plan
from mlaquant.quantization.uniform import Settings, cache_settings, weight_settings
from mlaquant.utils.engine_names import SERVERS
from mlaquant.utils.errors import InputError

_DOUBT = 0.01


@dataclass(frozen=True, kw_only=True)
class Fit:
    """One choice of settings against a budget. What concerns GPUs is None without --fit."""

    settings: Settings
    """As a recipe's keys."""
    fits: bool
    output_bytes: int
    gpus: int | None = None
    weight_bytes_per_card: int | None = None
    missing_bytes_per_card: int | None = None
    kv_tokens: int | None = None
    """The most that one replica of attention can cache."""
    speculates: bool = False
    """Whether the MTP layers fit beside that context too."""
    formats: dict[str, float] = field(default_factory=dict)
    """For a choice by layer: each label's share of the weights that it was made for."""
    predicted_kl: float | None = None
    """From measured losses: on text like the calibration data, with a BF16 cache, and without pruning's share."""

    @property
    def flags(self) -> str:
        """A choice by layer has its shares in the place of the flags for formats."""
        hidden = ("format", "group_size", "scope", "layer_format") if self.is_mix else ()
        flags = shlex.join(flags_of({key: x for key, x in self.settings.items() if x != 1 and key not in hidden}))
        large = [f"{share:.0%} {label}" for label, share in self.formats.items() if share >= 0.01]
        shares = ", ".join(large + ["and less of others"] * (len(large) < len(self.formats)))
        return f"formats by layer ({shares}) {flags}".strip() if self.is_mix else flags

    @property
    def narrow_share(self) -> float:
        """That of the formats of under 4 bits."""
        return sum(share for label, share in self.formats.items() if labelled_scheme(label).format.bits < 4)

    @property
    def is_mix(self) -> bool:
        return bool(self.formats) and "layer_format" in self.settings


class Judged(NamedTuple):
    fit: Fit
    serving: Serving
    schemes: Mapping[str, Scheme]
    menu: Menu | None = None
    """If it was chosen by layer."""
    loss: float = math.inf

    @property
    def layout(self) -> Layout:
        return Layout(self.fit.gpus or 1, self.serving.deployment.tp, self.serving.deployment.ep)


@dataclass(frozen=True)
class Judge:
    sample: Sample
    recipe: Recipe
    exact_bytes: Callable[[Recipe], int] | None = None
    """The output's size from all of the source's tensors. It is asked where the sample's leaves a doubt."""
    _known: dict[str, Judged] = field(default_factory=dict, init=False)

    @cached_property
    def tokens(self) -> int:
        return context_of(self.recipe, self.sample.source.architecture)

    @cached_property
    def gpus(self) -> Gpus | None:
        return self.recipe.gpus

    def distance(self, judged: Judged) -> tuple[int, int]:
        fit = judged.fit
        return fit.output_bytes * self.is_too_large(fit.output_bytes), fit.missing_bytes_per_card or 0

    def is_too_large(self, size: int) -> bool:
        return self.recipe.max_size is not None and size > int(self.recipe.max_size)

    def spare(self, judged: Judged) -> tuple[float, float]:
        """The bytes that it leaves on disk and on each GPU."""
        disk = math.inf if self.recipe.max_size is None else int(self.recipe.max_size) - judged.fit.output_bytes
        free = room(self.gpus.gib) if self.gpus else math.inf
        return disk, free - judged.serving.needed(judged.layout, self.tokens)

    def uniform(self, caches: Sequence[Settings] | None = None) -> Iterator[Judged]:
        """Every choice that the engines take, best first. If there is none, it raises the least refusal.

        With no engine named, those that lose a server which takes the best come after the others.
        """
        return self.proven_first(self._uniform(caches))

    def proven_first(self, choices: Iterable[Judged]) -> Iterator[Judged]:
        """Those that an engine may fail on come last, however little they lose, unless --allow-unloadable is given."""
        doubtful = []
        for judged in choices:
            if not self.recipe.allow_unloadable and judged.serving.is_in_doubt(self.recipe.engine or SERVERS):
                doubtful.append(judged)
            else:
                yield judged
        yield from doubtful

    def _uniform(self, caches: Sequence[Settings] | None) -> Iterator[Judged]:
        source, refusals, wanted, last = self.sample.source, [], set[str](), []
        choices = list(product(caches or cache_settings(source, self.recipe), weight_settings(source, self.recipe)))
        for cache, settings in choices:
            try:
                judged = self.judged(settings, cache)
            except InputError as error:
                refusals.append(str(error).splitlines())
                continue
            servers = set() if self.recipe.engine else set(judged.serving.servers)
            if servers >= (wanted := wanted or servers):
                yield judged
            else:
                last.append(judged)
        yield from last
        if len(refusals) == len(choices):
            least = min((x for x in refusals if x[0] == refusals[0][0]), key=len)
            raise InputError("\n".join(least))

    def judged(self, settings: Settings, cache: Settings) -> Judged:
        if (key := str(settings | cache)) not in self._known:
            if cache:  # the weights are the same
                fit, serving, schemes, *_ = self.judged(settings, {})
                size, deployment = fit.output_bytes, replace(serving.deployment, kv_cache=True)
                serving = replace(serving, deployment=deployment)
            else:
                work = Work(self.sample, make_plan(self.sample.source, self.recipe.override(settings)))
                size, serving, schemes = work.output_bytes, Serving.of(work), work.plan.schemes
            if self.exact_bytes and abs(size - int(self.recipe.max_size or 0)) < _DOUBT * size:
                size = self.exact_bytes(self.recipe.override(settings | cache))
            fit = self._fit(settings | cache, size, serving)
            ranks = {key: x for key, x in fit.settings.items() if key in ("tp", "ep")}
            self._known[key] = Judged(fit, replace(serving, deployment=replace(serving.deployment, **ranks)), schemes)
        return self._known[key]

    def _fit(self, settings: Settings, size: int, serving: Serving) -> Fit:
        if not self.gpus:
            return Fit(settings=settings, fits=not self.is_too_large(size), output_bytes=size)
        layout, free = self._layout(serving, self.gpus, settings), room(self.gpus.gib)
        missing = max(0, serving.needed(layout, self.tokens) - free)
        return Fit(
            settings=settings | {"tp": layout.tp, "ep": layout.ep},
            fits=not missing and not self.is_too_large(size),
            output_bytes=size,
            gpus=layout.gpus,
            weight_bytes_per_card=serving.model.on_one_gpu(layout),
            missing_bytes_per_card=missing,
            kv_tokens=serving.most_tokens(layout, free),
            speculates=serving.deployment.speculates and serving.needed(layout, self.tokens, True) <= free,
        )

    def _layout(self, serving: Serving, gpus: Gpus, settings: Settings) -> Layout:
        """Of those that the engines take and that fit, the simplest on the most GPUs. If none fits, the nearest."""
        counts = sorted({gpus.number, *(x for x in COUNTS if x < gpus.number)}, reverse=True)
        recipe = replace(self.recipe, **{key: settings[key] for key in ("tp", "ep") if key in settings})
        possible = [layout for count in counts for layout in layouts(recipe, count)]
        possible.sort(key=lambda x: max(room(gpus.gib), serving.needed(x, self.tokens)))
        if layout := next((x for x in possible if serving.engines(x, self.recipe)), None):
            return layout
        raise InputError(f"With this --tp, --ep, --eplb and --engine, neither vLLM nor SGLang loads it on {gpus}.")
