"""A long text is tokenized in pieces, and gives the tokens of the whole."""

import random
import shutil

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.data import encoder

KINDS = {
    "byte-level": {"pre_tokenizer": pre_tokenizers.ByteLevel(False)},
    "merges across words": {"pre_tokenizer": pre_tokenizers.ByteLevel(False, use_regex=False)},
    "a mark before each text": {"normalizer": normalizers.Prepend("▁"), "pre_tokenizer": pre_tokenizers.Whitespace()},
}


@pytest.mark.parametrize("kind", KINDS)
def test_pieces_give_the_tokens_of_the_whole_text(toy, tmp_path, monkeypatch, kind):
    words = random.Random(0).choices(["of the", "river", "é", "42", "end.\n\n", "(x)", "  ", "水" * 40], k=2000)
    (path := tmp_path / "text.txt").write_text(text := " ".join(words), encoding="utf-8")
    tokenizer = Tokenizer(models.BPE())
    for part, value in KINDS[kind].items():
        setattr(tokenizer, part, value)
    tokenizer.train_from_iterator([text], trainers.BpeTrainer(vocab_size=90, show_progress=False))
    folder = shutil.copytree(toy(), tmp_path / "model")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    monkeypatch.setattr(encoder, "_PIECE", 600)
    reader = encoder.Encoder(open_checkpoint(locate(folder)), False, pytest.fail)
    assert reader.first_tokens(path, 10**6) == tokenizer.encode(text).ids
