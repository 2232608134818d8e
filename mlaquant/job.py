"""The quantization job: plan, write and, on request, rename, validate and split."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Unpack

from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.output import check_destination
from mlaquant.checkpoint.reader import open_checkpoint, read_config
from mlaquant.convert.plan import make_plan, open_source
from mlaquant.convert.resume import convert
from mlaquant.convert.scratch import expect, streaming, work_folder
from mlaquant.convert.watch import working_together
from mlaquant.deploy.card import write_model_card
from mlaquant.deploy.launch import Serving
from mlaquant.deploy.loads import read_loads
from mlaquant.deploy.placement import Layout
from mlaquant.deploy.rename.configs import check_rewrite, report_rewrite, rewritten_configs
from mlaquant.deploy.split import split
from mlaquant.devices import Memory, resolve_device
from mlaquant.errors import InputError
from mlaquant.progress import Progress, log
from mlaquant.quant.modelopt import require_modelopt
from mlaquant.ranks import local_ranks
from mlaquant.recipe import Recipe, Settings, load_recipe
from mlaquant.summary import QuantizeResult, summarize


def quantize(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    recipe: Recipe | str | os.PathLike[str] | None = None,
    device: str = "auto",
    max_memory: str | int | None = None,
    work_dir: str | os.PathLike[str] | None = None,
    stream_source: bool = False,
    distributed: bool = False,
    overwrite: bool = False,
    validate: bool = False,
    eval_text: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    eval_column: str | None = None,
    eval_samples: int | None = None,
    eval_seq_len: int | None = None,
    max_kl: float | None = None,
    rename_to: str | None = None,
    ranks: int | None = None,
    redundant: int = 0,
    placement: str = "linear",
    load: str | os.PathLike[str] | None = None,
    ranks_per_node: int | None = None,
    all_experts: bool = False,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
    **settings: Unpack[Settings],
) -> QuantizeResult:
    """Write a 4-bit checkpoint from a folder or Hub id. Settings, such as `format="int4"`, override the recipe.

    The same call again goes on where it stopped, or finds nothing to do. With `distributed`, the ranks that
    torchrun started all make the call and share the work; rank 0 alone validates and splits.
    """
    progress = progress or Progress()
    if not isinstance(recipe, Recipe):
        recipe = Recipe() if recipe is None else load_recipe(recipe)
    recipe = recipe.override(settings)
    if not validate and any(x is not None for x in (eval_text, eval_column, eval_samples, eval_seq_len, max_kl)):
        raise InputError("--eval-text, --eval-column, --eval-samples, --eval-seq-len and --max-kl need --validate.")
    recipe.require_data()
    if recipe.method == "modelopt":
        require_modelopt()
    with ExitStack() as whole_job, ExitStack() as together:
        team, where = together.enter_context(working_together(resolve_device(device), distributed))
        folder, location = Path(output).expanduser(), locate(source)
        memory = replace(Memory.parse(where, max_memory), sharers=1 if team.on_gpus else min(team.size, local_ranks()))
        check_destination(folder, location.folder)
        config, architecture = read_config(location, recipe.family)
        if rename_to is not None:
            check_rewrite(config, rename_to, location.name, moves_tensors=False)
        layout = Layout.of(1 if ranks is None else ranks, redundant, placement, ranks_per_node, all_experts)
        split_folder = folder.resolve().with_name(f"{folder.resolve().name}-split")
        if ranks is not None:
            Serving.of(layout, architecture, config, recipe)
            check_destination(split_folder, location.folder)
            if load is not None:
                read_loads(Path(load).expanduser(), architecture.layers, architecture.experts)
            elif layout.placement == "balanced" and not recipe.calibration:
                raise InputError("--placement balanced needs measured load. Give --calibration or --load.")
            recipe = recipe.override({"ep": ranks})
        elif layout != Layout(ranks=1) or load is not None:
            raise InputError("--redundant, --placement, --load, --ranks-per-node and --all-experts need --ranks.")
        if stream_source or recipe.calibration:
            work = work_folder(folder, None if work_dir is None else Path(work_dir).expanduser(), location.folder)
        if stream_source:
            location = whole_job.enter_context(streaming(location, work, team))
        original = open_source(location, recipe)
        plan = make_plan(original, recipe, needs_load=layout.placement == "balanced" and load is None)
        recipe = plan.recipe

        if validate:  # imported here, since transformers takes seconds; a bad text must stop the job before it starts
            from mlaquant.evaluate.validate import check_gate, measure
            from mlaquant.stream.text import load_windows

            check_gate(max_kl)
            windows = load_windows(
                original, eval_text, eval_samples, eval_seq_len, trust_remote_code, column=eval_column
            )

        conversion = plan.conversion
        if rename_to is not None:
            configs = rewritten_configs(conversion.configs, rename_to)
            conversion = replace(
                conversion, configs=configs, recipe=conversion.recipe | {"rename_to": rename_to.lower()}
            )
        if recipe.calibration:
            from mlaquant.convert.calibrated import Calibrated, load_calibration

            data = load_calibration(original, recipe, trust_remote_code)
            conversion = replace(
                conversion, calibrated=Calibrated(original, conversion.stages, recipe, data, memory, work, team)
            )

        for warning in plan.warnings:
            log.warning("%s", warning)
        began = time.monotonic()
        done = convert(conversion, folder, memory, overwrite, progress, team)
        together.close()
        result = summarize(plan, done, folder, str(where), time.monotonic() - began)
        if team.size > 1:
            result = replace(result, experts_per_rank=done.experts_per_rank)
        if rename_to is not None:
            result = replace(result, renamed=report_rewrite(config, rename_to))
        if team.rank > 0:
            return result
        write_model_card(folder, location.folder, plan.engines, recipe, new=bool(done.written))
        if validate:
            expect(original, [], team)
            written = open_checkpoint(locate(folder))
            result = replace(
                result, validation=measure(written, original, windows, max_kl, where, progress, reuse=True)
            )
        if ranks is not None and (not result.validation or result.validation.passed):
            target: dict[str, Any] = {"engine": recipe.engine, "tp": recipe.tp, "eplb": recipe.eplb, "load": load}
            parts = split(folder, split_folder, **asdict(layout), **target, overwrite=overwrite, progress=progress)
            result = replace(result, split=parts)
        return result
