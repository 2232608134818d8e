"""The multiple-choice knapsack: one option for each item, with the least total loss within some budgets."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_POINTS = 2048
"""The most partial choices that are kept. Their costs stay exact, so a budget is never exceeded."""


def least_loss(options: Sequence[NDArray[np.float64]], budgets: Sequence[float]) -> list[int] | None:
    """The index of each item's option, or None if nothing fits. An option is a row of its loss and then its costs."""
    least = [item[:, 1:].min(0) for item in options]
    spare = np.array(budgets, float) - sum(least)
    if (spare < 0).any():
        return None
    # Small items come first, while the kept choices lie close together.
    order = sorted(range(len(options)), key=lambda index: np.ptp(options[index][:, 1]))
    front, sources = np.zeros((1, 1 + len(spare))), []
    for index in order:
        item = options[index] - np.r_[0, least[index]]
        sums = (item[:, None] + front[None]).reshape(-1, front.shape[1])
        if not len(kept := np.flatnonzero((sums[:, 1:] <= spare).all(1))):
            return None
        kept = kept[_frontier(sums[kept, 0], (sums[kept, 1:] / (spare + 1)).max(1))]
        sources.append(np.divmod(kept, len(front)))
        front = sums[kept]
    chosen, point = [0] * len(options), len(front) - 1
    for index, (own, earlier) in zip(reversed(order), reversed(sources), strict=True):
        chosen[index], point = int(own[point]), earlier[point]
    return chosen


def _frontier(losses: NDArray[np.float64], costs: NDArray[np.float64]) -> NDArray[np.intp]:
    """The points that lose less than every cheaper one, cheapest first, and thinned to the best of each short run."""
    order = costs.argsort(kind="stable")
    best = np.minimum.accumulate(losses[order])
    order = order[np.r_[True, best[1:] < best[:-1]]]
    if len(order) <= _POINTS:
        return order
    runs = np.ceil(costs[order] * (_POINTS / costs[order[-1]]))
    return order[np.r_[runs[1:] != runs[:-1], True]]
