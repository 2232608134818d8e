"""Time the calibrated methods on one MoE layer at real size, from FP8 files to the output. Linux only.

The weights and tokens are random, and the vocabulary has 4096 entries, so that the layer is all that counts. Each job
runs in a process of its own, after the same job on a toy, which does the imports and compiles the kernels. They
start up together, and are timed in turn.
A job is `gptq` or `guided`, or one of them with a limit for --max-memory, such as `guided@24GiB`. A job that needs more
fails, and the exit code is then 1.
"""

import argparse
import json
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from shutil import rmtree

import torch
from layers import DEFAULT, LAYERS, index_buffers, layer_config
from safetensors.torch import save_file
from shapes import save_number_tokenizer, write_random_text
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.core_model_loading import revert_weight_conversion

from mlaquant import quantize
from mlaquant.algorithms import calibrated, solver
from mlaquant.calibrate import experts, layer, passes
from mlaquant.formats import fp8
from mlaquant.quantization import pipeline
from mlaquant.utils.devices import resolve_device

TOY = {"hidden_size": 640, "moe_intermediate_size": 128, "n_routed_experts": 16, "num_attention_heads": 2}
TOY |= {"num_key_value_heads": 2, "n_group": 4, "topk_group": 2}
EXPERTS_IN_SHARD = 32
# Each phase is timed without the phases inside it.
PHASES = [
    (passes.Calibration, "solve", "embeddings, head, other weights, saved rows"),
    (layer.LayerPass, "forward", "attention and shared expert"),
    (layer.LayerPass, "backward", "attention and shared expert"),
    (experts.RoutedExperts, "run", "waiting for the experts to be read"),
    (experts.RoutedExperts, "_run_chunk", "running the experts"),
    (experts.RoutedExperts, "_layer_hessians", "Hessians"),
    (calibrated.ExpertStatistics, "add", "Hessians"),
    (calibrated.ExpertStatistics, "solve", "blending, ordering and packing"),
    (solver, "factor", "Cholesky"),
    (solver, "_by_columns", "feedback between tiles"),
    (solver, "_by_diagonals", "feedback between tiles"),
    (solver, "gptq_block", "the gptq_block kernel"),
    (pipeline.OpenStage, "feed", "handing results to the writer"),
]


def make_layer(folder: Path, device: torch.device, in_fp8: bool, model: str, toy: bool) -> None:
    """Under the names that transformers saves. Only DeepSeek V3's attention and shared expert are in FP8 too."""
    torch.manual_seed(0)
    config = layer_config(model, TOY if toy else {})
    with torch.device("meta"):
        built = (AutoModelForCausalLM if model == DEFAULT else AutoModelForImageTextToText).from_config(config)
    shards, whole = defaultdict(dict), index_buffers(built)
    for name, tensor in revert_weight_conversion(built, built.state_dict()).items():
        part = re.search(r"\.experts\.(\d+)\.|\.shard_(\d+)\.", name)
        shards[part and (part.lastindex, int(part[part.lastindex]) // EXPERTS_IN_SHARD)][name] = tensor.shape

    folder.mkdir()
    index = {}
    for number, shard in enumerate(shards.values()):
        tensors, file = {}, f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        for name, shape in shard.items():
            values = torch.randn(shape, device=device) * (1 if "embed" in name else shape[-1] ** -0.5)
            if (buffer := whole.get(name.rpartition(".")[2])) is not None:
                tensors[name] = buffer
            elif len(shape) == 1:
                tensors[name] = torch.zeros(shape) if "bias" in name else torch.ones(shape).bfloat16()
            elif in_fp8 and "_proj" in name and (model == DEFAULT or ".experts." in name):
                tensors[name], tensors[f"{name}_scale_inv"] = (x.contiguous().cpu() for x in fp8.encode_blocks(values))
            else:
                tensors[name] = values.bfloat16().cpu()
        save_file(tensors, folder / file, {"format": "pt"})
        index |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    fields = config.to_dict() | {"architectures": [type(built).__name__], "num_nextn_predict_layers": 0}
    if in_fp8:
        blocks = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
        fields["quantization_config"] = blocks
    (folder / "config.json").write_text(json.dumps(fields))
    save_number_tokenizer(folder)


class Phases:
    """On a GPU it notes events in the stream, so that timing makes nothing wait."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu, self._stack, self._marks = device.type == "cuda", ["start-up, flushing and hashing"], []
        self._began = self._printed = time.perf_counter()
        self._mark()
        for owner, name, phase in PHASES:
            setattr(owner, name, self._timed(getattr(owner, name), phase))

    def seconds(self) -> dict[str, float]:
        self._mark()
        if self._on_gpu:
            torch.cuda.synchronize()
        totals = defaultdict(float)
        for (phase, start), (_, end) in zip(self._marks, self._marks[1:], strict=False):
            totals[phase] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
        return totals

    def _mark(self) -> None:
        moment = torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter()
        if self._on_gpu:
            moment.record()
        self._marks.append((self._stack[-1], moment))

    def _timed(self, function, phase: str):
        def timed(*args, **kwargs):
            now, reading = time.perf_counter(), function.__name__ == "_run_chunk"
            if (len(self._stack) < 3 and function.__name__ != "feed") or (reading and now - self._printed > 5):
                which = f"experts {args[2][0]} to {args[2][-1]}" if reading else function.__qualname__
                print(f"  {now - self._began:5.1f} s: {which}", flush=True)
                self._printed = now
            self._stack.append(phase)
            self._mark()
            try:
                return function(*args, **kwargs)
            finally:
                self._stack.pop()
                self._mark()

        return timed


def one_job(work: Path, job: str, options: argparse.Namespace, device: torch.device) -> None:
    method, _, limit = job.partition("@")
    settings = {"method": method, "format": options.format, "calibration": work / "text.txt", "device": str(device)}
    output = work / f"output-{os.getpid()}"
    quantize(work / "toy", output, **settings, samples=2, seq_len=options.seq_len)
    rmtree(output)
    torch.cuda.empty_cache()
    (work / f"ready-{job}").touch()
    input()
    os.sync()  # so that no job pays for another's writes
    for path in (work / "source").glob("*.safetensors") if options.cold else ():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    print(f"{job}:", flush=True)
    logging.basicConfig(format="  %(message)s", stream=sys.stdout)
    logging.getLogger("mlaquant").setLevel(logging.INFO)
    began, phases = time.perf_counter(), Phases(device)
    settings |= {"samples": options.samples, "seq_len": options.seq_len, "max_memory": limit or None}
    result = quantize(work / "source", output, **settings)
    seconds = time.perf_counter() - began
    for phase, spent in sorted(phases.seconds().items(), key=lambda item: -item[1]):
        print(f"  {spent:6.2f} s  {phase}")
    host = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
    gpu = torch.cuda.max_memory_reserved(device) / 2**30 if device.type == "cuda" else 0
    print(f"  {result.output_bytes / 1e9:.2f} GB written; {result.calibration}; fallbacks: {result.fallbacks}")
    print(f"{job}: {seconds:.1f} s, host {host:.1f} GiB, GPU {gpu:.1f} GiB reserved\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["gptq", "guided", "gptq@24GiB", "guided@24GiB"])
    parser.add_argument("--model", choices=LAYERS, action="append", help=f"repeatable; {DEFAULT} by default")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--format", default="nvfp4a16")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--bf16", action="store_true", help="a BF16 source, twice as large")
    parser.add_argument("--cold", action="store_true", help="drop the source from the page cache before each job")
    parser.add_argument("--toy", action="store_true", help="a small layer, to try the script")
    parser.add_argument("--folder", help="for the 45 GB of files; the default is the temporary folder")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    device = resolve_device(options.device)
    if options.inside:
        return one_job(options.inside, os.environ["BENCH_JOB"], options, device)
    passed = [one_layer(model, options, device) for model in options.model or [DEFAULT]]
    sys.exit(not all(passed))


def one_layer(model: str, options: argparse.Namespace, device: torch.device) -> bool:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        work, began = Path(name), time.perf_counter()
        make_layer(work / "toy", device, not options.bf16, model, toy=True)
        write_random_text(work / "text.txt", options.samples * options.seq_len)
        command = [sys.executable, __file__, *sys.argv[1:], "--inside", name]
        jobs = {
            x: subprocess.Popen(command, env=os.environ | {"BENCH_JOB": x}, stdin=subprocess.PIPE)
            for x in dict.fromkeys(options.jobs)
        }
        make_layer(work / "source", device, not options.bf16, model, options.toy)
        torch.cuda.empty_cache()
        size = sum(path.stat().st_size for path in (work / "source").iterdir()) / 1e9
        print(f"{model} on {card}, {os.cpu_count()} cores; {options.samples} x {options.seq_len} tokens")
        print(f"Made {size:.2f} GB in {time.perf_counter() - began:.0f} s\n", flush=True)
        while any(job.poll() is None and not (work / f"ready-{x}").exists() for x, job in jobs.items()):
            time.sleep(0.1)
        for job in jobs.values():
            job.communicate(b"go\n")
            for path in work.glob("output*"):
                rmtree(path)
        return not any(job.returncode for job in jobs.values())


if __name__ == "__main__":
    main()
