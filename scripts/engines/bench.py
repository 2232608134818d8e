"""What an engine's file is handed: the checkpoints, and the judgement of a server's answers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from engines.agreement import Complete, ask, divergence
from engines.cases import Case, baseline
from engines.outputs import Outputs
from engines.results import Result
from engines.server import Stopped

FACTOR = 2
"""A served output may be this many times as far from ours as the same engine is on the unquantized source.

Where activations or the cache are rounded, BF16's errors tip single roundings, and two runs round ever more
independently. So the cost of that rounding is added to the engine's own difference.
"""
MAX_TOY_KL = 5e-4
"""BF16 gives about 1e-6 on a toy, and swapped nibbles 4e-3. An engine that is off on the source would pass anything."""

Serve = Callable[[Case], AbstractContextManager[Complete]]
"""Starts the engine on a case, and raises Stopped if it gives up."""


def served(engine: str, serve: Serve, cases: list[Case], outputs: Outputs) -> Iterator[Result]:
    """Serve each case, and before it its family's unquantized source."""

    def measure(case: Case) -> tuple[float, float]:
        with serve(case) as complete:
            answers = ask(complete, outputs[case].sound)
        return divergence(outputs[case].sound, answers)

    own = dict[str, float]()
    for case in cases:
        try:
            if case.family not in own:
                own[case.family], _ = measure(baseline(case.family))
            kl, rounding = measure(case)
        except Stopped as error:
            note = f"{'' if case.family in own else 'Even unquantized: '}{error}"
            yield Result(engine, case.name, "served", False, note=note)
        else:
            sound = own[case.family] <= MAX_TOY_KL or not outputs.source(case).is_relative_to(outputs.work)
            works = sound and kl <= FACTOR * (own[case.family] + rounding)
            yield Result(engine, case.name, "served", works, kl, own[case.family], rounding_kl=rounding or None)
