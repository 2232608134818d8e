"""Deciding, from the headers alone, what becomes of every tensor, and refusing what cannot work."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from mlaquant.checkpoint.files import CONFIG, INDEX, MODELOPT_CONFIG
from mlaquant.checkpoint.index import read_index
from mlaquant.checkpoint.location import Location
from mlaquant.checkpoint.ngram import tables_in
from mlaquant.checkpoint.params import with_params
from mlaquant.checkpoint.reader import Checkpoint, open_checkpoint, read_config
from mlaquant.checkpoint.weights import module_of
from mlaquant.config.quantization import SOLVERS
from mlaquant.config.recipe import Recipe
from mlaquant.engines import Deployment, Verdict, deployment_verdicts, require_target
from mlaquant.formats.fp8 import FP8
from mlaquant.formats.layouts import Packed
from mlaquant.formats.mix import mix_rows
from mlaquant.formats.quant_config_writer import Assignment, quantized_configs
from mlaquant.formats.scheme import DEEPSEEK_FP8, Scheme
from mlaquant.formats.tensors import TensorRef
from mlaquant.models import HEAD, Architecture, Role
from mlaquant.models.names import natural_order
from mlaquant.quantization import sources
from mlaquant.quantization.assignment import Matrices, assign_schemes, empty_modules
from mlaquant.quantization.batching import steps_for
from mlaquant.quantization.conversion import Conversion
from mlaquant.quantization.ngram import table_steps
from mlaquant.quantization.passthrough import Convert, Copy, only_packed, rounds
from mlaquant.quantization.pruning import pruned_anyhow, pruning_warnings, removed_share
from mlaquant.quantization.scales import scale_steps
from mlaquant.quantization.selection import matching
from mlaquant.quantization.stages import Stage, into_stages
from mlaquant.quantization.steps import Encode, Quantize, Step, plain_steps
from mlaquant.utils.engine_names import SERVERS, SERVING
from mlaquant.utils.errors import InputError, first_of

_DOUBLED = (
    "The source's FP8 linears become BF16, twice their size, which more engines and parallel sizes take. "
    "With --engine vllm or sglang, they stay in FP8 where that engine takes them"
)


@dataclass(frozen=True)
class Plan:
    conversion: Conversion
    schemes: Mapping[str, Scheme]
    """By module, for each matrix that is not left as it is."""
    quantized: list[Quantize | Copy | Encode]
    """The steps that write the matrices of --format and --layer-format."""
    rest_matrices: int
    """How many --rest turns into FP8 or BF16."""
    rounds_rest: bool
    """Whether it rounds any of those to FP8."""
    kept: dict[str, tuple[Role, str]]
    """Each tensor that is copied, with its role and the reason."""
    engines: dict[str, Verdict]
    warnings: list[str]
    recipe: Recipe
    """The one to run: without its calibration data, where that has nothing to do."""
    carried_matrices: int
    """How many quantized matrices of the source keep their codes."""
    decoded_matrices: int
    """How many quantized matrices of the source become BF16."""
    deployment: Deployment
    """What the engines' rules were asked about."""


def open_source(location: Location, recipe: Recipe | None = None) -> Checkpoint:
    """Open a source, after refusing what its config and index rule out, since a download may take hours.

    Under --prune it has the sizes of the output, but not yet the experts that will stay.
    """
    recipe = recipe or Recipe()
    config, architecture = read_config(location, recipe.family)
    if recipe.calibration or recipe.data_needs(architecture.family):
        architecture.family.require_runnable()
    if location.repo and not recipe.format_given and (four_bits := sources.declared_four_bits(config)):
        location.fetch(only=INDEX)
        listed = read_index(location.folder / INDEX) if (location.folder / INDEX).exists() else {}
        if any(name.endswith((".weight_scale", ".scale")) for name in listed):
            sources.require_format(location.name, recipe, four_bits)
    source = open_checkpoint(location, recipe.family)
    return pruned_anyhow(source.with_mtp_names() if recipe.quantize_mtp else source, recipe)


def staged(steps: Iterable[Step], architecture: Architecture) -> list[Stage]:
    """Sort steps into stages by their common names, then let them write under the family's own."""
    stages = into_stages(steps, architecture.family.quirks.consolidated)
    if naming := architecture.family.naming:
        shards: list[list[Any]] = [shard for stage in stages for shard in stage.shards.values()]
        for shard in shards:
            shard[:] = [replace(step, naming=naming) for step in shard]
    return stages


def make_plan(source: Checkpoint, recipe: Recipe, needs_load: bool = False) -> Plan:
    """Decide what becomes of every tensor. Messages name modules as the source does.

    `needs_load` keeps the calibration data for its expert counts, even where no weight needs it.
    """
    in_text = source.architecture.family.naming.in_text
    try:
        plan = _keeping_fp8(source, recipe, needs_load)
    except InputError as error:
        raise InputError(in_text(str(error))) from error
    for verdict in plan.engines.values():
        verdict.problems, verdict.notes = list(map(in_text, verdict.problems)), list(map(in_text, verdict.notes))
    return replace(plan, warnings=list(map(in_text, plan.warnings)))


def _keeping_fp8(source: Checkpoint, recipe: Recipe, needs_load: bool) -> Plan:
    """The plan that keeps the most of a source's FP8, if that rounds nothing and costs it no engine."""
    plain = cache(lambda: _make_plan(source, recipe, needs_load))
    engines, rank = recipe.engine or (SERVERS if recipe.rest else SERVING), [False, None, True].index
    for wish in sources.keeping_fp8(source, recipe):
        with suppress(InputError):
            kept = _make_plan(source, wish, needs_load)
            doubtful = [x for x in engines if not kept.engines[x].loads]
            is_sound = (recipe.rest or not kept.rounds_rest) and len(doubtful) < len(engines)
            if is_sound and all(rank(kept.engines[x].loads) >= rank(plain().engines[x].loads) for x in doubtful):
                return kept
    if recipe.engine or recipe.rest or recipe.has_budget or not sources.has_fp8_linears(source):
        return plain()
    return replace(plain(), warnings=plain().warnings + [_DOUBLED] * _doubles_linears(plain()))


def _doubles_linears(plan: Plan) -> bool:
    weights, role = plan.conversion.source.weights.items(), plan.deployment.architecture.role
    decoded = (module_of(name) for name, x in weights if isinstance(x, Packed) and x.has_blocks)
    return any(role(module) is Role.ATTENTION and module not in plan.schemes for module in decoded)


def _make_plan(source: Checkpoint, recipe: Recipe, needs_load: bool) -> Plan:
    architecture = replace(source.architecture, open_mtp=recipe.quantize_mtp)
    if four_bits := sources.first_four_bit(source):
        sources.require_format(source.location.name, recipe, four_bits.format, four_bits.group_size)
    if recipe.calibration:
        architecture.family.require_runnable()
    takes_head = any(matching(x, {HEAD: Role.HEAD}, architecture.family.naming) for x in recipe.include)
    if architecture.family.quirks.needs_modelopt or takes_head:  # SGLang takes an NVFP4 head in no other layout
        recipe = recipe.preferring_modelopt()
    tensors = {name: source.weights[name] for name in sorted(source.weights, key=natural_order)}
    matrices = {module_of(n): x for n, x in tensors.items() if n.endswith(".weight") and len(x.shape) == 2}
    roles = {module: architecture.role(module) for module in map(module_of, tensors)}
    assignment, reasons, warnings = assign_schemes(architecture, matrices, roles, recipe)
    architecture, schemes = assignment.architecture, assignment.schemes
    cached = _cached_layers(source, assignment, recipe)

    steps: list[Step] = []
    for scheme, modules in assignment.groups.items():
        for is_rest, method in ((False, recipe.chosen_method), (True, "rtn")):
            members = {m: matrices[m] for m in modules if (m in reasons) == is_rest}
            steps += steps_for(source, architecture, members, scheme, method)
    quantized = [x for x in steps if isinstance(x, Quantize | Copy | Encode) and next(iter(x.matrices)) not in reasons]
    rounded = [(matrix, x.scheme) for x in quantized if rounds(x) for matrix in x.matrices.values()]
    if not rounded:
        measures = needs_load or bool(source.parent) or recipe.measures_ranges(architecture.family)
        recipe, idle = sources.without_idle_data(recipe, measures)
        warnings += idle
    warnings += [*sources.source_warnings(source, rounded), *pruning_warnings(source)]

    deployment = _deployment(assignment, matrices, [x for x in reasons if roles[x] is Role.EXPERT], recipe)
    if not recipe.allow_unloadable:
        require_target(deployment, tuple(recipe.engine))
    engines = deployment_verdicts(deployment)
    for engine in recipe.engine or SERVERS:
        warnings += [f"{engine} will not load the result: {problem}" for problem in engines[engine].problems]
    if rounded:
        warnings += _method_warnings(recipe, deployment)
    warnings += _rest_warnings(assignment, steps)

    changed = {f"{module}.weight" for module in (*schemes, *empty_modules(matrices, roles))}
    others = {name: x for name, x in tensors.items() if name not in changed}
    tables, others, config = table_steps(others, source.plain_config, recipe.ngram_dtype)
    if recipe.ngram_dtype and not tables_in(source.weights):
        raise InputError(f"{source.location.name} has no n-gram table. Drop --ngram-dtype.")
    stages = staged([*steps, *tables, *scale_steps(assignment, cached), *plain_steps(source, others)], architecture)
    config, side = quantized_configs(config, assignment)
    configs = {MODELOPT_CONFIG: side, CONFIG: config} if side else {CONFIG: config}
    configs = with_params(configs, architecture, source.location.folder)
    settings = recipe.resolved() | {"layout": assignment.layout}
    settings |= {"prune": share} if (share := removed_share(source)) else {}
    mix = mix_rows(assignment) if recipe.layer_format else []
    conversion = Conversion("quantize", settings, source, stages, configs, mix=mix)

    rest = {module for module, x in schemes.items() if module in reasons and x.layout != DEEPSEEK_FP8}
    reasons = {module: reason for module, reason in reasons.items() if module not in rest}
    copied = [name for name, x in others.items() if isinstance(x, TensorRef)]
    copied += [f"{module}.weight" for module, x in schemes.items() if x.layout == DEEPSEEK_FP8]
    unquantized = [*others.values(), *(matrices[module] for module in rest if not schemes[module].is_quantized)]
    return Plan(
        conversion=conversion,
        schemes=schemes,
        quantized=quantized,
        rest_matrices=len(rest),
        rounds_rest=any(isinstance(x, Encode) and next(iter(x.group)) in rest for x in steps),
        kept={x: (roles[module_of(x)], reasons.get(module_of(x), "biases and other vectors")) for x in copied},
        engines=engines,
        warnings=warnings,
        recipe=recipe,
        carried_matrices=sum(len(step.matrices) for step in quantized if isinstance(step, Copy | Convert)),
        decoded_matrices=sum(isinstance(weight, Packed) for weight in unquantized),
        deployment=deployment,
    )


def _cached_layers(source: Checkpoint, assignment: Assignment, recipe: Recipe) -> list[int]:
    """The layers whose KV cache gets scales. An MTP layer's gets none: it changes no answer, and they may stop vLLM."""
    architecture = assignment.architecture
    if recipe.quantize_mtp and not any(map(architecture.mtp_prefix, assignment.quantized)):
        raise InputError(
            f"--quantize-mtp finds nothing to quantize in an MTP layer of {source.location.name}. Drop it."
        )
    if recipe.kv_cache and architecture.family.quirks.own_kv_cache:
        raise InputError(
            f"{architecture.family.title}'s cache has an FP8 format of its own, which takes no scales. Drop --kv-cache."
        )
    return architecture.cached_layers if recipe.scales_cache(architecture.family) else []


def _deployment(assignment: Assignment, matrices: Matrices, plain_experts: Iterable[str], recipe: Recipe) -> Deployment:
    """What the engines' rules need to know. Expert 0 stands for its layer."""
    architecture = assignment.architecture
    grouped: dict[str, tuple[int, ...]] = {}
    in_fp8: dict[str, tuple[int, ...]] = {}
    for module, scheme in assignment.schemes.items():
        if not scheme.is_quantized or (scheme.layout == DEEPSEEK_FP8 and architecture.mtp_prefix(module)):
            continue
        if architecture.role(module) is not Role.EXPERT or module.split(".")[-2] == "0":
            is_fp8 = scheme.format is FP8 or scheme.layout == DEEPSEEK_FP8
            (in_fp8 if is_fp8 else grouped)[module] = matrices[module].shape
    routed = [x for x in (*grouped, *in_fp8) if architecture.role(x) is Role.EXPERT]
    plain = tuple(dict.fromkeys(map(architecture.scheme_group, plain_experts)))
    drafts = [module for module in matrices if architecture.mtp_prefix(module)]
    if architecture.family.quirks.experts_beside_fp8:  # its draft is built with packed experts
        drafts = [module for module in drafts if ".experts." in module and module in assignment.schemes]
    return Deployment(
        architecture=architecture,
        scheme=assignment.schemes[next(iter([*(x for x in routed if x in grouped), *grouped, *in_fp8]))],
        quantized=grouped,
        schemes={module: assignment.schemes[module] for module in grouped},
        in_fp8=in_fp8,
        plain_experts=plain,
        mixed_experts=len({assignment.schemes[x] for x in routed if not architecture.mtp_prefix(x)}) + bool(plain) > 1,
        kv_cache=assignment.kv_cache,
        has_mtp=bool(drafts),
        capability=gpus.capability if (gpus := recipe.gpus) else None,
        **recipe.parallelism,
    )


def _method_warnings(recipe: Recipe, deployment: Deployment) -> Iterator[str]:
    method = recipe.chosen_method
    if recipe.calibration and method not in SOLVERS:
        yield f"--method {method} does not use the calibration data for the weights; gptq and guided do"
    formats = (deployment.schemes[module].format for module in deployment.having(Role.ATTENTION))
    if (format := next((x for x in formats if x.attention_collapses), None)) and method != "guided":
        yield (
            f"{format.title} attention by {method} can make some texts collapse. 'validate' detects that; "
            "--calibration self with --method guided, or a narrower --scope with --rest fp8, avoids it"
        )


def _rest_warnings(assignment: Assignment, steps: Iterable[Step]) -> Iterator[str]:
    encoded = (x for step in steps if isinstance(step, Encode) for x in only_packed(step.group).items())
    if again := [module for module, matrix in encoded if matrix.format.is_fp8]:
        yield f"Double rounding: {first_of(again)} gets other FP8 scales than the source's"
    architecture = assignment.architecture
    packed = any(".experts." in module and architecture.mtp_prefix(module) for module in assignment.schemes)
    if assignment.beside_fp8 and architecture.mtp_layers and not packed:
        yield "Engines build the MTP layer's experts in 4 bits, and these are not: speculation will not work"
