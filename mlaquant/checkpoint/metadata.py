"""The quantization config that engines read, with ignore lists that vLLM and SGLang match alike."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from mlaquant.checkpoint.files import CONFIG, MODELOPT_CONFIG
from mlaquant.families import HEAD, Architecture, Role
from mlaquant.scheme import COMPRESSED_TENSORS, MODELOPT, Scheme

# The engines tell the layout by this name. The version is that of the layout, not of the writer.
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}
# SGLang names the draft layer so, whatever its name on disk.
_SGLANG_DRAFT = "model.decoder."
# Under modelopt, SGLang excludes these in every layer once any pattern ends in one of them.
_SGLANG_GLOBAL_ENDINGS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")


def quantized_configs(
    config: dict[str, Any],
    architecture: Architecture,
    scheme: Scheme,
    quantized: Collection[str],
    kept: Iterable[str],
) -> dict[str, dict[str, Any]]:
    """The config files by name. `kept` holds the modules whose matrix stays as it was."""
    names, trees = _ignored(architecture, kept)
    if HEAD not in quantized and HEAD not in names:  # a tied head has no tensor
        names.append(HEAD)
    inline: dict[str, Any]
    weights: dict[str, Any] = {
        "num_bits": 4,
        "type": "float" if scheme.is_nvfp4 else "int",
        "group_size": scheme.group_size,
    }

    if scheme.layout == COMPRESSED_TENSORS:
        packing = "nvfp4-pack-quantized" if scheme.is_nvfp4 else "pack-quantized"
        weights |= {
            "strategy": "tensor_group" if scheme.is_nvfp4 else "group",
            "symmetric": True,
            "dynamic": False,
            "actorder": None,
        }
        if scheme.is_nvfp4:
            weights["scale_dtype"] = "torch.float8_e4m3fn"
        # Engines quantize a head only if a target names it.
        targets = ["Linear", HEAD] if HEAD in quantized else ["Linear"]
        group = {"targets": targets, "weights": weights, "input_activations": None, "format": packing}
        inline = {
            "quant_method": COMPRESSED_TENSORS,
            "quantization_status": "compressed",
            "format": packing,
            "config_groups": {"group_0": group},
            "ignore": names + [f"re:{re.escape(tree)}.*" for tree in trees],
            "kv_cache_scheme": None,
        }
        return {CONFIG: config | {"quantization_config": inline}}

    endings = {module.rpartition(".")[2] for module in quantized}.intersection(_SGLANG_GLOBAL_ENDINGS)
    # A trailing * matches the same module in both engines, and hides the ending from SGLang.
    ignore = [f"{name}*" if name.rpartition(".")[2] in endings else name for name in names]
    ignore += [f"{tree}*" for tree in trees]
    shared = {"quant_algo": "W4A16_NVFP4", "group_size": scheme.group_size, "kv_cache_quant_algo": None}
    inline = {
        "quant_method": MODELOPT,
        **shared,
        "ignore": ignore,
        "producer": _PRODUCER,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights | {"dynamic": False}}},
    }
    return {
        MODELOPT_CONFIG: {"producer": _PRODUCER, "quantization": shared | {"exclude_modules": ignore}},
        CONFIG: config | {"quantization_config": inline},
    }


def _ignored(architecture: Architecture, kept: Iterable[str]) -> tuple[list[str], list[str]]:
    """Full module names, fused ones among them, and the prefixes of whole trees of modules."""
    names, trees = [], []
    for module in kept:
        role, linear = architecture.role(module), architecture.linear(module)
        if draft := architecture.mtp_prefix(module):
            trees += [draft, _SGLANG_DRAFT]
        elif role is Role.EXPERT:
            names.append(architecture.scheme_group(module))
            trees.append(f"{names[-1]}.")
        elif role is not Role.EMBEDDING:
            names.append(module)
            names += [f"{module.rpartition('.')[0]}.{fused}" for fused in (linear.fused if linear else ())]
    return list(dict.fromkeys(names)), list(dict.fromkeys(trees))
