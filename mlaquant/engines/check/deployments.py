"""The tensors on disk, as what the engines' rules ask about."""

import math
from contextlib import suppress
from dataclasses import replace

from mlaquant.checkpoint.matching import Matcher, Refused, built_as
from mlaquant.config.target import TargetConfig
from mlaquant.engines import Deployment
from mlaquant.engines.check.configs import Quantization
from mlaquant.engines.check.modules import INPUT_SCALES, Model, Module
from mlaquant.formats.bf16 import BF16
from mlaquant.formats.fp8 import FP8
from mlaquant.formats.int4 import INT4
from mlaquant.formats.layouts import Packed
from mlaquant.formats.quant_config import Declared
from mlaquant.formats.quant_config_writer import NO_SHARED_EXPERT
from mlaquant.formats.scheme import COMPRESSED_TENSORS, MODELOPT, Scheme
from mlaquant.formats.w4a8 import W4A8
from mlaquant.models import Architecture, Role
from mlaquant.models.names import natural_order
from mlaquant.utils.engine_names import VLLM


def deployment_of(
    model: Model, architecture: Architecture, quantization: Quantization, target: TargetConfig
) -> Deployment:
    declared = quantization.by_engine.get(VLLM)
    layout = MODELOPT if declared and declared.method == MODELOPT else COMPRESSED_TENSORS
    shapes, schemes, in_fp8, plain_experts, other_formats = {}, {}, {}, [], False
    encodings = declared.targets.values() if declared else ()
    by_channel = any(x.group == "channel" and x.format is not FP8 for x in encodings)
    in_w4a8 = _in_w4a8(model, architecture, declared)
    declares_scales = any(x.input_scale for x in (declared.encodings if declared else ()))
    idle_scales = architecture.family.quirks.consolidated and not declares_scales
    for name, unit in model.units.items():
        experts = unit[0].role is Role.EXPERT
        for module in {x.name.rpartition(".")[2]: x for x in reversed(unit)}.values():  # one expert stands for all
            if not isinstance(weight := module.weight, Packed):
                if experts and not architecture.mtp_prefix(name):
                    plain_experts.append(name)
            elif weight.format is not FP8 and weight.format.options:
                shapes[module.name] = weight.shape
                schemes[module.name] = _scheme(module, weight, by_channel and weight.scales.shape[1] == 1)
                if idle_scales:
                    schemes[module.name] = replace(schemes[module.name], static_inputs=False)
                if name in in_w4a8:
                    schemes[module.name] = replace(schemes[module.name], format=W4A8)
            elif weight.format.bits == 8 and (layout == MODELOPT or weight.has_blocks):
                in_fp8[module.name] = weight.shape
            else:  # as in releases, which the engines' own classes expect
                other_formats = True
    if declared and declared.experts:  # V4's draft layer is built as released
        in_fp8 = {name: shape for name, shape in in_fp8.items() if not architecture.mtp_prefix(name)}
    routed = {name: unit[0] for name, unit in model.units.items() if unit[0].role is Role.EXPERT}
    drafts = [module for name, module in model.modules.items() if architecture.mtp_prefix(name) and module.weight]
    if architecture.family.quirks.experts_beside_fp8:  # its draft is built with packed experts
        drafts = [module for module in drafts if ".experts." in module.name and isinstance(module.weight, Packed)]
    shapes, in_fp8 = ({name: x[name] for name in sorted(x, key=natural_order)} for x in (shapes, in_fp8))
    in_tensors = bool(declared and declared.method == COMPRESSED_TENSORS)
    first = min(shapes, key=lambda name: architecture.role(name) is not Role.EXPERT, default=None)
    scheme = schemes[first] if first else (FP8 if in_fp8 and in_tensors else BF16).scheme(layout)
    kinds = {(x.storage, schemes.get(x.name)) for name, x in routed.items() if not architecture.mtp_prefix(name)}
    return Deployment(
        architecture=architecture,
        scheme=scheme,
        quantized=shapes,
        schemes=schemes,
        in_fp8=in_fp8,
        other_formats=other_formats,
        plain_experts=tuple(dict.fromkeys(plain_experts)) if scheme.is_quantized else (),
        mixed_experts=len(kinds) > 1,
        hides_shared=bool(declared and in_tensors and NO_SHARED_EXPERT not in declared.ignore),
        kv_cache=bool(declared and declared.kv_cache),
        has_mtp=bool(drafts),
        **target.parallelism,
    )


def _in_w4a8(model: Model, architecture: Architecture, declared: Declared | None) -> set[str]:
    """The units whose INT4 weights are declared with FP8 inputs. No tensor tells that."""
    encodings = declared.encodings if declared else ()
    wanted = {x for x in encodings if x.format is INT4 and x.inputs and x.inputs.format == "fp8"}
    if not declared or not wanted:
        return set()
    found, matcher = set(), Matcher(declared, VLLM)
    for name, unit in model.units.items():
        with suppress(Refused):  # another rule reports that
            names = built_as([module.name for module in unit], architecture, VLLM, declared.method)
            found |= {name} if wanted.intersection(map(matcher.encoding, names)) else set()
    return found


def _scheme(module: Module, weight: Packed, per_row: bool) -> Scheme:
    # A scale for the whole row fits any split that keeps the words of its codes whole.
    group_size = 32 // math.gcd(32, weight.format.bits) if per_row else weight.group_size
    static_inputs = len(weight.format.options) > 1 and any(part in module.parts for part in INPUT_SCALES)
    layout = MODELOPT if "weight_scale_2" in module.parts else COMPRESSED_TENSORS
    return Scheme(weight.format, group_size, layout, static_inputs)
