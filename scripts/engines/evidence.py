"""From the stored results to the table by which mlaquant says "loads"."""

from collections import defaultdict

import yaml
from engines import results
from engines.cases import CASES
from engines.outputs import Outputs

from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.engines.evidence import FILE, class_name

HEADER = "# Written by scripts/test-engines --record. See evidence.py.\n"


def took() -> dict[str, set[str]]:
    """For each sound case, the engines whose class took it in every run."""
    outcomes = defaultdict(list)
    for result in results.stored():
        if result.evidence in ("served", "loaded") and not CASES[result.case].damage:
            outcomes[result.case, result.engine].append(result.works)
    engines = defaultdict(set)
    for (case, engine), works in outcomes.items():
        engines[case] |= {engine} if all(works) else set()
    return engines


def record(outputs: Outputs) -> None:
    table = defaultdict(dict)
    for case, engines in took().items():
        name = class_name(open_checkpoint(locate(outputs.source(CASES[case]))).architecture)
        table[name] |= {engine: [] for engine in engines}
    FILE.write_text(HEADER + yaml.safe_dump({name: row for name, row in table.items() if row}))
