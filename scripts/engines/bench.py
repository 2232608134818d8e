"""What an engine's file is handed: the checkpoints, and the judgement of a server's answers."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache

from engines.agreement import Complete, Models, as_declared, ask, divergence, prompts
from engines.cases import CASES, Case, baseline
from engines.outputs import Outputs
from engines.results import KL, Result
from engines.server import Stopped

FACTOR = 2
"""A served output may be this many times as far from ours as the same engine is on the unquantized source.

Where activations or the cache are rounded, BF16's errors tip single roundings, and two runs round ever more
independently. So the cost of that rounding is added to the engine's own difference.
"""
PROMPTS = (32, 256, 1024)
"""A few tipped routers decide the mean of all steps. Where that is too high, both sides get more prompts."""
CHANCE = 2
"""So they do where the closest steps miss their limit by less than this factor, which 32 prompts do by chance."""
MAX_TOY_KL = 2e-5
"""In a toy's closest steps BF16 gives 1e-6 to 1e-5. An engine that is off on the source would pass anything."""

Serve = Callable[[Case], AbstractContextManager[Complete]]
"""Starts the engine on a case, and raises Stopped if it gives up."""


def served(
    engine: str, serve: Serve, cases: list[Case], outputs: Outputs, models: Models = as_declared
) -> Iterator[Result]:
    """Serve each case, and before it its family's unquantized source."""
    known = {case.name: case for case in cases} | CASES

    @cache
    def measure(name: str, count: int) -> tuple[KL, KL | None]:
        case = known.get(name) or baseline(name)
        asked = prompts(outputs[case].sound, count)
        try:
            with serve(case) as complete:
                answers = ask(complete, asked)
        except Stopped as error:
            raise Stopped(f"{'' if name in known else 'Even unquantized: '}{error}") from error
        return divergence(*models(outputs[case].sound), asked, answers)

    def judge(case: Case) -> Result:
        for count in PROMPTS:
            (own, _), (kl, rounding) = measure(case.family, count), measure(case.name, count)
            limit = KL(*(FACTOR * (x + y) for x, y in zip(own, rounding or (0, 0), strict=True)))
            sound = own.closest <= MAX_TOY_KL or not outputs.source(case).is_relative_to(outputs.work)
            works = sound and kl.closest <= limit.closest and kl.all_steps <= limit.all_steps
            if works or not (sound and kl.closest <= CHANCE * limit.closest):
                break
        return Result(engine, case.name, "served", works, kl, own, f"{count} prompts", rounding)

    for case in cases:
        try:
            yield judge(case)
        except Stopped as error:
            yield Result(engine, case.name, "served", False, note=str(error))
