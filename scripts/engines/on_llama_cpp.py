"""llama.cpp on a CPU: its converter, and then llama-server, with the arguments that mlaquant prints.

Two patches to the converter let it take the toys, and the server has none:

- It knows tokenizers by a hash, so it writes a list of numbered tokens instead. Prompts go in as ids.
- A router that takes all of its groups of experts, which the server refuses, is written as having one group.
"""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from engines import bench
from engines.agreement import AT_ONCE, PROMPT_TOKENS, STEPS, TOP, unrounded
from engines.cases import Case
from engines.environment import environment
from engines.forks import forks
from engines.outputs import Outputs
from engines.results import Result
from engines.server import HOST, Stopped, first_error, free_port, serving

from mlaquant import dequantize
from mlaquant.formats.activations import Rule
from mlaquant.formats.int4 import INT4
from mlaquant.formats.layouts import Packed
from mlaquant.formats.nvfp4 import NVFP4
from mlaquant.layerwise.model import StreamedModel

CONVERTER = "convert_hf_to_gguf.py"
UNPRINTED = f'python {CONVERTER} "$MODEL" --outfile model.gguf && llama-server -m model.gguf'
"""For the sources, and for what mlaquant says that it does not load."""
LEFT_OUT = ("deepseek_v2", "kimi_linear", "mimo_v2_flash", "qwen3_5_moe", "kimi_k3")
"""It refuses these toys even unquantized, for sizes or keys in which they differ from the releases."""
HARMLESS = "ignore_dense_mlp"
"""The converter goes by the tensors and reads no ignore list, so it serves this control rightly."""
SIZES = ["--threads", "1", "--parallel", str(AT_ONCE), "--ctx-size", str(2 * AT_ONCE * (PROMPT_TOKENS + STEPS))]


def run(cases: list[Case], outputs: Outputs) -> Iterator[Result]:
    home = environment("llama_cpp")
    variables = {
        "PATH": f"{home / 'build/bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": f"{home / 'src'}{os.pathsep}{os.environ['PYTHONPATH']}",
        "GGML_NO_BACKTRACE": "1",
    }

    @contextmanager
    def serve(case: Case):
        output, port, work = outputs[case], free_port(), outputs.work / f"llama.cpp-{case.name}"
        work.mkdir(exist_ok=True)
        line = next((command for command in output.commands if CONVERTER in command), UNPRINTED)
        paths = {"$MODEL": str(output.folder), "model.gguf": str(work / "model.gguf")}
        converting, starting = ([paths.get(x, x) for x in shlex.split(part)] for part in line.split(" && "))
        _convert(converter, converting[1:], work / "converter.log")
        command, log = ["env", *starting, "--host", HOST, "--port", str(port), *SIZES], work / "server.log"
        try:
            with (
                serving(command, variables, port, log) as url,
                httpx.Client(base_url=url, timeout=600, trust_env=False) as client,
            ):
                yield lambda prompt, steps: _complete(client, prompt, steps)
        except (Stopped, httpx.HTTPError) as error:
            reason = re.search(r"(error loading model: |GGML_ASSERT).*", log.read_text(errors="replace"))
            raise Stopped(reason[0] if reason else str(error)) from error

    tried = [x for x in cases if x.is_for("llama.cpp") and x.family not in LEFT_OUT and x.damage != HARMLESS]
    tried = [case for case in tried if case.is_four_bit]
    with forks(home, "engines.with_llama_cpp", variables, outputs.work / "llama.cpp.log") as converter:
        yield from bench.served("llama.cpp", serve, tried, outputs, _models)


def _models(folder: Path) -> tuple[StreamedModel, StreamedModel | None]:
    """Whatever the config declares, it rounds NVFP4's inputs to 8 bits in blocks of 32, and INT4 weights to BF16."""
    ours, theirs = unrounded(folder), unrounded(folder)
    formats = {name: x.format for name, x in ours.checkpoint.weights.items() if isinstance(x, Packed)}
    if INT4 in formats.values():
        return ours, unrounded(Path(dequantize(folder, f"{folder}-dequantized", device="cpu").output))
    modules = [name.removesuffix(".weight") for name, format in formats.items() if format is NVFP4]
    places = map(ours.checkpoint.architecture.input_place, modules)
    theirs.activation_quantizer._rules = dict.fromkeys(places, Rule("int8", group=32))
    return ours, theirs if modules else None


def _convert(converter: subprocess.Popen, words: list[str], log: Path) -> None:
    print(json.dumps([words, str(log)]), file=converter.stdin, flush=True)
    with suppress(psutil.NoSuchProcess):
        psutil.Process(int(converter.stdout.readline().split()[1])).wait()
    if "Model successfully exported" not in log.read_text(errors="replace"):
        raise Stopped(f"converter: {first_error(log)}")


def _complete(client: httpx.Client, prompt: list[int], steps: int) -> list:
    request = {"prompt": prompt, "n_predict": steps, "n_probs": TOP, "temperature": 0, "ignore_eos": True}
    found = client.post("/completion", json=request).raise_for_status().json()["completion_probabilities"]
    if any(x["logprob"] is None for step in found for x in step["top_logprobs"]):
        raise Stopped("its log-probabilities are not numbers")
    return [(step["id"], {x["id"]: x["logprob"] for x in step["top_logprobs"]}) for step in found]
