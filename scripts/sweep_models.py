"""Run every command on a shrunken model of each MoE type that transformers has, and print the manual's table.

tests/helpers/sweep.py has what each step must show. A type is either passed, refused by its cause before any work, or
failed. The exit code is 1 if any failed.
"""

import argparse
import logging
import os
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from pathlib import Path

os.environ.update(MLAQUANT_CACHE_GB="0", HF_HUB_OFFLINE="1")
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import transformers

from mlaquant.models import FAMILIES, Unsupported
from tests.helpers.shrunk import CLASSES, moe_types
from tests.helpers.sweep import STEPS, Sweep


def outcome(model_type: str) -> str:
    step = "making the model"
    with tempfile.TemporaryDirectory() as folder:
        try:
            sweep = Sweep(Path(folder), model_type)
            for step in STEPS:
                getattr(sweep, step)()
        except Unsupported as error:
            return f"Refused: {error.__cause__}"
        except Exception:
            traceback.print_exc(limit=-4)
            return f"Failed at {step}"
    return "Passed, built in" if model_type in FAMILIES else "Passed, derived"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE", help="by default, all")
    asked = parser.parse_args().model_types
    if unknown := sorted(set(asked) - set(CLASSES)):
        parser.error(f"transformers has no decoder of the type {unknown[0]!r}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    found = defaultdict(list)
    for model_type in asked or moe_types():
        found[result := outcome(model_type)].append(model_type)
        print(f"{model_type}: {result}", file=sys.stderr, flush=True)
    print(f"| Result with transformers {transformers.__version__} | Count | Model types |\n|---|---|---|")
    for result, types in sorted(found.items()):
        print(f"| {result} | {len(types)} | {', '.join(f'`{x}`' for x in types)} |")
    return any(result.startswith("Failed") for result in found)


if __name__ == "__main__":
    sys.exit(main())
