"""How text is cut into rows, and the memory that decoding them takes."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.runtime.worker import runner_for
from mlaquant.synthetic.packed_copy import PackedCopy
from mlaquant.synthetic.sizes import batch_rows, row_bytes, row_count, row_length


@pytest.mark.parametrize(
    ("samples", "seq_len", "rows", "length"),
    [(64, 512, 128, 256), (128, 2048, 512, 512), (512, 2048, 512, 2048), (3, 1001, 9, 334), (1, 7, 1, 7)],
)
def test_sequences_are_cut_until_there_are_enough_rows(samples, seq_len, rows, length):
    assert (row_count(samples, seq_len), row_length(samples, seq_len)) == (rows, length)


@pytest.mark.parametrize("family", ["deepseek_v3", "granitemoe"])
def test_a_row_takes_what_the_runtime_allocates(toy, family):
    source = open_checkpoint(locate(toy(family)))
    (runner := runner_for(PackedCopy(source, torch.device("cpu")))).reserve(1, 128)
    allocated = sum(cache.entries.nbytes for caches in runner.kv_caches for cache in caches)
    assert row_bytes(source.architecture, 128, "cpu") - row_bytes(source.architecture, 0, "cpu") == allocated


@pytest.mark.parametrize("name", ["deepseek_v4", "kimi_linear", "qwen3_5_moe"])
def test_a_row_has_room_for_its_states(release, monkeypatch, name):
    monkeypatch.setattr("mlaquant.runtime.weights.working_dtype", lambda _: torch.bfloat16)
    source = open_checkpoint(locate(release(name)))
    (runner := runner_for(PackedCopy(source, torch.device("cpu")))).reserve(1, 256)
    tensors = (getattr(x, "entries", x) for x in tree_leaves(runner.kv_caches))
    assert 0 < sum(x.nbytes for x in tensors if torch.is_tensor(x)) < row_bytes(source.architecture, 256, "cuda")


def test_a_gpus_batch_follows_its_memory_and_a_cpus_does_not(toy):
    architecture = open_checkpoint(locate(toy())).architecture

    def batch(device, rows):
        spare = 2**31 if device == "cuda" else 2**29
        return batch_rows(
            architecture, 10**9, 128, 2048, device, 10**9 + spare + rows * row_bytes(architecture, 512, device)
        )

    assert [batch("cuda", rows) for rows in (31, 32, 300, 5000)] == [0, 32, 256, 512]
    assert [batch("cpu", rows) for rows in (63, 64, 5000)] == [0, 64, 64]
