"""The quantization config that engines read, with ignore lists that vLLM and SGLang match alike."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from mlaquant.checkpoint.files import CONFIG, MODELOPT_CONFIG
from mlaquant.families import HEAD, Architecture, Role
from mlaquant.formats import fp8
from mlaquant.scheme import COMPRESSED_TENSORS, MODELOPT, Scheme

# The engines tell the layout by this name. The version is that of the layout, not of the writer.
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}
# SGLang names the draft layer so, whatever its name on disk.
_SGLANG_DRAFT = "model.decoder."
# Under modelopt, SGLang excludes these in every layer once any pattern ends in one of them.
_SGLANG_GLOBAL_ENDINGS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
# SGLang folds shared experts into the routed ones unless, in some numbered layer, only one of the two kinds is ignored.
# No model has this layer.
_NO_SHARED_EXPERT = "model.layers.9999.mlp.shared_experts.down_proj"
_FP8 = {"num_bits": 8, "type": "float", "dynamic": False}

Config = dict[str, Any]


@dataclass(frozen=True)
class Assignment:
    """Which modules have their matrix in 4 bits, in FP8, and as it was."""

    architecture: Architecture
    scheme: Scheme
    packed: Collection[str]
    in_fp8: Collection[str]
    kept: Collection[str]
    kv_cache: bool

    def engine_names(self, modules: Iterable[str]) -> list[str]:
        """All that the engines call these: fused matrices, a layer's experts as one, and SGLang's draft layer."""
        return list(dict.fromkeys(name for module in modules for name in self._names_of(module)))

    def ignored(self) -> tuple[list[str], list[str]]:
        """Full module names, and the prefixes of whole trees of modules."""
        draft, role = self.architecture.mtp_prefix, self.architecture.role
        opened = set(map(draft, [*self.packed, *self.in_fp8]))
        closed = [prefix for module in self.kept if (prefix := draft(module)) and prefix not in opened]
        names = self.engine_names(x for x in self.kept if draft(x) not in closed and role(x) is not Role.EMBEDDING)
        trees = [f"{name}." for name in names if name.endswith(f".{self.architecture.family.experts}")]
        trees += closed + [_SGLANG_DRAFT] * bool(closed and not any(opened))
        if HEAD not in self.packed and HEAD not in names:  # a tied head has no tensor
            names.append(HEAD)
        return names, list(dict.fromkeys(trees))

    def _names_of(self, module: str) -> Iterator[str]:
        linear, draft = self.architecture.linear(module), self.architecture.mtp_prefix(module)
        if linear and linear.role is Role.EXPERT:
            names = [module.rsplit(".", 2)[0]]
        else:
            names = [module, *(f"{module.rpartition('.')[0]}.{fused}" for fused in (linear.fused if linear else ()))]
        yield from names
        yield from (_SGLANG_DRAFT + name.removeprefix(draft) for name in names if draft)


def quantized_configs(config: Config, assignment: Assignment) -> dict[str, Config]:
    """The config files by name."""
    if assignment.scheme.layout == COMPRESSED_TENSORS:
        return {CONFIG: config | {"quantization_config": _compressed_tensors(assignment)}}
    inline, side = _modelopt(assignment)
    return {MODELOPT_CONFIG: side, CONFIG: config | {"quantization_config": inline}}


def _four_bits(scheme: Scheme) -> Config:
    kind = "float" if scheme.is_nvfp4 else "int"
    return {"num_bits": 4, "type": kind, "group_size": scheme.group_size, "dynamic": False}


def _compressed_tensors(a: Assignment) -> Config:
    scheme, (names, trees) = a.scheme, a.ignored()
    packing = "nvfp4-pack-quantized" if scheme.is_nvfp4 else "pack-quantized"
    weights = _four_bits(scheme) | {"strategy": "group", "symmetric": True, "actorder": None}
    if scheme.is_nvfp4:
        weights |= {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    inputs = weights | {"dynamic": "local"} if scheme.rounds_inputs else None
    # Engines quantize a head only if a target names it.
    targets = _targets(a) if a.in_fp8 else ["Linear", *([HEAD] if HEAD in a.packed else [])]
    groups = {"group_0": {"targets": targets, "weights": weights, "input_activations": inputs, "format": packing}}
    if a.in_fp8:
        eight = _FP8 | {"symmetric": True}
        groups["group_1"] = {
            "targets": ["Linear"],  # SGLang finds the block size under no other target
            "weights": eight | {"strategy": "block", "block_structure": [fp8.BLOCK, fp8.BLOCK]},
            "input_activations": eight | {"strategy": "group", "group_size": fp8.BLOCK, "dynamic": True},
            "format": "float-quantized",
        }
        if any(a.architecture.role(module) is Role.SHARED for module in a.in_fp8):
            names.append(_NO_SHARED_EXPERT)
    return {
        "quant_method": COMPRESSED_TENSORS,
        "quantization_status": "compressed",
        "format": packing,
        "config_groups": groups,
        "ignore": names + [f"re:{re.escape(tree)}.*" for tree in trees],
        "kv_cache_scheme": _FP8 | {"strategy": "tensor", "symmetric": True} if a.kv_cache else None,
    }


def _targets(a: Assignment) -> list[str]:
    """The 4-bit modules by name, where `Linear` stands for the FP8 ones."""
    experts = f".{a.architecture.family.experts}"
    names = a.engine_names(a.packed)
    return [rf"re:.*{re.escape(experts)}\.\d+\.(gate|up|down)_proj$"] * any(x.endswith(experts) for x in names) + [
        name for name in names if not name.endswith(experts)
    ]


def _modelopt(a: Assignment) -> tuple[Config, Config]:
    scheme, (names, trees) = a.scheme, a.ignored()
    endings = {module.rpartition(".")[2] for module in [*a.packed, *a.in_fp8]}.intersection(_SGLANG_GLOBAL_ENDINGS)
    # A trailing * matches the same module in both engines, and hides the ending from SGLang.
    ignore = [f"{name}*" if name.rpartition(".")[2] in endings else name for name in names]
    ignore += [f"{tree}*" for tree in trees]
    four = {"quant_algo": "NVFP4" if scheme.rounds_inputs else "W4A16_NVFP4", "group_size": scheme.group_size}
    shared: Config = four | {"kv_cache_quant_algo": "FP8" if a.kv_cache else None}
    group = {"weights": _four_bits(scheme)} | (
        {"input_activations": _four_bits(scheme)} if scheme.rounds_inputs else {}
    )
    groups: Config = {"group_0": {"targets": ["Linear"]} | group}
    if a.in_fp8:
        packed, in_fp8 = a.engine_names(a.packed), a.engine_names(a.in_fp8)
        layers = dict.fromkeys(packed, four) | {name: {"quant_algo": "FP8"} for name in in_fp8}
        shared |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        eight = {"targets": in_fp8, "weights": _FP8, "input_activations": _FP8}
        groups = {"group_0": {"targets": packed} | group, "group_1": eight}
    inline = {"quant_method": MODELOPT, **shared, "ignore": ignore, "producer": _PRODUCER, "config_groups": groups}
    if a.kv_cache:
        inline["kv_cache_scheme"] = _FP8
    return inline, {"producer": _PRODUCER, "quantization": shared | {"exclude_modules": ignore}}
