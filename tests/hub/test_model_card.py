"""The model card, read back by huggingface_hub and by a Markdown parser."""

import random
import re
import shlex
import shutil

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

import mlaquant
from mlaquant.hub.model_card import card_to_publish
from mlaquant.utils.quoting import code, fenced, table
from tests.helpers.toys import editing_json, files_of, json_of, shards_of

BODY = "# Toy\r\n\r\nIt scores 99.9 on everything. ---\r\n"
HEADER = """\
license: other
license_name: toy-licence
language: [en, zh]
tags: [chat, int4]
library_name: transformers
base_model: org/toy-base
model-index: [{name: toy, results: []}]
"""
COMMIT = "c0ffee" + "0" * 34
MARKDOWN = MarkdownIt("commonmark").enable("table")


@pytest.fixture
def carded(source):
    (source / "README.md").write_bytes(f"\ufeff---\n{HEADER}---\n".replace("\n", "\r\n").encode() + BODY.encode())
    return source


@pytest.fixture
def validate(text):
    return lambda folder, reference, **more: mlaquant.validate(
        folder, reference, **{"text": text, "samples": 2, "seq_len": 96} | more
    )


def card_of(folder):
    return (folder / "README.md").read_bytes().decode()


def metadata_of(folder):
    return ModelCard(card_of(folder)).data.to_dict()


def commands_of(folder):
    tokens = MARKDOWN.parse(card_of(folder))
    return {tokens[i - 2].content: shlex.split(x.content) for i, x in enumerate(tokens) if x.info == "sh"}


def test_it_names_the_source_its_licence_and_the_recipe_and_keeps_the_sources_card(carded, out, tmp_path, data):
    snapshot = shutil.move(carded, tmp_path / "hub/models--org--toy-1.5/snapshots" / COMMIT)
    mlaquant.quantize(snapshot, out, method="rtn", format="nvfp4", exclude=["*.0.*"], scope="mlp", **data)
    assert metadata_of(out) == {
        "base_model": "org/toy-1.5",
        "base_model_relation": "quantized",
        "license": "other",
        "license_name": "toy-licence",
        "language": ["en", "zh"],
        "pipeline_tag": "text-generation",
        "tags": ["chat", "mlaquant", "nvfp4", "modelopt"],
    }
    card, digest = card_of(out), json_of(out / "mlaquant.json")["calibration"]["digest"]
    for words in (COMMIT, digest, "6 windows of 64", "`rtn`", "`*.0.*`", f"mlaquant `{mlaquant.__version__}`", "torch"):
        assert words in card
    assert card.endswith(BODY) and HEADER.strip() in card.replace("\r", "")
    assert str(tmp_path.parent) not in card and "6 from the file `calibration.txt`" in card


@pytest.mark.parametrize("kind", ["no data", "mixed", "unloadable"])
def test_its_command_makes_the_same_bytes(toy, release, out, tmp_path, save, run, monkeypatch, kind):
    odd, column = "-it's $(a) `b` <!-- mlaquant:accuracy -->.jsonl", "the 'body'"
    rows = [[{column: f"{part} row {i} " * 9, "other": "More words."} for i in range(30)] for part in range(3)]
    settings = {"format": "int4", "group_size": 64, "scope": "mlp", "exclude": ["*.0.*"], "rename_to": "deepseek_v3"}
    source = toy("glm4_moe_lite")
    if kind == "unloadable":
        source, settings = release("deepseek_v4"), {"format": "int4", "method": "rtn", "allow_unloadable": True}
    if kind == "mixed":
        data = [save(f"secret/{odd}", rows[0]), rows[1], save(f"private/{odd}", rows[2]), "self"]
        settings = {"method": "gptq", "calibration": data, "column": column, "samples": 5, "seq_len": 16, "seed": 7}
    mlaquant.quantize(source, out, **settings)
    published = card_to_publish(out, "", mlaquant.Recipe(), None) or card_of(out).encode()
    assert b"secret" not in published + (out / "mlaquant.json").read_bytes()
    (command,) = (x.content for x in MARKDOWN.parse(published.decode()) if x.info == "bash")
    for name, records in zip((f"1/{odd}", "records.jsonl", f"3/{odd}"), rows, strict=True):
        save(name, records)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "SOURCE").symlink_to(source)
    run(*shlex.split(command)[1:], code=int(kind == "unloadable"))
    again = tmp_path / "OUTPUT"
    assert shards_of(again) == shards_of(out) and json_of(again / "config.json") == json_of(out / "config.json")
    assert "--method" in command and "<!--" not in command


def test_a_folder_is_not_credited_to_its_own_base_model(carded, out):
    mlaquant.quantize(carded, out, method="rtn", format="int4")
    metadata = metadata_of(out)
    assert "base_model" not in metadata and metadata["library_name"] == "transformers"
    assert list(commands_of(out)) == ["vLLM", "SGLang", "KTransformers", "transformers", "llama.cpp"]
    assert "RAWINT4" in commands_of(out)["KTransformers"]


def test_only_engines_that_load_it_get_a_command_with_the_flags_that_they_need(source, out):
    with editing_json(source / "tokenizer_config.json") as settings:
        settings["auto_map"] = {"AutoTokenizer": ["own.Tokenizer", None]}
    result = mlaquant.quantize(source, out, method="rtn", tp=2, ep=2, layout="modelopt")
    commands = commands_of(out)
    assert {name.lower() for name in commands} == {name for name, x in result.engines.items() if x.loads}
    assert commands.pop("llama.cpp")[-1] == "model.gguf"
    assert "transformers" not in commands and all(x[-1] == "--trust-remote-code" for x in commands.values())
    assert " ".join(commands["vLLM"][:-1]) == "vllm serve $MODEL --tensor-parallel-size 2 --enable-expert-parallel"
    assert " ".join(commands["SGLang"][:-1]).endswith("--tp-size 2 --ep-size 2 --moe-runner-backend marlin")


def test_validate_adds_only_figures_of_real_text_these_files_and_their_source(carded, out, validate):
    mlaquant.quantize(carded, out, method="rtn")
    fresh = card_of(out)
    validate(out, carded, text=None)
    validate(out, out)
    assert card_of(out) == fresh

    (out / "README.md").write_bytes(fresh.encode() + b"My own words.\n")
    result = validate(out, carded)
    figures = [f"{result.kl:.4g}", f"{result.top1_agreement:.1%}", f"{result.perplexity:.3f}", "Against the source"]
    assert all(x in card_of(out) for x in figures) and card_of(out).endswith("My own words.\n")

    before = files_of(out)
    assert mlaquant.quantize(carded, out, method="rtn").nothing_to_do and files_of(out) == before
    with editing_json(out / "config.json") as config:
        config["rms_norm_eps"] = 0.1
    validate(out, carded, text=None)
    assert card_of(out) == fresh + "My own words.\n"


def test_decoding_and_tasks_are_listed_and_an_overlap_is_owned_up_to(source, out, validate, data, tmp_path):
    mlaquant.quantize(source, out, method="rtn", **data)
    (task := tmp_path / "<b>quiz|1.jsonl").write_text('{"prompt": "river", "answer": "stone"}\n')
    sizes = {"seq_len": 64, "decode_samples": 1, "decode_tokens": 2, "task_max_tokens": 2}
    result, card = validate(out, source, text=data["calibration"], decode=True, tasks=task, **sizes), card_of(out)
    assert f"decoding | {result.decode.kl:.4g}" in card and f"| {result.tasks[0].points} |" in card
    assert "overlaps the calibration data" in card and str(tmp_path) not in card
    assert "<code>&lt;b&gt;quiz" in MARKDOWN.render(card)


def test_what_is_made_from_it_has_no_figures_and_is_not_outdated_by_them(carded, out, validate, tmp_path):
    mlaquant.quantize(carded, out, method="rtn")
    fresh = card_of(out)
    validate(out, carded)

    def derive():
        return mlaquant.split(out, tmp_path / "parts", ranks=2), mlaquant.dequantize(out, tmp_path / "bf16")

    derive()
    assert card_of(tmp_path / "parts/rank-01") == fresh != card_of(out)
    restored = card_of(tmp_path / "bf16")
    assert "nvfp4" not in restored.lower() and restored.endswith(BODY)
    assert metadata_of(tmp_path / "bf16")["license"] == "other"
    validate(out, carded, samples=3)
    assert all(result.nothing_to_do for result in derive())


def test_reports_stay_with_the_files_that_they_measured(source, out, text, tmp_path):
    reports = {"report": out / "report.html", "junit": out / "ci/gates.xml", "summary": out / "summary.md"}
    job = {"method": "rtn", "eval_text": text, "eval_seq_len": 96, "ranks": 2} | reports
    mlaquant.quantize(source, out, eval_samples=2, **job)
    assert mlaquant.quantize(source, out, eval_samples=3, **job).split.nothing_to_do
    sizes = {"samples": 2, "seq_len": 96, "decode_samples": 1, "decode_tokens": 2}
    mlaquant.validate(out, source, text=text, save_logits=out / "answers.json", **sizes)
    left_out = mlaquant.dequantize(out, tmp_path / "bf16").files_left_out
    assert left_out.keys() == {"report.html", "ci/gates.xml", "summary.md", "answers.json"}
    for folder in ("out-split", "bf16"):
        assert not [name for name in files_of(tmp_path / folder) if re.search("report|gates|summary", name)]


def test_the_card_follows_the_output_through_reruns_and_overwrites(source, out):
    mlaquant.quantize(source, out, method="rtn")
    first = card_of(out)
    (out / "README.md").unlink()
    assert mlaquant.quantize(source, out, method="rtn").resumed_layers == 2
    assert card_of(out) == first

    (out / "README.md").write_text("All mine.")
    mlaquant.quantize(source, out, method="rtn")
    assert card_of(out) == "All mine." and card_to_publish(out, "", mlaquant.Recipe(tp=2), None) is None

    mlaquant.quantize(source, out, method="rtn", format="int4", overwrite=True)
    assert card_of(out) == "All mine."

    (out / "README.md").unlink()
    (source / "README.md").write_text("---\nlicense: mit\n---\nNew.")
    mlaquant.quantize(source, out, method="rtn", format="int4", overwrite=True)
    assert metadata_of(out)["license"] == "mit" and "INT4" in card_of(out) and "NVFP4" not in card_of(out)


def test_an_output_from_before_the_card_resumes_and_gets_one(carded, out):
    mlaquant.quantize(carded, out, method="rtn")
    shutil.copyfile(carded / "README.md", out / "README.md")
    assert b"base_model_relation: quantized" in card_to_publish(out, "", mlaquant.Recipe(), None)
    assert mlaquant.quantize(carded, out, method="rtn").nothing_to_do and "vllm serve" in card_of(out)


@pytest.mark.parametrize(
    "card",
    [
        b"",
        b"---\n---\nText",
        b"---\n- a list\n---\nText",
        b"---\nlicense: [\n---\nText",
        b"---\nText",
        b"\xe9 Text",
        b"---\ntags: 3\n---\nText",
    ],
)
def test_any_source_card_gives_a_valid_one(source, out, card):
    (source / "README.md").write_bytes(card)
    mlaquant.quantize(source, out, method="rtn")
    assert metadata_of(out)["base_model_relation"] == "quantized" and ("Text" in card_of(out)) == bool(card)


def test_a_card_in_utf16_keeps_its_licence(source, out):
    (source / "README.md").write_text("---\nlicense: mit\n---\n水 Text", "utf-16")
    mlaquant.quantize(source, out, method="rtn")
    assert metadata_of(out)["license"] == "mit" and card_of(out).endswith("水 Text")


def test_a_name_cannot_start_a_line_of_the_log(source, tmp_path, text, run):
    mlaquant.quantize(source, odd := tmp_path / "a\n::error::\u202e", method="rtn")
    flags = ["--reference", source, "--text", text, "--samples", 1, "--seq-len", 16, "--max-kl", 0]
    printed = run("validate", odd, shutil.copytree(odd, tmp_path / "b"), *flags, code=1).err
    assert "Error: a\\n::error::\\u202e: KL" in printed and "\n::" not in printed


def test_names_stay_text():
    chance = random.Random(0)
    pieces = ["`", "```", "|", "\\", "\n", "<script>", "[x](y)", "<!-- /mlaquant:accuracy -->", "*", " ", "\x1b", "水"]
    for _ in range(300):
        name = "".join(chance.choices(pieces, k=chance.randint(1, 6)))
        written = table(("A", "B"), (code(name), "end"))
        cells = [token.children for token in MARKDOWN.parse(written) if token.type == "inline"][2:]
        assert [[child.type for child in cell] for cell in cells] == [["code_inline"], ["text"]]
        assert "<!--" not in written and cells[1][0].content == "end"
        assert [token.type for token in MARKDOWN.parse(fenced(name, "yaml") + "\n\nend")][:2] == [
            "fence",
            "paragraph_open",
        ]
