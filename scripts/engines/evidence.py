"""From the stored results to the table by which mlaquant says "loads"."""

from collections import defaultdict

import yaml
from engines import results
from engines.cases import CASES, Case
from engines.outputs import Outputs

from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.config.recipe import Recipe
from mlaquant.engines.evidence import FILE, class_name, kinds
from mlaquant.models import FAMILIES
from mlaquant.quantization.plan import make_plan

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


def shown_by(case: Case, outputs: Outputs) -> tuple[str, set[str]]:
    """The class of a case's output, and its kinds."""
    source = open_checkpoint(locate(outputs.source(case)))
    if source.config["model_type"] in FAMILIES:
        return class_name(source.architecture), set()
    recipe = Recipe().override(case.options | {"method": "rtn", "allow_unloadable": True, "calibration": ["unread"]})
    return class_name(source.architecture), kinds(make_plan(source, recipe).deployment)


def record(outputs: Outputs) -> None:
    table = defaultdict(lambda: defaultdict(set))
    for case, engines in took().items():
        name, found = shown_by(CASES[case], outputs)
        for engine in engines:
            table[name][engine] |= found
    listed = {name: {engine: sorted(x) for engine, x in row.items()} for name, row in table.items()}
    FILE.write_text(HEADER + yaml.safe_dump(listed, default_flow_style=None, width=116))
