"""What a checkpoint must fit: a size on disk, or GPUs and a context."""

from dataclasses import dataclass

from mlaquant.config.gpus import Gpus
from mlaquant.config.options import Section, option, parse_tokens
from mlaquant.config.target import TargetConfig
from mlaquant.utils.engine_names import SERVERS
from mlaquant.utils.errors import InputError
from mlaquant.utils.sizes import parse_size


def _checked_gpus(_: str, written: object) -> str:
    Gpus.parse(written)
    return str(written)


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
        parse=parse_tokens,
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
        if self.fit is not None and self.engine and set(SERVERS).isdisjoint(self.engine):
            raise InputError(
                f"--fit counts a GPU's memory as vLLM and SGLang use it, and {self.engine[0]} holds the weights "
                "otherwise. Give --max-size instead."
            )
        for flag, ranks in (("--tp", self.tp), ("--ep", self.ep)):
            if self.gpus and ranks and ranks > self.gpus.number:
                raise InputError(f"{flag} {ranks} needs {ranks} GPUs, and --fit has {self.gpus}. Lower it, or drop it.")

    @property
    def gpus(self) -> Gpus | None:
        return None if self.fit is None else Gpus.parse(self.fit)

    @property
    def has_budget(self) -> bool:
        return self.fit is not None or self.max_size is not None
