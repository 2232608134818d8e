"""Time gptq, guided and llm-compressor's GPTQ on one checkpoint and one text, in one run. Linux only.

All quantize the same matrices (--scope all; INT4 at group 128), and are timed from the source's files to the output's.
Imports and the compiling of kernels are not timed. The methods sampled and streamed are guided with
--calibration self. The part is the making of that text, or the peer's `oneshot` alone.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from shutil import rmtree

import torch
from shapes import TOY, make_glm_flash, write_random_text
from time_one import Job

from mlaquant.utils.devices import resolve_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a folder, a Hub id, or 'glm-flash' for that shape with random weights")
    parser.add_argument("text", nargs="?", help="without it, random tokens")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--peer-python", default=".venv-peers/bin/python", help="see scripts/setup-peers")
    parser.add_argument("--formats", nargs="+", default=["nvfp4a16", "int4"])
    parser.add_argument("--methods", nargs="+", default=["gptq", "guided", "sampled", "streamed", "peer"])
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device = resolve_device(options.device)
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    print(f"{options.source}, {options.samples} x {options.seq_len} tokens; {card}, {os.cpu_count()} cores\n")
    print("| Job | Seconds | Of that, the part | Host, GiB | GPU, GiB |\n|---|---|---|---|---|")

    with tempfile.TemporaryDirectory() as name:
        work, source = Path(name), options.source
        make_glm_flash(work / "toy", 1, **TOY)
        if source == "glm-flash":
            make_glm_flash(source := work / "glm")
            torch.cuda.empty_cache()
        random = write_random_text(work / "random.txt", max(128, options.samples * options.seq_len))
        common = {
            "device": str(device),
            "source": source,
            "data": {"calibration": options.text or random, "samples": options.samples, "seq_len": options.seq_len},
            "toy": work / "toy",
            "toy_data": {"calibration": random, "samples": 2, "seq_len": 64},
        }
        for number_format in options.formats:
            jobs = {}
            for method in options.methods:
                python, tool = (options.peer_python, "peer-gptq") if method == "peer" else (sys.executable, "mlaquant")
                own = {"tool": tool, "format": number_format, "method": method, "output": work / method}
                if method in ("sampled", "streamed"):
                    own["tool"] = "self"
                if method == "sampled" and device.type == "cuda":  # the decode kernels are compiled for each shape
                    own |= {"toy": source, "toy_data": common["data"]}
                jobs[method] = Job(python, common | own)
            for job in jobs.values():
                job.ready()
            for method, job in jobs.items():
                got = job.run()
                rmtree(work / method)
                cells = " | ".join(f"{got[key]:.1f}" if got[key] else "" for key in ("job", "part", "peak", "gpu"))
                print(f"| {number_format}, {method} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
