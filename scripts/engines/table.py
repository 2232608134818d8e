"""The manual's table of engines, from the stored results."""

from collections import defaultdict
from typing import get_args

from engines.cases import CASES, Case
from engines.results import Evidence, Result

COLUMNS = {"vllm": "vLLM", "sglang": "SGLang", "ktransformers": "KTransformers", "llama.cpp": "llama.cpp"}


def table(results: list[Result]) -> str:
    found = defaultdict(list)
    for result in results:
        found[result.engine, result.case].append(result)
    rows = defaultdict(list)
    for case in CASES.values():
        if case.title:
            rows[case.title].append(case)
    lines = [["Output", *COLUMNS.values()], ["---"] * (1 + len(COLUMNS))]
    for title, cases in rows.items():
        lines.append(
            [title, *(_cell({x.name: found[engine, x.name] for x in _shown(cases, engine)}) for engine in COLUMNS)]
        )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _shown(cases: list[Case], engine: str) -> list[Case]:
    return [case for case in cases if case.only == engine] or [case for case in cases if case.is_for(engine)]


def _cell(cases: dict[str, list[Result]]) -> str:
    """One verdict with the evidence that all of the row's cases have, or else one for each group that fared alike."""
    if not cases:
        return "No such mode"
    verdicts = {name: _verdict(results) for name, results in cases.items()}
    words, evidence = zip(*verdicts.values(), strict=True)
    if len(set(words)) == 1 and ((shared := frozenset.intersection(*evidence)) or not any(evidence)):
        return _worded(words[0], shared)
    groups = defaultdict(list)
    for name, verdict in verdicts.items():
        groups[_worded(*verdict)].append(f"`{name}`")
    return "; ".join(f"{verdict} for {', '.join(names)}" for verdict, names in groups.items())


def _verdict(results: list[Result]) -> tuple[str, frozenset[Evidence]]:
    """A run that went well does not overrule a fault in the source, which may be too slight to show in a toy."""
    runs = [x for x in results if x.evidence != "read"]
    if runs and (not all(x.works for x in runs) or all(x.works is not False for x in results)):
        results = runs
    if any(x.works is None for x in results):
        return "Unknown", frozenset()
    if failed := [x for x in results if not x.works]:
        return "No", frozenset(x.evidence for x in failed)
    evidence = frozenset(x.evidence for x in results)
    return "Yes" if evidence - {"read"} else "Not run", evidence


def _worded(word: str, evidence: frozenset[Evidence]) -> str:
    kinds = [kind for kind in get_args(Evidence) if kind in evidence]
    return f"{word} ({', '.join(kinds)})" if kinds else word
