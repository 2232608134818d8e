"""One timed job in a process of its own, for the speed benchmarks. It runs in the peer's environment too.

Start-up is the imports and the same job on a toy, which loads or compiles each tool's kernels.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

READY = "ready to be timed\n"
PEER_SCHEMES = {"int4": "W4A16", "nvfp4a16": "NVFP4A16"}
PEER_IGNORES = ["lm_head", "model.embed_tokens", "re:.*gate$", "re:.*router.*", "re:.*kv_b_proj$"]


class Job:
    """It starts up when made, and is timed in `run`."""

    def __init__(self, python: str, job: dict[str, object]) -> None:
        self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = subprocess.Popen([python, __file__, json.dumps(job, default=str)], text=True, **pipes)

    def ready(self) -> "Job":
        next((line for line in self._process.stdout if line == READY), None)
        return self

    def run(self) -> dict[str, float]:
        os.sync()  # so that no job pays for another's writes
        printed, _ = self._process.communicate("go\n")
        if self._process.returncode:
            self._errors.seek(0)
            sys.exit(self._errors.read()[-3000:])
        return json.loads(printed.splitlines()[-1])


def ours(job: dict, source: str, data: dict) -> None:
    from mlaquant import quantize

    settings = {key: job[key] for key in ("format", "method", "device")} | data
    quantize(source, job["output"], scope="all", group_size=128 if job["format"] == "int4" else None, **settings)


def ours_with_own_text(job: dict, source: str, data: dict) -> float:
    """Gives the time of making the text alone."""
    from mlaquant.quantization.own_text import OwnText

    write, times = OwnText.write, []

    def timed(*arguments: object) -> object:
        times.append(time.perf_counter())
        text = write(*arguments)
        times.append(time.perf_counter())
        return text

    with patch.object(OwnText, "write", timed):
        ours(job | {"method": "guided"}, source, data | {"calibration": "self", "self_text": job["method"]})
    return times[1] - times[0]


def peer_without_data(job: dict, source: str, data: dict) -> None:
    from llmcompressor import model_free_ptq

    options = {"ignore": PEER_IGNORES, "max_workers": job["workers"], "device": job["device"]}
    model_free_ptq(source, job["output"], scheme=PEER_SCHEMES[job["format"]], **options)


def peer_gptq(job: dict, source: str, data: dict) -> float:
    """At its fastest: routed tokens only, in batches, and in float32 on a CPU. Gives the time of `oneshot` alone."""
    import torch
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.utils import load_context
    from transformers import AutoModelForCausalLM, AutoTokenizer

    on_cpu, samples, length = job["device"] == "cpu", data["samples"], data["seq_len"]
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokens = tokenizer(Path(data["calibration"]).read_text(), add_special_tokens=False).input_ids
    ids = torch.tensor(tokens[: samples * length]).view(samples, length)
    sequences = Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()})
    with load_context():
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32 if on_cpu else torch.bfloat16)
    recipe = GPTQModifier(targets="Linear", scheme=PEER_SCHEMES[job["format"]], ignore=PEER_IGNORES)
    began = time.perf_counter()
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=sequences,
        recipe=recipe,
        max_seq_length=length,
        num_calibration_samples=samples,
        batch_size=8 if on_cpu else 16,
        moe_calibrate_all_experts=False,
    )
    solving = time.perf_counter() - began
    model.save_pretrained(job["output"], save_compressed=True)
    return solving


def main() -> None:
    began, job = time.perf_counter(), json.loads(sys.argv[1])
    tools = {"mlaquant": ours, "self": ours_with_own_text, "peer": peer_without_data, "peer-gptq": peer_gptq}
    convert = tools[job["tool"]]
    convert(job, job["toy"], job.get("toy_data", {}))
    shutil.rmtree(job["output"])
    start_up = time.perf_counter() - began
    input(f"\n{READY}")
    ready = time.perf_counter()
    part = convert(job, job["source"], job.get("data", {}))
    seconds = time.perf_counter() - ready
    peak = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
    gpu = sys.modules["torch"].cuda.max_memory_allocated() / 2**30 if job["device"] != "cpu" else 0
    print(json.dumps({"start-up": start_up, "job": seconds, "part": part, "peak": peak, "gpu": gpu}))


if __name__ == "__main__":
    main()
