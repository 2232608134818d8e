"""What a checkpoint must fit: a size on disk, or GPUs and a context."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from mlaquant.config.options import Section, option
from mlaquant.config.target import TargetConfig
from mlaquant.utils.errors import InputError, did_you_mean
from mlaquant.utils.sizes import parse_size

_SPARK = "DGX Spark"
GPU_GIB = {
    "L4": 22,
    "RTX 3090": 24,
    "RTX 4090": 24,
    "RTX 5090": 32,
    "A100 40GB": 40,
    "L40S": 45,
    "RTX A6000": 48,
    "RTX 6000 Ada": 48,
    "A100": 80,
    "H100": 80,
    "H100 NVL": 93,
    "H20": 95,
    "RTX PRO 6000": 95,
    _SPARK: 119,
    "H200": 140,
    "B200": 179,
    "B300": 268,
}
"""What the driver offers, to the nearest GiB or below. A DGX Spark shares its memory with the system."""
_AMPERE = ("RTX 3090", "A100 40GB", "RTX A6000", "A100")
MAX_GPUS, MAX_CONTEXT = 1024, 2**30
_NOT_OF_NAME = re.compile(r"nvidia|geforce|blackwell|sxm\d?|pcie|dgx|[\W_]")


class Gpus(NamedTuple):
    number: int
    name: str
    gib: float

    @classmethod
    def parse(cls, written: object) -> "Gpus":
        match = re.fullmatch(r"(?:(\d{1,9}) *[x\N{MULTIPLICATION SIGN}*] *)?(.{0,80})", str(written).strip().lower())
        number, kind = (int(match[1] or 1), match[2]) if match else (1, "")
        if not 1 <= number <= MAX_GPUS:
            raise InputError(f"--fit takes from 1 to {MAX_GPUS} GPUs, not {number}.")
        if size := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([mg])i?b?)", kind):  # makers write GB for GiB
            gib = float(size[1]) / (1024 if size[2] == "m" else 1)
            return cls(number, f"{gib:g} GiB", gib)
        bare = _NOT_OF_NAME.sub("", kind)
        for name, gib in GPU_GIB.items():
            known = _NOT_OF_NAME.sub("", name.lower())
            if bare in (known, known.removeprefix("rtx"), f"{known}{gib}gb"):
                return cls(number, name, gib)
        names = [name.replace(" ", "-") for name in GPU_GIB]
        raise InputError(
            f"--fit cannot be '{written}'.{did_you_mean(kind.upper(), names)} Give a count and a size, such as "
            f"2x96GiB, or a count and one of: {', '.join(names)}."
        )

    @property
    def per_node(self) -> int:
        return 1 if self.name == _SPARK else 8

    @property
    def has_fp8(self) -> bool:
        return self.name not in _AMPERE

    def __str__(self) -> str:
        return f"{self.number} x {self.name}"


def _checked_gpus(_: str, written: object) -> str:
    Gpus.parse(written)
    return str(written)


def _tokens(_: str, written: object) -> int:
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+(?= *[km]))?) *([km]?)", str(written).strip().lower())
    tokens = int(float(match[1]) * 1024 ** " km".index(match[2] or " ")) if match else 0
    if not 1 <= tokens <= MAX_CONTEXT:
        raise InputError(f"--context cannot be '{written}'. Give from 1 to 2^30 tokens, such as 8192, 128k or 1M.")
    return tokens


@dataclass(frozen=True, kw_only=True)
class BudgetConfig(TargetConfig):
    """With a budget, the settings that are not given are chosen to lose least within it."""

    fit: str | None = option(
        Section.TARGET,
        "Choose what is served on these GPUs: such as 4xRTX-PRO-6000 or 2x96GiB.",
        metavar="GPUS",
        parse=_checked_gpus,
    )
    context: str | int | None = option(
        Section.TARGET,
        "The tokens of KV cache that must fit too: such as 128k. [default: 32k, or the model's context]",
        metavar="TOKENS",
        parse=_tokens,
    )
    max_size: str | int | None = option(
        Section.TARGET,
        "Choose what takes no more on disk: such as 350GB.",
        metavar="SIZE",
        parse=lambda _, size: parse_size("--max-size", size),
    )
    sensitivity: str | None = option(
        Section.TARGET,
        "Take each layer's losses from this earlier output of a job with a budget, and measure nothing.",
        metavar="FOLDER",
        blank=False,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sensitivity and not self.has_budget:
            raise InputError("--sensitivity is for choosing within a budget. Give --fit or --max-size too.")

    @property
    def has_budget(self) -> bool:
        return self.fit is not None or self.max_size is not None
