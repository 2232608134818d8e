"""The tensors on disk, as what the engines' rules ask about."""

from collections import defaultdict
from dataclasses import replace

from mlaquant.config.target import TargetConfig
from mlaquant.engines import Deployment
from mlaquant.engines.check.configs import Quantization
from mlaquant.engines.check.modules import INPUT_SCALES, Model, Module
from mlaquant.formats.bf16 import BF16
from mlaquant.formats.layouts import Packed
from mlaquant.formats.scheme import COMPRESSED_TENSORS, MODELOPT, Scheme
from mlaquant.models import Architecture, Role
from mlaquant.utils.engine_names import VLLM


def deployments(
    model: Model, architecture: Architecture, quantization: Quantization, target: TargetConfig
) -> list[Deployment]:
    """One for each 4-bit scheme. That of the routed experts comes first."""
    declared = quantization.by_engine.get(VLLM)
    layout = MODELOPT if declared and declared.method == MODELOPT else COMPRESSED_TENSORS
    schemes: dict[Scheme, dict[str, tuple[int, ...]]] = defaultdict(dict)
    in_fp8, plain_experts, other_formats = {}, [], False
    by_channel = bool(declared and any(x.group == "channel" and x.format.bits == 4 for x in declared.targets.values()))
    for name, unit in model.units.items():
        experts = unit[0].role is Role.EXPERT
        for module in {x.name.rpartition(".")[2]: x for x in reversed(unit)}.values():  # one expert stands for all
            if not isinstance(weight := module.weight, Packed):
                if experts and not architecture.mtp_prefix(name):
                    plain_experts.append(name)
            elif weight.is_four_bit and weight.format.options:
                schemes[_scheme(module, weight, by_channel and weight.scales.shape[1] == 1)][module.name] = weight.shape
            elif not weight.is_four_bit and (layout == MODELOPT or weight.has_blocks):
                in_fp8[module.name] = weight.shape
            else:  # as in releases, which the engines' own classes expect
                other_formats = True
    if declared and declared.experts:  # V4's draft layer is built as released
        in_fp8 = {name: shape for name, shape in in_fp8.items() if not architecture.mtp_prefix(name)}
    routed = {name: unit[0] for name, unit in model.units.items() if unit[0].role is Role.EXPERT}
    drafts = [module for name, module in model.modules.items() if architecture.mtp_prefix(name) and module.weight]
    if architecture.family.quirks.experts_beside_fp8:  # its draft is built with packed experts
        drafts = [module for module in drafts if ".experts." in module.name and isinstance(module.weight, Packed)]
    common = Deployment(
        architecture=architecture,
        scheme=BF16.scheme(layout),
        in_fp8=in_fp8,
        other_formats=other_formats,
        plain_experts=tuple(dict.fromkeys(plain_experts)) if schemes else (),
        mixed_experts=len({x.storage for name, x in routed.items() if not architecture.mtp_prefix(name)}) > 1,
        kv_cache=bool(declared and declared.kv_cache),
        has_mtp=bool(drafts),
        **target.parallelism,
    )
    found = [replace(common, scheme=scheme, quantized=shapes) for scheme, shapes in schemes.items()]
    return sorted(found, key=lambda deployment: not deployment.routed) or [common]


def _scheme(module: Module, weight: Packed, per_row: bool) -> Scheme:
    # A scale for the whole row fits any split that keeps the words of 8 codes whole.
    group_size = 8 if per_row else weight.group_size
    static_inputs = len(weight.format.options) > 1 and any(part in module.parts for part in INPUT_SCALES)
    layout = MODELOPT if "weight_scale_2" in module.parts else COMPRESSED_TENSORS
    return Scheme(weight.format, group_size, layout, static_inputs)
