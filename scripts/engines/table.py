"""The manual's table of engines, from the stored results."""

from collections import defaultdict
from typing import get_args

from engines.cases import CASES
from engines.results import Evidence, Result

COLUMNS = {"vllm": "vLLM", "sglang": "SGLang", "ktransformers": "KTransformers", "llama.cpp": "llama.cpp"}


def table(results: list[Result]) -> str:
    found = defaultdict(list)
    for result in results:
        found[result.engine, result.case].append(result)
    rows = defaultdict(list)
    for case in CASES.values():
        if case.title:
            rows[case.title].append(case.name)
    lines = [["Output", *COLUMNS.values()], ["---"] * (1 + len(COLUMNS))]
    for title, names in rows.items():
        lines.append([title, *(_cell({name: found[engine, name] for name in names}) for engine in COLUMNS)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(cases: dict[str, list[Result]]) -> str:
    """One verdict, or one for each group of the row's cases that fared alike."""
    groups = defaultdict(list)
    for name, results in cases.items():
        groups[_verdict(results)].append(name)
    if len(groups) == 1:
        return next(iter(groups))
    return "; ".join(f"{verdict} for {', '.join(f'`{x}`' for x in names)}" for verdict, names in groups.items())


def _verdict(results: list[Result]) -> str:
    results = [x for x in results if x.evidence != "read"] or results
    if not results:
        return "Not run"
    if failed := [x for x in results if not x.works]:
        return f"No ({_evidence(failed)})"
    return f"{'Unknown' if results[0].evidence == 'read' else 'Yes'} ({_evidence(results)})"


def _evidence(results: list[Result]) -> str:
    kinds = [kind for kind in get_args(Evidence) if any(x.evidence == kind for x in results)]
    return ", ".join(kind for kind in kinds if kind != "loaded" or "served" not in kinds)
