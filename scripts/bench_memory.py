"""Peak resident memory of `quantize` and `validate`, on one shape at several depths. Linux only."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from shapes import make_glm_flash
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

# The peak is read inside the process: rusage would count the pages of the parent that started it.
MEASURED = """
import atexit, re, sys
from mlaquant.cli.main import main
atexit.register(lambda: print(re.findall(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[0]))
main(sys.argv[1:])
"""


def peak_mib(*arguments: object) -> float:
    command = [sys.executable, "-c", MEASURED, *map(str, arguments)]
    return int(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1]) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[4, 40])
    print("| Layers | Source, MiB | `quantize`, MiB | `validate`, MiB |\n|---|---|---|---|")
    for layers in parser.parse_args().layers:
        with tempfile.TemporaryDirectory() as work:
            source, output = Path(work, "source"), Path(work, "output")
            sizes = {"hidden_size": 1280, "intermediate_size": 2048, "moe_intermediate_size": 512}
            make_glm_flash(source, layers - 1, n_routed_experts=16, **sizes)
            letters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
            PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(source)
            size = sum(path.stat().st_size for path in source.iterdir()) / 2**20
            peak_mib("quantize", source, output, "--method", "rtn")  # compiles the kernels, once on a machine
            writing = peak_mib("quantize", source, output, "--scope", "all", "--overwrite")
            checking = peak_mib("validate", output, "--reference", source, "--samples", 4)
            print(f"| {layers} | {size:.0f} | {writing:.0f} | {checking:.0f} |", flush=True)


if __name__ == "__main__":
    main()
