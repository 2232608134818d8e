"""--fit and --max-size: the settings that lose least within a budget, or how far it is out of reach.

The best uniform settings give the GPUs' layout, for which a `Menu` then chooses by layer.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.sensitivity import Sensitivity
from mlaquant.config.recipe import Recipe
from mlaquant.engines import deployment_verdicts
from mlaquant.engines.launch import Launch
from mlaquant.formats.registry import labelled_scheme
from mlaquant.formats.scheme import MODELOPT
from mlaquant.quantization.cost.sample import Sample
from mlaquant.quantization.cost.serving import longest_context
from mlaquant.quantization.fit import Fit, Judge, Judged
from mlaquant.quantization.menu import Choice, Menu
from mlaquant.quantization.pruning import removed_share
from mlaquant.utils.engine_names import SERVERS, VLLM
from mlaquant.utils.errors import InputError, first_of

_WORTH_LISTING, _AMPLE = 1.25, 8
"""A choice that loses more is listed if it leaves so many times the tokens, until one holds so many contexts."""
_FP8_CACHE = 0.7
"""What an FP8 cache loses, over what the experts lose in NVFP4."""
_ATTEMPTS, _MANY_NARROW = 6, 1 / 3
_PRUNED_SHARES = ("12.5%", "25%", "37.5%", "50%")


@dataclass(frozen=True)
class Fitter:
    judge: Judge
    sensitivity: Sensitivity | None = None

    @classmethod
    def of(cls, sample: Sample, recipe: Recipe, exact_bytes: Callable[[Recipe], int] | None = None) -> "Fitter":
        """With the losses that --sensitivity names."""
        fitter = cls(Judge(sample, recipe, exact_bytes))
        if not recipe.sensitivity:
            return fitter
        manifest = Manifest.load(Path(recipe.sensitivity).expanduser())
        if not manifest or not manifest.sensitivity:
            raise InputError(
                f"--sensitivity {recipe.sensitivity} holds no measured losses. Give the output of a 'quantize' "
                "that had --fit or --max-size and ran --method guided."
            )
        if manifest.recipe.get("prune") != removed_share(sample.source):
            raise InputError(f"--sensitivity {recipe.sensitivity} was measured under another --prune. Drop it.")
        groups = fitter.menu.measured() if fitter.menu else ()
        if missing := [group for group in groups if group not in manifest.sensitivity.losses]:
            raise InputError(
                f"--sensitivity {recipe.sensitivity} has no losses for {first_of(missing)}: it is of another model, "
                "or of a narrower --scope. Drop it."
            )
        return replace(fitter, sensitivity=manifest.sensitivity)

    @property
    def recipe(self) -> Recipe:
        return self.judge.recipe

    def choices(self) -> Iterator[Fit]:
        """Those that fit, best first."""
        return (x.fit for x in self._all() if x.fit.fits)

    @property
    def menu(self) -> Menu | None:
        """That of the best choice, if it was made by layer."""
        return next((x.menu for x in self._all() if x.fit.fits), None)

    def pruned(self) -> Fit | None:
        """Where nothing fits in 4 bits: the uniform choice that fits with the least --prune. It is never taken."""
        if self.recipe.prune or any(x.fit.fits for x in self.judge.uniform()):
            return None
        smallest = min(self.judge.uniform(), key=self.judge.distance).fit.settings
        settings = {key: x for key, x in smallest.items() if key not in ("tp", "ep", "kv_cache")}
        for share in _PRUNED_SHARES:
            with suppress(InputError):
                recipe = self.recipe.override(settings | {"prune": share})
                judge = Judge(self.judge.sample.pruned(recipe), recipe)
                if found := next((x for x in judge.uniform() if x.fit.fits), None):
                    return replace(found.fit, settings=settings | found.fit.settings | {"prune": share})
        return None

    def listed(self) -> list[Fit]:
        """The best, and the others that leave far more room for the KV cache."""
        found: list[Fit] = []
        for fit in self.choices():
            if not found or (fit.kv_tokens or 0) >= _WORTH_LISTING * (found[-1].kv_tokens or 1):
                found.append(fit)
            if fit.kv_tokens is None or fit.kv_tokens >= _AMPLE * self.judge.tokens:
                break
        return found

    def nearest(self) -> Fit:
        return self._nearest.fit

    def shortfall(self) -> str:
        """Where nothing fits: by how much, and what would."""
        (fit, serving, *_), gpus, said = self._nearest, self.judge.gpus, []
        if self.judge.is_too_large(size := fit.output_bytes):
            size = self.judge.exact_bytes(self.recipe.override(fit.settings)) if self.judge.exact_bytes else size
            said.append(
                f"Nothing fits --max-size {_rounded_up(int(self.recipe.max_size or 0))}. The least size is "
                f"{_rounded_up(size)} ({size:,} bytes), with {fit.flags}."
            )
        if gpus and fit.missing_bytes_per_card:
            said.append(
                f"Nothing fits {gpus} with {self.judge.tokens:,} tokens of context. The nearest, {fit.flags}, "
                f"is {fit.missing_bytes_per_card / 2**30:.1f} GiB short on each GPU."
            )
            ways = [f"--context {fit.kv_tokens // 1024}k"] if fit.kv_tokens and fit.kv_tokens >= 1024 else []
            if layout := serving.fewest(gpus.gib, self.recipe):
                ways.append(str(gpus._replace(number=layout.gpus)))
            said += [f"It would fit with {', or with '.join(ways)}."] * bool(ways)
        if pruned := self.pruned():
            said.append(f"With fewer experts, and so less knowledge, this fits: {pruned.flags}.")
        return " ".join(said)

    def warnings(self, fit: Fit | None) -> Iterator[str]:
        menu = next((x.menu for x in self._by_layer if x.fit is fit), None) if fit else None
        if menu and menu.vllm_formats and not self.recipe.engine:
            yield "Nothing that SGLang loads fits, so this has formats that only vLLM loads"
        shares = fit.formats.items() if fit else ()
        if (narrow := sum(x for label, x in shares if labelled_scheme(label).format.bits < 4)) > _MANY_NARROW:
            yield f"{narrow:.0%} of the weights get fewer than 4 bits, and each bit less loses about four times as much"
        if (gpus := self.judge.gpus) and fit and fit.gpus != gpus.number:
            yield f"It uses {fit.gpus} of the {gpus.number} GPUs: the engines cannot divide it well among more"
        if self.judge.tokens > (longest := longest_context(self.judge.sample.source.architecture) or self.judge.tokens):
            yield f"The model's config allows only {longest:,} tokens of context, so the commands ask for no more"

    def launch(self, launch: Launch, fit: Fit | None) -> Launch:
        """With the context, the nodes, and no speculation where its weights would not fit."""
        if self.judge.gpus or self.recipe.context:
            longest = longest_context(self.judge.sample.source.architecture)
            launch = replace(launch, context=min(self.judge.tokens, longest or self.judge.tokens))
        if not (self.judge.gpus and fit and fit.gpus):
            return launch
        deployment = replace(launch.deployment, has_mtp=launch.deployment.has_mtp and fit.speculates)
        return replace(launch, deployment=deployment, nodes=-(-fit.gpus // self.judge.gpus.per_node))

    @cached_property
    def _nearest(self) -> Judged:
        return min(self._all(), key=self.judge.distance)

    def _all(self) -> Iterator[Judged]:
        return chain(self._by_layer, self.judge.uniform())

    @cached_property
    def _by_layer(self) -> list[Judged]:
        """The best choice with each cache, the least loss first, or else the smallest.

        The formats of vLLM alone are used if it alone is named, or if nothing else fits.
        """
        if self.recipe.layout == MODELOPT:
            return []
        bases = []
        for cache in self.judge.caches():
            with suppress(InputError):
                fitting = next((x for x in self.judge.uniform([cache]) if x.fit.fits), None)
                bases.append(fitting or min(self.judge.uniform([cache]), key=self.judge.distance))
        found = [x for base in bases if (x := self._mix(base, self._engines(base), bool(self.recipe.engine)))]
        if not self.recipe.engine and not any(x.fit.fits for x in (*found, *bases)):
            found += [x for base in bases if (x := self._mix(base, [VLLM], True))]
        return sorted(found, key=lambda x: x.loss)

    def _engines(self, base: Judged) -> list[str]:
        """Those that are named, or else the servers that take the uniform choice."""
        found = deployment_verdicts(base.serving.deployment)
        return list(self.recipe.engine) or [engine for engine in SERVERS if found[engine].loads is not False]

    def _mix(self, base: Judged, engines: Sequence[str], vllm_formats: bool) -> Judged | None:
        """The menu's sums are a little off the real sizes, so each choice is judged as a whole."""
        sample, recipe, deployment = self.judge.sample, self.recipe, base.serving.deployment
        may_risk = recipe.allow_unloadable or not (base.fit.fits or recipe.engine)
        sure = [] if may_risk else [engine for engine, x in deployment_verdicts(deployment).items() if x.loads]
        menu = Menu(
            sample, recipe, base.schemes, deployment, base.layout, engines, sure, vllm_formats, self.sensitivity
        )
        if not engines or not menu.is_open:
            return None
        kept = {key: x for key, x in base.fit.settings.items() if key in ("tp", "ep", "kv_cache")}
        rest = recipe.rest or (base.fit.settings.get("rest") if self.judge.in_fp8 else None)

        def judge(choice: Choice) -> Judged:
            judged = self.judge.judged(menu.settings(choice, rest) | kept, {})
            fit = replace(judged.fit, formats=menu.shares(choice), predicted_kl=menu.predicted_kl(choice))
            loss = menu.loss(choice) + ("kv_cache" in kept) * _FP8_CACHE * menu.usual_loss()
            return judged._replace(fit=fit, menu=menu, loss=loss)

        def budgets(choice: Choice, judged: Judged) -> list[float]:
            return [cost + spare for cost, spare in zip(menu.costs(choice), self.judge.spare(judged), strict=True)]

        try:
            most, found = budgets(menu.as_uniform(), base), None
            for _ in range(_ATTEMPTS):
                if not (choice := menu.best(most)):
                    break
                if (found := judge(choice)).fit.fits:
                    break
                most = list(map(min, most, budgets(choice, found)))
            found = found if found and found.fit.fits else judge(menu.smallest())
        except InputError:  # the engines do not take these choices together
            return None
        is_as_sure = menu.is_as_sure(deployment_verdicts(found.serving.deployment))
        return found if is_as_sure or recipe.allow_unloadable or not base.fit.fits else None


def _rounded_up(size: int) -> str:
    """So that it can be given as a budget."""
    power = min(4, (len(str(size)) - 1) // 3)
    return f"{-(-100 * size // 1000**power) / 100:g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"
