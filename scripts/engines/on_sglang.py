"""SGLang's own server on a CPU, started with the command that mlaquant prints.

Its config parsing, ignore lists, loaders, scale handling, models, scheduler and API are its own. The patches:

- Packages that need a GPU, or that only images, audio and grammars use, are empty stand-ins. A kernel that is
  not replaced raises, and the code that asks whether it exists takes its fallback.
- Its processes are forked, not spawned.
- The code that chooses kernels is told that there is a GPU of compute capability 12.0.
- PyTorch does the work of Marlin, of CUTLASS's NVFP4 and W4A8 products and of the FP8 products.
- PyTorch does that of its CPU attention backend, and of the kernels that keep a draft's books.
- RoPE and an FP8 cache are built as on a GPU, since the CPU's take only YaRN and no MLA.
- As on a GPU, the experts' kernel applies `routed_scaling_factor`, and skips other ranks' experts. Shared experts are
  folded into the routed ones as if there were 256 of those.
- V4's class reads SGLANG_OPT_FP8_WO_A_GEMM when it is built, not when it is imported.
- For a result that is only "loaded", it stops before it repacks the weights, and is not given a vision tower's.
  MiMo then has no RoPE, and keeps its `o_proj` as it was stored.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from math import nan
from pathlib import Path
from subprocess import Popen

import httpx
import torch
from engines.agreement import TOP, Complete, Step, as_declared
from engines.bench import served
from engines.cases import Case
from engines.contents import differences
from engines.environment import environment
from engines.forks import forked_server, forks
from engines.outputs import Outputs
from engines.results import Result
from engines.server import HOST, Stopped

from mlaquant.engines import Verdict
from mlaquant.layerwise.model import StreamedModel
from tests.helpers.toys import json_of

ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": HOST,
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    "SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0",
    "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
CPU_FLAGS = [
    "--device=cpu",
    "--max-total-tokens=8192",
    "--disable-overlap-schedule",
    "--grammar-backend=none",
    "--skip-server-warmup",
    "--sleep-on-idle",
]
LAUNCHER = "engines.sglang_cpu.launch"
START = ["python", "-m", "sglang.launch_server", "--model-path"]

LOADED = ("deepseek_v32", "deepseek_v4", "kimi_k25", "kimi_linear", "kimi_k3", "glm_5", "qwen3_5_moe", "mimo_v2_flash")
LOADED += ("qwen3_next", "qwen4_exp", "qwen4_moe")
"""Their sparse or linear attention, or their vision tower, needs compiled kernels. It refuses the MiMo toy's RoPE."""


def run(cases: list[Case], outputs: Outputs) -> Iterator[Result]:
    cases = [case for case in cases if case.is_for("sglang")]
    variables = ENVIRONMENT | {"PATCHES": "engines.sglang_cpu.patches"}
    with forks(environment("sglang"), LAUNCHER, variables, outputs.work / "sglang.log") as parent:
        running = [case for case in cases if case.family not in LOADED]
        yield from served("sglang", partial(serve, parent, outputs), running, outputs, models)
        for case in (case for case in cases if case.family in LOADED or case.draft):
            yield loaded("sglang", parent, command(outputs, case), outputs, case, case.draft)


def models(folder: Path) -> tuple[StreamedModel, StreamedModel | None]:
    """In W4A8 it has one scale for a batch, so `validate`'s rounding by token tells only how large its own is."""
    declared, unrounded = as_declared(folder)
    groups = json_of(folder / "config.json").get("quantization_config", {}).get("config_groups", {}).values()
    by_token = any((group.get("input_activations") or {}).get("strategy") == "token" for group in groups)
    return (unrounded, declared) if by_token else (declared, unrounded)


def command(outputs: Outputs, case: Case) -> list[str]:
    """Where mlaquant prints none, it is the one that a user would try. Only the cases about speculation keep that."""
    words = outputs[case].command("sglang.launch_server") or []
    if not words or "--kt-method" in words:
        flags = " ".join(outputs[case].verdicts.get("sglang", Verdict()).flags).split()
        words = [
            *START,
            str(outputs[case].folder),
            f"--tp-size={case.ranks}",
            *flags,
            "--speculative-algorithm",
            "NEXTN",
        ]
    if not case.draft:
        words = [x for before, x in pairwise(["", *words]) if "--speculative-" not in before + x]
    return on_cpu(words, case)


def on_cpu(words: list[str], case: Case) -> list[str]:
    # The toys name their release's code, and do not have it.
    words = ["--skip-tokenizer-init" if word == "--trust-remote-code" else word for word in words]
    return [f"SGLANG_CPU_OMP_THREADS_BIND={'|'.join('0' * case.ranks)}", *words, *CPU_FLAGS]


@contextmanager
def serve(parent: Popen, outputs: Outputs, case: Case) -> Iterator[Complete]:
    with forked_server(parent, command(outputs, case), outputs.work / f"sglang-{case.name}.log") as client:
        yield partial(complete, client)


def loaded(engine: str, parent: Popen, words: list[str], outputs: Outputs, case: Case, draft: bool = False) -> Result:
    """A draft is judged so too, since the answers do not show a wrong one."""
    file, log = (outputs.work / f"{engine}-{case.name}-loaded.{x}" for x in ("pt", "log"))
    file.unlink(missing_ok=True)
    words = [f"SAVE_{'DRAFT' if draft else 'MODEL'}={file}", *words, "--skip-tokenizer-init"]
    words += ["--disable-radix-cache"] * draft  # a CPU cannot keep the states of linear attention in it
    try:
        with forked_server(parent, words, log):
            fault = "It starts without loading a draft"
    except Stopped as error:
        found = differences(outputs[case].sound, torch.load(file), draft) if file.exists() else iter([str(error)])
        fault = next(found, "")
    return Result(engine, case.name, "loaded", not fault, note=fault)


def complete(client: httpx.Client, prompt: list[int], steps: int) -> list[Step]:
    """Through its own API, since the OpenAI one names tokens by their text."""
    sampling = {"temperature": 0, "ignore_eos": True, "max_new_tokens": steps}
    request = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, "top_logprobs_num": TOP}
    found = client.post("/generate", json=request).raise_for_status().json()["meta_info"]
    pairs = zip(found["output_token_logprobs"], found["output_top_logprobs"], strict=True)
    return [(chosen[1], {token: nan if value is None else value for value, token, _ in top}) for chosen, top in pairs]
