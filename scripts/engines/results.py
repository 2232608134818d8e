"""What an engine did with a case, and the files that keep it for the table."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, NamedTuple

FOLDER = Path(__file__).resolve().parent / "results"
Evidence = Literal["served", "kernel", "loaded", "read"]


class KL(NamedTuple):
    """Two means of the KL divergence. Each shows faults that the other can miss."""

    all_steps: float
    """Most of it comes from the few steps where BF16 tips the router to another expert."""
    closest: float
    """Of nine steps in ten. It is far smaller, so a slight error in every step stands out."""

    def __format__(self, spec: str) -> str:
        return f"{self.all_steps:{spec}} (closest {self.closest:{spec}})"


@dataclass(frozen=True)
class Result:
    engine: str
    """The table's column, under mlaquant's name for the engine."""
    case: str
    evidence: Evidence
    """It answered requests; its own kernel ran our bytes; its loader took them; or we only read its source."""
    works: bool | None
    """None where mlaquant's verdict is unknown."""
    kl: KL | None = None
    """From ours."""
    bf16_kl: KL | None = None
    """The same for the unquantized source."""
    note: str = ""
    rounding_kl: KL | None = None
    """Between our model with and without the engine's rounding of activations or the cache."""


def stored(name: str = "*") -> list[Result]:
    return [
        Result(**json.loads(x)) for path in sorted(FOLDER.glob(f"{name}.jsonl")) for x in path.read_text().splitlines()
    ]


def store(name: str, results: list[Result]) -> None:
    """They replace the file's earlier results for the same engines and cases."""
    renewed = {(x.engine, x.case) for x in results}
    kept = [x for x in stored(name) if (x.engine, x.case) not in renewed]
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.jsonl").write_text("".join(sorted(json.dumps(asdict(x)) + "\n" for x in kept + results)))
