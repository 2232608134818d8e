"""Give vLLM's and SGLang's loaders our outputs of the derived families that are known by name.

Each engine reads them all in one process, since a start takes longest. Exits 1 if a loader fails on what mlaquant
says that it loads.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

import torch
import yaml
from engines import on_sglang
from engines.contents import differences
from engines.environment import environment
from engines.vllm_cpu import launch

from mlaquant import quantize
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.config.recipe import Recipe
from mlaquant.engines.evidence import DERIVED_FILE, class_name, kinds
from mlaquant.quantization.plan import make_plan
from tests.helpers.named import KEYS, make_named

RESULTS = Path(__file__).resolve().parent / "results/loaders.json"
"""By engine and case, the fault, or nothing."""
_NVFP4, _INT4, _ALL = {"format": "nvfp4a16"}, {"format": "int4"}, {"scope": "all"}
_OUTPUTS = {"nvfp4": _NVFP4, "nvfp4-ct": _NVFP4 | {"layout": "compressed-tensors"}, "int4": _INT4}
_OUTPUTS |= {"nvfp4-all": _NVFP4 | _ALL, "int4-all": _INT4 | _ALL}
_NEEDING_PARAMS_JSON = ("mistral3", "mistral_large4")
CASES = {f"{x}-{y}": (x, options) for x in KEYS if x not in _NEEDING_PARAMS_JSON for y, options in _OUTPUTS.items()}
CASES |= {f"qwen4_moe-{x}-fp8-table": ("qwen4_moe", _OUTPUTS[x] | {"ngram_dtype": "fp8"}) for x in ("nvfp4", "int4")}
_NO_CLASS = {"vllm": (), "sglang": ("mistral4", "axk1", "axk2")}
_STARTS = {
    "vllm": (["vllm", "serve"], launch.CPU_FLAGS, launch.ENVIRONMENT),
    "sglang": (["--model-path"], on_sglang.CPU_FLAGS, on_sglang.ENVIRONMENT | {"SGLANG_CPU_OMP_THREADS_BIND": "0"}),
}
_ANYHOW = {"method": "rtn", "allow_unloadable": True}


def source(work: Path, family: str) -> Path:
    folder = work / f"source-{family}"
    return folder if folder.exists() else make_named(folder, family)


def load(engine: str, flags: dict[str, list[str]], work: Path) -> Iterator[tuple[str, str]]:
    """Each case's fault. `flags` are those that mlaquant prints for it."""
    start, for_cpu, variables = _STARTS[engine]
    files = {case: str(work / f"{engine}-{case}.pt") for case in flags}
    jobs = {files[case]: [*start, str(work / case), *shlex.split(" ".join(x)), *for_cpu] for case, x in flags.items()}
    command = [environment(engine) / "bin/python", "-m", f"engines.{engine}_cpu.load_many"]
    subprocess.run(command, input=json.dumps(jobs).encode(), env=os.environ | variables, check=True)
    for case, file in files.items():
        yield case, held if isinstance(held := torch.load(file), str) else next(differences(work / case, held), "")


def record(results: dict[str, dict[str, str]], work: Path) -> None:
    """Store the results, and the table by which mlaquant says "loads"."""
    table = defaultdict(lambda: defaultdict(set))
    for case, (family, options) in CASES.items():
        if engines := [engine for engine, faults in results.items() if faults.get(case) == ""]:
            model = open_checkpoint(locate(source(work, family)))
            found = kinds(make_plan(model, Recipe().override(options | _ANYHOW)).deployment)
            for engine in engines:
                table[class_name(model.architecture)][engine] |= found
    listed = {name: {engine: sorted(x) for engine, x in row.items()} for name, row in table.items()}
    text = yaml.safe_dump(listed, default_flow_style=None, width=100)
    DERIVED_FILE.write_text(f"# Written by scripts/test-engines loaders --record. See evidence.py.\n{text}")
    RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(prog="test-engines loaders", description=__doc__)
    parser.add_argument("--case", action="append", metavar="GLOB", help="such as 'qwen4*'; all by default")
    parser.add_argument("--record", action="store_true", help="store the results, for the verdicts")
    asked, results, passed = parser.parse_args(), json.loads(RESULTS.read_text()), True
    if not (cases := {name: x for name, x in CASES.items() if any(fnmatch(name, y) for y in asked.case or ["*"])}):
        parser.error(f"no case matches; they are {', '.join(CASES)}")
    with tempfile.TemporaryDirectory() as name:
        work, verdicts = Path(name), {}
        for case, (family, options) in cases.items():
            verdicts[case] = quantize(source(work, family), work / case, device="cpu", **options | _ANYHOW).engines
        for engine, lacking in _NO_CLASS.items():
            flags = {case: verdicts[case][engine].flags for case, (family, _) in cases.items() if family not in lacking}
            for case, fault in load(engine, flags, work):
                good, results[engine][case] = not (fault and verdicts[case][engine].loads), fault
                print(f"{'ok' if good else 'FAILED':6} {engine} {case}: {fault or 'loaded'}", flush=True)
                passed &= good
        if asked.record:
            record(results, work)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
