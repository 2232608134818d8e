"""KTransformers' own server, sglang-kt, with every routed expert in kt-kernel's compiled CPU kernels.

It has the first six patches of on_sglang.py, where they apply. Besides, CUDA's streams and pinned memory do nothing,
and PyTorch does the router's product. Drafts are not tried, nor are the families that SGLang only loads here.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from subprocess import Popen

from engines.agreement import Complete
from engines.bench import served
from engines.cases import Case
from engines.environment import environment
from engines.forks import forked_server, forks
from engines.on_sglang import ENVIRONMENT, LAUNCHER, LOADED, START, complete, on_cpu
from engines.outputs import Outputs
from engines.results import Result

VARIABLES = ["SGLANG_APPLY_CONFIG_BACKUP=none", "KT_MXFP4_BACKEND=avx2"]
METHODS = {None: "BF16", "int4": "RAWINT4", "nvfp4": "NVFP4", "nvfp4a16": "NVFP4"}


def run(cases: list[Case], outputs: Outputs) -> Iterator[Result]:
    variables = ENVIRONMENT | {"PATCHES": "engines.sglang_cpu.kt_patches", "KT_FORCE_SYNC_SUBMIT": "1"}
    variables["TORCH_EXTENSIONS_DIR"] = str(outputs.work)  # it deletes old locks there
    cases = [case for case in cases if case.family not in LOADED and not case.draft]
    with forks(environment("ktransformers"), LAUNCHER, variables, outputs.work / "ktransformers.log") as parent:
        yield from served("ktransformers", partial(serve, parent, outputs), cases, outputs)


@contextmanager
def serve(parent: Popen, outputs: Outputs, case: Case) -> Iterator[Complete]:
    """Where mlaquant prints no command, it is the one that a user would try."""
    folder, method = str(outputs[case].folder), METHODS[(case.options or {}).get("format")]
    usual = [*START, folder, "--kt-weight-path", folder, "--kt-method", method, "--kt-num-gpu-experts=0"]
    usual = [*VARIABLES, *usual, "--kt-cpuinfer=1", "--kt-threadpool-count=1", f"--tp-size={case.ranks}"]
    words = on_cpu(outputs[case].command("--kt-method") or usual, case)
    with forked_server(parent, words, outputs.work / f"ktransformers-{case.name}.log") as client:
        yield partial(complete, client)
