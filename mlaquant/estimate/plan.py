"""`plan`: quantize's own planning, run on a sample of the source, and what follows from it."""

import os
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlaquant.checkpoint.location import Location
from mlaquant.checkpoint.ngram import is_looked_up
from mlaquant.checkpoint.weights import module_of
from mlaquant.config.gpus import GPUS
from mlaquant.config.job import MachineConfig
from mlaquant.config.options import File, flags_of, keywords_from
from mlaquant.config.quantization import QuantizationConfig
from mlaquant.config.recipe import NeedsData, Recipe
from mlaquant.config.recipe_file import resolve_recipe
from mlaquant.engines import Deployment
from mlaquant.engines.judge import with_commands
from mlaquant.engines.launch import TOKENIZER_FILES, Launch
from mlaquant.estimate.result import GpuFit, Part, PlanResult
from mlaquant.formats.layouts import Packed
from mlaquant.models import Role
from mlaquant.quantization import sources
from mlaquant.quantization.choice import Chooser
from mlaquant.quantization.cost.needs import Machine, Needs, streaming
from mlaquant.quantization.cost.opening import open_sample, without_counts
from mlaquant.quantization.cost.sample import Sample
from mlaquant.quantization.cost.serving import Serving
from mlaquant.quantization.cost.work import Work
from mlaquant.quantization.fit_messages import budget_warnings, shortfall
from mlaquant.quantization.fitter import Fitter
from mlaquant.quantization.passthrough import Convert, Copy
from mlaquant.quantization.preflight import require_sound_config, require_sound_plan
from mlaquant.quantization.selection import select
from mlaquant.utils.errors import InputError, MlaquantError

MAX_SOURCE_BYTES = 10**14
_CARDS = ("RTX 4090", "RTX 5090", "L40S", "A100 or H100", "RTX PRO 6000", "H200", "B200")
_TABLES = "engines look their rows up in the host's memory; --ngram-dtype fp8 halves a BF16 table"


@keywords_from(QuantizationConfig, MachineConfig)
def plan(source: File, *, recipe: Recipe | File | None = None, **options: Any) -> PlanResult:
    """Say what `quantize` would do and need, for a config file, a folder or a Hub id.

    No weight and no calibration data is read. `device="cuda"` needs no GPU.
    """
    config, settings = MachineConfig.take(options, also=Recipe.known_keys())
    recipe = resolve_recipe(recipe).override(settings).without_none()
    machine = Machine.of(config.device, config.max_memory)
    sample = open_sample(source, recipe)
    if sample.nbytes(sample.source.weights.items()) > MAX_SOURCE_BYTES:
        raise InputError(f"{source} describes more than the limit of {MAX_SOURCE_BYTES // 10**12} TB of weights.")
    try:
        fitter = Fitter.of(sample, recipe)
        require_sound_config(sample.source.architecture, sample.source.location.name, recipe)
        choices = fitter.listed() if recipe.has_budget else []
        fit = choices[0] if choices else fitter.nearest.fit if recipe.has_budget else None
    except InputError as error:
        raise InputError(without_counts(str(error))) from error
    unbound = recipe.override({key: x for key, x in fit.settings.items() if key not in ("tp", "ep")}) if fit else None
    recipe, assumed = _with_format(recipe.override(fit.settings) if fit else recipe, sample)
    assumed += budget_warnings(fitter)
    chooser = Chooser(sample, recipe, machine, streamed=config.stream_source and not sample.from_headers)
    chooser = replace(chooser, by_layer=bool(choices and fitter.menu))
    try:
        try:
            choice = chooser.choose()
        except NeedsData:
            assumed.append("With these settings, quantize needs --calibration. This is for a job that has it")
            chooser = replace(chooser, recipe=replace(recipe, calibration=("to be chosen",)))
            choice = chooser.choose()
        work = chooser.work(choice)
        planned = work.plan
        if sample.from_headers:
            require_sound_plan(planned, sampled=True)
    except InputError as error:
        raise InputError(without_counts(str(error))) from error
    if config.stream_source and sample.from_headers:
        assumed.append("--stream-source does nothing: all shards are on this machine")
    here = chooser.needs(work)
    warnings = [*sample.notes, *assumed, *choice.warnings, *map(without_counts, planned.warnings)]
    if (limit := machine.memory.limit) and limit < here.least_memory_bytes:
        warnings.append(f"quantize needs a --max-memory of about {here.least_memory_bytes / 2**30:.2f} GiB, or more")
    for verdict in planned.engines.values():
        verdict.problems, verdict.notes = (
            [without_counts(x) for x in said] for said in (verdict.problems, verdict.notes)
        )

    architecture, weights = sample.source.architecture, sample.source.weights
    total = sample.numel(weights.items())
    mtp = sample.numel(item for item in weights.items() if architecture.mtp_prefix(item[0]))
    output = work.weight_bytes
    quantized, others = _parts(work, output)
    return PlanResult(
        source=os.fspath(source),
        family=architecture.family.title,
        from_headers=sample.from_headers,
        recipe=planned.conversion.recipe,
        method_reason=choice.reason,
        parameters=total - mtp,
        active_parameters=sum(work.active_weights.values()),
        mtp_parameters=mtp,
        vision_parameters=sum(x.parameters for x in others if x.what == Role.VISION),
        source_bytes=sample.source.nbytes if sample.from_headers else work.source_bytes,
        output_bytes=work.output_bytes,
        bits_per_weight=8 * sum(output.values()) / total,
        quantized_matrices=sample.count(module for step in planned.quantized for module in step.matrices),
        carried_matrices=sample.count(
            m for x in planned.quantized if isinstance(x, Copy | Convert) for m in x.matrices
        ),
        quantized=quantized,
        not_quantized=others,
        samples=work.samples or None,
        seq_len=work.length or None,
        needs=here,
        needs_on_gpu=_on_gpu(chooser, config) if here.device == "cpu" else None,
        streaming=streaming(work) if chooser.streamed else None,
        cards=list(_cards(Serving.of(work), unbound or recipe)),
        fits=fit.fits if fit else None,
        choices=choices,
        shortfall=shortfall(fitter) if fit and not fit.fits else None,
        pruned=fitter.pruned if fit else None,
        command=_command(source, fitter.recipe if chooser.by_layer else recipe) if choices else None,
        engines=with_commands(planned.engines, fitter.launch(_launch(planned.deployment, sample.source.location), fit)),
        warnings=warnings,
    )


def _launch(deployment: Deployment, source: Location) -> Launch:
    if source.repo:
        with suppress(MlaquantError):  # offline: the commands go by what the cache has
            source.download({name: size for name, size in source.listing().items() if name in TOKENIZER_FILES})
    return Launch.of(deployment, source)


def _on_gpu(chooser: Chooser, config: MachineConfig) -> Needs:
    """The needs of the job that the same settings make on a GPU."""
    chooser = replace(chooser, machine=Machine.of("cuda", config.max_memory))
    return chooser.needs(chooser.work(chooser.choose()))


def _with_format(recipe: Recipe, sample: Sample) -> tuple[Recipe, list[str]]:
    """The recipe with the --format that `quantize` would ask for, and a warning if it had none."""
    warnings = []
    if (packed := sources.first_four_bit(sample.source)) and not recipe.format_given:
        sizes = packed.format.group_sizes
        if len(sizes) > 1 and packed.group_size in sizes and recipe.layout is None:
            recipe = recipe.override({"format": packed.format.options[0], "group_size": packed.group_size})
            flags = recipe.scheme.flags
        else:
            recipe, flags = recipe.override({"format": recipe.scheme.name}), f"--format {recipe.scheme.name}"
        warnings.append(f"The source is in {packed.title} already, so quantize needs a --format. This is for {flags}")
    return recipe, warnings


def _cards(serving: Serving, recipe: Recipe) -> Iterator[GpuFit]:
    """A GPU that no count suits is left out."""
    for card in _CARDS:
        gib, capability = GPUS[card.split(" or ")[-1]]
        serving = replace(serving, deployment=replace(serving.deployment, capability=capability))
        if layout := serving.fewest(gib, recipe):
            yield GpuFit(card, gib, *layout, serving.engines(layout, recipe), serving.model.on_one_gpu(layout))


def _command(source: File, recipe: Recipe) -> str:
    """`quantize` with the recipe's settings. It keeps the budget, which that checks against the real tensors."""
    options = QuantizationConfig.options()
    settings = {key: getattr(recipe, key) for key, x in options.items() if getattr(recipe, key) is not x.default}
    settings |= {key: None for key in ("tp", "ep") if settings.get(key) == 1}
    settings["calibration"] = [x if isinstance(x, str) else "DATA" for x in recipe.calibration]
    if settings.pop("family", None):
        settings["recipe"] = "FAMILY.yaml"
    name = "SOURCE" if Path(source).expanduser().is_file() else os.fspath(source)
    return shlex.join(["mlaquant", "quantize", name, "OUTPUT", *flags_of(settings)])


def _parts(work: Work, output: dict[str, int]) -> tuple[list[Part], list[Part]]:
    """Those in 4 bits and the others, largest first."""
    sample, recipe = work.sample, work.plan.recipe
    architecture, weights = replace(sample.source.architecture, open_mtp=recipe.quantize_mtp), sample.source.weights
    roles = {module: architecture.role(module) for module in map(module_of, weights)}
    reasons = select(architecture, roles, recipe).reasons
    becomes = {module: scheme.format.title for module, scheme in work.plan.schemes.items()}

    kinds = defaultdict(list)
    for name, weight in weights.items():
        module = module_of(name)
        matrix = name.endswith(".weight") and module in becomes
        stored, decoded = (weight.format.title, "BF16") if isinstance(weight, Packed) else (weight.dtype, weight.dtype)
        plain = spec.dtype if (spec := work.written.get(name)) else decoded
        why = work.plan.kept[name][1] if name in work.plan.kept else reasons.get(module)
        what, why = ("n-gram tables", _TABLES) if is_looked_up(name) else (str(roles[module]), why)
        kinds[what, why].append((name, stored, becomes[module] if matrix else plain))
    parts = []
    for (what, why), tensors in kinds.items():
        names, before, after = zip(*sorted(tensors, key=lambda x: -output[x[0]]), strict=True)
        count, size = sample.numel((name, weights[name]) for name in names), sum(output[name] for name in names)
        parts.append(Part(what, ", ".join(dict.fromkeys(before)), ", ".join(dict.fromkeys(after)), why, count, size))
    parts.sort(key=lambda part: (-part.output_bytes, part.what))
    return [x for x in parts if x.why is None], [x for x in parts if x.why is not None]
