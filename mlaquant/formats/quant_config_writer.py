"""The quantization config that engines read, with ignore lists that vLLM and SGLang match alike."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mlaquant.formats import fp8
from mlaquant.formats.scheme import COMPRESSED_TENSORS, DEEPSEEK_FP8, MODELOPT, Scheme
from mlaquant.models import EXPERT_LINEARS, HEAD, Architecture, Family, Role, layer_prefix, split_layer

# The engines tell the layout by this name. The version is that of the layout, not of the writer.
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}
# SGLang names the draft layer so, whatever its name on disk.
SGLANG_DRAFT = "model.decoder."
# vLLM's name for the head of Qwen3.5 with its tower.
VLLM_MOVED_HEAD = f"language_model.{HEAD}"
# Under modelopt, SGLang excludes these in every layer once any pattern ends in one of them.
SGLANG_GLOBAL_ENDINGS = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
# SGLang folds shared experts into the routed ones unless, in some numbered layer, only one of the two kinds is ignored.
# No model has this layer.
NO_SHARED_EXPERT = "model.layers.9999.mlp.shared_experts.down_proj"
# SGLang refuses integer experts under any other top-level `format`, `mixed-precision` included.
_INTEGERS = "pack-quantized"

Config = dict[str, Any]


@dataclass(frozen=True)
class Assignment:
    """The scheme of each matrix of an output. Modules that engines build as one must have the same."""

    architecture: Architecture
    modules: Sequence[str]
    """All that have a matrix."""
    schemes: Mapping[str, Scheme]
    """A module without one stays as it is, or becomes BF16 if the source has it quantized."""
    layout: str
    kv_cache: bool
    beside_fp8: bool = False
    """Whether the experts are declared inside DeepSeek's FP8 config, as V4's must be."""

    @cached_property
    def groups(self) -> dict[Scheme, list[str]]:
        """The modules of each scheme."""
        groups: dict[Scheme, list[str]] = {}
        for module, scheme in self.schemes.items():
            groups.setdefault(scheme, []).append(module)
        return groups

    @cached_property
    def config_groups(self) -> dict[Scheme, list[str]]:
        """Those that are quantized in the output's own layout."""
        return {x: modules for x, modules in self.groups.items() if x.is_quantized and x.layout != DEEPSEEK_FP8}

    @cached_property
    def quantized(self) -> list[str]:
        return [module for modules in self.config_groups.values() for module in modules]

    @cached_property
    def kept(self) -> list[str]:
        """The modules that are not quantized."""
        return [x for x in self.modules if x not in self.schemes or not self.schemes[x].is_quantized]

    def engine_names(self, modules: Iterable[str]) -> list[str]:
        """All that the engines call these: fused matrices, a layer's experts as one, and SGLang's draft layer."""
        return self.spelled(name for module in modules for name in self._names_of(module))

    def spelled(self, names: Iterable[str]) -> list[str]:
        """Common names as on disk, and as each engine differs from that."""
        family = self.architecture.family
        ways, quirks = dict.fromkeys([family.naming, family.vllm_naming, family.sglang_naming]), family.quirks
        if quirks.transformers_naming and (self.layout == COMPRESSED_TENSORS or quirks.sglang_via_transformers):
            ways[quirks.transformers_naming] = None
        return list(dict.fromkeys(way.on_disk(name) for name in dict.fromkeys(names) for way in ways))

    def ignored(self) -> tuple[list[str], list[str]]:
        """Full module names, and the prefixes of whole trees of modules."""
        architecture = self.architecture
        draft, role, family = architecture.mtp_prefix, architecture.role, architecture.family
        opened = set(map(draft, self.quantized))
        closed = [prefix for module in self.kept if (prefix := draft(module)) and prefix not in opened]
        closed = list(dict.fromkeys(closed))
        single = [x for x in self.kept if draft(x) not in closed and role(x) not in (Role.EMBEDDING, Role.VISION)]
        names = list(dict.fromkeys(name for module in single for name in self._names_of(module)))
        trees = [name for name in names if name.endswith(f".{family.experts}")] + self._whole_attention()
        if closed and not any(opened):
            closed.append(SGLANG_DRAFT)
        trees += [prefix.removesuffix(".") for prefix in closed]
        # Engines move Qwen's tower out of `model`.
        trees += [x for tower in family.towers for x in (tower, tower.removeprefix("model."))]
        if self.layout != COMPRESSED_TENSORS:  # vLLM's name for a draft's head, which it builds even with no tensor
            names += [f"{prefix}head" for prefix in sorted(filter(None, opened))]
        if HEAD not in self.quantized and HEAD not in names:  # a tied head has no tensor
            names.append(HEAD)
        if family.quirks.sglang_via_transformers and self.layout == COMPRESSED_TENSORS:
            names += [x for x in self.kept if role(x) is Role.VISION or (role(x) is Role.EXPERT and _of_expert_0(x))]
        elif family.quirks.sglang_via_transformers and HEAD in names:
            names.append(f"{HEAD}|{HEAD}")  # it puts `model.` before this, and reads it as a regular expression
        return self.spelled(names), [f"{tree}." for tree in self.spelled(trees)]

    @property
    def nameless_shared(self) -> bool:
        """Whether to ignore the shared experts that SGLang's Kimi Linear builds without any prefix."""
        family, role = self.architecture.family, self.architecture.role
        return family.quirks.sglang_unnamed_shared and Role.SHARED in map(role, self.kept)

    def _whole_attention(self) -> list[str]:
        """Attention modules that hold no quantized matrix, in families whose engines fuse them under many names."""
        if not self.architecture.family.quirks.fuses_attention:
            return []

        def owners(modules: Iterable[str]) -> dict[str, None]:
            places = ((layer, local.partition(".")[0]) for layer, local in map(split_layer, modules))
            return {
                layer_prefix(layer) + owner: None for layer, owner in places if layer is not None and "attn" in owner
            }

        quantized = owners(self.quantized)
        return [owner for owner in owners(self.kept) if owner not in quantized]

    def _names_of(self, module: str) -> Iterator[str]:
        linear, draft = self.architecture.linear(module), self.architecture.mtp_prefix(module)
        if linear and linear.role is Role.EXPERT:
            names = [module.rsplit(".", 2)[0]]
        else:
            names = [module, *(f"{module.rpartition('.')[0]}.{fused}" for fused in (linear.fused if linear else ()))]
        if module.endswith((".in_proj_b", ".in_proj_a")):
            names.append(f"{module.rpartition('.')[0]}.in_proj_ba")
        yield from names
        yield from (SGLANG_DRAFT + name.removeprefix(draft) for name in names if draft)


def quantized_configs(config: Config, assignment: Assignment) -> tuple[Config, Config]:
    """config.json, and hf_quant_config.json, which is empty in a layout that has none."""
    if assignment.beside_fp8:
        inline, side = _beside_fp8(assignment)
        # With any other value, vLLM does not look at `moe_quant_algo`.
        config = config | {"expert_dtype": "fp4"}
    elif assignment.layout == COMPRESSED_TENSORS:
        inline, side = _compressed_tensors(assignment), {}
    else:
        inline, side = _modelopt(assignment)
    return config | {"quantization_config": inline}, side


def _compressed_tensors(a: Assignment) -> Config:
    (names, trees), role = a.ignored(), a.architecture.role
    roles = {scheme: set(map(role, modules)) for scheme, modules in a.config_groups.items()}
    shared = [scheme for scheme, held in roles.items() if Role.SHARED in held]
    # SGLang finds FP8's block size under no other target than `Linear`, and gives that to nameless shared experts.
    unnamed = [*roles, *shared, *(scheme for scheme in roles if scheme.format is fp8.FP8)][-1]
    groups = {}
    for number, scheme in enumerate(sorted(roles, key=lambda x: x == unnamed)):
        modules = a.config_groups[scheme]
        if scheme != unnamed:
            targets = _targets(a, modules)
        else:  # engines quantize a head only if a target names it
            targets = ["Linear", *a.spelled([HEAD])] if HEAD in modules else ["Linear"]
        if HEAD in modules and a.architecture.family.quirks.vllm_moves:  # it renames no entry that lacks a dot
            targets.append(VLLM_MOVED_HEAD)
        if a.architecture.family.quirks.sglang_via_transformers:  # it asks for expert 0
            targets += a.spelled(x for x in modules if role(x) is not Role.EXPERT or _of_expert_0(x))
            targets = list(dict.fromkeys(targets))
        weights, inputs = scheme.format.config_args(scheme)
        group = {"targets": targets, "weights": weights, "input_activations": inputs, "format": scheme.format.packing}
        groups[f"group_{number}"] = group
    if shared and len({*shared, *(scheme for scheme, held in roles.items() if Role.EXPERT in held)}) > 1:
        names.append(NO_SHARED_EXPERT)
    packings = [group["format"] for group in groups.values()]
    if a.nameless_shared:
        names.append(r"re:(gate_up|gate|up|down)_proj$")
    return {
        "quant_method": COMPRESSED_TENSORS,
        "quantization_status": "compressed",
        "format": _INTEGERS if _INTEGERS in packings else packings[0],
        "config_groups": groups,
        "ignore": names + [_tree_pattern(tree, a.architecture.family) for tree in trees],
        "kv_cache_scheme": fp8.STATIC_ARGS | {"strategy": "tensor", "symmetric": True} if a.kv_cache else None,
    }


def _of_expert_0(module: str) -> bool:
    return module.split(".")[-2] == "0"


def _tree_pattern(tree: str, family: Family, inside: str = ".*") -> str:
    """vLLM moves Qwen3.5's decoder, and renames the plain entries of a list to match, but no regular expression."""
    if (decoder := family.quirks.vllm_moves) and tree.startswith(decoder):
        return rf"re:.*model\.{re.escape(tree.removeprefix(decoder))}{inside}"
    return f"re:{re.escape(tree)}{inside}"


def _targets(a: Assignment, modules: Sequence[str]) -> list[str]:
    """A scheme's modules by name, and its routed experts by one pattern, or by one for each layer."""

    def is_expert(module: str) -> bool:
        linear = a.architecture.linear(module)
        return linear is not None and linear.role is Role.EXPERT

    family, experts = a.architecture.family, list(filter(is_expert, modules))
    names = a.engine_names(module for module in modules if not is_expert(module))
    if not experts:
        return names
    if family.naming.local or family.naming.projections:
        projections = "|".join(dict.fromkeys([*EXPERT_LINEARS, *family.naming.projections.values()]))
        anywhere, inside = r".*\.", rf"\d+\.({projections})$"
    else:
        anywhere, inside = rf".*\.{re.escape(family.experts)}\.", r"\d+\.(gate|up|down)_proj$"
    if len(experts) == sum(map(is_expert, a.quantized)):
        return [f"re:{anywhere}{inside}", *names]
    # vLLM renames a prefix only where a pattern starts with it, so one pattern cannot list the layers.
    return [*(_tree_pattern(f"{tree}.", family, inside) for tree in a.engine_names(experts)), *names]


def _beside_fp8(a: Assignment) -> tuple[Config, Config]:
    """As NVIDIA's release of V4. `ignore` speaks of NVFP4, and `ignored_layers` of FP8."""
    inline, side = _modelopt(replace(a, modules=[]))
    layers: Config = {}
    for scheme, modules in a.config_groups.items():
        experts = dict.fromkeys(map(a.architecture.scheme_group, modules))
        layers |= dict.fromkeys(
            map(a.architecture.family.naming.on_disk, experts), scheme.format.modelopt_fields(scheme)
        )
    ignore = ["*.attn.*", "*.ffn.shared_experts.*", "head"]
    ignore += [] if any(map(a.architecture.mtp_prefix, a.quantized)) else ["mtp.*"]
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    plain = a.engine_names(x for x in a.kept if a.architecture.role(x) not in (Role.EMBEDDING, Role.MTP))
    naming, layer = a.architecture.family.naming, a.architecture.layers
    if drafts := [name.removeprefix("mtp.0.") for name in map(naming.on_disk, a.kept) if name.startswith("mtp.0.")]:
        # vLLM builds the draft as a further layer, and SGLang matches whole runs of segments.
        names = (x for name in drafts for x in a._names_of(naming.common(f"layers.{layer}.{name}")))
        on_disk = (naming.on_disk(x) for x in dict.fromkeys(names) if not x.startswith(SGLANG_DRAFT))
        plain += [f"model.{name.replace('mtp.0.', f'layers.{layer}.')}" for name in on_disk]
        if "attn.wq_b" in drafts:
            plain += [f"{SGLANG_DRAFT}self_attn", f"{SGLANG_DRAFT}mlp.shared_experts", "model.e_proj", "model.h_proj"]
    # vLLM's shared experts have a `down_proj`, whatever it is called on disk.
    plain += [f"{name.removesuffix('w2')}down_proj" for name in plain if name.endswith("shared_experts.w2")]
    release = {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [a.architecture.family.quirks.fp8_block] * 2,
    }
    inline |= release | mixed | {"quant_method": DEEPSEEK_FP8, "moe_quant_algo": "NVFP4", "ignore": ignore}
    side["quantization"] |= mixed | {"exclude_modules": ignore}
    return inline | {"ignored_layers": plain}, side


def _modelopt(a: Assignment) -> tuple[Config, Config]:
    names, trees = a.ignored()
    endings = {module.rpartition(".")[2] for module in a.quantized}.intersection(SGLANG_GLOBAL_ENDINGS)
    # A trailing * matches the same module in both engines, and hides the ending from SGLang.
    ignore = [f"{name}*" if name.rpartition(".")[2] in endings else name for name in names]
    ignore += [f"{tree}*" for tree in trees]
    if a.nameless_shared and {Role.DENSE, Role.SHARED}.isdisjoint(map(a.architecture.role, a.quantized)):
        ignore += ["gate_up_proj", "down_proj"]  # these match in every MLP
    mixed = len(a.config_groups) > 1
    groups: Config = {}
    layers: Config = {}
    for number, (scheme, modules) in enumerate(a.config_groups.items()):
        targets = a.engine_names(modules) if mixed else ["Linear"]
        weights, inputs = scheme.format.config_args(scheme)
        groups[f"group_{number}"] = {"targets": targets, "weights": weights}
        if inputs:
            groups[f"group_{number}"]["input_activations"] = inputs
        layers |= dict.fromkeys(targets, scheme.format.modelopt_fields(scheme))
    shared = next(iter(layers.values())) | {"kv_cache_quant_algo": "FP8" if a.kv_cache else None}
    if mixed:
        shared |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    inline = {"quant_method": MODELOPT, **shared, "ignore": ignore, "producer": _PRODUCER, "config_groups": groups}
    if a.kv_cache:
        inline["kv_cache_scheme"] = fp8.STATIC_ARGS
    return inline, {"producer": _PRODUCER, "quantization": shared | {"exclude_modules": ignore}}
