"""KL of the calibrated methods, from the files on disk: the tables in docs/benchmarks.md.

FOLDER holds models/tiny-mla and, in data/, python-calib.txt, python-eval.txt, wikitext2-valid.txt and
wikitext2-test.txt. Sequences have 512 tokens, and KL is measured on the first 16 of the evaluation text.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch

from mlaquant import quantize
from mlaquant.algorithms import calibrated, hessian, solver
from mlaquant.calibrate import passes, tokens
from mlaquant.formats import int4, nvfp4

SEQ_LEN = 512
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
INT4, EVERY = {"format": "int4", "group_size": 128}, {"scope": "all", "include": ["*kv_b_proj"]}
# Model, calibration text, sequences, settings
ROWS = {
    "int4": ("tiny-mla", "python-calib", 64, EVERY | INT4),
    "nvfp4": ("tiny-mla", "python-calib", 64, EVERY),
    "nvfp4-2": ("tiny-mla", "python-calib", 2, EVERY),
    "nvfp4-wikitext": ("tiny-mla", "wikitext2-valid", 64, EVERY),
    "experts": ("tiny-mla", "python-calib", 64, {}),
    "experts-2": ("tiny-mla", "python-calib", 2, {}),
    "granite-int4": (GRANITE, "wikitext2-valid", 32, {"scope": "all"} | INT4),
    "granite-nvfp4": (GRANITE, "wikitext2-valid", 32, {"scope": "all"}),
    "granite-experts": (GRANITE, "wikitext2-valid", 32, {}),
}


def sampled_labels(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    probabilities = logits[0].float().softmax(-1)
    labels = probabilities.multinomial(1, generator=generator)
    return probabilities.scatter_add(1, labels, -torch.ones_like(probabilities[:, :1]))[None]


def one_percent(estimate: hessian.HessianEstimate, more: float = 0) -> hessian.Hessian:
    return hessian.Hessian(estimate.matrix, torch.full_like(estimate.noise, 0.01 + more))


# Each takes one step out of the method.
WITHOUT = {
    "nothing": [],
    "scale-search": [(nvfp4.NVFP4, "gptq_candidates", (0,) * 8), (int4.INT4, "gptq_candidates", (1.0,) * 8)],
    "damping-by-data": [(hessian.HessianEstimate, "damped", one_percent)],
    "pooling": [(hessian.HessianEstimate, "blend", lambda estimate, pooled: estimate)],
    "output-feedback": [(calibrated, "solve", lambda weight, h, g, *rest: solver.solve(weight, h, None, *rest))],
    "logit-probe": [(passes, "logit_probe", sampled_labels)],
    "router-probe": [(calibrated, "ROUTER_PROBE", 0)],
    "probes": [(passes, "logit_probe", sampled_labels), (calibrated, "ROUTER_PROBE", 0)],
    "first_token_samples": [(tokens, "FIRST_TOKEN_SHARE", 0)],
}


def measure(folder: Path, row: str, **more: object) -> float:
    model, calibration, samples, settings = ROWS[row]
    data = {"calibration": folder / "data" / f"{calibration}.txt", "samples": samples, "seq_len": SEQ_LEN}
    with tempfile.TemporaryDirectory() as name:
        text, sequences = folder / "data" / ("wikitext2-test.txt" if model == GRANITE else "python-eval.txt"), 16
        if row == "granite-experts":  # the peer's figure is for these sequences
            text, sequences = Path(name, "end.txt"), 32
            text.write_bytes(data["calibration"].read_bytes()[-200_000:])
        protocol = {"validate": True, "eval_text": text, "eval_samples": sequences, "eval_seq_len": SEQ_LEN}
        source = model if model == GRANITE else folder / "models" / model
        return quantize(source, Path(name, "output"), **settings, **data, **protocol, **more).validation.kl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--methods", nargs="+", default=["gptq", "guided"])
    parser.add_argument("--without", nargs="+", default=["nothing"], choices=WITHOUT)
    parser.add_argument("--seeds", type=int, default=3, help="on tiny-mla; Granite gets one")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    print("| Row | Method | Without | KL by seed | Mean |\n|---|---|---|---|---|")
    for row in options.rows:
        seeds = range(1 if ROWS[row][0] == GRANITE else options.seeds)
        for method in options.methods:
            for step in options.without:
                with ExitStack() as stack:
                    for change in WITHOUT[step]:
                        stack.enter_context(patch.object(*change))
                    kls = [measure(options.folder, row, method=method, seed=x, device=options.device) for x in seeds]
                cells = [row, method, step, " ".join(f"{kl:.5f}" for kl in kls), f"{statistics.mean(kls):.5f}"]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
