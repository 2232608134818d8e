"""Running a conversion into its folder: afresh, from where it stopped, or in place of an earlier one."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlaquant.checkpoint.files import EXPERT_LOAD
from mlaquant.checkpoint.manifest import FinishedStage, Manifest, SourceIdentity
from mlaquant.checkpoint.output import OutputFolder, check_destination, claim, locked, output_files
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.convert.pipeline import Pipeline
from mlaquant.convert.stages import OUTSIDE_LAYERS, Stage
from mlaquant.devices import Memory
from mlaquant.errors import InputError, explained
from mlaquant.progress import Progress, log

if TYPE_CHECKING:  # it brings in transformers, which takes seconds
    from mlaquant.convert.calibrated import Calibrated

_HEADER_BYTES_PER_TENSOR = 300  # its entries in a shard's header and in the index, rounded up


@dataclass(frozen=True)
class Conversion:
    command: str
    recipe: dict[str, Any]
    source: Checkpoint
    stages: list[Stage]
    configs: dict[str, dict[str, Any]]
    calibrated: "Calibrated | None" = None


@dataclass(frozen=True)
class Converted:
    manifest: Manifest
    written: list[Stage]
    """The stages that this run wrote."""
    output_bytes: int
    resumed_layers: int
    nothing_to_do: bool
    left_out: dict[str, str]


def convert(job: Conversion, folder: Path, memory: Memory, overwrite: bool, progress: Progress) -> Converted:
    side_files, left_out = job.source.side_files()
    for name, reason in left_out.items():
        log.warning("%s is not copied: %s", name, reason)
    with explained(f"writing {folder}"), locked(folder), closing(Pipeline(memory)) as pipeline:
        check_destination(folder, job.source.location.folder)
        shards = [name for stage in job.stages for name in stage.shards]
        files = output_files(shards, side_files, job.configs) + [EXPERT_LOAD] * bool(job.calibrated)
        data = job.calibrated.record if job.calibrated else None
        fresh = Manifest(job.command, job.recipe, SourceIdentity.of(job.source), files, data)
        output, old = claim(folder, fresh, overwrite, partial(_changed_stage, job, pipeline))

        todo = [stage for stage in job.stages if not output.intact(stage.name)]
        nothing_to_do = not todo and not output.missing()
        if not nothing_to_do:
            _write(job, todo, output, pipeline, progress)
        if old:
            output.replace(old)
        if job.calibrated:
            job.calibrated.clean_up()
    kept = {stage.name for stage in job.stages} - {stage.name for stage in todo} - {OUTSIDE_LAYERS}
    size = sum((folder / name).stat().st_size for name in shards)
    return Converted(output.manifest, todo, size, len(kept), nothing_to_do and not old, left_out)


def _changed_stage(job: Conversion, pipeline: Pipeline, earlier: Manifest) -> str | None:
    finished = (stage for stage in job.stages if stage.name in earlier.stages)
    return next((x.name for x in finished if earlier.stages[x.name].source_digest != pipeline.source_digest(x)), None)


def _write(job: Conversion, todo: list[Stage], output: OutputFolder, pipeline: Pipeline, progress: Progress) -> None:
    source = job.source.location.folder
    needed = sum((source / name).stat().st_size for name in output.manifest.source.side_files)
    for stage in todo:
        needed += stage.written_bytes + _HEADER_BYTES_PER_TENSOR * sum(len(step.writes) for step in stage.steps)
    was_empty = not output.manifest.stages
    output.require_room(needed)
    with ExitStack() as stack:
        if job.calibrated and todo:
            write = stack.enter_context(job.calibrated.prepared(output.manifest, output.folder, needed)).write
        else:
            write = _write_without_data
        output.begin()
        try:
            for stage, finished in write(todo, pipeline, output.folder, progress):
                output.commit(stage.name, finished)
        except InputError:
            if was_empty:  # the source needs mending, and a mended source would not resume this folder
                pipeline.close()
                output.discard()
            raise
    output.finish(source, job.configs | ({EXPERT_LOAD: _expert_load(job, output.manifest)} if job.calibrated else {}))


def _write_without_data(
    todo: Sequence[Stage], pipeline: Pipeline, folder: Path, progress: Progress
) -> Iterator[tuple[Stage, FinishedStage]]:
    progress.start(f"Writing {folder}", sum(stage.read_bytes for stage in todo))
    for stage, finished in pipeline.write(todo, folder):
        yield stage, finished
        progress.advance(stage.read_bytes, stage.name)


def _expert_load(job: Conversion, manifest: Manifest) -> dict[str, Any]:
    """In the form of SGLang's --init-expert-location, which has a row of zeros for each dense layer."""
    architecture = job.source.architecture
    counts = {stage.layer: manifest.stages[stage.name].expert_tokens for stage in job.stages}
    rows = [counts[layer] or [0] * architecture.experts for layer in range(architecture.layers)]
    return {"version": 1, "logical_count": rows}
