"""The result of validating one or more checkpoints against one reference."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.config.options import File
from mlaquant.eval.metrics import interval_radius
from mlaquant.eval.results import MANDATORY_GATES, GateResult, Validation
from mlaquant.formats.mix import MixRow
from mlaquant.utils.errors import CheckFailed, InputError


@dataclass(frozen=True, kw_only=True)
class Gap:
    """How much higher a checkpoint's KL is than that of the one which ranks just before it."""

    name: str
    """Of that one."""
    difference: float
    difference_low: float | None
    difference_high: float | None
    """The ends of the 95% confidence interval, from the differences on each sequence. None with one sequence."""

    @classmethod
    def between(cls, name: str, better: Validation, worse: Validation) -> "Gap":
        first, second = (torch.tensor(x.kl_by_window, dtype=torch.float64) for x in (better, worse))
        difference, radius = worse.kl - better.kl, interval_radius(second - first)
        low, high = (None, None) if radius is None else (difference - radius, difference + radius)
        return cls(name=name, difference=difference, difference_low=low, difference_high=high)

    @property
    def is_clear(self) -> bool:
        return self.difference_low is not None and self.difference_low > 0

    @property
    def shown(self) -> str:
        ends = (
            "no interval"
            if self.difference_low is None
            else f"{self.difference_low:+.2g} to {self.difference_high:+.2g}"
        )
        return f"{self.difference:+.2g} ({ends}){'' if self.is_clear else ', a tie'}"


@dataclass(frozen=True, kw_only=True)
class Candidate:
    name: str
    """A Hub id or a folder's own name. It holds no whole path, since reports are shared."""
    bytes: int | None = None
    recipe: str = ""
    mix: list[MixRow] = field(default_factory=list)
    """The formats by part and layer, if mlaquant wrote it with several."""
    validation: Validation | None = None
    error: str | None = None
    """Why there is no validation: the checkpoint gave NaN or infinity, or is not `readable`."""
    readable: bool = True
    rank: int | None = None
    """Among several, by KL and from 1. One without a validation has none."""
    behind: Gap | None = None
    engines: dict[str, bool | None] = field(default_factory=dict)
    """Among several, whether each engine loads it. None if that is not known."""

    @property
    def loads_in(self) -> str:
        """The engines, with a question mark where that is not known."""
        names = [name if loads else f"{name}?" for name, loads in self.engines.items() if loads is not False]
        return ", ".join(names) or ("none" if self.engines else "")

    @property
    def passed(self) -> bool:
        return self.validation is not None and self.validation.passed

    def require_validation(self) -> Validation:
        if not self.validation:
            raise CheckFailed(self.error)
        return self.validation

    @property
    def gates(self) -> list[GateResult]:
        """The gates, with one more for a checkpoint that gave NaN, or for a comparison with a server."""
        if not self.readable:
            return [GateResult.failure("readable", MANDATORY_GATES["readable"], self.error or "")]
        if not self.validation:
            return [GateResult.not_finite(self.error or "")]
        if not (server := self.validation.endpoint):
            return self.validation.gates
        distance, limit = server.server_to_runtime.distance, server.max_distance
        return [
            *self.validation.gates,
            GateResult(
                gate="endpoint",
                figure="Server's distance",
                value=distance,
                limit=limit,
                at_most=True,
                passed=server.fault is None,
                smoke_test=self.validation.smoke_test,
                note=server.verdict,
            ),
        ]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    reference: str
    reference_bytes: int | None
    checkpoints: list[Candidate]
    """In the order that they were given."""
    kl: float | None
    """The highest among the checkpoints."""
    passed: bool
    """Whether every checkpoint did."""

    @classmethod
    def of(cls, reference: Checkpoint | None, candidates: list[Candidate]) -> "Comparison":
        return cls(
            reference=names_of([reference])[0] if reference else "the reference",
            reference_bytes=reference.nbytes if reference else None,
            checkpoints=_with_ranks(candidates) if len(candidates) > 1 else candidates,
            kl=max((x.validation.kl for x in candidates if x.validation), default=None),
            passed=all(x.passed for x in candidates),
        )

    @property
    def ranked(self) -> list[tuple[int, Candidate]]:
        """The best first, each with its place in `checkpoints`."""
        return sorted(enumerate(self.checkpoints), key=lambda x: x[1].rank or len(self.checkpoints) + 1)

    @property
    def texts(self) -> list[str]:
        """The names of the texts, if there are several."""
        return next(([text.name for text in x.validation.texts] for x in self.checkpoints if x.validation), [])


def _with_ranks(candidates: list[Candidate]) -> list[Candidate]:
    results = {index: x.validation for index, x in enumerate(candidates) if x.validation}
    order, ranked = sorted(results, key=lambda index: results[index].kl), list(candidates)
    for rank, (before, index) in enumerate(zip([None, *order], order, strict=False), 1):
        gap = None if before is None else Gap.between(candidates[before].name, results[before], results[index])
        ranked[index] = replace(candidates[index], rank=rank, behind=gap)
    return ranked


def names_of(checkpoints: Sequence[Checkpoint | File]) -> list[str]:
    """Name each checkpoint with as few of its folders as tell it from the others. One that did not open is a path."""
    paths = [_parts(checkpoint) for checkpoint in checkpoints]
    names = []
    for checkpoint, parts in zip(checkpoints, paths, strict=True):
        if paths.count(parts) > 1:
            given = checkpoint.location.name if isinstance(checkpoint, Checkpoint) else checkpoint
            raise InputError(f"{given} is given twice. Give it once.")
        depths = (n for n in range(1, len(parts)) if sum(other[-n:] == parts[-n:] for other in paths) == 1)
        names.append("/".join(parts[-next(depths, len(parts)) :]))
    return names


def _parts(checkpoint: Checkpoint | File) -> tuple[str, ...]:
    if not isinstance(checkpoint, Checkpoint):
        return Path(os.path.realpath(os.path.expanduser(checkpoint))).parts  # noqa: PTH111
    location = checkpoint.location
    if location.repo:
        return (location.name,)
    return (location.folder.parent if checkpoint.split else location.folder).resolve().parts


def mix_of(checkpoint: Checkpoint) -> list[MixRow]:
    manifest = Manifest.load(checkpoint.location.folder)
    return manifest.mix if manifest else []


def recipe_of(checkpoint: Checkpoint) -> str:
    manifest = Manifest.load(checkpoint.location.folder)
    recipe = manifest.recipe if manifest else {}
    words = {"format": "{}", "scope": "scope {}", "method": "method {}", "rest": "rest {}", "kv_cache": "KV cache {}"}
    words["prune"] = "{} pruned"
    if recipe.get("layer_format"):
        words["format"] = "formats by layer"
    return ", ".join(form.format(recipe[key]) for key, form in words.items() if recipe.get(key))
