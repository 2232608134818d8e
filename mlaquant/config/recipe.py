"""A recipe: how a checkpoint is quantized, validated and published."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlaquant.config.data import NONE, Data, parse_distinct_data
from mlaquant.config.evaluation import EvalConfig, MetricsConfig
from mlaquant.config.gates import Gates
from mlaquant.config.options import Section, flag_of, option, reject_unknown, reuse
from mlaquant.config.push import PushConfig, RepositoryConfig
from mlaquant.config.quantization import SOLVERS, QuantizationConfig
from mlaquant.config.target import TargetConfig
from mlaquant.models import Family
from mlaquant.utils.errors import InputError

_TURN_ON_VALIDATION = (
    "gates",
    "eval_text",
    "smoke_test",
    "decode",
    "tasks",
    "long_answers",
    "draft",
    "report",
    "junit",
    "summary",
)
_OF_DATA = ("column", "samples", "seq_len", "self_text")


class NeedsData(InputError):
    """A setting needs calibration data, and the job has none."""


@dataclass(frozen=True, kw_only=True)
class _EvalKeys(MetricsConfig):
    """The options of `validate` that a recipe has. A prefix tells them from those of calibration."""

    validate: bool | None = option(
        Section.VALIDATION,
        "Measure the loss afterwards. A text, a gate, a task or a report turns it on too.",
        negatable=True,
    )
    eval_text: Sequence[Data] = reuse(EvalConfig, "text", default=(), parse=parse_distinct_data)
    eval_column: str | None = reuse(EvalConfig, "column")
    eval_samples: int | None = reuse(EvalConfig, "samples")
    eval_seq_len: int | None = reuse(EvalConfig, "seq_len")
    eval_seed: int | None = reuse(EvalConfig, "seed")
    draft: str | None = reuse(EvalConfig, "draft")
    draft_tokens: int | None = reuse(EvalConfig, "draft_tokens")
    batch_size: int | None = reuse(EvalConfig, "batch_size")


@dataclass(frozen=True, kw_only=True)
class _PushKeys(RepositoryConfig):
    """The options of `push` that a recipe has."""

    push: str | None = option(
        Section.PUSH,
        "Publish as org/name[@branch], if check and the gates pass.",
        metavar="REPO",
        blank=False,
    )
    push_overwrite: bool = reuse(PushConfig, "overwrite", default=False)
    push_include: Sequence[str] = reuse(PushConfig, "include", default=())
    message: str | None = reuse(PushConfig, "message")


@dataclass(frozen=True, kw_only=True)
class Recipe(_PushKeys, _EvalKeys, QuantizationConfig):
    """What to quantize, how, where it must load, and what follows. All but `family` and `gates` are flags too."""

    def __post_init__(self) -> None:
        if self.push is False:  # type: ignore[comparison-overlap]
            object.__setattr__(self, "push", None)
        super().__post_init__()

    @staticmethod
    def _label(name: str) -> str:
        return f"'{name}'"

    @classmethod
    def known_keys(cls) -> list[str]:
        """A gate may stand beside the other keys, as its flag does."""
        return [*cls.options(), *Gates.options()]

    @property
    def validates(self) -> bool:
        if self.validate is None:
            return any(getattr(self, key) for key in _TURN_ON_VALIDATION)
        return self.validate

    def eval_options(self) -> dict[str, Any]:
        """The keywords for `validate`."""
        keys = [key for key in _EvalKeys.options() if key != "validate"]
        return {key.removeprefix("eval_"): value for key in keys if (value := getattr(self, key))}

    def push_options(self) -> dict[str, Any]:
        """The keywords for `push`."""
        keys = [key for key in (*_PushKeys.options(), *TargetConfig.options()) if key != "push"]
        return {key.removeprefix("push_"): getattr(self, key) for key in keys}

    def override(self, settings: Mapping[str, Any]) -> "Recipe":
        """This recipe with the given settings in place of its own."""
        reject_unknown(settings, self.known_keys())
        given = {key: value for key, value in settings.items() if value is not None}
        nested = Gates.from_mapping(given.get("gates")).settings()
        loose = {key: given.pop(key) for key in Gates.options() if key in given}
        if twice := sorted(nested.keys() & loose.keys()):
            raise InputError(f"The gate '{twice[0]}' is given twice, once under 'gates'. Keep one.")
        given["gates"] = self.gates.override(nested | loose)

        own = dict(vars(self))
        if Recipe(format=given.get("format", self.format)).scheme.format is not self.scheme.format:
            own |= {"group_size": None, "layout": None}  # they belonged to the other format
        if "calibration" in given:  # only once, since it may be a stream
            given["calibration"] = parse_distinct_data("calibration", given["calibration"])
        if NONE in given.get("calibration", ()):
            own |= {key: getattr(self.without_data(), key) for key in ("method", *_OF_DATA)}
        return Recipe(**own | given)

    def without_data(self) -> "Recipe":
        """This recipe without its calibration data, and without the settings that belong to that."""
        method = None if self.method in SOLVERS else self.method
        cleared: dict[str, Any] = dict.fromkeys(_OF_DATA)
        return replace(self, calibration=(), method=method, **cleared)

    def without_none(self) -> "Recipe":
        """`--calibration none` as what it stands for: no data, and a method that takes none."""
        if NONE not in self.calibration:
            return self
        if len(self.calibration) > 1:
            raise InputError("--calibration none cannot be mixed with data. A file of that name is written ./none.")
        if self.method in SOLVERS:
            raise InputError(f"--method {self.method} needs calibration data. Drop it, or --calibration none.")
        return replace(self, calibration=(), method=self.method or "search")

    def require_steps(self, flags: Mapping[str, Any]) -> None:
        """Refuse a push that has no gate to pass, and flags without effect. A recipe's keys may wait for a flag."""
        if self.push:
            lacking = {
                "drop --no-validate": self.validate is False,
                "set a gate, such as --max-kl 0.05": not self.gates,
                "drop --smoke-test": self.smoke_test,
                "give --eval-text, without which --max-perplexity is only a smoke test": not self.eval_text
                and self.gates.max_perplexity is not None,
            }
            if way_out := ", and ".join(words for words, lacks in lacking.items() if lacks):
                raise InputError(f"--push publishes only what passed its gates on real text: {way_out}.")
        given = {key for key, value in flags.items() if value or (value == 0 and value is not False)}
        if not self.validates and (idle := sorted(given & {*_EvalKeys.options(), *Gates.options()})):
            names = ", ".join("gates" if key == "gates" else flag_of(key) for key in idle)
            raise InputError(f"These need --validate: {names}.")
        if not self.push and flags.get("push") is not False and (idle := sorted(given & set(_PushKeys.options()))):
            raise InputError(f"These need --push: {', '.join(map(flag_of, idle))}.")

    @property
    def allows_data(self) -> bool:
        """Whether the model may write its own text where no data is given. Naming a method without data forbids it."""
        return self.method in (None, *SOLVERS)

    def data_needs(self, family: Family | None) -> dict[str, str]:
        """The settings that cannot do without calibration, each with the way to drop it. None is for any family."""
        scheme = self.scheme
        weight_only = f"use --format {scheme.format.options[0]}, which quantizes only the weights"
        needs = [
            (self.method in SOLVERS, f"--method {self.method}", "drop it"),
            (scheme.static_inputs, f"--format {self.format}", weight_only),
            (bool(family and self.scales_cache(family)), "--kv-cache", "drop it"),
            (bool(self.prune), "--prune", "drop it"),
            (
                bool(family and self.scales_rest(family)),
                f"--rest {self.rest} in the {scheme.layout} layout",
                "drop --layout",
            ),
        ]
        static = (label for label, x in self.layer_schemes.items() if x.static_inputs)
        needs += [(True, f"--layer-format with {x} in the {scheme.layout} layout", "use another label") for x in static]
        return {flag: way_out for is_given, flag, way_out in needs if is_given}

    def require_data(self, family: Family | None) -> None:
        """Refuse settings that need calibration data and can get none. A recipe file may leave the data to a flag."""
        if self.calibration:
            if self.self_text and not self.self_calibrates:
                raise InputError("--self-text is for --calibration self. Add that to the data, or drop the flag.")
            return
        needs = {} if self.allows_data else self.data_needs(family)
        for key in ("column",) if self.allows_data else _OF_DATA:
            if getattr(self, key):
                has_twin = self.validates and key != "self_text"
                needs[flag_of(key)] = f"use {flag_of('eval_' + key)} for the validation" if has_twin else "drop it"
        for flag, way_out in needs.items():
            data = "FILE" if flag == "--column" else "self or a file"
            raise NeedsData(f"{flag} needs calibration data. Give --calibration {data}, or {way_out}.")
