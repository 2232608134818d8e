"""--fit and --max-size: the settings that lose least within a budget, or how far it is out of reach.

No weight is read, so the candidates are ordered by the losses in docs/benchmarks.md: a wider scope loses less than
larger groups, and those less than an FP8 cache.
"""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

from mlaquant.config.budget import Gpus
from mlaquant.config.options import Default, flags_of
from mlaquant.config.recipe import Recipe
from mlaquant.engines.launch import Launch
from mlaquant.formats.layouts import Packed
from mlaquant.formats.registry import format_options
from mlaquant.quantization.cost.sample import Sample
from mlaquant.quantization.cost.serving import COUNTS, Layout, Serving, context_of, layouts, longest_context, room
from mlaquant.quantization.cost.work import Work
from mlaquant.quantization.plan import make_plan
from mlaquant.quantization.selection import SCOPES
from mlaquant.quantization.sources import first_four_bit
from mlaquant.utils.engine_names import SGLANG
from mlaquant.utils.errors import InputError

Settings = dict[str, Any]
_DOUBT = 0.01
_WORTH_LISTING, _AMPLE = 1.25, 8
"""A choice that loses more is listed if it leaves so many times the tokens, until one holds so many contexts."""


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

    @property
    def flags(self) -> str:
        return shlex.join(flags_of({key: x for key, x in self.settings.items() if x != 1}))


@dataclass(frozen=True)
class Fitter:
    sample: Sample
    recipe: Recipe
    exact_bytes: Callable[[Recipe], int] | None = None
    """The output's size from all of the source's tensors. It is asked where the sample's leaves a doubt."""
    _known: dict[str, tuple[Fit, Serving]] = field(default_factory=dict, init=False)

    def choices(self) -> Iterator[Fit]:
        """Those that fit, best first."""
        return (fit for fit, _ in self._all() if fit.fits)

    def listed(self) -> list[Fit]:
        """The best, and the others that leave far more room for the KV cache."""
        found: list[Fit] = []
        for fit in self.choices():
            if not found or (fit.kv_tokens or 0) >= _WORTH_LISTING * (found[-1].kv_tokens or 1):
                found.append(fit)
            if fit.kv_tokens is None or fit.kv_tokens >= _AMPLE * self.tokens:
                break
        return found

    def nearest(self) -> Fit:
        return self._nearest[0]

    def shortfall(self) -> str:
        """Where nothing fits: by how much, and what would."""
        (fit, serving), gpus, said = self._nearest, self._gpus, []
        if self._is_too_large(size := fit.output_bytes):
            size = self.exact_bytes(self.recipe.override(fit.settings)) if self.exact_bytes else size
            said.append(
                f"Nothing fits --max-size {_rounded_up(int(self.recipe.max_size or 0))}. The least size is "
                f"{_rounded_up(size)} ({size:,} bytes), with {fit.flags}."
            )
        if gpus and fit.missing_bytes_per_card:
            said.append(
                f"Nothing fits {gpus} with {self.tokens:,} tokens of context. The nearest, {fit.flags}, "
                f"is {fit.missing_bytes_per_card / 2**30:.1f} GiB short on each GPU."
            )
            ways = [f"--context {fit.kv_tokens // 1024}k"] if fit.kv_tokens and fit.kv_tokens >= 1024 else []
            if layout := serving.fewest(gpus.gib, self.recipe):
                ways.append(str(gpus._replace(number=layout.gpus)))
            said += [f"It would fit with {', or with '.join(ways)}."] * bool(ways)
        return " ".join(said)

    def warnings(self, fit: Fit | None) -> Iterator[str]:
        if self._gpus and fit and fit.gpus != self._gpus.number:
            yield f"It uses {fit.gpus} of the {self._gpus.number} GPUs: the engines cannot divide it well among more"
        if self.tokens > (longest := longest_context(self.sample.source.architecture) or self.tokens):
            yield f"The model's config allows only {longest:,} tokens of context, so the commands ask for no more"

    def launch(self, launch: Launch, fit: Fit | None) -> Launch:
        """With the context, the nodes, and no speculation where its weights would not fit."""
        if self._gpus or self.recipe.context:
            longest = longest_context(self.sample.source.architecture)
            launch = replace(launch, context=min(self.tokens, longest or self.tokens))
        if not (self._gpus and fit and fit.gpus):
            return launch
        deployment = replace(launch.deployment, has_mtp=launch.deployment.has_mtp and fit.speculates)
        return replace(launch, deployment=deployment, nodes=-(-fit.gpus // self._gpus.per_node))

    @cached_property
    def tokens(self) -> int:
        return context_of(self.recipe, self.sample.source.architecture)

    @cached_property
    def _gpus(self) -> Gpus | None:
        return None if self.recipe.fit is None else Gpus.parse(self.recipe.fit)

    @cached_property
    def _nearest(self) -> tuple[Fit, Serving]:
        return min(self._all(), key=lambda x: self._distance(x[0]))

    def _distance(self, fit: Fit) -> tuple[int, int]:
        return fit.output_bytes * self._is_too_large(fit.output_bytes), fit.missing_bytes_per_card or 0

    def _is_too_large(self, size: int) -> bool:
        return self.recipe.max_size is not None and size > int(self.recipe.max_size)

    def _all(self) -> Iterator[tuple[Fit, Serving]]:
        """Every choice that the engines take, best first. If there is none, it raises why the first is refused."""
        refusals, candidates = [], list(product(self._caches(), self._weights()))
        for cache, settings in candidates:
            try:
                yield self._judged(settings, cache)
            except InputError as error:
                refusals.append(error)
        if len(refusals) == len(candidates):
            raise refusals[0]

    def _judged(self, settings: Settings, cache: Settings) -> tuple[Fit, Serving]:
        if (key := str(settings | cache)) not in self._known:
            if cache:  # the weights are the same
                fit, serving = self._judged(settings, {})
                size, deployment = fit.output_bytes, replace(serving.deployment, kv_cache=True)
                serving = replace(serving, deployment=deployment)
            else:
                work = Work(self.sample, make_plan(self.sample.source, self.recipe.override(settings)))
                size, serving = work.output_bytes, Serving.of(work)
            if self.exact_bytes and abs(size - int(self.recipe.max_size or 0)) < _DOUBT * size:
                size = self.exact_bytes(self.recipe.override(settings | cache))
            self._known[key] = self._fit(settings | cache, size, serving), serving
        return self._known[key]

    def _fit(self, settings: Settings, size: int, serving: Serving) -> Fit:
        if not self._gpus:
            return Fit(settings=settings, fits=not self._is_too_large(size), output_bytes=size)
        layout, free = self._layout(serving, self._gpus), room(self._gpus.gib)
        missing = max(0, serving.needed(layout, self.tokens) - free)
        return Fit(
            settings=settings | {"tp": layout.tp, "ep": layout.ep},
            fits=not missing and not self._is_too_large(size),
            output_bytes=size,
            gpus=layout.gpus,
            weight_bytes_per_card=serving.model.on_one_gpu(layout),
            missing_bytes_per_card=missing,
            kv_tokens=serving.most_tokens(layout, free),
            speculates=serving.deployment.speculates and serving.needed(layout, self.tokens, True) <= free,
        )

    def _layout(self, serving: Serving, gpus: Gpus) -> Layout:
        """Of those that the engines take and that fit, the simplest on the most GPUs. If none fits, the nearest."""
        counts = sorted({gpus.number, *(x for x in COUNTS if x < gpus.number)}, reverse=True)
        possible = [layout for count in counts for layout in layouts(self.recipe, count)]
        possible.sort(key=lambda x: max(room(gpus.gib), serving.needed(x, self.tokens)))
        if layout := next((x for x in possible if serving.engines(x, self.recipe)), None):
            return layout
        raise InputError(f"With this --tp, --ep, --eplb and --engine, neither vLLM nor SGLang loads it on {gpus}.")

    def _weights(self) -> Iterator[Settings]:
        """What the recipe leaves open. A source's 4-bit codes and its FP8 cost nothing to keep, and so come first."""
        recipe, source = self.recipe, self.sample.source
        names = [recipe.format] if recipe.format_given else [x.options[0] for x in format_options().values()]
        formats: list[Settings] = []
        for name in dict.fromkeys(names):
            sizes = [recipe.group_size] if recipe.group_size else format_options()[name].group_sizes
            has_choice = len(format_options()[name].group_sizes) > 1
            formats += [{"format": name, "group_size": x} for x in sizes] if has_choice else [{"format": name}]
        if packed := first_four_bit(source):
            own, size = packed.format.passthrough_format.options, packed.group_size
            formats.sort(key=lambda x: x["format"] not in own or x.get("group_size", size) != size)
        in_fp8 = any(isinstance(x, Packed) and x.format.bits == 8 for x in source.weights.values())
        rests = ["fp8", None] if in_fp8 else [None, "fp8"]
        if recipe.rest or (self._gpus and not self._gpus.has_fp8 and SGLANG in recipe.engine):
            rests = [recipe.rest]
        scopes = SCOPES if isinstance(recipe.scope, Default) else [recipe.scope]
        for format, scope, rest in product(formats, scopes, rests):
            yield format | {"scope": scope} | ({"rest": rest} if rest else {})

    def _caches(self) -> list[Settings]:
        family, recipe = self.sample.source.architecture.family, replace(self.recipe, kv_cache="fp8")
        has_scales = not recipe.scales_cache(family) or recipe.calibration or (recipe.allows_data and family.runs)
        is_open = not self.recipe.kv_cache and not family.quirks.own_kv_cache
        return [{}, {"kv_cache": "fp8"}] if self._gpus and self._gpus.has_fp8 and is_open and has_scales else [{}]


def _rounded_up(size: int) -> str:
    """So that it can be given as a budget."""
    power = min(4, (len(str(size)) - 1) // 3)
    return f"{-(-100 * size // 1000**power) / 100:g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"
