"""Compile the few of vLLM's CPU kernels that a server needs: build.py SOURCE PACKAGE

Its own build also compiles oneDNN, and everything three times over. Without them it computes in PyTorch, and its ranks
talk through Gloo. The kernels' code is unchanged.
"""

import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

FILES = [
    "utils",
    "block_table",
    "input_batch",
    "sampling_kernels",
    "cpu_isa",
    "fp8_quant",
    "mla_decode",
    "cpu_attn",
    "cpu_fused_moe",
]
HEAD_SIZES = [32, 64]
FLAGS = "-std=c++20 -O1 -w -fPIC -shared -fopenmp -mavx2 -mf16c -mfma"
DEFINED = ["VLLM_CPU_EXTENSION", "VLLM_NUMA_DISABLED", "VLLM_STANDALONE_CPU_MRV2"]


def main(source: Path, package: Path) -> None:
    folder, torch = source / "csrc/cpu", Path(find_spec("torch").origin).parent
    generator = folder / "generate_cpu_attn_dispatch.py"
    text = re.sub(r"(?m)^HEAD_DIMS_32 = .*", f"HEAD_DIMS_32 = {HEAD_SIZES}", generator.read_text())
    text = re.sub(r"(?m)^HEAD_DIMS_16 = .*", "HEAD_DIMS_16 = []", text)
    # The kernel for an FP8 cache has code for AVX2, but is listed only for AVX-512.
    generator.write_text(re.sub(r'(__AVX2__\)",\s*)\[.*\],\s*fp8=False', r'\1["VEC"], fp8=True', text))
    runpy.run_path(str(generator), run_name="__main__")
    # The real header also holds torch's C++ frontend, which takes most of the time to read.
    (folder / "torch").mkdir(exist_ok=True)
    (folder / "torch/all.h").write_text(
        "#include <torch/types.h>\n#include <torch/library.h>\n#include <bits/stdc++.h>\n"
    )

    code = "".join((folder / f"{name}.cpp").read_text() for name in FILES)
    bindings = re.sub(
        r"ops\.(?:def|impl)\([^;]*?[&\s](?:&|cpu_utils::)*(?<=[&:])(\w+)\);",
        lambda found: found[0] if re.search(rf"\w {found[1]}\(", code) else "",
        (folder / "torch_bindings.cpp").read_text(),
    )
    (folder / "all.cpp").write_text("".join(f'#include "{name}.cpp"\n' for name in FILES) + bindings)
    includes = [folder, folder.parent, torch / "include", torch / "include/torch/csrc/api/include"]
    includes.append(sysconfig.get_path("include"))
    command = ["g++", *FLAGS.split(), *(f"-D{x}" for x in DEFINED), *(f"-I{x}" for x in includes), folder / "all.cpp"]
    subprocess.run([*command, f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu", "-o", package / "_C.abi3.so"], check=True)
    for name in ("_C_AVX2", "_C_AVX512"):  # it picks one of the three by the CPU
        shutil.copy(package / "_C.abi3.so", package / f"{name}.abi3.so")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
