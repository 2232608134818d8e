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
    """One verdict with the evidence that all of the row's cases have, or else one for each group that fared alike."""
    verdicts = {name: _verdict(results) for name, results in cases.items()}
    words, evidence = zip(*verdicts.values(), strict=True)
    if len(set(words)) == 1 and ((shared := frozenset.intersection(*evidence)) or not any(evidence)):
        return _worded(words[0], shared)
    groups = defaultdict(list)
    for name, verdict in verdicts.items():
        groups[_worded(*verdict)].append(f"`{name}`")
    return "; ".join(f"{verdict} for {', '.join(names)}" for verdict, names in groups.items())


def _verdict(results: list[Result]) -> tuple[str, frozenset[Evidence]]:
    results = [x for x in results if x.evidence != "read"] or results
    if failed := [x for x in results if not x.works]:
        return "No", frozenset(x.evidence for x in failed)
    evidence = frozenset(x.evidence for x in results)
    return "Yes" if evidence - {"read"} else "Not run", evidence


def _worded(word: str, evidence: frozenset[Evidence]) -> str:
    kinds = [kind for kind in get_args(Evidence) if kind in evidence]
    return f"{word} ({', '.join(kinds)})" if kinds else word
