"""What the measuring pass found. An output's manifest keeps it, and another budget can be met from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Sensitivity:
    losses: dict[str, dict[str, float]]
    """For each `Architecture.scheme_group`, the second-order KL of each scheme, by its label."""
    curve: tuple[float, float]
    """A sum of those, s, stands for a KL of curve[0] * s + curve[1] * sqrt(s)."""

    def __post_init__(self) -> None:
        values = [*self.curve, *(loss for losses in self.losses.values() for loss in losses.values())]
        if not all(0 <= value < math.inf for value in values):
            raise ValueError("a loss is negative or not finite")

    @classmethod
    def of(
        cls, losses: Mapping[str, Mapping[str, float]], sums: Sequence[float], kls: Sequence[float]
    ) -> "Sensitivity":
        """With the curve through two pairs of a sum and its real KL, as far as a sum counts at least as itself."""
        (low, high), curve = (math.sqrt(x) for x in sums), (1.0, 0.0)
        if 0 < low < high and min(kls) > 0:
            slope = max(1.0, min((kls[1] / high - kls[0] / low) / (high - low), kls[1] / high**2))
            curve = slope, max(0.0, kls[0] / low - slope * low)
        rounded = {group: {label: float(f"{x:.3g}") for label, x in of.items()} for group, of in losses.items()}
        return cls(rounded, curve)

    def kl(self, total: float) -> float:
        return self.curve[0] * total + self.curve[1] * math.sqrt(total)
