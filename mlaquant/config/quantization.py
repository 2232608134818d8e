"""The options that decide the bytes of a quantized checkpoint."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from mlaquant.config.budget import BudgetConfig
from mlaquant.config.data import SAMPLED, SELF, STREAMED, Data, parse_distinct_data
from mlaquant.config.evaluation import DATA_HELP, SEQ_LEN, EvalConfig
from mlaquant.config.layer_format import parse_layer_format
from mlaquant.config.options import Default, Section, option, reuse
from mlaquant.formats.base import Format
from mlaquant.formats.bf16 import BF16
from mlaquant.formats.registry import REST_FORMATS, format_options, group_size_options, labelled_scheme, named_scheme
from mlaquant.formats.scheme import COMPRESSED_TENSORS, MODELOPT, Scheme
from mlaquant.models import Family
from mlaquant.models.described import clean_description
from mlaquant.utils.engine_names import SGLANG
from mlaquant.utils.errors import InputError

SOLVERS = ("gptq", "guided")
"""The methods that need calibration data."""
CALIBRATION_SAMPLES, SELF_SAMPLES = 256, {"cpu": 64, "cuda": 256}
"""The least that a job asks for by default, of given data and with the model's own text."""
SELF_SEQ_LEN = 512
"""A small model may have been trained on no more."""


def _pruned_share(_: str, written: object) -> str | None:
    """As a percentage. Zero turns off what a recipe turned on."""
    match = re.fullmatch(r"(\d{0,9}\.?\d{1,20}) *(%?)", str(written).strip())
    percent = float(match[1]) * (1 if match[2] else 100) if match else 100
    if percent >= 100:
        raise InputError(f"--prune cannot be '{written}'. Give a share under 100%, such as 25% or 0.25.")
    return f"{round(percent, 6):.6f}".rstrip("0").removesuffix(".") + "%" if round(percent, 6) else None


@dataclass(frozen=True, kw_only=True)
class QuantizationConfig(BudgetConfig):
    """What to quantize, how, and where the result must load."""

    format: str = option(
        Section.OUTPUT,
        "nvfp4 also quantizes activations, and so calibrates. A source of under 8 bits needs this flag.",
        default=Default(next(iter(format_options()))),
        choices=tuple(format_options()),
    )
    group_size: int | None = option(
        Section.OUTPUT,
        f"Weights to a scale, in an integer format. [default: {group_size_options()[0]}]",
        choices=tuple(map(str, group_size_options())),
    )
    layout: str | None = option(
        Section.OUTPUT,
        "The files' convention. [default: modelopt; compressed-tensors for integers, FP8, mixes or --engine sglang]",
        choices=(MODELOPT, COMPRESSED_TENSORS),
    )
    scope: str = option(
        Section.OUTPUT,
        "Routed experts; also shared and dense MLPs; also attention.",
        default=Default("experts"),
        choices=("experts", "mlp", "all"),
    )
    include: Sequence[str] = option(Section.OUTPUT, "Also quantize these modules.", default=(), metavar="GLOB")
    exclude: Sequence[str] = option(Section.OUTPUT, "Leave these modules alone.", default=(), metavar="GLOB")
    layer_format: Mapping[str, str] | None = option(
        Section.OUTPUT,
        "Give these modules another format, such as int4-g128, fp8 or bf16. The last match wins.",
        metavar="GLOB=LABEL",
        parse=parse_layer_format,
        pairs=True,
    )
    rest: str | None = option(
        Section.OUTPUT,
        "The type of attention, shared and dense linears outside the scope. "
        "[default: unchanged; bf16 if they are quantized, unless in FP8 that the engines take]",
        choices=tuple(REST_FORMATS),
    )
    kv_cache: str | None = option(
        Section.OUTPUT, "Declare a KV cache of this type. Without MLA, its scales need calibration.", choices=("fp8",)
    )
    ngram_dtype: str | None = option(
        Section.OUTPUT, "The type of Qwen4's n-gram tables. [default: unchanged]", choices=("bf16", "fp8")
    )
    mtp_dtype: str | None = option(
        Section.OUTPUT,
        "What a source's FP8 MTP layers become. [default: fp8 where the rest stays FP8, otherwise bf16]",
        choices=("bf16", "fp8"),
    )
    quantize_mtp: bool = option(Section.OUTPUT, "Treat MTP layers like the other layers.", default=False)
    prune: str | float | None = option(
        Section.OUTPUT,
        "Remove this share of each layer's routed experts, such as 25%. It calibrates, and loses knowledge.",
        metavar="SHARE",
        parse=_pruned_share,
    )
    method: str | None = option(
        Section.CALIBRATION,
        "gptq and guided calibrate; the others take no data. [default: guided, or search without calibration]",
        choices=("rtn", "search", "modelopt", *SOLVERS),
    )
    calibration: Sequence[Data] = option(
        Section.CALIBRATION,
        f"Data that lowers the loss: self, for text that the model writes itself; none; or {DATA_HELP}. "
        "[default: self on a GPU and for settings that need data, otherwise none]",
        default=(),
        metavar="DATA",
        parse=parse_distinct_data,
    )
    self_text: str | None = option(
        Section.CALIBRATION,
        "How the model writes its text: by decoding a 4-bit copy, or in one pass that holds a layer at a time. "
        "[default: sampled if the copy fits]",
        choices=(SAMPLED, STREAMED),
    )
    column: str | None = reuse(EvalConfig, "column", section=Section.CALIBRATION)
    samples: int | None = option(
        Section.CALIBRATION,
        f"Sequences to calibrate on. [default: up to {CALIBRATION_SAMPLES}, or {SELF_SAMPLES['cpu']} with self "
        "on a CPU; more for a large model]",
        ge=1,
    )
    seq_len: int | None = reuse(
        EvalConfig,
        "seq_len",
        section=Section.CALIBRATION,
        help=f"Tokens in a sequence. [default: {SEQ_LEN}, or {SELF_SEQ_LEN} with self on a CPU or a small model]",
    )
    seed: int | None = option(
        Section.CALIBRATION, "Shuffles the records, and seeds the calibrated methods. [default: 0]", ge=0, le=2**32 - 1
    )
    allow_unloadable: bool = option(Section.TARGET, "Write it even if it would not load in the engines.", default=False)
    family: Mapping[str, Any] | None = option(None, parse=lambda _, value: clean_description(value))
    """Describes the tensors of a model that is not in the table of families."""

    def __post_init__(self) -> None:
        super().__post_init__()
        own = format_options()[self.format]
        if self.layout and self.layout not in own.layouts:
            titles, flag = _formats_with(lambda format: self.layout in format.layouts)
            raise InputError(f"The {self.layout} layout holds {titles} only. Drop --layout, or use {flag}.")
        if self.group_size and (len(own.group_sizes) == 1 or self.group_size not in own.group_sizes):
            titles, flag = _formats_with(lambda x: len(x.group_sizes) > 1 and self.group_size in x.group_sizes)
            raise InputError(
                f"--group-size {self.group_size} is for {titles}; {own.title} has groups of "
                f"{' or '.join(map(str, own.group_sizes))}. Drop it, or use {flag}."
            )
        for label in self._labels:
            labelled_scheme(label, self.layout)

    @property
    def format_given(self) -> bool:
        return not isinstance(self.format, Default)

    def scales_cache(self, family: Family) -> bool:
        """MLA gets no scales, so engines use 1. vLLM would drop them, and SGLang would apply them only on reading."""
        return bool(self.kv_cache) and not family.is_mla and not family.quirks.own_kv_cache

    def scales_rest(self, family: Family) -> bool:
        """Whether --rest gets input scales. Beside DeepSeek V4's experts it stays as released, in any layout."""
        only_experts = self.scope == "experts" and not (self.include or self.layer_format)
        is_kept = only_experts and family.quirks.experts_beside_fp8
        return bool(self.rest_scheme and self.rest_scheme.static_inputs and not is_kept)

    def measures_ranges(self, family: Family) -> bool:
        """Whether the output has scales that come from the data, whatever becomes of the weights."""
        schemes = self.scheme, *self.layer_schemes.values()
        return any(x.static_inputs for x in schemes) or self.scales_rest(family) or self.scales_cache(family)

    @property
    def scheme(self) -> Scheme:
        """Of the modules in the scope.

        For SGLang, weights alone go into compressed-tensors' layout, the only one in which it leaves their inputs
        unrounded on every GPU without a flag. vLLM's EPLB takes them only in modelopt's.
        """
        wants_modelopt = SGLANG not in self.engine or self.eplb or named_scheme(self.format).static_inputs
        layout = self.layout or (MODELOPT if wants_modelopt and self._fits_modelopt else COMPRESSED_TENSORS)
        return named_scheme(self.format, self.group_size, layout)

    def preferring_modelopt(self) -> Self:
        """With that layout, if none was asked for."""
        return replace(self, layout=MODELOPT) if self._fits_modelopt and not self.layout else self

    @property
    def _fits_modelopt(self) -> bool:
        """FP8 would need calibration there, and of several formats the engines agree only on compressed-tensors."""
        own = named_scheme(self.format)
        others = {*self._labels, self.rest, self.mtp_dtype} - {None, own.label, BF16.name}
        return MODELOPT in own.format.layouts and not others

    @property
    def _labels(self) -> list[str]:
        return list(dict.fromkeys((self.layer_format or {}).values()))

    @property
    def layer_schemes(self) -> dict[str, Scheme]:
        """By the labels of --layer-format."""
        layout = self.scheme.layout
        return {label: labelled_scheme(label, layout) for label in self._labels}

    @property
    def rest_scheme(self) -> Scheme | None:
        return REST_FORMATS[self.rest].scheme(self.scheme.layout) if self.rest else None

    @property
    def self_calibrates(self) -> bool:
        return SELF in self.calibration

    @property
    def chosen_method(self) -> str:
        return self.method or ("guided" if self.calibration else "search")

    def resolved(self) -> dict[str, Any]:
        """The settings that decide the output's bytes, with defaults filled in. The data is recorded apart."""
        chosen = {"scope": str(self.scope), "include": sorted(self.include), "exclude": sorted(self.exclude)}
        keys = "layer_format", "rest", "kv_cache", "ngram_dtype", "quantize_mtp", "family"
        optional = {key: getattr(self, key) for key in keys}
        optional["mtp_dtype"] = self.mtp_dtype != BF16.name and self.mtp_dtype
        optional["seed"] = self.chosen_method in SOLVERS and self.seed
        return self.scheme.settings | chosen | {"method": self.chosen_method} | {k: x for k, x in optional.items() if x}


def _formats_with(fits: Callable[[Format], bool]) -> tuple[str, str]:
    """For a message: the titles of the written formats that fit, and the flag for the first."""
    formats = list(dict.fromkeys(filter(fits, format_options().values())))
    *titles, last = (format.title for format in formats)
    return f"{', '.join(titles)} and {last}" if titles else last, f"--format {formats[0].options[0]}"
