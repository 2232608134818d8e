"""Load our outputs with vLLM's and SGLang's own loaders and with kt-kernel, on a CPU. Run scripts/setup-engines first.

SOURCE is a small DeepSeek-V3 checkpoint with an MTP layer. Exits 1 if an engine does not end up with what we stored,
or if a fault that was planted goes unnoticed.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from engines.compare import Rank, Reference
from engines.damage import exchange, remove

from mlaquant import quantize, split
from mlaquant.checkpoint.files import SPLIT_MANIFEST
from mlaquant.config.recipe_file import NAMED_RECIPES
from mlaquant.engines.split_rules import MOUNT

HERE = Path(__file__).resolve().parent
PYTHON = HERE.parent / ".venv-engines/bin/python"
ENGINES = ("vllm", "sglang", "kt_kernel")
MODELOPT, TENSORS = {"layout": "modelopt"}, {"layout": "compressed-tensors"}
W4A4 = {"format": "nvfp4"}
OUTPUTS = {path.stem: {"recipe": path.stem} for path in sorted(NAMED_RECIPES.glob("*.yaml"))} | {
    "nvfp4-all-compressed-tensors": TENSORS | {"scope": "all"},
    "w4a4-modelopt": W4A4 | MODELOPT,
    "w4a4-compressed-tensors": W4A4 | TENSORS,
    "w4a4-all-modelopt": W4A4 | MODELOPT | {"scope": "all"},
    "w4a4-all-compressed-tensors": W4A4 | TENSORS | {"scope": "all"},
    "fp8-rest-nvfp4": {"rest": "fp8"},
    "fp8-rest-int4": {"rest": "fp8", "format": "int4"},
    "fp8-rest-modelopt": W4A4 | MODELOPT | {"rest": "fp8"},
    "fp8-cache-modelopt": MODELOPT | {"kv_cache": "fp8"},
    "fp8-cache-compressed-tensors": TENSORS | {"kv_cache": "fp8"},
    "int4-mtp": {"format": "int4", "quantize_mtp": True},
}
SPLITS = {
    "linear": {},
    "replicated": {"redundant": 4, "eplb": True},
    "balanced": {"redundant": 4, "placement": "balanced"},
}
SPLIT_OUTPUT, RANKS = "w4a4-all-modelopt", 2
# kt-kernel prefers its AVX-512 kernels, which misread INT4 groups above 32 and refuse NVFP4.
KT_RUNS = {
    "ktransformers": ("RAWINT4", {}),
    "int4-smallest": ("RAWINT4", {"KT_RAWINT4_BACKEND": "avx2"}),
    "nvfp4-experts": ("NVFP4", {"KT_MXFP4_BACKEND": "avx2"}),
    "w4a4-modelopt": ("NVFP4", {"KT_MXFP4_BACKEND": "avx2"}),
}
KT_TOLERANCE = 0.03


@dataclass(frozen=True)
class Job:
    label: str
    arguments: dict
    judge: Callable[..., tuple[list[str], str]]
    """Gives the differences in an engine's result, and a remark."""
    expected: str | None = None
    """If set, there must be differences, and all must match this pattern."""


class Outputs:
    """Quantized checkpoints, each made when it is first asked for."""

    def __init__(self, source: str, text: str, work: Path) -> None:
        self.source, self.work, self.made = source, work, {}
        self.data = {"calibration": text, "samples": 2, "seq_len": 64}

    def __getitem__(self, name: str) -> Path:
        if name not in self.made:
            settings = OUTPUTS[name]
            data = self.data if settings.get("format") == "nvfp4" or "kv_cache" in settings else {}
            self.made[name] = quantize(self.source, self.work / name, method="rtn", **settings, **data)
        return self.work / name

    def copy(self, folder: Path) -> Path:
        return shutil.copytree(folder, Path(tempfile.mkdtemp(dir=self.work)), dirs_exist_ok=True)


def load_job(label, folder, whole, flags, rank=None, draft=False, expected=None) -> Job:
    rank = rank or Rank()

    def judge(parameters):
        return Reference(whole).differences(parameters, rank, draft), f"{len(parameters)} tensors"

    arguments = {"folder": str(folder), "flags": flags, "rank": rank.index, "ranks": rank.of, "draft": draft}
    return Job(label, arguments, judge, expected)


def server_jobs(engine: str, outputs: Outputs) -> Iterator[Job]:
    for name, settings in OUTPUTS.items():
        folder = outputs[name]
        flags = " ".join(outputs.made[name].engines[engine].flags).split()
        dropped = r"\.[kv]_scale was dropped" if engine == "vllm" and "kv_cache" in settings else None
        yield load_job(name, folder, folder, flags, expected=dropped)
        yield load_job(f"{name}, MTP", folder, folder, flags, draft=True)
        if engine == "sglang":
            # It folds unasked only with 256 experts. The flag lifts that condition, and not its check of the formats.
            yield load_job(f"{name}, may fold", folder, folder, [*flags, "--enforce-shared-experts-fusion"])

    whole = outputs[SPLIT_OUTPUT]
    experts = f"model.layers.{Reference(whole).architecture.layers - 1}.mlp.experts"
    for label, damage, expected in (
        ("a missing expert", partial(remove, prefix=f"{experts}.1."), r"experts\.1\."),
        ("two experts exchanged", partial(exchange, one=f"{experts}.0.", other=f"{experts}.1."), r"\.[01]\..* differs"),
    ):
        damage(folder := outputs.copy(whole))
        yield load_job(f"control: {label}", folder, whole, [], expected=expected)
    yield from split_jobs(engine, whole, outputs.work)


def split_jobs(engine: str, whole: Path, work: Path) -> Iterator[Job]:
    for name, settings in SPLITS.items():
        root = work / f"split-{name}"
        result = split(whole, root, ranks=RANKS, ranks_per_node=RANKS, **settings)
        if not (command := result.engines[engine].command):
            continue
        slots = json.loads((root / SPLIT_MANIFEST).read_text())["physical_to_logical"]
        words = shlex.split(command.partition(f" {MOUNT} ")[2])
        for rank in range(RANKS):
            folder, place = root / f"rank-{rank:02}", Rank(rank, RANKS, slots)
            label, flags = f"{name} split, rank {rank}", [word.replace(MOUNT, str(folder)) for word in words]
            if engine == "vllm" and "redundant" in settings:
                # For FlashInfer it keeps an input scale for every slot, and fills only an expert's first slot.
                usual = [flag for flag in flags if flag not in ("--moe-backend", "cutlass")]
                yield load_job(f"{label}, FlashInfer", folder, whole, usual, place, expected="input_scale was not")
            yield load_job(label, folder, whole, flags, place)
        label, lacking = f"control: {name} split, another rank's folder", r"experts.*(weight was not|decoded differs)"
        yield load_job(label, root / "rank-00", whole, flags, place, expected=lacking)


def kernel_jobs(outputs: Outputs) -> Iterator[Job]:
    architecture = Reference(outputs["ktransformers"]).architecture
    layer, tokens, batch = architecture.layers - 1, 2 * architecture.experts, outputs.work / "batch.pt"
    experts = f"model.layers.{layer}.mlp.experts"
    torch.manual_seed(0)
    inputs = torch.randn(tokens, architecture.hidden).bfloat16()
    routes = (torch.arange(tokens)[:, None] + torch.tensor([0, 3])) % architecture.experts
    weights = torch.rand(routes.shape)
    torch.save((inputs, routes, weights), batch)

    def judge(whole: Path, got: torch.Tensor) -> tuple[list[str], str]:
        matrices, wanted = Reference(whole).values, torch.zeros(inputs.shape)
        for token, (row, chosen, shares) in enumerate(zip(inputs.float(), routes.tolist(), weights, strict=True)):
            for expert, share in zip(chosen, shares, strict=True):
                gate, up, down = (matrices[f"{experts}.{expert}.{x}_proj.decoded"] for x in ("gate", "up", "down"))
                wanted[token] += share * down @ (torch.nn.functional.silu(gate @ row) * (up @ row))
        worst = float(((got.float() - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
        return [] if worst <= KT_TOLERANCE else ["the output differs"], f"worst token {worst:.2%} off"

    for name, (method, environment) in KT_RUNS.items():
        whole = outputs[name]
        arguments = {"method": method, "layer": layer, "batch": str(batch), "environment": environment}
        yield Job(name, arguments | {"folder": str(whole)}, partial(judge, whole))
        exchange(folder := outputs.copy(whole), f"{experts}.0.", f"{experts}.1.")
        label = f"control: {name}, two experts exchanged"
        yield Job(label, arguments | {"folder": str(folder)}, partial(judge, whole), "the output differs")


def run(engine: str, jobs: list[Job], work: Path) -> bool:
    """All jobs share one process, since importing an engine takes longer than they do."""
    results = {str(work / f"{engine}-{index}.pt"): job for index, job in enumerate(jobs)}
    listing, passed = work / f"{engine}.json", True
    listing.write_text(json.dumps({path: job.arguments for path, job in results.items()}))
    command = [PYTHON, HERE / "engines/worker.py", engine, listing]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout[-4000:]}\n{engine} ended with status {done.returncode}.")
    for path, job in results.items():
        result = torch.load(path)
        Path(path).unlink()
        if isinstance(result, str):
            good, remark = False, result
        else:
            found, remark = job.judge(result)
            unexpected = [x for x in found if not (job.expected and re.search(job.expected, x))]
            good = not unexpected and bool(found) == bool(job.expected)
            remark += f"; {len(found)} off, first: {(unexpected or found)[0]}" if found else ""
        verdict = "FAILED" if not good else "differs, as expected" if job.expected else "same"
        print(f"| {engine} | {job.label} | {verdict} | {remark} |", flush=True)
        passed &= good
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--text", default=HERE.parent / "mlaquant/data/smoke.txt", help="for input and KV scales")
    parser.add_argument("--engine", action="append", choices=ENGINES, help="repeatable; all by default")
    options = parser.parse_args()
    if not PYTHON.exists():
        sys.exit("Run scripts/setup-engines first.")
    print("| Engine | Checkpoint | Result | |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as work:
        outputs, passed = Outputs(options.source, options.text, Path(work)), True
        for engine in options.engine or ENGINES:
            jobs = kernel_jobs(outputs) if engine == "kt_kernel" else server_jobs(engine, outputs)
            passed &= run(engine, list(jobs), Path(work))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
