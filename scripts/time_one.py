"""One timed job in a process of its own, for bench_speed.py. It runs in the peer's environment too.

Start-up is the imports and the same job on a toy, which loads or compiles each tool's kernels.
"""

import json
import re
import shutil
import sys
import time
from pathlib import Path

began = time.perf_counter()
job = json.loads(sys.argv[1])

if job["tool"] == "mlaquant":
    from mlaquant import quantize

    def convert(source: str, output: str) -> None:
        size = {"group_size": 128} if job["format"] == "int4" else {}
        quantize(source, output, format=job["format"], method=job["method"], scope="all", device=job["device"], **size)
else:
    from llmcompressor import model_free_ptq

    def convert(source: str, output: str) -> None:
        ignore = ["lm_head", "model.embed_tokens", "re:.*gate$", "re:.*router.*", "re:.*kv_b_proj$"]
        scheme = "W4A16" if job["format"] == "int4" else "NVFP4A16"
        model_free_ptq(source, output, scheme=scheme, ignore=ignore, max_workers=job["workers"], device=job["device"])


convert(job["toy"], job["output"])
shutil.rmtree(job["output"])
ready = time.perf_counter()
convert(job["source"], job["output"])
seconds = time.perf_counter() - ready
peak = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
print(json.dumps({"start-up": ready - began, "job": seconds, "peak": peak}))
