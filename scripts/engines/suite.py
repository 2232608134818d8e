"""Start the real engines on our outputs, compare their log-probabilities with ours, and print the table of engines.

Each engine is installed on first use, in $MLAQUANT_ENGINES or .venv-engines. Exits 1 if an engine fails on what
mlaquant says that it loads, or if a damaged checkpoint passes.
"""

import argparse
import sys
import tempfile
from contextlib import nullcontext
from fnmatch import fnmatch
from importlib import import_module
from pathlib import Path

from engines import results
from engines.cases import CASES, Case
from engines.results import Result
from engines.table import COLUMNS, table

ENGINES = [
    "vllm",
    "sglang",
    "ktransformers",
    "llama_cpp",
    "transformers",
    "marlin",
    "commands",
]
"""Each has a file on_NAME.py, whose `run(cases, outputs)` yields a `Result` for each case that it can try."""


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="test-engines", description=__doc__)
    parser.add_argument("--engine", action="append", choices=ENGINES, help="repeatable; all by default")
    parser.add_argument("--case", action="append", metavar="GLOB", help="repeatable; all by default")
    parser.add_argument("--model", help="a folder with a trained model, in the place of the DeepSeek-V3 toy")
    parser.add_argument("--work", type=Path, help="keep the checkpoints and the engines' logs in this folder")
    parser.add_argument("--record", action="store_true", help="store the results, for the table")
    parser.add_argument("--table", action="store_true", help="only print the table of the stored results")
    parser.add_argument("--list", action="store_true", help="only print the names of the cases")
    asked = parser.parse_args()
    for pattern in asked.case or []:
        if not any(fnmatch(name, pattern) for name in CASES):
            parser.error(f"no case matches {pattern}; --list names them")
    if asked.record and asked.model:
        parser.error("the stored results are those of the toys, so --record takes no --model")
    return asked


def run(name: str, cases: list[Case], outputs, record: bool) -> bool:
    passed, found = True, []
    for result in import_module(f"engines.on_{name}").run(cases, outputs):
        case = CASES[result.case]
        good = not result.works if case.damage else result.works or not outputs.says(case, result.engine)
        named = {"KL": result.kl, "BF16": result.bf16_kl, "rounding": result.rounding_kl}
        figures = "".join(f", {label} {value:.2g}" for label, value in named.items() if value is not None)
        outcome = f"{result.evidence}, {'works' if result.works else 'does not work'}{figures}"
        print(f"{'ok' if good else 'FAILED':6} {result.engine} {case.name}: {outcome} {result.note}", flush=True)
        passed &= good
        found.append(result)
        if record:
            results.store(name, found)
    return passed


def main() -> None:
    asked = options()
    cases = [case for case in CASES.values() if any(fnmatch(case.name, x) for x in asked.case or ["*"])]
    if asked.list or asked.table:
        print("\n".join(case.name for case in cases) if asked.list else table(results.stored()))
        return
    from engines.outputs import Outputs  # it brings in torch

    with nullcontext(asked.work) if asked.work else tempfile.TemporaryDirectory() as work:
        Path(work).mkdir(parents=True, exist_ok=True)
        outputs = Outputs(Path(work).resolve(), asked.model)
        passed = [run(name, cases, outputs, asked.record) for name in asked.engine or ENGINES]
        if asked.record:
            said = [Result(x, case.name, "read", outputs.says(case, x)) for case in cases for x in COLUMNS]
            results.store("read", said)
            import_module("engines.evidence").record(outputs)
    if not asked.case:
        print(f"\n{table(results.stored())}")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
