"""Run every command on toys, and compare what it writes and prints with a recording.

    python scripts/pin_outputs.py WORK [--record] [--only TEXT]

It is for changes that must alter neither. The folder WORK keeps the toys and the recording. Figures depend on the
processor and the libraries' versions, so record before a change and compare after it, on one machine. Of a refusal,
only the exit code is kept.
"""

import argparse
import contextlib
import io
import json
import os
import random
import re
import shlex
import shutil
import sys
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", MLAQUANT_CACHE_GB="0", HF_HUB_OFFLINE="1", HF_TOKEN="")
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import xxhash

import mlaquant.cli.main
from tests.helpers import releases, toys

VARYING = re.compile(r".*seconds|.*_per_second|modified|touched|reference|libraries|free_.*")
DATA = "--calibration ../calibration.txt --samples 4 --seq-len 64 --trust-remote-code"
TEXT = "--text ../text.txt --samples 2 --seq-len 96 --trust-remote-code"
STEPS = "--decode-samples 2 --decode-tokens 3"
PROMPT = "--prompt 'river stone' --max-tokens 4 --trust-remote-code"
RECIPES = [
    "--method rtn --scope all --layout compressed-tensors",
    "--format int4 --scope mlp --group-size 64 --rest fp8",
    "--format int4 --method modelopt --include '*kv_b_proj' --include lm_head --exclude '*.experts'",
    "--method modelopt --quantize-mtp --rest bf16",
    "--recipe ktransformers",
    "--engine sglang --tp 2 --ep 2 --eplb",
    "--engine vllm --tp 16",
    f"--format int4 --method gptq --scope all {DATA}",
    f"--format nvfp4 --scope all --kv-cache fp8 {DATA}",
    f"--format nvfp4 --method rtn --layout modelopt --rest fp8 {DATA}",
    f"--format nvfp4 --method search --layout compressed-tensors --rest fp8 --kv-cache fp8 {DATA}",
]


def scenarios():
    """Commands that run in one fresh folder, by name."""
    for name in [*toys.FAMILIES, *(f"release-{x}" for x in releases.RELEASES)]:
        source = f"../{name}"
        choice = f"--format {releases.FOUR_BIT.get(name.removeprefix('release-'), 'nvfp4a16')}"
        yield (
            name,
            [
                f"plan {source} {choice}",
                f"check {source} --sample 0",
                f"quantize {source} a {choice}",
                f"quantize {source} b --format int4 --scope mlp --rest fp8 --method rtn --allow-unloadable",
                f"quantize {source} c --format nvfp4 --scope all --allow-unloadable {DATA}",
                "check a --tp 2 --ep 2 --eplb",
                "check c --thorough",
                f"validate c --reference {source} {TEXT} --max-kl 1",
                f"generate a {PROMPT}",
                "split a s --ranks 2",
                "rename a r --to deepseek_v3",
                "dequantize b d",
            ],
        )
    for number, recipe in enumerate(RECIPES):
        yield (
            f"recipe-{number}",
            [
                f"plan ../mtp {recipe}",
                f"quantize ../mtp a {recipe}",
                "check a --tp 2",
                f"validate a --reference ../mtp {TEXT}",
                f"generate a {PROMPT}",
                "quantize a b --format nvfp4a16 --layout compressed-tensors",
            ],
        )
    yield (
        "job",
        [
            f"quantize ../mtp a --method gptq {DATA} --eval-text ../text.txt --eval-seq-len 96 --max-kl 1 --ranks 2",
            "quantize ../mtp a",
            "quantize ../kimi_k2 b --rename-to deepseek_v3",
            "split a s --ranks 2 --redundant 2 --placement balanced",
            "merge s m",
            "check s",
            f"validate a --reference ../mtp {TEXT} {STEPS} --draft mtp --save-logits logits --min-top1 10%",
            f"validate a m --reference ../mtp {TEXT} --report r.html --junit j.xml --summary s.md --max-kl 0",
            f"validate a --reference ../mtp {TEXT} --baseline r.html --tasks --task-samples 2 --task-max-tokens 2",
            f"generate a {PROMPT} --draft mtp",
            f"generate a {PROMPT} --temperature 0.8 --top-k 5 --seed 1",
            "push a org/name --dry-run --require-gates",
            "push m org/name --dry-run",
        ],
    )


def make_inputs(work):
    for name in toys.FAMILIES:
        toys.make_toy(work / name, name)
    for name in releases.RELEASES:
        (work / f"release-{name}").mkdir()
        releases.make_release(work / f"release-{name}", name)
    toys.add_mtp_layer(toys.make_toy(work / "mtp"))
    words = ["river", "stone", "é", "42", "bridge\n", "(x)", "and", "水"]
    for seed, name in enumerate(("text.txt", "calibration.txt")):
        (work / name).write_text(" ".join(random.Random(seed).choices(words, k=400)))


def steady(value):
    if isinstance(value, dict):
        return {key: steady(x) for key, x in value.items() if not VARYING.fullmatch(key) and key != "error"}
    return list(map(steady, value)) if isinstance(value, list) else value


def run(command):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()):
        try:
            mlaquant.cli.main.main([*shlex.split(command), "--json"])
        except SystemExit as stopped:
            code = stopped.code
    return {"exit_code": code, "json": steady(json.loads(printed.getvalue().replace(str(Path.cwd()), ".")))}


def contents(path):
    if path.name.startswith("mlaquant") or path.name == "logits":
        return steady(json.loads(path.read_bytes()))
    return xxhash.xxh3_64_hexdigest(re.sub(rb"[\d :-]+ UTC", b"", path.read_bytes()).replace(bytes(Path.cwd()), b"."))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--only", default="", help="A regular expression for the scenarios' names.")
    options = parser.parse_args()
    work = options.work.resolve()
    if not (work / "text.txt").exists():
        make_inputs(work)
    recording = work / "pinned.json"
    pinned, changed = json.loads(recording.read_text()) if recording.exists() else {}, []
    for name, commands in scenarios():
        if not re.search(options.only, name):
            continue
        (folder := work / f"run-{os.getpid()}").mkdir()
        with contextlib.chdir(folder):
            found = {command: run(command) for command in commands}
            for path in sorted(Path().rglob("*")):
                if path.is_file():
                    found.setdefault(path.parts[0], {})[str(path)] = contents(path)
        shutil.rmtree(folder)
        digests = {key: xxhash.xxh3_64_hexdigest(json.dumps(x).encode()) for key, x in found.items()}
        if options.record:
            pinned[name] = digests
        elif differing := sorted({key for key, _ in digests.items() ^ pinned[name].items()}):
            changed.append(name)
            print(f"{name} differs in: {'; '.join(differing)}", flush=True)
        (work / f"{name}.{'recorded' if options.record else 'now'}.json").write_text(json.dumps(found, indent=1))
    if options.record:
        recording.write_text(json.dumps(pinned, indent=1) + "\n")
    sys.exit(f"Compare the .recorded.json and .now.json files in {work}." if changed else 0)


if __name__ == "__main__":
    main()
