"""Every kind of printed command, and those in the manual, through the engine's own argument parser.

A command must parse, name only registered parsers, and divide the model as was asked. The controls must not.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from itertools import product, zip_longest
from typing import NamedTuple

import psutil
from engines.cases import CASES, FAMILIES, FORMATS, Case, baseline
from engines.environment import HERE, environment
from engines.outputs import Outputs
from engines.results import Result

from mlaquant import plan, split
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import read_config

ENGINES = ("vllm", "sglang", "ktransformers")
SIZES = [(1, 1, False), (2, 1, False), (2, 2, False), (1, 2, False), (2, 4, False), (4, 2, False), (2, 2, True)]
"""--tp, --ep and --eplb."""
SPLITS = [
    {"ranks": 2, "tp": 2},
    {"ranks": 2, "tp": 2, "placement": "round-robin"},
    {"ranks": 8, "tp": 4, "redundant": 8, "ranks_per_node": 4},
    {"ranks": 2, "tp": 1, "eplb": True, "ranks_per_node": 1},
]
VARIABLES = {"MODEL": "/a model", "NODE": "1", "HEAD": "127.0.0.1", "VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1"}


class Command(NamedTuple):
    engine: str
    line: str
    asked: dict
    """The sizes that it must give, where known."""
    sound: bool = True


SGLANG = 'python -m sglang.launch_server --model-path "$MODEL"'
CONTROLS = [
    Command("vllm", 'vllm serve "$MODEL" --tp-size 2', {}, False),
    Command("vllm", 'vllm serve "$MODEL" --enable-auto-tool-choice --tool-call-parser deepseekv31', {}, False),
    Command("vllm", 'vllm serve "$MODEL" --reasoning-parser deepseek-v3', {}, False),
    Command("vllm", 'vllm serve "$MODEL" --tensor-parallel-size 4 --enable-expert-parallel', {"ep": 2}, False),
    Command("sglang", f"{SGLANG} --tool-call-parser deepseek_v31", {}, False),
    Command("sglang", f"{SGLANG} --tp-size 4 --ep-size 4", {"tp": 2}, False),
    Command("ktransformers", f"{SGLANG} --attn-dp-size 2", {}, False),
    Command("ktransformers", f"{SGLANG} --reasoning-parser mimo", {}, False),
]


def run(_: list[Case], outputs: Outputs) -> list[Result]:
    """It has no cell in the table, so it exits at a failure."""
    commands, failures = [*_planned(outputs), *_of_splits(outputs), *_in_the_manual(), *CONTROLS], 0
    for engine in ENGINES:
        own = list({repr(x): x for x in commands if x.engine == engine}.values())
        for command, found in zip(own, _parsed(engine, [x.line for x in own], outputs), strict=True):
            as_asked = "error" not in found and all(found.get(key, x) == x for key, x in command.asked.items())
            if as_asked != command.sound:
                failures += 1
                print(f"FAILED {engine}: {command.line}\n       asked for {command.asked}, got {found}")
        print(f"{engine}: {sum(x.sound for x in own)} commands and {sum(not x.sound for x in own)} controls tried")
    if failures:
        sys.exit(1)
    return []


def _printed(verdicts: dict, tp: int = 1, ep: int = 1, eplb: bool = False, nodes: int = 1) -> Iterator[Command]:
    asked = {"tp": tp, "ep": ep, "expert_tp": max(tp // ep, 1), "eplb": eplb, "nodes": nodes}
    asked["cores"] = psutil.cpu_count(logical=False)
    return (Command(engine, line, asked) for engine in ENGINES if (line := verdicts[engine].command))


def _planned(outputs: Outputs) -> Iterator[Command]:
    """Each format at each size, and each family with each of its parsers."""
    source = outputs.source(CASES["nvfp4-draft"])
    for (_, options), (tp, ep, eplb) in product(FORMATS.values(), SIZES):
        yield from _printed(
            plan(source, **options, method="rtn", tp=tp, ep=ep, eplb=eplb, allow_unloadable=True).engines, tp, ep, eplb
        )
    (folder := outputs.work / "templates").mkdir(exist_ok=True)
    for name in ("deepseek_v3", *FAMILIES):
        source = outputs.source(baseline(name))
        config, family = shutil.copy(source / "config.json", folder), read_config(locate(source))[1].family
        for parsers in zip_longest(*family.parsers):
            (folder / "chat_template.jinja").write_text(" ".join(x for y in parsers if y for x in y.markers))
            for format in ("nvfp4a16", "int4"):
                yield from _printed(plan(config, format=format, method="rtn", allow_unloadable=True).engines)


def _of_splits(outputs: Outputs) -> Iterator[Command]:
    for case, options in product(("int4", "w4a4"), SPLITS):
        result = split(outputs[CASES[case]].folder, root := outputs.work / "a split", **options)
        shutil.rmtree(root)
        ranks, eplb = options["ranks"], options.get("eplb", False)
        for command in _printed(result.engines, options["tp"], ranks, eplb, len(result.folders) - ranks):
            # vLLM has replicas only under EPLB.
            needs_eplb = {"eplb": True} if command.engine == "vllm" and "redundant" in options else {}
            yield command._replace(asked=command.asked | needs_eplb)


def _in_the_manual() -> Iterator[Command]:
    for page in [HERE.parents[1] / "README.md", *HERE.parents[1].glob("docs/*.md")]:
        text = page.read_text().replace("\\\n", " ")
        for line in re.findall(
            r"^[ $]*((?:\w+=\S+ )*(?:vllm serve|python -m sglang\.launch_server) .*?)&?$", text, re.M
        ):
            yield Command(
                "vllm" if "vllm serve" in line else "ktransformers" if "--kt-" in line else "sglang", line, {}
            )


def _words(line: str) -> list[str]:
    """As the shell would hand them to the program."""
    script = (
        f'show() {{ printf "%s\\0" "$@"; }}; vllm() {{ show vllm "$@"; }}; python() {{ show python "$@"; }}; {line}'
    )
    printed = subprocess.check_output(["sh", "-uc", script], env=os.environ | VARIABLES, text=True)
    return printed.split("\0")[:-1]


def _parsed(engine: str, lines: list[str], outputs: Outputs) -> list[dict]:
    (file := outputs.work / f"commands-{engine}.json").write_text(json.dumps(list(map(_words, lines))))
    worker = [environment(engine) / "bin/python", "-m", "engines.arguments", engine, file]
    subprocess.run(worker, env=os.environ | VARIABLES, check=True)
    return json.loads(file.read_text())
