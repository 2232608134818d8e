"""Files as editors and spreadsheets save them give what the clean ones give, and the limits on them hold."""

import csv
import io
import json
import re
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml

import mlaquant
from mlaquant import InputError, Recipe, load_recipe
from mlaquant.checkpoint import files
from mlaquant.checkpoint.side_files.card import metadata_of
from mlaquant.data import tables
from mlaquant.data.columns import USUAL_COLUMNS
from mlaquant.data.files import read_rows
from mlaquant.data.records import read_records
from mlaquant.eval.store.baseline import Baselines
from mlaquant.eval.tasks.files import MAX_TASK_BYTES, read_problems
from mlaquant.transforms.split.loads import read_loads
from mlaquant.utils import parsing
from tests.helpers.mock_hub import mock_hub
from tests.helpers.toys import INDEX, editing_json, files_of, json_of, shards_of

STYLES = [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16-le", "\r\n"), ("utf-16-be", "\n")]
styles = pytest.mark.parametrize("style", STYLES, ids=lambda style: style[0])
TEXTS = ['One, "é水"; two', "three|\tfour\n\nfive", "sep=;", "text"]
QUIZ = [['Which; "one", or\nnone?', "w", "x", "y", "z", "B"], ["Où | là?", "1", "2", "3", "4", "D"]]
LAYOUTS = {
    "plain": lambda rows, _: rows,
    "blank rows": lambda rows, _: [x for row in rows for x in ([], [""] * len(row), row)],
    "title": lambda rows, _: [["My export"], [], ["of March"], *rows],
    "padded title": lambda rows, _: [["Export; March, 3", *[""] * max(1, len(rows[0]) - 1)], *rows],
    "sep=": lambda rows, separator: [f"sep={separator}", *rows],
    "sep= and title": lambda rows, separator: [f'"SEP={separator}"', ["My export"], *rows],
    "trailing separators": lambda rows, _: [[*row, "", ""] for row in rows],
    "trailing, on some rows": lambda rows, _: [rows[0], *([*row, *[""] * i] for i, row in enumerate(rows[1:], 1))],
    "trailing, on the first": lambda rows, _: [[*rows[0], ""], *rows[1:]],
}


def save(path, text, style=("utf-8", "\n")):
    path.write_text("\ufeff" * style[0].startswith("utf-16") + text, style[0], newline=style[1])
    return path


def each_table(folder, rows, layout):
    for index, separator in enumerate(tables.SEPARATORS * 2):
        writer = csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n")
        for row in LAYOUTS[layout](rows, separator):
            text.write(row + "\n") if isinstance(row, str) else writer.writerow(row)
        yield save(folder / ("a.CSV" if index < 4 else "a.Tsv"), text.getvalue(), STYLES[index * 3 // 2 % 4])


def contents(path, column=None):
    return [x.content for x in read_records(path.name, read_rows(path, {*USUAL_COLUMNS, column or "text"}), column)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tables_of_records(tmp_path, layout):
    for name in ("Text", "body"):
        for path in each_table(tmp_path, [["id", name], *([i, x] for i, x in enumerate(TEXTS))], layout):
            assert contents(path) == TEXTS, path.read_bytes()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tables_of_problems(tmp_path, layout):
    def problems(path):
        return [(x.prompt, x.answer) for x in read_problems(path)]

    clean = [{"question": question, "choices": choices, "answer": answer} for question, *choices, answer in QUIZ]
    expected = problems(save(tmp_path / "clean.json", json.dumps(clean)))
    for rows in (QUIZ, [["QUESTION", *"AbCd", "Answer"], *([*row[:5], row[5].lower()] for row in QUIZ)]):
        for path in each_table(tmp_path, rows, layout):
            assert problems(path) == expected, path.read_bytes()


@pytest.mark.parametrize(
    "text, column, expected",
    [
        ("My notes\ntext\none\ntwo\n", None, ["one", "two"]),
        ("My notes\nProse\none\n", "prose", ["one"]),
        ("Export, March\nid;text\n1;x\n", None, ["x"]),
        ("First sentence\nSecond sentence\n", None, ["First sentence", "Second sentence"]),
        ("User Reviews\nIt broke on the second day of use.\n", None, ["It broke on the second day of use."]),
        ("Hello\nThis is one.\n", "hello", ["This is one."]),
        ("prose\none; two\nthree\ntext\n", None, ["one; two", "three", "text"]),
        ("prose\none\ntwo\ntext\nthree\n", None, ["one", "two", "text", "three"]),
        ("text\none; two\nthree; four\n", None, ["one; two", "three; four"]),
        ("Conversations,\n,\nid,text\n0,one\n1,two\n", None, ["one", "two"]),
        ("Text\nid;text\n0;one\n1;two\n", None, ["one", "two"]),
        ('text\n"one, text, two"\nthree\n', None, ["one, text, two", "three"]),
        (",body\n0,one\n1,two\n", None, ["one", "two"]),
        ("kind,body\ntext,one\ncode,two\n", "body", ["one", "two"]),
    ],
)
def test_a_title_is_told_from_a_header_and_from_records(tmp_path, text, column, expected):
    assert contents(save(tmp_path / "a.csv", text), column) == expected


@pytest.mark.parametrize(
    "first", ["It rained.", "Row one", "One; two or three", "a b, c", "今天下雨了", "Text that is long"]
)
def test_one_column_needs_no_header(tmp_path, first):
    texts = [first, "Row two", "Three, or four", 'Five; "six"', "七八九十"]
    for header, style in zip([[], [], ["sentence"], ["user_review"], ["blurb"], ["0"]], STYLES * 2, strict=False):
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows([x] for x in header + texts)
        assert contents(save(tmp_path / "a.csv", text.getvalue(), style)) == texts, header


@pytest.mark.parametrize(
    "name, text, words",
    [
        ("a.csv", "Export, March\nid,body\n1,x,y\n", "If line 1 is a title"),
        ("a.csv", "Hello\nThis is one.\nAnd so is this.\n", "'Hello', could be the name of the file's one column"),
        ("a.csv", "Some text\nAnd some more\n", "'Some text', could be the name"),
        ("a.csv", "apple\npear\n", "'apple', could be the name"),
        ("a.csv", "1,Row one\n2,Row two\n", "line 1 has 2 cells, and reads like a record"),
        ("a.csv", "good,Row one\ngood,Row two\n", "reads like a record"),
        ("a.csv", "Export, March\nid,text\n1,x\n", "Its columns are 'Export', 'March'"),
        ("a.csv", "Title\n\nid,text\n1,x\n2,y,z\n", "line 5 has 3 cells"),
        ("a.csv", "id,Text,text\n1,x,y\n", "unclear which column"),
        ("a.jsonl", '{"text": "x"}\n{"text": "x", "text": "y"}', "line 2 .* 'text' twice"),
        ("a.jsonl", '[{"role": "user", "Role": "system", "content": "x"}]', "'role' twice"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, name, text, words):
    with pytest.raises(InputError, match=words):
        contents(save(tmp_path / name, text))


@styles
def test_json_records_recipes_and_loads(tmp_path, style):
    chat = [{"Role": "User", "CONTENT": "é\r\n水"}]
    rows = [{"Messages": chat}, {"Messages": json.dumps(chat)}]
    for name, text in {"a.JSON": json.dumps(rows, indent=1), "a.JsonL": "\n\n".join(map(json.dumps, rows))}.items():
        assert contents(save(tmp_path / name, text, style)) == [[{"role": "user", "content": "é\n水"}]] * 2
    recipe = save(tmp_path / "r.YML", "# Mine\n\nFORMAT: Int4\nGroup-Size: 64\nexclude: [é, '*.o_proj',]\n", style)
    assert load_recipe(recipe) == Recipe(format="int4", group_size=64, exclude=["é", "*.o_proj"])
    loads = save(tmp_path / "load.JSON", json.dumps({"Logical_Count": [[0, 0], [3, 4]]}, indent=1), style)
    assert read_loads(loads, 2, 2).tolist() == [[0, 0], [3, 4]]


@pytest.fixture(scope="module")
def job(toy, tmp_path_factory):
    """A function that calibrates on chats and validates, with every text file in one style."""

    def call(style):
        root = tmp_path_factory.mktemp("saved")
        source = shutil.copytree(toy(shard_size="400KB"), root / "source")
        (source / "chat_template.jinja").write_text("{% for m in messages %}\n<{{ m.content }}>\n{% endfor %}")
        (root / "chats.jsonl").write_text('[{"role": "user", "content": "Où est la rivière?"}]\n' * 3)
        (root / "eval.txt").write_text("One line,\nand é水 on the next.\n")
        for path in [*source.glob("*.j*"), *root.glob("*.*")]:
            save(path, path.read_text(), style)
        made = mlaquant.quantize(
            source, root / "out", method="rtn", kv_cache="fp8", calibration=root / "chats.jsonl", samples=1, seq_len=32
        )
        result = mlaquant.validate(root / "out", source, text=root / "eval.txt", report=root / "r.html")
        return root, made, result

    return call, call(("utf-8", "\n"))


@styles
def test_a_whole_job_and_its_baselines(job, style):
    call, (clean, _, expected) = job
    root, made, result = call(style)
    assert shards_of(root / "out") == shards_of(clean / "out")
    assert json_of(root / "out/config.json") == json_of(clean / "out/config.json")
    assert (result.kl, result.text_digest) == (expected.kl, expected.text_digest)
    assert (root / "out/tokenizer.json").read_text("utf-8") == (clean / "out/tokenizer.json").read_text("utf-8")
    assert not [x for x in made.warnings if "byte order mark" in x]
    (root / "printed.json").write_text(json.dumps(asdict(result.for_storing()), indent=1))
    for path in (root / "r.html", root / "printed.json", root / "out/mlaquant.json"):
        baselines = Baselines.load(save(path, path.read_text(), style))
        assert baselines.choose("out", result.text_digest, (result.samples, result.seq_len)).kl == expected.kl


def bomb(use):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {use % ', '.join([f'*a{i}'] * 9)}\n" for i in range(30))


PAST_A_LIMIT = {
    "aliases": (bomb("[%s]"), "50,000 values"),
    "merges": (bomb("{<<: [%s]}"), "50,000 values"),
    "one text many times": (f"a: &a {'x' * 9000}\nb: [{'*a, ' * 500}]\n", "4,194,304 characters"),
    "itself": ("a: &a [*a]\n", "holds itself"),
    "depth": (f"a: {'[' * 64}{']' * 64}\n", "64 levels"),
    "depth through aliases": (f"a: &a {'[' * 40}{']' * 40}\nb: {'[' * 24}*a{']' * 24}\n", "64 levels"),
    "a long number": ("a: 1" + ":1" * 50_000 + "\n", "100,000 characters"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_yaml_past_a_limit(tmp_path, name):
    text, words = PAST_A_LIMIT[name]
    with pytest.raises(InputError, match=words):
        load_recipe(save(tmp_path / "r.yaml", text))
    assert metadata_of(f"---\n{text}---\n") is None


def test_yaml_within_the_limits(tmp_path):
    text = f"a: &a {'[' * 40}1{']' * 40}\nb: {'[' * 23}*a{']' * 23}\nc: &c {{x: 1}}\nd: {{<<: *c}}\n"
    assert metadata_of(f"---\n{text}---\n") == yaml.safe_load(text)
    with pytest.raises(InputError, match="'router' is given twice, the second time on line 3"):
        load_recipe(save(tmp_path / "r.yaml", "family:\n  router: a\n  Router: b\n"))
    for text, words in {"format:\tint4": "not tabs", "My recipe\nformat: int4": "A title needs a #"}.items():
        with pytest.raises(InputError, match=words):
            load_recipe(save(tmp_path / "r.yaml", text))


def test_json_may_be_nested_up_to_the_limit(tmp_path):
    def nested(levels):
        return save(tmp_path / "a.jsonl", '{"text": "x", "a": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}")

    for read in (files.read_json, contents):
        assert read(nested(parsing.MAX_DEPTH))
        for levels in (parsing.MAX_DEPTH + 1, 100_000):
            with pytest.raises(InputError, match=r"a\.jsonl.* limit of 64 levels"):
                read(nested(levels))


@pytest.mark.parametrize(
    "name, size, read",
    [
        ("config.json", files.MAX_JSON_BYTES, files.read_json),
        ("report.html", files.MAX_JSON_BYTES, Baselines.load),
        ("tasks.csv", MAX_TASK_BYTES, read_problems),
        ("a.jsonl", tables.MAX_LINE, contents),
        ("a.csv", tables.MAX_LINE, contents),
    ],
)
def test_a_file_past_its_size_is_refused(tmp_path, name, size, read):
    with save(tmp_path / name, "text").open("ab") as file:
        file.truncate(size + 1)
    with pytest.raises(InputError, match=f"{name}.* than the limit of"):
        read(tmp_path / name)


def break_index(folder, fault):
    """Gives words that the refusal must have. A shard outside is there and sound, so only a refusal stops its use."""
    with editing_json(folder / INDEX) as index:
        shard = folder / max(index["weight_map"].values())
        if fault in ("above", "absolute"):
            moved = shard.rename(folder.parent / shard.name)
            name = f"../{shard.name}" if fault == "above" else str(moved)
            index["weight_map"] = {key: name if x == shard.name else x for key, x in index["weight_map"].items()}
            return "outside its folder"
    shard.unlink() if fault == "missing" else shard.write_bytes(shard.read_bytes()[:-1])
    return shard.name


@pytest.mark.parametrize("fault", ["above", "absolute", "missing", "cut short"])
def test_every_command_refuses_a_broken_index(job, tmp_path, run, monkeypatch, fault):
    clean = job[1][0]
    source, packed = (shutil.copytree(clean / name, tmp_path / name / "model") for name in ("source", "out"))
    out = tmp_path / "new"
    commands = {
        source: [["quantize", source, out], ["validate", clean / "out", "--reference", source]],
        packed: [
            ["validate", packed, "--reference", clean / "source"],
            ["generate", packed, "--prompt", "x"],
            ["generate", clean / "out", "--prompt", "x", "--draft", packed],
            ["dequantize", packed, out],
            ["split", packed, out, "--ranks", 2],
            ["rename", packed, out, "--to", "deepseek_v3"],
        ],
    }
    for folder, lines in commands.items():
        words = break_index(folder, fault)
        with editing_json(folder / "config.json") as config:
            config["model_type"] = "kimi_k2"  # so that there is something to rename
        for line in lines:
            assert words in run(*line, code=2).json["error"] and not (out.exists() and files_of(out)), line
    assert words in json.dumps(run("check", packed, "--sample", 0, code=1).json)
    with mock_hub(monkeypatch, tmp_path / "home"):
        assert re.search(f"{words}|{INDEX}", run("push", packed, "org/toy", code=1).err)
    if words == "outside its folder":
        assert words in run("plan", source, code=2).json["error"]


@pytest.mark.parametrize("name", ["../outside.safetensors", "/absent/outside.safetensors"])
def test_a_split_may_not_point_outside(job, out, tmp_path, run, name):
    mlaquant.split(job[1][0] / "out", out, ranks=2)
    with editing_json(out / "mlaquant-split.json") as manifest:
        manifest["shards"][name] = manifest["shards"].popitem()[1]
    for line in (["merge", out, tmp_path / "merged"], ["generate", out, "--prompt", "x"]):
        assert "files that cannot exist" in run(*line, code=2).json["error"]


def test_names_stay_text_in_messages_and_commands(job, source, tmp_path, out, run):
    odd = "$(touch x); `y` 'z' \x1b[31m"
    done = run("split", shutil.copytree(job[1][0] / "out", tmp_path / odd), tmp_path / f"{odd}2", "--ranks", 2)
    commands = re.findall(r'"command": (".*?[^\\]")', json.dumps(done.json))
    node = str(tmp_path / f"{odd}2" / "node-00")
    assert commands and all(node in shlex.split(json.loads(command)) for command in commands)
    assert not [path for path in Path(node).parent.rglob("*") if path.is_file() and b"touch x" in path.read_bytes()]
    with editing_json(source / INDEX) as index:
        index["weight_map"]["lm_head.weight"] = odd
    refused = run("quantize", source, out, code=2)
    assert odd in refused.json["error"] and "\\x1b[31m" in refused.err and "\x1b" not in refused.err + done.err


def test_the_manual_states_the_limits():
    page = (Path(__file__).parents[2] / "docs/reference.md").read_text()
    counts = parsing.MAX_DEPTH, parsing.MAX_YAML_VALUES, parsing.MAX_YAML_TEXT, parsing.MAX_YAML_CHARACTERS
    assert all(f"{count:,} " in page for count in (*counts, tables.MAX_LINE))
    assert f"{files.MAX_JSON_BYTES >> 20} MiB" in page and f"{MAX_TASK_BYTES >> 30} GiB" in page
