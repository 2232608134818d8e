"""Load a toy of each released family, as quantized, with vLLM's and SGLang's own classes, on a CPU.

Run scripts/setup-engines first. The engines rename and fuse each family's tensors in their own ways, so this goes by
content: every stored tensor must turn up in some parameter, and no parameter may stay unloaded. Exits 1 otherwise.
"""

import argparse
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from check_engines import PYTHON, Job, run
from engines.compare import OPTIONAL, UNREAD

from mlaquant import quantize

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from tests.helpers.releases import RELEASES, make_release, transformers_config
from tests.helpers.toys import editing, tensors_of

OUTPUTS = {
    "NVFP4": {"format": "nvfp4a16"},
    "NVFP4, --scope all": {"format": "nvfp4a16", "scope": "all"},
    "INT4": {"format": "int4"},
    "INT4, --rest fp8": {"format": "int4", "rest": "fp8"},
}
V4_OUTPUTS = {"NVFP4": OUTPUTS["NVFP4"], "NVFP4, --rest fp8": {"format": "nvfp4a16", "rest": "fp8"}}
# The engines take only the releases' head sizes, and FP8 blocks must divide the others.
SIZES = {
    "deepseek_v4": {"head_dim": 512, "qk_rope_head_dim": 64, "index_head_dim": 128},
    "mimo_v2_flash": {"head_dim": 192, "v_head_dim": 128, "swa_head_dim": 192, "swa_v_head_dim": 128},
    "kimi_k3": {"routed_expert_hidden_size": 128},
}
REARRANGED = ".ape"
"""SGLang reorders these as it loads them."""
TOWER = re.compile(r"vision_tower|mm_projector|visual")


def raw(tensor: torch.Tensor) -> bytes:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def differences(folder: Path, layers: int | None, parameters: dict[str, torch.Tensor]) -> tuple[list[str], str]:
    """The toys' towers are no whole ones, so of a tower only this is asked: that it is built unquantized.

    Without `layers`, the parameters are those of the draft, which borrows the embeddings and the head.
    """
    found = [f"{name} is built quantized" for name in parameters if TOWER.search(name) and "weight_" in name]
    held = {name: x for name, x in parameters.items() if not TOWER.search(name)}
    held = {name: x for name, x in held.items() if layers or not re.search(r"embed_tokens|head\.weight", name)}
    # V4's classes keep input scales for weight-only experts too. Marlin, which the summary names, does not read them.
    held = {name: x for name, x in held.items() if not name.endswith(("w13_input_scale", "w2_input_scale"))}
    for name, value in held.items():
        if value.numel() and set(raw(value)) == {0xFF} and not OPTIONAL.search(name) and not name.endswith(UNREAD):
            found.append(f"{name} was not loaded")
    by_type = {
        dtype: b"".join(raw(x) for x in held.values() if x.dtype == dtype) for dtype in {x.dtype for x in held.values()}
    }
    for name, tensor in tensors_of(folder).items():
        if name.endswith((UNREAD, REARRANGED)) or bool(re.search(rf"(^|\.)(mtp|layers\.{layers})\.", name)) == bool(
            layers
        ):
            continue
        # Loaders widen some small tensors. Codes must arrive in their own type, or they would be taken for weights.
        kinds = [tensor.dtype] + [torch.float32, torch.bfloat16, torch.int32] * (tensor.itemsize > 1 or "scale" in name)
        fitting = (kind for kind in kinds if kind in by_type and kind.is_floating_point == tensor.is_floating_point())
        if not any(raw(tensor.to(kind)) in by_type[kind] for kind in fitting):
            found.append(f"{name} was dropped")
    return found, f"{len(held)} tensors"


def jobs(engine: str, names: list[str], work: Path) -> Iterator[Job]:
    for name in names:
        if not (source := work / name).exists():
            source.mkdir()
            make_release(source, name, **SIZES.get(name, {}))
        layers = transformers_config(RELEASES[name]).num_hidden_layers
        for index, (label, settings) in enumerate((V4_OUTPUTS if name == "deepseek_v4" else OUTPUTS).items()):
            folder = work / f"{name}-{engine}-{index}"
            verdict = quantize(source, folder, method="search", **settings).engines[engine]
            with editing(folder) as tensors:
                for key in list(filter(TOWER.search, tensors)):
                    del tensors[key]
            flags = " ".join(verdict.flags).split()
            arguments = {"folder": str(folder), "flags": flags, "rank": 0, "ranks": 1, "draft": False}
            judge = partial(differences, folder, layers)
            yield Job(f"{name}, {label}", arguments, judge, None if verdict.loads else ".")
            if (name, engine) == ("deepseek_v4", "sglang"):  # vLLM builds this draft only on a GPU
                yield Job(f"{name}, {label}, MTP", arguments | {"draft": True}, partial(differences, folder, None))
            if not index:
                with editing(lost := shutil.copytree(folder, folder.with_name(f"{folder.name}-control"))) as tensors:
                    del tensors[max(key for key in tensors if re.search(r"layers\.1\..*experts\.1\..*weight$", key))]
                yield Job(f"{name}, control: a missing expert", arguments | {"folder": str(lost)}, judge, "was dropped")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", action="append", choices=("vllm", "sglang"), help="repeatable; both by default")
    parser.add_argument("--family", action="append", choices=RELEASES, help="repeatable; all by default")
    options = parser.parse_args()
    if not PYTHON.exists():
        sys.exit("Run scripts/setup-engines first.")
    print("| Engine | Checkpoint | Result | |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as work:
        results = [
            run(f"{engine}_families", list(jobs(engine, options.family or list(RELEASES), Path(work))), Path(work))
            for engine in options.engine or ("vllm", "sglang")
        ]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
