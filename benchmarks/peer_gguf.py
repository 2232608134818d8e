"""Have llama.cpp quantize Granite with an importance matrix, and decode the result. For bench_peer_accuracy.py.

It runs in the peers' environment, with llama.cpp's programs and convert_hf_to_gguf.py on the PATH.
Usage: peer_gguf.py FLAGS SOURCE OUTPUT TEXT SAMPLES, where FLAGS end in the type, as llama-quantize takes them.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file


def quantized(flags: list[str], source: Path, output: Path, text: str, samples: str) -> Path:
    plain, imatrix, packed = output.with_name("bf16.gguf"), output.with_name("imatrix.gguf"), Path(f"{output}.gguf")
    commands = {
        plain: [sys.executable, shutil.which("convert_hf_to_gguf.py"), source, "--outtype", "bf16", "--outfile", plain],
        imatrix: ["llama-imatrix", "-m", plain, "-f", text, "--no-escape", "-c", "512", "-b", "512", "--no-ppl"],
        packed: ["llama-quantize", "--imatrix", imatrix, *flags[:-1], plain, packed, flags[-1]],
    }
    commands[imatrix] += ["--chunks", samples, "-o", imatrix]
    for path, command in commands.items():
        if not path.exists():
            subprocess.run(command, check=True)
    return packed


def decode(packed: Path, source: Path, output: Path) -> None:
    """Write every tensor in float32 under its source's name, and the bytes of the quantized ones in stored.json."""
    config = json.loads((source / "config.json").read_text())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_MOE, config["num_hidden_layers"])
    tensors = {x.name: x for x in gguf.GGUFReader(packed).tensors}
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    shutil.copytree(source, output, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    files, stored = {}, {}
    for name in safe_open(source / "model.safetensors", "np").keys():  # noqa: SIM118
        *_, module, _ = name.split(".")
        if module == "input_linear":
            parts = [tensors.pop(f"blk.{name.split('.')[2]}.ffn_{x}_exps.weight") for x in ("gate", "up")]
        else:
            parts = [tensors.pop(names.get_name(name, try_suffixes=[".weight"]))]
        values = np.hstack([gguf.dequantize(x.data, x.tensor_type) for x in parts])
        if module in heads:  # the converter interleaves the two halves of each head's rows
            values = values.reshape(heads[module], -1, 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        if parts[0].tensor_type.name not in ("F32", "BF16"):
            stored[name] = sum(int(x.n_bytes) for x in parts)
        files[name] = f"model-{len(files)}.safetensors"
        save_file({name: values}, output / files[name], {"format": "pt"})
    if tensors:
        sys.exit(f"{packed} has tensors that were not decoded: {list(tensors)}")
    (output / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (output / "stored.json").write_text(json.dumps(stored))


if __name__ == "__main__":
    flags, source, output, text, samples = sys.argv[1:]
    decode(quantized(flags.split(), Path(source), Path(output), text, samples), Path(source), Path(output))
