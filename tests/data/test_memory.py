"""Data that a Python program holds, against the same records in a file."""

import itertools
import logging
import random
import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch

import mlaquant
from mlaquant import InputError
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.config.data import Records, parse_data
from mlaquant.data.sequences import load_sequences
from tests.helpers.toys import files_of, shards_of

DRAW = random.Random(0)
TEXTS = [f"Zq{i} " + " ".join(f"w{DRAW.randrange(10**4)}" for _ in range(6)) + " é水.\r\n" for i in range(40)]
CHATS = [[{"role": "user", "content": x}, {"role": "assistant", "content": x[::-1]}] for x in TEXTS]
ROWS = [{"id": i, "text": x} for i, x in enumerate(TEXTS)]
IDS = [{"input_ids": DRAW.choices(range(1, 256), k=20)} for _ in range(40)]
PATHS = [
    *("calib.txt", "calib", "dta/calib.jsonl\n", "my data", "校准数据", "org/name:sub set#train", "~/x", "self"),
    *("/mnt/Our Data/the new set for the month of June", r"C:\Users\Jo Doe\all of the data.", "a b c d e f.JSONL"),
]


@pytest.fixture(scope="module")
def load(toy, tmp_path_factory):
    folder = shutil.copytree(toy(), tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").write_text("{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}")
    checkpoint = open_checkpoint(locate(folder))
    return lambda text, **options: load_sequences(checkpoint, text, 20, 16, False, seed=3, **options).ids


def test_every_way_to_hold_records_gives_the_tokens_of_their_file(load, save):
    table, chats = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_dict({"messages": CHATS})
    tokens, frame = datasets.Dataset.from_list(IDS), pd.DataFrame([*ROWS, {"id": 40}])
    texts = [TEXTS, tuple(TEXTS), iter(TEXTS), np.array(TEXTS), frame["text"], table["text"], table[:], ROWS]
    texts += [table, table.with_format("pandas"), table.to_iterable_dataset(), frame.to_dict("records")]
    texts += [datasets.Dataset.from_list(ROWS[::-1]).select(range(39, -1, -1))]
    for rows, ways in (
        (ROWS, texts),
        (CHATS, [CHATS, list(map(tuple, CHATS)), chats, chats.to_iterable_dataset(), chats["messages"]]),
        (IDS, [IDS, tokens.with_format("torch"), torch.tensor([x["input_ids"] for x in IDS])]),
    ):
        expected = load(save("data.jsonl", rows))
        for number, way in enumerate(ways):
            assert torch.equal(load(way), expected), number
    upper = table.with_transform(lambda batch: {"other": [x.upper() for x in batch["text"]]})
    assert torch.equal(load(upper, column="other"), load([x.upper() for x in TEXTS]))
    files = [save("a.jsonl", ROWS), save("b.jsonl", CHATS), save("c.jsonl", IDS)]
    assert torch.equal(load([TEXTS, str(files[1]), tokens]), load(files))


def test_a_stream_without_end_gives_its_start(load, monkeypatch):
    monkeypatch.setattr("mlaquant.data.memory.STREAM_RECORDS", 40)
    endless = datasets.IterableDataset.from_generator(lambda: itertools.cycle(ROWS))
    assert torch.equal(load(endless), load(ROWS))


def test_no_mistyped_path_becomes_text_and_texts_are_no_paths():
    for names in (*([x] for x in PATHS), PATHS, [f"part {i}.txt" for i in range(99)], [f"d{i}" for i in range(999)]):
        assert parse_data("text", names) == tuple(names)
    assert parse_data("text", Path("self")) == ("./self",)
    for texts in (["It is a river."], ["今天天气很好。"], ["a\nb"], ["", "1/2", " = Title = \n", "a few words " * 30]):
        assert [type(x) for x in parse_data("text", texts)] == [Records]
    for name in ("calib.txt", "dta/calib", "01-ai/data", "self", PATHS[8], Path("x")):
        with pytest.raises(InputError, match="its item 40 looks like a file"):
            parse_data("text", [*TEXTS, name])


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (datasets.DatasetDict(a=datasets.Dataset.from_list(ROWS)), r"has the splits a. Give one, as in data\['a'\]"),
        (pd.DataFrame(ROWS), "is a table"),
        ("".join(TEXTS), "Put it in a list"),
        ([["typo.txt"], "x.txt"], "list within a list"),
        (["my data"], "neither a file nor"),
        (3, "must be a file"),
        ([*TEXTS, 1.5], "'calibration', item 40 has a number"),
    ],
)
def test_what_is_no_data_is_named_and_not_quoted(toy, out, value, words):
    with pytest.raises(InputError, match=words) as refused:
        mlaquant.quantize(toy(), out, calibration=value)
    assert "Zq" not in str(refused.value)


def test_flags_and_recipes_hold_only_names(toy, refused, save):
    assert "neither a file nor" in refused(toy(), "--calibration", "This is a whole sentence.")
    assert "neither a file nor" in refused(toy(), "--recipe", save("a.yaml", "calibration: [This is a sentence.]"))
    assert "names of files" in refused(toy(), "--recipe", save("b.yaml", "calibration: [{text: a}]"))


def test_a_job_on_them_is_the_job_on_their_file_and_writes_none_of_them(toy, out, save, tmp_path, caplog):
    caplog.set_level(logging.INFO, "mlaquant")
    sizes = {"method": "gptq", "samples": 4, "seq_len": 64, "eval_samples": 2, "eval_seq_len": 96, "max_kl": 1}
    report, held = tmp_path / "report.html", {"calibration": TEXTS[:20], "eval_text": ROWS[20:]}
    assert mlaquant.plan(toy(), calibration=held["calibration"], samples=4).samples == 4
    first = mlaquant.quantize(toy(), out, **held, **sizes, report=report)
    assert first.validation.passed and not first.validation.smoke_test
    written = b"".join(x for name, x in files_of(tmp_path).items() if not name.endswith(".safetensors"))
    everything = written.decode(errors="ignore") + caplog.text + repr([first, mlaquant.Recipe(**held)])
    assert "4 from records given in Python" in everything and "Worst passages" not in everything
    assert not [word for text in TEXTS for word in text.split()[1:7] if len(word) == 5 and word in everything]

    files, shards = {key: save(f"{key}.jsonl", rows) for key, rows in held.items()}, shards_of(out)
    again = mlaquant.quantize(toy(), out, **files, **sizes)
    assert again.nothing_to_do and "measured already" in caplog.text and again.validation.kl == first.validation.kl
    with pytest.raises(InputError, match="other calibration data"):
        mlaquant.quantize(toy(), out, **held | {"calibration": TEXTS[1:20]}, **sizes)
    assert shards_of(out) == shards
