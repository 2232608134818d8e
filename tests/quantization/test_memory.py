"""Memory and work must follow a layer, not the model. benchmarks/ has the figures."""

import shutil
import subprocess
import sys

import pytest

from mlaquant import Recipe, quantize
from mlaquant.checkpoint.location import locate
from mlaquant.quantization.plan import make_plan, open_source
from tests.helpers.toys import editing, editing_json

PEAKS = """
import ctypes, re, sys, mlaquant
# M_MMAP_THRESHOLD: freed tensors go back at once. Left in the heaps of threads, they move a peak by up to 60 MB.
ctypes.CDLL(None).mallopt(-3, 2**15)
peak = lambda: print(re.findall(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[0])
mlaquant.quantize(sys.argv[1], sys.argv[2], device="cpu")
peak()
mlaquant.validate(sys.argv[2], sys.argv[1], samples=2, seq_len=64, device="cpu")
peak()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.usefixtures("preloaded")
def test_peak_memory_is_flat_from_4_layers_to_40(toy, tmp_path):
    shallow = toy("qwen3_moe", num_hidden_layers=4, hidden_size=512, moe_intermediate_size=512)
    deep = shutil.copytree(shallow, tmp_path / "deep")
    with editing(deep) as tensors:
        first = {name: x for name, x in tensors.items() if ".layers.0." in name}
        tensors |= {n.replace("layers.0", f"layers.{i}"): x.clone() for i in range(4, 40) for n, x in first.items()}
    with editing_json(deep / "config.json") as config:
        config["num_hidden_layers"] = 40
    added = 36 * sum(x.nbytes for x in first.values()) / 1024
    quantize(shallow, tmp_path / "warm", device="cpu")  # compiling the kernel takes memory of its own

    few, many = (
        map(int, subprocess.check_output([sys.executable, "-c", PEAKS, source, tmp_path / name]).split())
        for source, name in ((shallow, "a"), (deep, "b"))
    )
    for low, high in zip(few, many, strict=True):
        assert high - low < 0.2 * added  # holding just the packed output would add 0.28


def test_experts_of_one_shape_are_packed_in_batches(toy):
    source = open_source(locate(toy(n_routed_experts=256)))
    assert [len(step.groups) for step in make_plan(source, Recipe()).quantized] == [256, 256]
