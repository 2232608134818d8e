"""Run one engine on a list of jobs, in .venv-engines: worker.py ENGINE JOBS.json"""

import importlib
import json
import sys
import traceback
from pathlib import Path

import torch


def main(engine: str, jobs: str) -> None:
    sys.path.insert(0, str(Path(sys.prefix, "pins", engine)))
    run = importlib.import_module(f"with_{engine}").run
    for result, arguments in json.loads(Path(jobs).read_text()).items():
        try:
            torch.save(run(**arguments), result)
        except Exception as error:
            traceback.print_exc()
            torch.save(f"{type(error).__name__}: {error}", result)


if __name__ == "__main__":
    main(*sys.argv[1:])
