"""KL against bytes: formats chosen by layer, beside uniform formats and layers that are upgraded in their order.

FOLDER is as for bench_calibration.py, whose texts and amounts these are. WORK keeps what is done, for a second run.

One `quantize --max-size` measures the losses. `guided` solves a matrix alike whatever the others' formats are, so one
more pass then solves each in all the formats that the rows need, and the rows are put together from those. The times
are right only with OMP_NUM_THREADS=1.
"""

import argparse
import json
import logging
import shutil
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from unittest.mock import patch

import torch
from bench_calibration import EVERY, GRANITE, SEQ_LEN

from mlaquant import plan, quantize, validate
from mlaquant.algorithms import calibrated, solver
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.formats.packing import Quantized
from mlaquant.formats.registry import labelled_scheme
from mlaquant.quantization import measuring, steps

# Calibration text, sequences, evaluation text, and what is quantized beside the scope
MODELS = {
    "tiny-mla": ("python-calib", 64, "python-eval", {"include": EVERY["include"]}),
    "granite": ("wikitext2-valid", 32, "wikitext2-test", {}),
}
LADDER = ("int3-g128", "int4-g128", "nvfp4a16", "int5-g128", "int6-g128")
EVAL_SAMPLES = 16


def uniform(label: str) -> dict:
    scheme = labelled_scheme(label)
    sized = {"group_size": scheme.group_size} if label != scheme.name else {}
    return {"format": scheme.name, "scope": "all", "layout": "compressed-tensors"} | sized


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def rows_for(source: str, common: dict, measured: Path) -> dict[str, dict]:
    """Each row's settings and, where there is one, its predicted KL."""
    groups = sorted(Manifest.load(measured).sensitivity.losses, key=lambda group: int(group.split(".")[2]))
    layers, rows = int(groups[-1].split(".")[2]) + 1, {}

    def add(name: str, settings: dict, engines: tuple[list[str], ...]) -> None:
        rows[name], size = settings, plan(source, **settings, **common).output_bytes
        for engine in engines:
            fit = plan(source, max_size=size, sensitivity=measured, engine=engine, **common).choices[0]
            rows[f"by layer{' for vLLM' * bool(engine)}, as large as {name}"] = fit.settings | {"kl": fit.predicted_kl}

    for low, high in zip(LADDER, [*LADDER[1:], None], strict=True):
        add(low, uniform(low), {"nvfp4a16": (["vllm"], []), "int4-g128": (["vllm"],)}.get(low, ()))
        if high and low != "int4-g128":
            first = {group: high for group in groups if int(group.split(".")[2]) < layers // 2}
            add(f"{low} with half of the layers in {high}", uniform(low) | {"layer_format": first}, (["vllm"],))
    first = {group: "int8-g128" for group in groups if int(group.split(".")[2]) < layers // 4}
    add("nvfp4a16 with a quarter of the layers in int8-g128", uniform("nvfp4a16") | {"layer_format": first}, ([],))
    return rows


class SolvedOnce:
    """Stands in for the rounding of `rtn` and for `guided`'s solver. A matrix is known by its first row."""

    def __init__(self) -> None:
        self.wanted, self.solved, self.extra_seconds = defaultdict(set), {}, 0

    @staticmethod
    def keys(weight: torch.Tensor) -> list[bytes]:
        return [row.float().cpu().numpy().tobytes() for row in weight[:, 0]]

    def note(self, weight, amax, gain, scheme, *others, rounding=steps.quantize_batch) -> Quantized:
        for key in self.keys(weight):
            self.wanted[key].add(scheme.label)
        return rounding(weight, amax, gain, scheme, *others)

    def solve(self, weight, inputs, outputs, scheme, fallbacks) -> Quantized:
        keys = self.keys(weight)
        for label in self.wanted[keys[0]] | {scheme.label}:
            began = time.thread_time()
            result = solver.solve(weight, inputs, outputs, labelled_scheme(label), fallbacks)
            self.extra_seconds += (time.thread_time() - began) * (label != scheme.label)
            self.solved |= {(key, label): [x[index].cpu() for x in result] for index, key in enumerate(keys)}
        return self.look_up(weight, None, None, scheme)

    def look_up(self, weight, amax, gain, scheme, *_) -> Quantized:
        solved = (self.solved[key, scheme.label] for key in self.keys(weight))
        codes, scales, global_scales = map(torch.stack, zip(*solved, strict=True))
        return Quantized(codes.to(weight.device), scales.to(weight.device), global_scales)


def measure_only(source: str, folder: Path, common: dict, data: dict) -> float:
    """The processor time of a job's measuring pass. `folder` gets an output by `rtn` that holds the losses."""
    size = plan(source, **uniform("nvfp4a16"), **common).output_bytes
    found, began, measure = [], time.process_time(), measuring.measure

    def and_stop(*arguments):
        found.append(measure(*arguments))
        raise KeyboardInterrupt

    with patch.object(measuring, "measure", and_stop), suppress(KeyboardInterrupt):
        quantize(source, folder, max_size=size, engine=["vllm"], **common, **data)
    seconds, (sensitivity,) = time.process_time() - began, found
    quantize(source, folder, method="rtn", **common)
    replace(Manifest.load(folder), sensitivity=sensitivity).save(folder)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="tiny-mla", choices=MODELS)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rows", nargs="+", default=["*"], metavar="GLOB", help="of the rows' names")
    parser.add_argument("--eval-samples", type=int, default=EVAL_SAMPLES, help="another number needs another WORK")
    options = parser.parse_args()
    calibration, samples, text, common = MODELS[options.model]
    common = common | {"allow_unloadable": True}
    source = GRANITE if options.model == "granite" else str(options.folder / "models" / options.model)
    data = {"calibration": options.folder / "data" / f"{calibration}.txt", "samples": samples, "seq_len": SEQ_LEN}
    work, device = options.work, {"device": options.device}
    logging.getLogger("mlaquant").setLevel(logging.ERROR)  # the rows that stand in as `rtn` would be warned of
    work.mkdir(parents=True, exist_ok=True)

    if not Manifest.load(work / "measured"):
        seconds = measure_only(source, work / "measured", common | device, data)
        print(f"Processor seconds of the measuring pass: {seconds:.0f}", flush=True)
    rows, once = rows_for(source, common, work / "measured"), SolvedOnce()
    rows = {name: x for name, x in rows.items() if any(fnmatch(name, glob) for glob in options.rows)}
    predicted = {name: settings.pop("kl", None) for name, settings in rows.items()}
    common = common | device

    def write(name: str, stand_in) -> Path:
        with patch.object(steps, "quantize_batch", stand_in):
            shutil.rmtree(work / "row", ignore_errors=True)
            return Path(quantize(source, work / "row", method="rtn", **rows[name], **common).output)

    stored = work / "rows.json"
    results = json.loads(stored.read_text()) if stored.exists() else {}
    if todo := [name for name in rows if name not in results]:
        for name in todo:
            write(name, once.note)
        shutil.rmtree(work / "row")
        began = time.process_time()
        with patch.object(calibrated, "solve", once.solve):
            quantize(source, work / "row", **uniform("nvfp4a16"), **common, **data)
        print(f"Processor seconds of guided: {time.process_time() - began - once.extra_seconds:.0f}", flush=True)
    for name in todo:
        protocol = {"text": options.folder / f"data/{text}.txt", "samples": options.eval_samples, "seq_len": SEQ_LEN}
        found = validate(
            folder := write(name, once.look_up), reference=source, cache=work / "cache", **protocol, **device
        )
        results[name] = size_of(folder), found.kl, found.kl_standard_error
        stored.write_text(json.dumps(results, indent=1))

    print("| Row | Bytes | KL | Standard error | Predicted |\n|---|---|---|---|---|")
    for name, guess in predicted.items():
        size, kl, error = results[name]
        print(f"| {name} | {size:,} | {kl:.3g} | {error:.2g} | {f'{guess:.3g}' if guess else ''} |")


if __name__ == "__main__":
    main()
