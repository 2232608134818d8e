"""vLLM's own server on a CPU, started with the command that mlaquant prints."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import httpx
import torch
from engines.agreement import TOP, Complete, Step
from engines.bench import served
from engines.cases import CASES, Case
from engines.contents import differences
from engines.environment import environment
from engines.forks import forked_server, forks
from engines.outputs import Outputs
from engines.results import Result
from engines.server import Stopped
from engines.vllm_cpu.launch import CPU_FLAGS, ENVIRONMENT

from mlaquant import validate

ENDPOINT_CASES = ("nvfp4", "int4", "w4a4")
"""These and the controls are also given to `validate --endpoint`."""
LOADED = ("deepseek_v32", "deepseek_v4", "kimi_k25", "kimi_linear", "kimi_k3", "glm_5", "qwen3_5_moe", "mimo_v2_flash")
LOADED += ("qwen3_next", "qwen4_exp", "qwen4_moe")
"""Their sparse or linear attention, or their vision tower, needs kernels that are not built."""


def run(cases: list[Case], outputs: Outputs) -> Iterator[Result]:
    cases, endpoints = [case for case in cases if case.is_for("vllm")], dict[str, bool]()
    with forks(environment("vllm"), "engines.vllm_cpu", ENVIRONMENT, outputs.work / "vllm.log") as parent:
        for result in served("vllm", partial(serve, parent, outputs, endpoints), list(filter(runs, cases)), outputs):
            passed = endpoints.get(result.case)
            if passed is not None:  # a sound checkpoint must pass both, and a damaged one neither
                works = (any if CASES[result.case].damage else all)([result.works, passed])
                result = replace(
                    result, works=works, note=f"{result.note}; validate --endpoint {'passes' if passed else 'fails'}"
                )
            yield result
        yield from (loaded(parent, outputs, case) for case in cases if case.draft or not runs(case))


def runs(case: Case) -> bool:
    """On a CPU, vLLM refuses an FP8 cache for MLA."""
    return case.family not in LOADED and not (case.family == "deepseek_v3" and "kv_cache" in case.options)


def command(outputs: Outputs, case: Case) -> list[str]:
    """Speculation is slow here, so it is left to the cases that are about it."""
    words = outputs[case].command("vllm serve") or ["vllm", "serve", str(outputs[case].folder)]
    if "--speculative-config" in words and not case.draft:
        del words[(start := words.index("--speculative-config")) : start + 2]
    return [*words, *CPU_FLAGS]


@contextmanager
def serve(parent: subprocess.Popen, outputs: Outputs, endpoints: dict[str, bool], case: Case) -> Iterator[Complete]:
    with forked_server(parent, command(outputs, case), outputs.work / f"vllm-{case.name}.log") as client:
        yield partial(complete, client)
        if case.damage or case.name in ENDPOINT_CASES:
            sizes = {"samples": 4, "seq_len": 128, "decode_samples": 8, "decode_tokens": 8}
            found = validate(
                outputs[case].sound, outputs.source(case), endpoint=str(client.base_url), cache=False, **sizes
            )
            endpoints[case.name] = found.passed


def loaded(parent: subprocess.Popen, outputs: Outputs, case: Case) -> Result:
    """A draft is judged so too, since the answers do not show a wrong one."""
    file, log = (outputs.work / f"vllm-{case.name}-loaded.{x}" for x in ("pt", "log"))
    file.unlink(missing_ok=True)
    words = [f"SAVE_{'DRAFT' if case.draft else 'MODEL'}={file}", *command(outputs, case)]
    try:
        with forked_server(parent, words, log):
            raise AssertionError("the loader alone serves nothing")
    except Stopped as error:
        found = differences(outputs[case].sound, torch.load(file), case.draft) if file.exists() else iter([str(error)])
    fault = next(found, "")
    return Result("vllm", case.name, "loaded", not fault, note=fault)


def complete(client: httpx.Client, prompt: list[int], steps: int) -> list[Step]:
    settings = {"temperature": 0, "ignore_eos": True, "logprobs": TOP, "return_tokens_as_token_ids": True}
    reply = client.post("/v1/completions", json={"prompt": prompt, "max_tokens": steps} | settings)
    logprobs = reply.raise_for_status().json()["choices"][0]["logprobs"]

    def token(name: str) -> int:
        return int(name.removeprefix("token_id:"))

    pairs = zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True)
    return [(token(chosen), {token(name): value for name, value in top.items()}) for chosen, top in pairs]
