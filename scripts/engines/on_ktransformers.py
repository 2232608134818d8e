"""KTransformers' own server, sglang-kt, with every routed expert in kt-kernel's compiled CPU kernels.

It has the first six patches of on_sglang.py, where they apply. Besides, CUDA's streams and pinned memory do nothing,
and PyTorch does the router's product. Kimi K2's config is read as DeepSeek V3's. A result that is only "loaded" also
holds what kt-kernel's loader read.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from subprocess import Popen

from engines.agreement import Complete, as_declared
from engines.bench import served
from engines.cases import Case
from engines.environment import environment
from engines.forks import forked_server, forks
from engines.on_sglang import ENVIRONMENT, LAUNCHER, LOADED, START, complete, loaded, on_cpu
from engines.outputs import Outputs
from engines.results import Result

from mlaquant.layerwise.model import StreamedModel

NAME = "ktransformers"
VARIABLES = ["SGLANG_APPLY_CONFIG_BACKUP=none", "KT_MXFP4_BACKEND=avx2"]
METHODS = {None: "BF16", "int4": "RAWINT4", "nvfp4": "NVFP4", "nvfp4a16": "NVFP4"}
LEFT_OUT = ("mimo_v2_flash", "qwen3_5_moe")
"""These toys lack what it needs of the releases: the config's own code, and a whole vision tower."""
REFUSED = ("nvfp4", "nvfp4-ct", "int4-all", "int4-fp8-rest", "glm4_moe_lite-int4")
"""Of the cases that mlaquant says it does not load, one for each way in which it stops."""


def run(cases: list[Case], outputs: Outputs) -> Iterator[Result]:
    variables = ENVIRONMENT | {"PATCHES": "engines.sglang_cpu.kt_patches", "KT_FORCE_SYNC_SUBMIT": "1"}
    variables["TORCH_EXTENSIONS_DIR"] = str(outputs.work)  # it deletes old locks there
    cases = [case for case in cases if case.is_for(NAME) and case.is_four_bit and case.family not in LEFT_OUT]
    cases = [case for case in cases if case.name in REFUSED or outputs.says(case, NAME) is not False]
    with forks(environment(NAME), LAUNCHER, variables, outputs.work / f"{NAME}.log") as parent:
        running = [case for case in cases if case.family not in LOADED]
        yield from served(NAME, partial(serve, parent, outputs), running, outputs, _models)
        yield from (loaded(NAME, parent, command(outputs, x), outputs, x) for x in cases if x.family in LOADED)


def _models(folder: Path) -> tuple[StreamedModel, StreamedModel | None]:
    """kt-kernel does not round the routed experts' inputs."""
    model, unrounded = as_declared(folder)
    quantizer = model.activation_quantizer
    quantizer._rules = {place: rule for place, rule in quantizer._rules.items() if ".mlp.experts." not in place}
    return model, unrounded if quantizer.simulated else None


def command(outputs: Outputs, case: Case) -> list[str]:
    """Where mlaquant prints none, it is the one that a user would try."""
    folder, method = str(outputs[case].folder), METHODS[(case.options or {}).get("format")]
    usual = [*START, folder, "--kt-weight-path", folder, "--kt-method", method, "--kt-num-gpu-experts=0"]
    usual = [*VARIABLES, *usual, "--kt-cpuinfer=1", "--kt-threadpool-count=1", f"--tp-size={case.ranks}"]
    return on_cpu(outputs[case].command("--kt-method") or usual, case)


@contextmanager
def serve(parent: Popen, outputs: Outputs, case: Case) -> Iterator[Complete]:
    with forked_server(parent, command(outputs, case), outputs.work / f"{NAME}-{case.name}.log") as client:
        yield partial(complete, client)
