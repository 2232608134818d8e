"""KL with no data, by search and by guided on the model's own text: the table in docs/benchmarks.md.

FOLDER is that of bench_calibration.py. The model writes 64 sequences of 512 tokens, and KL is measured on the first 16
of each evaluation text.
"""

import argparse
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from bench_calibration import EVERY, GRANITE, INT4

from mlaquant import quantize, validate
from mlaquant.quantization.own_text import OwnText, Written

SAMPLES, SEQ_LEN = 64, 512
ROWS = {
    "nvfp4": ("tiny-mla", ["python-eval"], EVERY),
    "experts": ("tiny-mla", ["python-eval"], {}),
    "granite-nvfp4": (GRANITE, ["wikitext2-test", "python-eval"], {"scope": "all"}),
    "granite-int4": (GRANITE, ["wikitext2-test", "python-eval"], {"scope": "all"} | INT4),
}
WAYS = ["search", "sampled", "streamed"]


def kept_in(path: Path, write=OwnText.write):
    """The text does not depend on the format, so the rows of one model share it."""

    def kept(own: OwnText, way: str, *rest: object) -> Written:
        if not path.exists():
            torch.save(write(own, way, *rest).ids, path)
        return Written(torch.load(path), way)

    return patch.object(OwnText, "write", kept)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS)
    parser.add_argument("--ways", nargs="+", default=WAYS, choices=WAYS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--samples", type=int, default=SAMPLES, help="each needs a --keep folder of its own")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the texts and the outputs for another run")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    print("| Row | Way | Seed | Text | KL | Standard error | Worst sequence | Lost sinks |\n|" + "---|" * 8)
    with tempfile.TemporaryDirectory() as name:
        (kept := options.keep or Path(name)).mkdir(parents=True, exist_ok=True)
        for row, way, seed in ((x, y, z) for z in options.seeds for x in options.rows for y in options.ways):
            model, texts, settings = ROWS[row]
            source = model if model == GRANITE else options.folder / "models" / model
            own = {"calibration": "self", "self_text": way, "seed": seed}
            own |= {"samples": options.samples, "seq_len": SEQ_LEN}
            method, output = {"method": way} if way == "search" else own, kept / f"{row}-{way}-{seed}"
            with kept_in(kept / f"{Path(model).name}-{way}-{seed}.pt"):
                quantize(source, output, device=options.device, **settings, **method)
            for text in texts:
                path = options.folder / "data" / f"{text}.txt"
                got = validate(output, source, text=path, samples=16, seq_len=SEQ_LEN, device=options.device)
                kls = (f"{x:.5f}" for x in (got.kl, got.kl_standard_error, got.kl_worst_window))
                sinks = "" if got.lost_sinks is None else f"{got.lost_sinks:.1%}"
                print(f"| {' | '.join([row, way, str(seed), text, *kls, sinks])} |", flush=True)


if __name__ == "__main__":
    main()
