"""What an engine's file is handed: the checkpoints, and the judgement of a server's answers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from engines.agreement import Complete, ask, divergence
from engines.cases import Case, baseline
from engines.outputs import Outputs
from engines.results import Result
from engines.server import Stopped

FACTOR = 2
"""A served output may be this many times as far from ours as the same engine is on the unquantized source."""

Serve = Callable[[Case], AbstractContextManager[Complete]]
"""Starts the engine on a case, and raises Stopped if it gives up."""


def served(engine: str, serve: Serve, cases: list[Case], outputs: Outputs) -> Iterator[Result]:
    """Serve each case, and before it its family's unquantized source."""

    def measure(case: Case) -> float:
        with serve(case) as complete:
            answers = ask(complete, outputs[case].sound)
        return float(f"{divergence(outputs[case].sound, answers):.3g}")

    own = dict[str, float]()
    for case in cases:
        if case.family not in own:
            own[case.family] = measure(baseline(case.family))
        try:
            kl = measure(case)
        except Stopped as error:
            yield Result(engine, case.name, "served", False, note=str(error))
        else:
            yield Result(engine, case.name, "served", kl <= FACTOR * own[case.family], kl, own[case.family])
