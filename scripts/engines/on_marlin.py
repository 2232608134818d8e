"""vLLM's and SGLang's own loaders, repacking and GPU kernels, on one layer, against float64 on the decoded weights.

The kernels are built from source, with the GPU machine's nvcc. Without a GPU, this only gathers those sources. What is
patched or left out stands in gpu/vllm_ops.py, gpu/sglang_ops.py and the two gpu/with_*.py.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch
from engines.cases import Case
from engines.environment import environment
from engines.gpu import bundle, toy
from engines.outputs import Outputs
from engines.results import Result
from torch import Tensor

WORKERS = {("vllm", "marlin"): 1, ("sglang", "marlin"): 1, ("vllm", "humming"): 4}
"""Processes for each engine and backend. On Hopper, vLLM prefers Humming, which compiles one kernel at a time."""
TOLERANCE = 0.03
"""The relative error that no token of the experts, and no output channel of a linear, may pass."""
SPOILED = 0.1
"""The relative error that a control must pass, over a module's whole output."""
PRODUCTS = re.compile("marlin|humming|w8a8_block_fp8|scaled_mm", re.IGNORECASE)
"""In the names of the engines' kernels that read weights."""


def run(cases: list[Case], outputs: Outputs) -> Iterator[Result]:
    asked = {case.name for case in cases}
    if not (names := [name for name, covered in toy.OUTPUTS.items() if asked.intersection(covered)]):
        return
    environment("marlin")
    if not torch.cuda.is_available():
        print(f"No GPU is here. On one, {bundle.FOLDER} needs only bundle/ and setup_marlin.sh.", file=sys.stderr)
        return
    bundle.unpack()
    needed = {key: count for key, count in WORKERS.items() if any(_takes(key[1], name) for name in names)}
    workers = {key: [_start(*key) for _ in range(count)] for key, count in needed.items()}  # they build meanwhile
    source, checks = toy.make_source(outputs.work / "kernels/source"), {}
    for number, name in enumerate(names):
        folder = toy.make_output(source, name)
        batches, expected = toy.make_batches(folder)
        torch.save(batches, inputs := folder.with_suffix(".pt"))
        checks[name] = folder, expected, (controls := dict(toy.make_controls(folder)))
        for group in (workers[key] for key in workers if _takes(key[1], name)):
            with suppress(BrokenPipeError):  # it has said why, and its cases fail
                jobs = [f"{json.dumps([str(x), str(inputs)])}\n" for x in (folder, *controls)]
                group[number % len(group)].stdin.write("".join(jobs).encode())
    for (engine, backend), group in workers.items():
        for worker in group:
            worker.communicate()
        for name in (x for x in names if _takes(backend, x)):
            works, note = judge(f"{engine}-{backend}.pt", *checks[name])
            label = f"{backend}, {name}" if name in toy.WIDTHS else backend
            for case in sorted(asked.intersection(toy.OUTPUTS[name])):
                yield Result(engine, case, "kernel", works, note=f"{label}: {note}")


def _takes(backend: str, name: str) -> bool:
    """vLLM gives FP8 to Humming only if told to, and Humming refuses the half block that MLA has."""
    return "fp8" not in name if backend == "humming" else name not in toy.WIDTHS


def _start(engine: str, backend: str) -> subprocess.Popen:
    command = [sys.executable, "-m", "engines.gpu.worker", engine, backend]
    return subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)


def judge(file: str, folder: Path, expected: dict[str, Tensor], controls: dict[Path, set[str]]) -> tuple[bool, str]:
    if absent := [x.name for x in (folder, *controls) if not (x / file).exists()]:
        return False, f"it raised on {absent[0]}"
    got, kernels = torch.load(folder / file)
    if idle := [name for name in expected if not any(map(PRODUCTS.search, kernels[name]))]:
        return False, f"{idle[0]} ran only {kernels[idle[0]]}"
    experts = _error(got[toy.ROUTED], expected[toy.ROUTED], 1)
    linears = max(_error(got[name], expected[name], 0) for name in toy.LINEARS)
    damaged = {x: torch.load(x / file)[0] for x in controls}
    least = min(_error(damaged[x][name], expected[name], None) for x, names in controls.items() for name in names)
    note = f"worst token of experts {experts:.2%}, channel of linears {linears:.2%}; controls at least {least:.0%}"
    return max(experts, linears) <= TOLERANCE and least > SPOILED, note


def _error(got: Tensor, expected: Tensor, dim: int | None) -> float:
    """The largest relative error of the vectors along `dim`. Zeros must stay zeros, and NaN counts as infinite."""
    errors = (got.double() - expected).norm(dim=dim) / expected.norm(dim=dim).clamp_min(1e-30)
    return float(errors.nan_to_num(torch.inf, torch.inf).max())
