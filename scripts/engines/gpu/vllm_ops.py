"""In place of vLLM's compiled extension: its Marlin kernels from source, and PyTorch for what reads no weights."""

import ast
import re
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock

import torch
from torch import Tensor
from torch.utils import cpp_extension

CSRC = Path(find_spec("vllm").origin).parents[1] / "csrc"
LINEAR, MOE = "quantization/marlin", "moe/marlin_moe_wna16"
INT4 = {"b_type": "kU4B8", "group_blocks": [2, 4, 8]}
NVFP4 = {"b_type": "kFE2M1f", "s_type": "kFE4M3fn", "group_blocks": [1]}
FP8 = {"b_type": "kFE4M3fn", "group_blocks": [-1, 8]}
THREADS = {LINEAR: [(128, 64, 128)], MOE: [(128, 128, 256), (64, 256, 256)]}
M_BLOCKS = [0.5, 3]
"""The tiles of 8 and 48 tokens."""
FLAGS = ["-std=c++20", "-O3", "-DUSE_CUDA", "-static-global-template-stub=false"]
FLAGS += [
    f"-U__CUDA_NO_{x}__" for x in ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
]
LIBRARIES = {name: torch.library.Library(name, "FRAGMENT") for name in ("_C", "_moe_C")}


def define() -> None:
    """Declare the operators as vLLM does. Calling one that is neither built nor written here raises."""
    for library, bindings in zip(LIBRARIES.values(), (CSRC, CSRC / "moe"), strict=True):
        source = (bindings / "torch_bindings.cpp").read_text().split("STABLE_TORCH_LIBRARY_FRAGMENT")[1]
        schemas = [ast.literal_eval(f"({x})") for x in re.findall(r'\.def\(((?:\s*".*")+)\)', source)]
        for name, schema in {x.partition("(")[0]: x for x in schemas}.items():
            library.define(schema)
            if name in STAND_INS or "supports" in name or "supported" in name:
                library.impl(name, STAND_INS.get(name, lambda *_: False), "CompositeExplicitAutograd")
    for name in ("_C_stable_libtorch", "_moe_C_stable_libtorch", "vllm_flash_attn"):
        sys.modules[f"vllm.{name}"] = MagicMock()


def build() -> None:
    """vLLM's generator writes the template instances. It is asked only for those that the toy reaches."""
    for folder, threads in THREADS.items():
        sys.argv[1:] = ["8.0", str(CSRC / folder)]
        generator = runpy.run_path(str(CSRC / LINEAR / "generate_kernels.py"))
        shared = {"a_type": ["kBFloat16"], "thread_configs": threads, "thread_m_blocks": M_BLOCKS}
        generator["QUANT_CONFIGS"][:] = [x | shared for x in (INT4, NVFP4, *[FP8] * (folder == LINEAR))]
        generator["generate_new_kernels"]()
    sources = [x for folder in THREADS for x in (CSRC / folder).glob("*.cu") if "awq" not in x.name]
    sources = [x.rename(x.with_name(f"{x.parent.name}_{x.name}")) for x in sources]  # objects share one folder
    headers = [str(CSRC), str(Path(torch.__file__).parents[1] / "nvidia/cu13/include")]
    cpp_extension.load(
        "marlin",
        sources,
        extra_cuda_cflags=FLAGS,
        extra_include_paths=headers,
        build_directory=str(CSRC),
        is_python_module=False,
    )


def shorten_humming() -> None:
    """Humming would compile a kernel for each range of batch sizes. The first one then serves them all."""
    from humming import tune

    def first_range(*arguments: object) -> object:
        found = all_ranges(*arguments)
        return [[0, 2**30, found[0][2]]] if isinstance(found, list) else found

    all_ranges, tune._get_heuristics_config = tune._get_heuristics_config, first_range


def moe_align_block_size(
    ids: Tensor, experts: int, block: int, rows: Tensor, owners: Tensor, total: Tensor, *_
) -> None:
    """List each expert's routes, padded to whole blocks."""
    start = 0
    rows.fill_(ids.numel())
    for expert in range(experts):
        routes = (ids.flatten() == expert).nonzero().flatten()
        end = start + -(-len(routes) // block)
        rows[start * block :][: len(routes)], owners[start:end] = routes, expert
        start = end
    total.fill_(start * block)


def moe_sum(parts: Tensor, output: Tensor, *_) -> None:
    output.copy_(parts.float().sum(1))


def silu_and_mul(output: Tensor, gate_up: Tensor, *_) -> None:
    gate, up = gate_up.float().chunk(2, -1)
    output.copy_(torch.nn.functional.silu(gate) * up)


STAND_INS = {x.__name__: x for x in (moe_align_block_size, moe_sum, silu_and_mul)}
