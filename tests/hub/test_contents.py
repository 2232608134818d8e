"""Only the model reaches the Hub, in the bytes that engines read, and only as the manifest records it."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file

import mlaquant
from mlaquant.checkpoint.files import checksum
from mlaquant.checkpoint.side_files.local_paths import text_without_paths, without_paths
from tests.helpers.mock_hub import mock_hub
from tests.helpers.toys import editing_json, files_of, json_of

SECRET = "/home/ada/secret-run"
PRIVATE = ["calib.jsonl", "train.log", "train.py", "train_config.json", "trainer_state.json", "wandb/run-1/config.yaml"]
NEEDED = {
    "LICENSE-MODEL": "terms",
    "THIRD_PARTY_NOTICES.md": "notices",
    "chat_template.jinja": "{{ '/mnt/data/x' }}",
    "additional_chat_templates/tools.jinja": "tools",
    "tiktoken.model": "IQ== 0",
    "modeling_toy.py": "from .layers import Block",
    "layers.py": "Block = None",
    "figures/a.png": "picture",
}
CARD = f"""---
license: mit
base_model: {SECRET}
datasets: [{SECRET}/data.jsonl, org/public]
---
A fine-tuned version of [{SECRET}](https://huggingface.co/{SECRET}). ![A](/figures/a.png)
"""


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub(monkeypatch, tmp_path / "home") as hub:
        yield hub


@pytest.fixture(scope="module")
def made(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("leaks") / "made"
    mlaquant.quantize(toy(), folder, method="rtn")
    return folder


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made, tmp_path / "checkpoint")


def as_training_leaves_it(folder):
    for name, text in (NEEDED | dict.fromkeys(PRIVATE, SECRET) | {"README.md": CARD}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder.parent / "diary.txt").write_text(SECRET)
    for name in ("link.txt", "NOTICE"):
        (folder / name).symlink_to(folder.parent / "diary.txt")
    with editing_json(folder / "config.json") as config:
        config |= {"_name_or_path": "ada/secret-run", "auto_map": {"AutoModel": f"{SECRET}--modeling_toy.Model"}}
    with editing_json(folder / "tokenizer_config.json") as settings:
        settings |= {"name_or_path": SECRET, "tokenizer_file": r"C:\Users\ada\secret-run\tokenizer.json"}
    with editing_json(folder / "generation_config.json") as settings:
        settings["cache_dir"] = "../secret-run"
    return folder


def published(hub, repo="org/name"):
    return {name: data for name, data in hub.repos[repo].files().items() if name != ".gitattributes"}


def assert_only_the_model(files, model):
    assert files.keys() == {*model, *NEEDED, "README.md"}
    assert not [name for name, data in files.items() if b"secret-run" in data or b"wandb" in data]
    assert all(files[name] == text.encode() for name, text in NEEDED.items())
    assert json.loads(files["config.json"])["auto_map"] == {"AutoModel": "modeling_toy.Model"}
    card = ModelCard(files["README.md"].decode())
    assert (card.data.license, card.data.datasets) == ("mit", ["org/public"]) and "(/figures/a.png)" in card.text


def test_a_job_publishes_the_model_and_what_is_named(hub, source, out, made, text):
    job = {"method": "rtn", "eval_text": text, "eval_samples": 2, "eval_seq_len": 96, "max_kl": 10.0}
    job |= {"report": out / "report.html", "junit": out / "gates.xml", "push": "org/name"}
    result = mlaquant.quantize(as_training_leaves_it(source), out, **job, message=f"From {SECRET}")
    assert_only_the_model(published(hub), files_of(made))
    assert result.files_left_out.keys() == {*PRIVATE, "link.txt", "NOTICE"}
    assert {"report.html", "gates.xml"} <= result.push.files_left_out.keys()
    assert published(hub).items() <= files_of(out).items()
    assert mlaquant.quantize(source, out, **job, push_include="gates.xml").push.uploaded == ["gates.xml"]


def test_another_tools_folder_is_cleaned_on_the_way_and_left_as_it_is(hub, source, run):
    model = files_of(source)
    before = files_of(as_training_leaves_it(source))
    mlaquant.push(source, "org/name", message=f"From {SECRET}", create_pr=bool(hub.add("org/name")))
    assert_only_the_model({x: y for x, y in hub.repos["org/name"].files("refs/pr/1").items() if x[0] != "."}, model)
    assert "secret" not in str(hub.repos["org/name"].pull_requests) and files_of(source) == before
    done = run("push", source, "org/more", "--include", "wandb", "--include", "*.log", "--include", "*.txt", code=2)
    assert "'*.txt' matches no file" in done.err
    more = ["push", source, "org/more", "--include", "wandb", "--include", "*.log"]
    assert "train.log holds a local path" in run(*more, code=1).err
    done = run(*more, "--force").json
    assert done["files_left_out"].keys() == {*PRIVATE, "link.txt", "NOTICE"} - {"train.log", PRIVATE[-1]}


def test_an_output_that_holds_its_sources_private_files_is_published_without_them(hub, folder, made):
    """Its manifest has no `checksums`, and lists every file of the source."""
    as_training_leaves_it(folder)
    (folder / "tokenizer.json").write_text((made / "tokenizer.json").read_text(), "utf-16")
    copied = [*PRIVATE, *NEEDED, "tokenizer.json", "tokenizer_config.json", "generation_config.json"]
    with editing_json(folder / "mlaquant.json") as manifest:
        del manifest["checksums"], manifest["card"]
        manifest["files"] = list(dict.fromkeys(manifest["files"] + copied))
        manifest["source"]["side_files"] = {name: checksum(folder / name) for name in copied}
    (folder / "train.log").unlink()
    mlaquant.push(folder, "org/name")
    assert_only_the_model(published(hub), files_of(made))
    assert published(hub)["tokenizer.json"] == (made / "tokenizer.json").read_bytes()
    assert mlaquant.push("org/name", "org/copy").check.passed and published(hub, "org/copy") == published(hub)
    (folder / "chat_template.jinja").write_text("other")
    with pytest.raises(mlaquant.CheckFailed, match=r"chat_template\.jinja: it does not match"):
        mlaquant.push(folder, "org/name")


def test_a_card_that_links_elsewhere_is_not_sent(hub, folder, tmp_path):
    (tmp_path / "diary.txt").write_text(f"My diary, in {SECRET}")
    (folder / "README.md").unlink()
    (folder / "README.md").symlink_to(tmp_path / "diary.txt")
    assert "README.md" in mlaquant.push(folder, "org/name").files_left_out and "README.md" not in published(hub)


def test_a_path_that_cannot_be_taken_out_stops_the_push(hub, source):
    (source / "modeling_toy.py").write_text(f"import sys; sys.path.append('{SECRET}')")
    shard = min(source.glob("*.safetensors"))
    save_file({x: y.clone() for x, y in load_file(shard).items()}, shard, {"format": "pt", "from": "/data/runs/7"})
    with pytest.raises(mlaquant.CheckFailed, match=rf"(?s){shard.name} holds a local.*modeling_toy\.py holds a local"):
        mlaquant.push(source, "org/name")
    assert not hub.requests


def zero_some(path):
    with path.open("r+b") as file:
        file.seek(-64, 2)
        file.write(bytes(32))


@pytest.mark.parametrize(
    "name, damage",
    [
        ("model-00003-of-00003.safetensors", zero_some),
        ("tokenizer.json", zero_some),
        ("tokenizer_config.json", lambda path: path.unlink()),
        ("config.json", lambda path: path.write_text(json.dumps(json_of(path) | {"routed_scaling_factor": 9.0}))),
    ],
)
def test_push_and_a_thorough_check_verify_the_manifest(hub, folder, name, damage):
    assert mlaquant.check(folder, thorough=True).passed
    damage(folder / name)
    errors = [(x.rule, x.subject) for x in mlaquant.check(folder, thorough=True).findings if x.severity == "error"]
    assert errors == [("file-changed", name)]
    with pytest.raises(mlaquant.CheckFailed, match=f"file-changed. {name}"):
        mlaquant.push(folder, "org/name")
    assert not hub.requests


def test_an_edit_is_published_once_the_gates_have_passed_with_it(hub, folder, toy, text):
    with editing_json(folder / "config.json") as config:
        config["use_cache"] = False
    mlaquant.validate(folder, toy(), text=text, samples=2, seq_len=96, max_kl=10.0)
    assert mlaquant.push(folder, "org/name").gates == "passed" and published(hub) == files_of(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16-be"])
def test_every_command_writes_plain_utf8(toy, tmp_path, encoding):
    source = shutil.copytree(toy("glm4_moe_lite"), tmp_path / "source")
    (source / "chat_template.jinja").write_text("{{ '水' }}\nend")
    names = ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"]

    def resave(folder, names):
        plain = {name: (folder / name).read_bytes() for name in names}
        for name, data in plain.items():
            (folder / name).unlink()
            (folder / name).write_text("\ufeff" * encoding.endswith("be") + data.decode(), encoding, newline="\r\n")
        return plain

    plain = resave(source, names)
    mlaquant.quantize(source, made := tmp_path / "made", method="rtn", layout="modelopt")
    assert plain.items() <= files_of(made).items()
    configs = resave(made, [*names, "config.json", "hf_quant_config.json"])
    mlaquant.dequantize(made, tmp_path / "bf16")
    mlaquant.rename(made, tmp_path / "renamed", to="deepseek_v3")
    mlaquant.split(made, tmp_path / "parts", ranks=2)
    assert configs.items() <= files_of(tmp_path / "parts/rank-01").items()
    resave(tmp_path / "parts/rank-00", names)
    mlaquant.merge(tmp_path / "parts", tmp_path / "merged")
    for name in ("bf16", "renamed", "merged"):
        assert plain.items() <= files_of(tmp_path / name).items()


@pytest.mark.parametrize(
    "path",
    [
        "/scratch/ada/run-7",
        "/Users/Ada Lovelace/models/x",
        "~/runs/x",
        r"D:\runs\best",
        "C:/Users/ada/x",
        "file:///home/ada/x",
    ],
)
def test_paths_are_taken_out_of_text_and_configs(path):
    for frame in ("{}", "See `{}`.", "--data={} --fast", "<td>{}</td>", "[a]({})", 'path: "{}"'):
        assert text_without_paths(frame.format(path)) == frame.format("LOCAL_PATH")
    config = {"a": path, "b": {"c": [path, 1], path: 2}, "command": f"train --data {path}"}
    assert without_paths(config) == {"b": {"c": [1]}, "command": "train --data LOCAL_PATH"}


def test_what_only_looks_like_a_path_stays():
    text = (
        "POST /v1/chat/completions to http://localhost:8000/a/b?x=/c/d, and/or a/b/c; `/path/to/model`, ./figures/a.png"
        r" -v ~/.cache/hf:/root/.cache/hf </b></a> Q:\nA:\n\n $HOME/a/b ![](data:image/jpeg;base64,/9j/4AAQ/x) /think"
    )
    assert text_without_paths(text) == text
    config = {
        "additional_special_tokens": ["/nothink", "/a/b"],
        "added_tokens_decoder": {"7": {"content": "/nothink"}},
        "eos_token": "</s>",
        "chat_template": "Files are in /mnt/data/x",
        "vocab_file": "tiktoken.model",
        "_name_or_path": "",
        "auto_map": {"AutoTokenizer": ["org/name--tokenization.Tokenizer", None]},
        "quantization_config": {"ignore": [r"re:model\.layers\.\d+\.mlp.*", "*.attn.*"], "scale": 0.5},
        "weight_map": {"x": "./model.safetensors"},
    }
    assert without_paths(config) == config
