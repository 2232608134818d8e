"""transformers with compressed-tensors, in this process. Its answers must be those of the dequantized output."""

from collections.abc import Iterator
from itertools import filterfalse

import torch
import transformers
from engines.cases import Case
from engines.contents import TOWER
from engines.outputs import Outputs
from engines.results import Result

from mlaquant import dequantize
from tests.helpers.oracles import relative_error
from tests.helpers.toys import json_of

TOKENS = torch.arange(1, 65)[None]
LOADING = {"dtype": torch.bfloat16, "output_loading_info": True, "trust_remote_code": False}
SHARE = 0.1
"""Of the quantization's own error, by which the packed model may differ from the dequantized one."""


def run(cases: list[Case], outputs: Outputs) -> Iterator[Result]:
    """Only INT4 is tried, since it loads no NVFP4 rightly, and only on one rank."""
    transformers.logging.set_verbosity_error()
    for case in (case for case in cases if case.is_for("transformers")):
        if case.options.get("format") == "int4" and case.options.keys() <= {"format", "scope"} and not case.split:
            try:
                fault = difference(case, outputs)
            except Exception as error:  # whatever transformers raises is its answer
                fault = f"{type(error).__name__}: {error}".splitlines()[0][:160]
            yield Result("transformers", case.name, "served", not fault, note=fault)


def difference(case: Case, outputs: Outputs) -> str:
    folder, plain = outputs[case].folder, outputs.work / f"{case.name}-dequantized"
    dequantize(folder, plain, device="cpu", overwrite=True)
    config = json_of(folder / "config.json")
    auto = transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    model_class = getattr(transformers, config["architectures"][0], auto)
    logits = []
    for path in (folder, plain, outputs.source(case)):
        model, report = model_class.from_pretrained(path, ignore_mismatched_sizes=True, **LOADING)
        lost = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
        if missing := sorted(filterfalse(TOWER.search, lost)):
            return f"{missing[0]} was not loaded"
        with torch.no_grad():
            logits.append(model(input_ids=TOKENS, use_cache=False).logits)
    got, expected, original = logits
    return "" if relative_error(got, expected) < SHARE * relative_error(original, expected) else "It answers wrongly"
