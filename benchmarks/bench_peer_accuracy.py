"""KL and size of the peers' outputs over a few of their settings, under the protocol of bench_calibration.py.

FOLDER is as there. `validate` measures every row. The first row of a model is ours, by `search`, and the last column
names the tensors that only one of the two quantizes. After peers that choose formats by layer come our choices within
the fewest of their bytes, for vLLM and for both engines.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from bench_budget import size_of
from bench_calibration import GRANITE, ROWS, SEQ_LEN
from huggingface_hub import snapshot_download

from mlaquant import quantize, validate
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import Checkpoint, open_checkpoint

SAME_TENSORS = "--pure --token-embedding-type bf16"
SHORT = {"reobserve_weights": False, "batch_size": 2, "num_epochs": 6, "layers": 4}
# Tool, settings
PEERS = {
    "gptq": ("qad", {"start": "gptq", "num_epochs": 0, "batch_size": 2}),
    "qad-defaults": ("qad", {"start": "rtn", "observer": "memoryless_minmax", "num_epochs": 1}),
    "qad-rtn-3e-5-by-layer": ("qad", SHORT | {"start": "rtn", "lr": 3e-5, "layers": 1}),
    "qad-rtn-2e-4": ("qad", SHORT | {"start": "rtn", "lr": 2e-4}),
    "qad-gptq-5e-5": ("qad", SHORT | {"start": "gptq", "lr": 5e-5}),
    "qad-gptq-2e-4": ("qad", SHORT | {"start": "gptq", "lr": 2e-4}),
    "qad-gptq-long": ("qad", SHORT | {"start": "gptq", "lr": 5e-5, "num_epochs": 24}),
    "autoround-defaults": ("autoround", {"iters": 200}),
    "autoround-extended": ("autoround", {"iters": 200, "enable_alg_ext": True}),
    "autoscheme": ("autoscheme", {"bits": 4.5, "iters": 200}),
    "autoscheme-best": ("autoscheme", {"bits": 4.5, "iters": 1000}),
    "autoquantize": ("autoquantize", {"bits": 4.5, "method": "gradient"}),
    "autoquantize-kl": ("autoquantize", {"bits": 4.5, "method": "kl_div"}),
    "autoquantize-shapley": ("autoquantize", {"bits": 4.5, "method": "aumann_shapley"}),
    "autoquantize-awq": ("autoquantize", {"bits": 4.5, "method": "aumann_shapley", "awq": True}),
    "q4_k_m": ("llama.cpp", "Q4_K_M"),
    "q4_k": ("llama.cpp", f"{SAME_TENSORS} Q4_K_M"),
    "iq4_nl": ("llama.cpp", f"{SAME_TENSORS} IQ4_NL"),
}


def quantized_bytes(folder: Path, source: Checkpoint) -> Counter[str]:
    """What the quantized tensors take with their scales, by their names in the source."""
    if (folder / "stored.json").exists():
        return Counter(json.loads((folder / "stored.json").read_text()))
    sizes = Counter()
    for name, weight in open_checkpoint(locate(folder)).weights.items():
        if len(weight.parts) > 1:
            sizes[source.weights[name].name] += sum(part.nbytes for part in weight.parts)
    return sizes


def run_peer(name: str, python: str, source: Path, work: Path, text: Path, samples: int) -> str:
    tool, settings = PEERS[name]
    script, *words = (
        ("peer_gguf.py", settings) if tool == "llama.cpp" else ("peer_calibrate.py", tool, json.dumps(settings))
    )
    with (work / f"{name}.log").open("w") as log:
        command = [python, Path(__file__).with_name(script), *words, source, work / name, text, str(samples)]
        subprocess.run(command, stdout=log, stderr=log, check=True)
    return name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=["tiny-mla", "granite"], default="tiny-mla")
    parser.add_argument("--rows", nargs="*", choices=PEERS, help="by default, all of the model's")
    parser.add_argument("--peer-python", default=".venv-peers/bin/python", help="see scripts/setup-peers")
    parser.add_argument("--jobs", type=int, default=1, help="peers to run at once, for tiny-mla")
    parser.add_argument("--work", type=Path, help="keep the outputs and logs here")
    options = parser.parse_args()
    granite, data = options.model == "granite", options.folder / "data"
    _, calibration, samples, settings = ROWS["granite-nvfp4" if granite else "nvfp4"]
    source = Path(snapshot_download(GRANITE)) if granite else options.folder / "models/tiny-mla"
    text, original = data / ("wikitext2-test.txt" if granite else "python-eval.txt"), open_checkpoint(locate(source))
    rows = [x for x in PEERS if (PEERS[x][0] == "llama.cpp") == granite] if options.rows is None else options.rows
    calibrating, budgets = {"calibration": data / f"{calibration}.txt", "samples": samples, "seq_len": SEQ_LEN}, []

    def report(name: str) -> int:
        loss = validate(work / name, source, text=text, samples=16, seq_len=SEQ_LEN)
        sizes, ours = (quantized_bytes(work / x, original) for x in (name, "search"))
        rest = sum(x.nbytes for x in original.weights.values() if x.name not in sizes)
        cells = [name, f"{loss.kl:.5f}", f"{loss.kl_standard_error:.5f}", f"{sizes.total():,}"]
        cells += [f"{sizes.total() + rest:,}", " ".join(sorted(sizes.keys() ^ ours.keys()))]
        print(f"| {' | '.join(cells)} |", flush=True)
        return sizes.total() + rest

    def choose(size: int) -> None:
        """The first job measures the losses for both."""
        for name, engines, measured in ("ours for vLLM", ["vllm"], None), ("ours", [], work / "ours for vLLM"):
            quantize(
                source, work / name, max_size=size, engine=engines, sensitivity=measured, **settings, **calibrating
            )
            report(name)

    print("| Row | KL | Standard error | Quantized bytes | With the rest | Differs in |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1 if granite else options.jobs) as pool:
        work = options.work or Path(scratch)
        work.mkdir(exist_ok=True)
        arguments = options.peer_python, source, work, calibrating["calibration"], samples
        runs = [pool.submit(run_peer, name, *arguments) for name in rows]
        quantize(source, work / "search", method="search", **settings)
        headers = size_of(work / "search") - report("search")
        for run in as_completed(runs):
            if run.exception():
                print(run.exception(), file=sys.stderr)
                continue
            size = report(name := run.result())
            if "bits" in PEERS[name][1]:
                budgets.append(size + headers)
        if budgets:
            choose(min(budgets))
    sys.exit(any(run.exception() for run in runs))


if __name__ == "__main__":
    main()
