"""What a model's own samples start from."""

import shutil
from collections import Counter

import pytest
import yaml
from transformers import AutoTokenizer

from mlaquant import InputError
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.synthetic import openings
from mlaquant.synthetic.openings import Openings

TURNS = "{% for x in messages %}<{{ x.role }}>{{ x.content }}{% endfor %}<assistant>"
REFUSING = "{% if tools or messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"


@pytest.fixture
def texts(toy, tmp_path):
    def read(template, count=320, longest=1000, **options):
        folder = shutil.copytree(toy(), tmp_path / "source", dirs_exist_ok=True)
        (folder / "chat_template.jinja").write_text(template)
        drawn = Openings(open_checkpoint(locate(folder)), False, 0, **options).take(count, longest)
        return AutoTokenizer.from_pretrained(folder).batch_decode(drawn)

    return read


def test_nine_in_32_are_chats_and_few_repeat(texts):
    found = texts("{{ strftime_now('%Y') }}{{ tools | tojson if tools }}{{ '<think>' if enable_thinking }}" + TURNS)
    chats = [text for text in found if text.endswith("<assistant>")]
    assert len(chats) == 90 and all(text.startswith("2025") for text in chats)
    for part in ("<system>", "<think>", '"get_weather"', "Prove", "Python", "请"):
        assert 0 < sum(part in text for text in chats) < 72, part
    assert len(set(chats)) > 84 and not any("$" in text for text in chats)


def test_a_template_that_refuses_tools_and_system_prompts_still_gives_chats(texts):
    assert sum(text.startswith("<user>") for text in texts(REFUSING + TURNS)) == 90


def test_a_template_that_always_fails_gives_documents_and_a_warning(texts, caplog):
    assert all(texts("{{ raise_exception('broken') }}")) and "holds no chats: broken" in caplog.text


def test_a_long_opening_keeps_its_end(texts):
    assert Counter(texts("x" * 500 + TURNS, longest=11))["<assistant>"] == 90


def test_held_out_openings_share_nothing_with_calibration(texts):
    written = yaml.safe_load(openings._WRITTEN.read_bytes())
    for name in written["held_out"].keys() - {"language"}:
        assert not set(written["held_out"][name]) & set(written["calibration"][name])
    held_out = texts(TURNS, held_out=True)
    assert all(text.startswith("<user>") for text in held_out) and not set(held_out) & set(texts(TURNS))


def test_only_calibration_does_without_a_tokenizer(toy, tmp_path, caplog):
    folder = shutil.copytree(toy(), tmp_path / "source", ignore=shutil.ignore_patterns("tokenizer*"))
    source = open_checkpoint(locate(folder))
    assert len({tokens[0] for tokens in Openings(source, False, 0).take(100, 8)}) > 70
    assert "random tokens alone" in caplog.text
    with pytest.raises(InputError, match="has no tokenizer"):
        Openings(source, False, 0, held_out=True)
