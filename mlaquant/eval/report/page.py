"""The report: one HTML file with no script, which asks for nothing else."""

import heapq
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from rich.filesize import decimal

from mlaquant.checkpoint.files import REPORT_MARK
from mlaquant.eval.comparison import Comparison
from mlaquant.eval.examples import MEANING
from mlaquant.eval.report import charts, wording
from mlaquant.eval.report.charts import Axis, Chart, Point, line_chart, percent
from mlaquant.eval.results import Details, Excerpt, GateResult, Piece, Validation
from mlaquant.eval.store import baseline
from mlaquant.version import VERSION

LOAD_RANGE = 4
"""The load's shades run from an even share divided by this, to an even share times this."""
MOST_HINTS, WORST_EXPERTS, WORST_TOKENS = 2048, 5, 3


def page(comparison: Comparison) -> str:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": wording.figure,
        "counted": wording.counted,
        "measured_on": wording.measured_on,
        "built_in_figures": wording.built_in_figures,
        "share": lambda value: f"{value:.1%}",
        "size": lambda count: decimal(count, precision=2),
        "token": lambda text: text.replace(" ", "·").replace("\n", "↵").replace("\t", "→") or "\ufffd",
    }
    results = {number: x.validation for number, x in enumerate(comparison.checkpoints) if x.validation}
    html = environment.get_template("page.html.jinja").render(
        comparison=comparison,
        results=results,
        charts=_charts(comparison, results),
        verdict=wording.verdict,
        among_examples=wording.among_examples,
        meaning=MEANING,
        expert_maps=_ExpertMaps.of,
        passages=_shaded_excerpts,
        task_axis=_task_axis,
        meter=_meter,
        embedded={"name": baseline.FORMAT, "content": baseline.embedded(comparison)},
        levels=range(charts.LEVELS),
        load_range=LOAD_RANGE,
        mark=Markup(REPORT_MARK),
        smoke_test=wording.SMOKE_TEST,
        made=f"mlaquant {VERSION}, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
    )
    return wording.escape_controls(html)


def _charts(comparison: Comparison, results: dict[int, Validation]) -> dict[str, Chart | None]:
    def lines(points: Callable[[Validation], Iterable[Point]], unit: str, **options: Any) -> Chart | None:
        return line_chart({number: list(points(x)) for number, x in results.items()}, unit, **options)

    def limit(name: str) -> float | None:
        return next((gate.limit for x in results.values() for gate in x.gates if gate.gate == name), None)

    sizes = {
        number: (x.bytes, x.validation.kl, f"{x.name}: {decimal(x.bytes, precision=2)}, KL {x.validation.kl:.3g}")
        for number, x in enumerate(comparison.checkpoints)
        if x.validation and x.bytes
    }
    return {
        "size": charts.scatter(sizes, limit("max_kl")) if len(sizes) > 1 else None,
        "position": lines(lambda x: charts.binned(x.details.kl_by_position) if x.details else [], "From position"),
        "layer": lines(lambda x: enumerate(x.details.kl_by_layer if x.details else []), "Layer"),
        "window": lines(
            lambda x: enumerate(x.details.kl_by_window if x.details else []), "Window", limit=limit("max_window_kl")
        ),
        "error": lines(lambda x: [(y.layer, y.relative_error) for y in x.layers], "Layer", label=percent),
        "router": lines(
            lambda x: [(y.layer, y.router_agreement) for y in x.layers if y.router_agreement is not None],
            "Layer",
            label=percent,
            from_zero=False,
        ),
        "step": lines(lambda x: charts.binned(x.decode.kl_by_step) if x.decode else [], "Step"),
    }


@dataclass(frozen=True)
class _Expert:
    layer: int
    row: int
    number: int
    tokens: int
    load: float
    """In even shares."""
    error: float | None


@dataclass(frozen=True)
class _ExpertMaps:
    layers: list[int]
    count: int
    load: dict[int | None, str]
    error: dict[int | None, str]
    error_range: tuple[float, float]
    hinted: list[_Expert]
    worst: list[_Expert]
    unused: int

    @classmethod
    def of(cls, details: Details) -> "_ExpertMaps":
        rows = []
        for row, layer in enumerate(details.experts):
            even, cells = sum(layer.load) / len(layer.load), enumerate(zip(layer.load, layer.error, strict=True))
            rows.append([_Expert(layer.layer, row, number, n, n / even, error) for number, (n, error) in cells])
        experts = [expert for row in rows for expert in row]
        errors = [x.error for x in experts if x.error is not None] or [0]
        low, high = min(errors), max(errors)
        return cls(
            layers=[layer.layer for layer in details.experts],
            count=len(rows[0]),
            load=charts.heat_paths(
                [[(1 + math.log(x.load, LOAD_RANGE)) / 2 if x.load else None for x in row] for row in rows]
            ),
            error=charts.heat_paths(
                [[None if x.error is None else (x.error - low) / (high - low or 1) for x in row] for row in rows]
            ),
            error_range=(low, high),
            hinted=experts if len(experts) <= MOST_HINTS else [],
            worst=heapq.nlargest(WORST_EXPERTS, experts, lambda x: math.inf if x.error is None else x.error),
            unused=sum(not x.tokens for x in experts),
        )


@dataclass(frozen=True)
class _Token:
    piece: Piece
    shade: int
    rank: int | None
    """Among the passage's worst tokens, from 1."""


def _shaded_excerpts(excerpts: list[Excerpt]) -> list[tuple[Excerpt, list[_Token]]]:
    """Shade each token by the square root of its KL, so that the one worst token does not hide the others."""
    highest, passages = max(piece.kl for x in excerpts for piece in x.pieces), []
    for excerpt in excerpts:
        pieces = excerpt.pieces
        worst = sorted(heapq.nlargest(WORST_TOKENS, range(len(pieces)), key=[x.kl for x in pieces].__getitem__))
        tokens = [_Token(x, charts.shade(math.sqrt(max(x.kl, 0) / highest)), None) for x in pieces]
        for rank, at in enumerate(worst, 1):
            tokens[at] = replace(tokens[at], rank=rank)
        passages.append((excerpt, tokens))
    return passages


def _meter(gate: GateResult) -> float:
    """A bar's length, where the limit is at 75. The loss of a share that must stay high is what it lacks of 1."""
    loss, allowed = (x if gate.at_most else 1 - x for x in (gate.value or 0, gate.limit or 0))
    return round(min(100, 75 * loss / max(allowed, 1e-30)), 1) if loss > 0 else 0


def _task_axis(result: Validation) -> Axis:
    reach = max(abs(end) for x in result.tasks for end in (x.difference_low, x.difference_high))
    return Axis(-1.1 * reach, 1.1 * reach, [])
