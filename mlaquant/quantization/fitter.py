"""--fit and --max-size: the settings that lose least within a budget, or come nearest to it.

The best uniform settings give the GPUs' layout, for which a `Menu` then chooses by layer.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

from mlaquant.checkpoint.files import MANIFEST
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.sensitivity import Sensitivity
from mlaquant.config.recipe import Recipe
from mlaquant.engines import deployment_verdicts
from mlaquant.engines.launch import Launch
from mlaquant.formats.scheme import MODELOPT
from mlaquant.quantization.cost.sample import Sample
from mlaquant.quantization.cost.serving import longest_context
from mlaquant.quantization.fit import Fit, Judge, Judged
from mlaquant.quantization.menu import Choice, Menu
from mlaquant.quantization.pruning import removed_share
from mlaquant.quantization.uniform import cache_settings, has_fp8
from mlaquant.utils.engine_names import VLLM
from mlaquant.utils.errors import InputError, first_of

_WORTH_LISTING, _AMPLE = 1.25, 8
"""A choice that loses more is listed if it leaves so many times the tokens, until one holds so many contexts."""
_FP8_CACHE = 0.7
"""What an FP8 cache loses, over what the experts lose in NVFP4."""
_ATTEMPTS = 6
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
        path = Path(recipe.sensitivity).expanduser()
        manifest = Manifest.load(path.parent if path.name == MANIFEST else path)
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

    @property
    def menu(self) -> Menu | None:
        """That of the best choice, if it was made by layer."""
        return best.menu if (best := self.best) else None

    @cached_property
    def best(self) -> Judged | None:
        return next((x for x in self._all() if x.fit.fits), None)

    @cached_property
    def pruned(self) -> Fit | None:
        """Where nothing fits in 4 bits: the uniform choice that fits with the least --prune. It is never taken."""
        if self.recipe.prune or any(x.fit.fits and not x.fit.narrow_share for x in self._all()):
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
        for fit in (x.fit for x in self._all() if x.fit.fits):
            if not found or (fit.kv_tokens or 0) >= _WORTH_LISTING * (found[-1].kv_tokens or 1):
                found.append(fit)
            if fit.kv_tokens is None or fit.kv_tokens >= _AMPLE * self.judge.tokens:
                break
        return found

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
    def nearest(self) -> Judged:
        return min(self._all(), key=self.judge.distance)

    def _all(self) -> Iterator[Judged]:
        return self.judge.proven_first(chain(self._by_layer, self.judge.uniform()))

    @cached_property
    def _by_layer(self) -> list[Judged]:
        """The best choice with each cache, the least loss first, or else the smallest.

        The formats of vLLM alone are used if it alone is named, or if nothing else fits.
        """
        if self.recipe.layout == MODELOPT:
            return []
        bases = []
        for cache in cache_settings(self.judge.sample.source, self.recipe):
            with suppress(InputError):
                fitting = next((x for x in self.judge.uniform([cache]) if x.fit.fits), None)
                bases.append(fitting or min(self.judge.uniform([cache]), key=self.judge.distance))
        named = self.recipe.engine
        found = [x for base in bases if (x := self._mix(base, named or base.serving.servers, bool(named)))]
        if not named and not any(x.fit.fits for x in (*found, *bases)):
            found += [x for base in bases if (x := self._mix(base, [VLLM], True))]
        return sorted(found, key=lambda x: x.loss)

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
        rest = recipe.rest or (base.fit.settings.get("rest") if has_fp8(sample.source) else None)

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
