"""Whatever a file or a name holds, the parsers that we wrote give a result or one of our errors."""

import json
import shutil
from dataclasses import asdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

import mlaquant
from mlaquant import Gates, InputError
from mlaquant.checkpoint.headers import read_header
from mlaquant.checkpoint.location import Location, locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.checkpoint.split_reader import open_model, open_rank
from mlaquant.data.columns import USUAL_COLUMNS
from mlaquant.data.files import read_rows
from mlaquant.data.records import read_records
from mlaquant.data.sources import find_source
from mlaquant.engines.check.shards import read_contents
from mlaquant.eval.store.baseline import Baselines
from mlaquant.eval.store.evidence import recorded_evidence
from mlaquant.eval.tasks.files import read_problems
from mlaquant.hub.model_card import card_to_publish
from mlaquant.transforms.split.loads import read_loads
from mlaquant.utils.devices import Memory
from tests.helpers.fuzzing import damage_json, fuzz, mutate, scramble
from tests.helpers.mock_hub import mock_hub
from tests.helpers.toys import INDEX, json_of

RECIPE = {
    "version": 1,
    "format": "int4",
    "group_size": 32,
    "exclude": ["*.o_proj"],
    "calibration": "a.txt",
    "seed": 1,
    "engine": ["vllm"],
    "tp": 2,
    "eplb": False,
    "eval_text": ["b.txt"],
    "tasks": "arithmetic,json",
    "gates": {"max_kl": 0.1, "min_task_score": {"json": "5%"}},
    "report": "r.html",
    "push": "org/name",
    "family": {"attention": "mla", "projections": ["w1", "w3", "w2"], "names": {"mlp.gate": "moe.router"}},
}
CHAT = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, {"from": "gpt", "value": "Yes"}]
RECORDS = [{"id": 1, "text": "One, two"}, {"id": 2, "text": CHAT}, {"id": 3, "text": json.dumps(CHAT)}]
PROBLEMS = [
    {"question": "Which?", "choices": ["x", "y"], "answer": 1},
    {"question": "How many?", "answer": "Two.\n#### 2"},
    {
        "prompt": "Give one.",
        "schema": {"type": "object", "properties": {"n": {"$ref": "#/$defs/n"}}, "$defs": {"n": {}}},
    },
]
TABLES = [
    b'Title;;\n\nid;text;\n1;"One; ""two""\nthree";\n2;"[{""role"": ""user"", ""content"": ""Hi""}]";\n',
    b"sep=|\nquestion|choices|answer|text\nWhich?|['x', 'y']|B|a\nWhat?|[\"x\", \"y\"]|0|b\n",
    b'"Which, then?",1,2,3,4,A\nWhat?,w,x,y,z,D\n',
]


@pytest.fixture(scope="module")
def measured(toy, text, tmp_path_factory):
    """A folder whose manifest has every part: calibration, a validation and gates."""
    folder = tmp_path_factory.mktemp("fuzz") / "out"
    mlaquant.quantize(
        toy(), folder, method="rtn", kv_cache="fp8", calibration=text, samples=1, seq_len=32, layout="modelopt"
    )
    result = mlaquant.validate(
        folder, toy(), text=text, samples=1, seq_len=8, max_kl=9, report=folder.parent / "r.html"
    )
    return folder, result


def test_safetensors_headers(tmp_path):
    """Our reader is held against the library, which the engines use."""
    data = save({"a": torch.ones(2, 3), "b": torch.ones(4, dtype=torch.uint8), "c": torch.ones(0)}, {"format": "pt"})
    end, path = 8 + int.from_bytes(data[:8], "little"), tmp_path / "model.safetensors"

    def attempt(draw):
        text = damage_json(draw, json.loads(data[8:end]))
        start = len(text).to_bytes(8, "little") + text
        path.write_bytes(scramble(draw, data) if draw.random() < 0.2 else start + data[end:])
        contents = read_contents(Location("toy", tmp_path))
        try:
            with safe_open(path, "pt") as file:
                expected = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        except SafetensorError:
            expected = None
        assert bool(contents.faults) == (expected is None), "check and safetensors disagree"
        assert read_header(path) == contents.tensors
        assert {name: x.shape for name, x in contents.tensors.items()} == expected

    fuzz(400, attempt)


@pytest.mark.parametrize("name, cases", [(INDEX, 30), ("config.json", 60)])
def test_a_sources_json(source, name, cases):
    clean = json_of(source / name)

    def attempt(draw):
        (source / name).write_bytes(damage_json(draw, clean))
        mlaquant.check(source, sample=0)
        mlaquant.plan(source)

    fuzz(cases, attempt)


@pytest.mark.parametrize("name", ["config.json", "hf_quant_config.json"])
def test_quantization_configs(measured, out, name):
    folder, clean = shutil.copytree(measured[0], out), json_of(measured[0] / name)

    def attempt(draw):
        key = "quantization_config" if name == "config.json" else "quantization"
        (folder / name).write_text(json.dumps(clean | {key: mutate(draw, clean[key])}))
        result = mlaquant.check(folder, sample=0)
        open_checkpoint(locate(folder))
        return not any(x.rule == "quant-config" for x in result.findings)

    fuzz(25, attempt)


def test_the_manifest(toy, text, measured, out):
    clean = json_of(measured[0] / "mlaquant.json")
    commands = [
        lambda: recorded_evidence(open_checkpoint(locate(out))).reason,
        lambda: card_to_publish(out, clean["gates"][0]["files"], mlaquant.Recipe(tp=2), None),
        lambda: Baselines.load(out),
        lambda: mlaquant.quantize(toy(), out, method="rtn", kv_cache="fp8", calibration=text, samples=1, seq_len=32),
        lambda: mlaquant.validate(out, toy(), text=text, samples=1, seq_len=8, max_kl=9),
    ]

    def attempt(draw):
        shutil.copytree(measured[0], out, dirs_exist_ok=True)
        (out / "mlaquant.json").write_bytes(damage_json(draw, clean))
        draw.choices(commands, [3, 3, 1, 2, 1])[0]()

    fuzz(60, attempt)


def test_the_split_manifest(measured, tmp_path):
    mlaquant.split(measured[0], root := tmp_path / "split", ranks=2)
    clean = {path: json_of(path) for path in (root / "mlaquant-split.json", root / "rank-01/mlaquant-split.json")}

    def attempt(draw):
        for path, value in clean.items():
            path.write_text(json.dumps(value))
        path = draw.choice(list(clean))
        path.write_bytes(damage_json(draw, clean[path]))
        shutil.rmtree(tmp_path / "merged", ignore_errors=True)
        mlaquant.check(path.parent, sample=0)
        open_rank(root, 1), open_model(root)
        mlaquant.merge(root, tmp_path / "merged")

    fuzz(25, attempt)


def test_recipes(tmp_path):
    def attempt(draw):
        text = yaml.safe_dump(mutate(draw, RECIPE) if (whole := draw.random() < 0.4) else RECIPE).encode()
        (tmp_path / "r.yaml").write_bytes(text if whole else scramble(draw, text))
        json.dumps(mlaquant.load_recipe(tmp_path / "r.yaml").resolved())

    fuzz(400, attempt)


def test_gates():
    gates = {
        "max_kl": "1e-2",
        "min_top1": "95%",
        "min_task_score": {"*": 0.5},
        "max_task_drop": ["a=1%"],
        "baseline": "r",
    }
    fuzz(300, lambda draw: Gates.from_mapping(mutate(draw, gates)))


@pytest.mark.parametrize("kind", ["records", "problems"])
def test_data_files(tmp_path, kind):
    rows = RECORDS if kind == "records" else PROBLEMS
    pq.write_table(pa.Table.from_pylist([RECORDS[0] | PROBLEMS[0]] * 3), tmp_path / "clean.parquet")

    def attempt(draw):
        lines = "".join(json.dumps(row) + "\n" for row in mutate(draw, rows))
        suffix, data = draw.choice(
            [
                ("json", damage_json(draw, rows)),
                ("jsonl", lines.encode(draw.choice(["utf-8", "utf-16"]))),
                (draw.choice(["csv", "tsv"]), scramble(draw, draw.choice(TABLES))),
                ("parquet", scramble(draw, (tmp_path / "clean.parquet").read_bytes())),
            ]
        )
        (path := tmp_path / f"a.{suffix}").write_bytes(data)
        if kind == "records":
            texts = [x.content for x in read_records("a", read_rows(path, USUAL_COLUMNS), None)]
        else:
            texts = [x.prompt for x in read_problems(path)]
        json.dumps(texts, ensure_ascii=False, default=str).encode()  # a tokenizer takes no half characters

    fuzz(500, attempt)


def test_expert_loads(tmp_path):
    def attempt(draw):
        (path := tmp_path / "load.json").write_bytes(damage_json(draw, {"logical_count": [[[0, 0], [3, 4]]] * 2}))
        loads = read_loads(path, 2, 2)
        assert loads.shape == (2, 2) and 0 < loads.sum() < float("inf")

    fuzz(300, attempt)


def test_baselines(measured, tmp_path):
    folder, result = measured
    head = (folder.parent / "r.html").read_bytes().partition(b"<style")[0]

    def attempt(draw):
        (path := tmp_path / "b").write_bytes(draw.choice([scramble(draw, head), damage_json(draw, asdict(result))]))
        Baselines.load(path).choose("out", result.text_digest, (1, 8))

    fuzz(200, attempt)


def test_hub_ids(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def attempt(draw):
        clean = draw.choice([b"org/name@refs/pr/1", b"org/data:english#train", b"~absent/folder"])
        name = scramble(draw, clean).replace(b"\0", b"").decode(errors="surrogateescape")  # as the shell passes it
        draw.choice([locate, find_source])(name)

    with mock_hub(monkeypatch, tmp_path / "home"):
        fuzz(200, attempt)


def test_sizes():
    def attempt(draw):
        size = scramble(draw, draw.choice([b"24GiB", b"1.5 tb", b"5000000"])).decode(errors="surrogateescape")
        assert Memory.parse(torch.device("cpu"), size).limit >= 0

    fuzz(1000, attempt)
    with pytest.raises(InputError, match="--max-memory"):
        Memory.parse(torch.device("cpu"), "9" * 400 + "GB")
