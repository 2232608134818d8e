"""The knapsack against trying every choice."""

from itertools import product

import numpy as np
import pytest

from mlaquant.algorithms import knapsack
from mlaquant.algorithms.knapsack import least_loss


def items(seed, count, budgets=1):
    draw = np.random.default_rng(seed)
    costs = [draw.integers(1, 60, (draw.integers(1, 5), budgets)) for _ in range(count)]
    return [np.c_[draw.lognormal(0, 2) * draw.uniform(1, 2, len(x)) / x[:, 0] ** 2, x] for x in costs]


def totals(options, choice):
    return sum(item[index] for item, index in zip(options, choice, strict=True))


@pytest.mark.parametrize("seed", range(8))
def test_it_finds_the_least_loss_within_each_budget(seed):
    options = items(seed, 6)
    every = np.array([totals(options, x) for x in product(*(range(len(item)) for item in options))])
    assert least_loss(options, [every[:, 1].min() - 1]) is None
    for budget in np.linspace(every[:, 1].min(), every[:, 1].max(), 7):
        loss, cost = totals(options, least_loss(options, [budget]))
        assert cost <= budget and loss == pytest.approx(every[every[:, 1] <= budget, 0].min())


@pytest.mark.parametrize("seed", range(8))
def test_two_budgets_both_hold(seed):
    options = [np.c_[x, x[:, 1] // (1 + index % 4)] for index, x in enumerate(items(seed, 30))]
    budgets = sum(x[:, 1:].min(0) for x in options) + np.array([300, 100])
    assert (totals(options, least_loss(options, budgets))[1:] <= budgets).all()


def test_thinning_keeps_the_budget_and_costs_little(monkeypatch):
    options = items(0, 60)
    budget = sum(x[:, 1].min() for x in options) + 600
    exact = totals(options, least_loss(options, [budget]))
    monkeypatch.setattr(knapsack, "_POINTS", 128)
    loss, cost = totals(options, least_loss(options, [budget]))
    assert cost <= budget and exact[0] <= loss < 1.02 * exact[0]
