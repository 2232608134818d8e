"""Where a checkpoint must load, and the options of `check`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlaquant.config.options import Config, Section, option
from mlaquant.utils.engine_names import ENGINES


@dataclass(frozen=True, kw_only=True)
class TargetConfig(Config):
    """The engines and parallel sizes that a checkpoint is meant for."""

    engine: Sequence[str] = option(
        Section.TARGET, "Make it an error if this engine would not load it.", default=(), choices=ENGINES
    )
    tp: int | None = option(Section.TARGET, "The tensor-parallel size that it must load at.", ge=1)
    ep: int | None = option(Section.TARGET, "The expert-parallel size that it must load at.", ge=1)
    eplb: bool = option(Section.TARGET, "It must load under EPLB.", default=False)

    @property
    def parallelism(self) -> dict[str, Any]:
        """With the sizes filled in. EPLB needs expert parallelism, so it takes all ranks unless --ep is given."""
        tp = self.tp or 1
        return {"tp": tp, "ep": self.ep or (tp if self.eplb else 1), "eplb": self.eplb}


@dataclass(frozen=True, kw_only=True)
class CheckConfig(TargetConfig):
    sample: int = option(Section.CHECK, "4-bit matrices whose codes are searched for holes.", default=8, ge=0)
    thorough: bool = option(
        Section.CHECK, "Read every scale and unquantized weight, and verify the checksums.", default=False
    )
