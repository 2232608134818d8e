"""Deciding, from the headers alone, what becomes of every tensor, and refusing what cannot work."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from mlaquant.checkpoint.files import INDEX, read_json
from mlaquant.checkpoint.layouts import Packed
from mlaquant.checkpoint.location import Location
from mlaquant.checkpoint.metadata import Assignment, quantized_configs
from mlaquant.checkpoint.reader import Checkpoint, open_checkpoint, read_config
from mlaquant.checkpoint.tensors import FLOATS, Spec, Stored
from mlaquant.checkpoint.weights import module_of
from mlaquant.convert.resume import Conversion
from mlaquant.convert.scales import scale_steps
from mlaquant.convert.selection import select, select_rest
from mlaquant.convert.stages import into_stages, natural_order
from mlaquant.convert.steps import Plain, Quantize, ToFp8, plain_steps
from mlaquant.engines import SERVERS, Deployment, Verdict, require_target, verdicts
from mlaquant.errors import InputError, first_of
from mlaquant.families import Architecture, Role, layer_prefix, split_layer
from mlaquant.recipe import SOLVERS, Recipe
from mlaquant.scheme import MODELOPT, SCHEMES, Scheme

BATCH_WEIGHTS = 2**25
"""What a worker holds at once, unless one fused group is larger."""


@dataclass(frozen=True)
class Plan:
    conversion: Conversion
    quantized: list[Quantize]
    rest_matrices: int
    """How many --rest turns into FP8 or BF16."""
    kept: dict[str, tuple[Role, str]]
    """Each tensor that is copied, with its role and the reason."""
    engines: dict[str, Verdict]
    warnings: list[str]


def open_source(location: Location) -> Checkpoint:
    """Open a checkpoint that must be unquantized. Its tensors decide: BF16 copies often keep an FP8 config."""

    def refuse(evidence: list[str]) -> None:
        if evidence:
            raise InputError(
                f"{location.name} is quantized already, as {first_of(evidence)} shows. Give a BF16, FP16 or "
                "FP32 checkpoint; 'mlaquant dequantize' makes one."
            )

    if location.repo and read_config(location)[0].get("quantization_config"):  # the index can spare a download
        location.fetch(only=INDEX)
        listed = read_json(location.folder / INDEX).get("weight_map") if (location.folder / INDEX).exists() else None
        refuse([name for name in listed or () if ".weight_scale" in name])
    source = open_checkpoint(location)
    refuse([name for name, weight in source.weights.items() if isinstance(weight, Packed)])
    refuse([scale.name for scale in source.activation_scales])
    return source


def make_plan(source: Checkpoint, recipe: Recipe) -> Plan:
    architecture, scheme = replace(source.architecture, open_mtp=recipe.quantize_mtp), recipe.scheme
    tensors = {
        name: tensor
        for name in sorted(source.weights, key=natural_order)
        if isinstance(tensor := source.weights[name], Stored)
    }
    matrices = {module_of(n): x for n, x in tensors.items() if n.endswith(".weight") and len(x.shape) == 2}
    roles = {module: architecture.role(module) for module in map(module_of, tensors)}
    reasons, warnings = select(architecture, roles, recipe)
    chosen = {module: matrix for module, matrix in matrices.items() if module not in reasons}
    _require_quantizable(chosen, scheme)
    rest = select_rest(architecture, matrices, reasons, recipe)
    in_fp8, narrowed = (rest, {}) if recipe.rest == "fp8" else ({}, rest)
    drafts = {split_layer(module)[0] for module in chosen | in_fp8 if architecture.mtp_prefix(module)}
    if recipe.quantize_mtp and not drafts:
        raise InputError(
            f"--quantize-mtp finds nothing to quantize in an MTP layer of {source.location.name}. Drop it."
        )

    deployment = Deployment(
        architecture,
        scheme,
        {m: x.shape for m, x in chosen.items() if roles[m] is not Role.EXPERT or m.split(".")[-2] == "0"},
        tuple(dict.fromkeys(architecture.scheme_group(module) for module in reasons if roles[module] is Role.EXPERT)),
        recipe.tp or 1,
        recipe.ep or 1,
        recipe.eplb,
        {module: matrix.shape for module, matrix in in_fp8.items()},
        bool(recipe.kv_cache),
        kv_heads if type(kv_heads := source.config.get("num_key_value_heads")) is int else None,
    )
    if recipe.engine or recipe.tp or recipe.ep or recipe.eplb:
        require_target(deployment, tuple(recipe.engine))
    engines = verdicts(deployment)
    for engine in SERVERS:
        warnings += [f"{engine} will not load the result: {problem}" for problem in engines[engine].problems]
    warnings += [*_config_warnings(source), *_method_warnings(recipe, deployment)]

    quantized = _batches(source, chosen, recipe)
    eight = [ToFp8(group, scheme.layout != MODELOPT) for group in _fused(architecture, in_fp8).values()]
    cast = [Plain(Spec(f"{m}.weight", "BF16", x.shape), {f"{m}.weight": x}) for m, x in narrowed.items()]
    cached = [*range(architecture.layers), *(x for x in drafts if x is not None)] if recipe.kv_cache else []
    changed = chosen | rest
    copied = {name: x for name, x in tensors.items() if changed.get(module_of(name)) is not x}
    scales = scale_steps(architecture, scheme, chosen, in_fp8, cached)
    stages = into_stages([*quantized, *eight, *cast, *scales, *plain_steps(source, copied)])

    plain = [module for module in matrices if module in reasons and module not in in_fp8]
    configs = quantized_configs(source.config, Assignment(architecture, scheme, chosen, in_fp8, plain, bool(cached)))
    reasons = {module: reason for module, reason in reasons.items() if module not in rest}
    kept = {name: (roles[module_of(name)], reasons.get(module_of(name), "biases and other vectors")) for name in copied}
    conversion = Conversion("quantize", recipe.resolved(), source, stages, configs)
    return Plan(conversion, quantized, len(rest), kept, engines, warnings)


def _method_warnings(recipe: Recipe, deployment: Deployment) -> Iterator[str]:
    if recipe.calibration and recipe.chosen_method not in SOLVERS:
        yield f"--method {recipe.chosen_method} does not use the calibration data for the weights; gptq and guided do"
    if deployment.having(Role.ATTENTION) and not recipe.scheme.is_nvfp4 and recipe.chosen_method != "guided":
        yield (
            f"INT4 attention by {recipe.chosen_method} can make some texts collapse. 'validate' detects that; "
            "--calibration with --method guided, or a narrower --scope with --rest fp8, avoids it"
        )


def _config_warnings(source: Checkpoint) -> Iterator[str]:
    declared = source.architecture.mtp_layers
    drafts = {prefix for name in source.weights if (prefix := source.architecture.mtp_prefix(name))}
    if declared and not drafts:
        yield "The config declares an MTP layer, but the source has none: speculation will not work"
    elif len(drafts) > declared:
        yield (
            f"{max(drafts)}* is copied as an MTP layer, but 'num_nextn_predict_layers' is {declared}: "
            "engines may reject its tensors"
        )
    if source.config.get("quantization_config"):
        yield "The source's 'quantization_config' is replaced: none of its tensors is quantized"


def _require_quantizable(matrices: Mapping[str, Stored], scheme: Scheme) -> None:
    for module, matrix in matrices.items():
        if matrix.dtype not in FLOATS:
            raise InputError(f"{module}.weight is {matrix.dtype}, but only BF16, FP16 and FP32 are quantized.")
    widths = {matrix.shape[1] for matrix in matrices.values()}
    if uneven := [module for module, matrix in matrices.items() if matrix.shape[1] % scheme.group_size]:
        fitting = [x.flags for x in SCHEMES if all(width % x.group_size == 0 for width in widths)]
        raise InputError(
            f"{first_of(uneven)} has {matrices[uneven[0]].shape[1]} inputs, which groups of {scheme.group_size} "
            f"do not divide. Leave it unquantized with --exclude '{uneven[0]}'"
            + (f", or use one of: {'; '.join(fitting)}." if fitting else ".")
        )


def _fused(architecture: Architecture, matrices: Mapping[str, Stored]) -> dict[str, dict[str, Stored]]:
    groups: dict[str, dict[str, Stored]] = defaultdict(dict)
    for module, matrix in matrices.items():
        groups[architecture.fused_group(module)][module] = matrix
    return groups


def _batches(source: Checkpoint, chosen: Mapping[str, Stored], recipe: Recipe) -> list[Quantize]:
    """Batch the fused groups of a layer that have the same shapes and the same norm before them."""
    alike, method = defaultdict(list), recipe.chosen_method
    for name, group in _fused(source.architecture, chosen).items():
        gain = _gain(source, group) if method == "search" else None
        kind = source.architecture.input_place(name) if method in SOLVERS else None  # the solver's batches are runs
        alike[gain, kind, split_layer(name)[0], tuple(matrix.shape for matrix in group.values())].append(group)
    steps = []
    for (gain, _, _, shapes), batch in alike.items():
        size = max(1, BATCH_WEIGHTS // sum(map(math.prod, shapes)))
        steps += [Quantize(batch[i : i + size], gain, recipe.scheme, method) for i in range(0, len(batch), size)]
    return steps


def _gain(source: Checkpoint, group: Mapping[str, Stored]) -> Stored | None:
    module, matrix = next(iter(group.items()))
    (layer, _), linear = split_layer(module), source.architecture.linear(module)
    if layer is None or linear is None or linear.norm is None:
        return None
    gain = source.weights.get(f"{layer_prefix(layer)}{linear.norm}.weight")
    return gain if isinstance(gain, Stored) and gain.shape == matrix.shape[1:] else None
