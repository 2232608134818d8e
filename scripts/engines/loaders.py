"""Give vLLM's and SGLang's loaders the outputs that loader_cases.py lists.

Each engine reads them all in one process, since a start takes longest. The families that its CPU build can run are
served too, and compared with ours. Exits 1 if an engine fails on what mlaquant says that it loads.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from fnmatch import fnmatch
from itertools import chain
from pathlib import Path

import torch
import yaml
from engines import on_sglang, on_vllm
from engines.cases import Case
from engines.contents import differences, dropped_kv_scales
from engines.environment import environment
from engines.loader_cases import CASES, TEXT_ONLY
from engines.outputs import TEXT, Outputs
from engines.parameters import TOWER
from engines.vllm_cpu import launch

from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.config.recipe import Recipe
from mlaquant.engines.evidence import DERIVED_FILE, class_name, kinds
from mlaquant.models.linears import STACKS
from mlaquant.quantization.plan import make_plan
from tests.helpers.named import KEYS, add_draft, make_named
from tests.helpers.number_formats import with_fp8_linears
from tests.helpers.toys import editing

RESULTS = Path(__file__).resolve().parent / "results/loaders.json"
"""By engine and case, the fault, or nothing."""
_DROPS_KV_SCALES = ("glm4_moe", "granitemoe", "llama4", "mimo_v2_flash", "mixtral", "qwen3_moe", "qwen3_vl_moe")
"""SGLang runs their FP8 cache at a scale of 1, as the manual says."""
_SERVERS = {"vllm": on_vllm, "sglang": on_sglang}
_STARTS = {
    "vllm": (["vllm", "serve"], launch.CPU_FLAGS, launch.ENVIRONMENT),
    "sglang": (["--model-path"], on_sglang.CPU_FLAGS, on_sglang.ENVIRONMENT | {"SGLANG_CPU_OMP_THREADS_BIND": "0"}),
}
_ANYHOW = {"method": "rtn", "allow_unloadable": True}


class Named(Outputs):
    def source(self, case: Case) -> Path:
        if case.name.endswith("-fp8-source"):
            if not (folder := self.work / f"source-{case.name}").exists():
                with_fp8_linears(shutil.copytree(self.source(replace(case, name="")), folder))
            return folder
        # FP8's blocks must divide the keys and values. MiniMax M3's are never quantized, and tied to its indexer.
        wide = "rest" in (case.options or {}) and case.family != "minimax_m3_vl"
        if (folder := self.work / f"source-{case.family}{'-mtp' * case.draft}{'-wide' * wide}").exists():
            return folder
        if case.family in KEYS:
            make_named(folder, case.family, **{"num_key_value_heads": 4} if wide else {})
            if case.family == "mistral4":  # SGLang serves the source too, and loads no stacks through transformers
                _unstack(folder)
            return add_draft(folder) if case.draft else folder
        whole = super().source(replace(case, family=case.family.removesuffix("_text")))
        if case.family not in TEXT_ONLY:
            return whole
        with editing(shutil.copytree(whole, folder)) as held:
            for name in list(filter(TOWER.search, held)):
                del held[name]
        return folder


def _unstack(folder: Path) -> None:
    with editing(folder) as tensors:
        for name in [x for x in tensors if ".experts." in x]:
            experts, _, stack = name.rpartition(".")
            for number, matrices in enumerate(tensors.pop(name)):
                parts = STACKS[stack].projections
                for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                    tensors[f"{experts}.{number}.{part}.weight"] = matrix.clone()


def run(engine: str, cases: list[Case], outputs: Named) -> Iterator[tuple[str, str, str]]:
    """Each case's fault, and what was measured. A draft is loaded by the server, and so is what is served."""
    cases = [x for x in cases if x.is_for(engine)]
    started = [x for x in cases if x.draft or "-served-" in x.name]
    alone = {x.name: outputs[x].verdicts[engine].flags for x in cases if x not in started}
    yield from ((case, fault, "loaded") for case, fault in (load(engine, alone, outputs.work) if alone else ()))
    for x in _SERVERS[engine].run(started, outputs) if started else ():
        found = f"KL {x.kl:.2g}, BF16 {x.bf16_kl:.2g}" if x.kl else x.note
        yield x.case, "" if x.works else found, f"{x.evidence} {found}"


def load(engine: str, flags: dict[str, list[str]], work: Path) -> Iterator[tuple[str, str]]:
    """Each case's fault. `flags` are those that mlaquant prints for it."""
    start, for_cpu, variables = _STARTS[engine]
    files = {case: str(work / f"{engine}-{case}.pt") for case in flags}
    jobs = {files[case]: [*start, str(work / case), *shlex.split(" ".join(x)), *for_cpu] for case, x in flags.items()}
    for file in files.values():
        Path(file).unlink(missing_ok=True)
    command = [environment(engine) / "bin/python", "-m", f"engines.{engine}_cpu.load_many"]
    subprocess.run(command, input=json.dumps(jobs).encode(), env=os.environ | variables, check=True)
    for case, file in files.items():
        if isinstance(held := torch.load(file), str):
            yield case, held
            continue
        excused = engine == "sglang" and CASES[case].family in _DROPS_KV_SCALES
        yield (
            case,
            next(chain(differences(work / case, held), () if excused else dropped_kv_scales(work / case, held)), ""),
        )


def record(results: dict[str, dict[str, str]], outputs: Named) -> None:
    """Store the results, and the table by which mlaquant says "loads"."""
    table = defaultdict(lambda: defaultdict(set))
    for case in CASES.values():
        if engines := [engine for engine, faults in results.items() if faults.get(case.name) == ""]:
            model = open_checkpoint(locate(outputs.source(case)))
            model = model.with_mtp_names() if "quantize_mtp" in case.options else model
            data = {"calibration": str(TEXT)} if case.is_calibrated else {}
            found = kinds(make_plan(model, Recipe().override(case.options | _ANYHOW | data)).deployment)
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
    parser.add_argument("--engine", action="append", choices=_SERVERS, help="repeatable; both by default")
    parser.add_argument("--work", type=Path, help="keep the checkpoints and the servers' logs in this folder")
    asked, results, passed = parser.parse_args(), json.loads(RESULTS.read_text()), True
    if not (cases := [x for name, x in CASES.items() if any(fnmatch(name, y) for y in asked.case or ["*"])]):
        parser.error(f"no case matches; they are {', '.join(CASES)}")
    with nullcontext(asked.work) if asked.work else tempfile.TemporaryDirectory() as work:
        Path(work).mkdir(parents=True, exist_ok=True)
        outputs = Named(Path(work).resolve())
        for engine in asked.engine or _SERVERS:
            for case, fault, found in run(engine, cases, outputs):
                good, results[engine][case] = not (fault and outputs.says(CASES[case], engine)), fault
                print(f"{'ok' if good else 'FAILED':6} {engine} {case}: {fault or found}", flush=True)
                passed &= good
        if asked.record:
            for engine, faults in results.items():
                results[engine] = {
                    name: x for name, x in faults.items() if name in CASES and CASES[name].is_for(engine)
                }
            record(results, outputs)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
