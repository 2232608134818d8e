"""The job of quantize and dequantize for the resumable writer. Its stages are layers, and ranks can share them."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlaquant.checkpoint.files import EXPERT_LOAD, EXPERT_LOAD_VERSION, digest_of
from mlaquant.checkpoint.location import Location
from mlaquant.checkpoint.manifest import FinishedStage, Manifest, SourceIdentity
from mlaquant.checkpoint.output.folder import (
    STAGING,
    OutputFolder,
    output_files,
    require_shared,
)
from mlaquant.checkpoint.output.writer import Job, Written, write_output
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.sensitivity import Sensitivity
from mlaquant.checkpoint.side_files.card import CARD, copied_card, without_our_part
from mlaquant.checkpoint.side_files.model_files import side_files
from mlaquant.checkpoint.streaming import StreamedLocation
from mlaquant.formats.mix import MixRow
from mlaquant.quantization.pipeline import Pipeline, StageWriter
from mlaquant.quantization.scratch import expect, require_room_to_stream
from mlaquant.quantization.stages import Stage
from mlaquant.utils.devices import Memory
from mlaquant.utils.distributed import ALONE, Ranks
from mlaquant.utils.errors import InputError, explained
from mlaquant.utils.progress import Progress, log
from mlaquant.version import VERSION

if TYPE_CHECKING:  # it brings in transformers, which takes seconds
    from mlaquant.quantization.calibrated import Calibrated

_HEADER_BYTES_PER_TENSOR = 300  # its entries in a shard's header and in the index, rounded up


@dataclass(frozen=True)
class Conversion:
    command: str
    recipe: dict[str, Any]
    source: Checkpoint
    stages: list[Stage]
    configs: dict[str, dict[str, Any]]
    calibrated: "Calibrated | None" = None
    mix: Sequence[MixRow] = ()
    sensitivity: Sensitivity | None = None


@dataclass(frozen=True)
class Converted:
    manifest: Manifest
    written: list[Stage]
    """The stages that this run wrote."""
    output_bytes: int
    resumed_layers: int
    nothing_to_do: bool
    left_out: dict[str, str]
    experts_per_rank: list[int]


def convert(
    job: Conversion, folder: Path, memory: Memory, overwrite: bool, progress: Progress, ranks: Ranks = ALONE
) -> Converted:
    """Rank 0 keeps the folder and its manifest. The others write their parts of the stages that it names."""
    _require_one_job(job, memory, ranks)
    with explained(f"writing {folder}"), closing(Pipeline(memory, job.source.architecture, ranks)) as pipeline:
        done = None
        if ranks.rank == 0:
            done = _lead(job, folder, pipeline, overwrite, progress, ranks)
        else:
            _follow(job, folder, pipeline, progress, ranks)
    written, left_out, size = ranks.broadcast(done)
    stages = [stage for stage in job.stages if stage.name in written.stages]
    resumed = sum(stage.layer is not None for stage in job.stages if stage not in stages)
    experts = ranks.all_gather(pipeline.experts)
    return Converted(written.manifest, stages, size, resumed, written.nothing_to_do, left_out, experts)


def _require_one_job(job: Conversion, memory: Memory, ranks: Ranks) -> None:
    if ranks.size == 1:
        return
    own = {
        "version of mlaquant": VERSION,
        "recipe": digest_of(job.recipe),
        "source": SourceIdentity.of(job.source).fingerprint,
        "calibration data": job.calibrated and job.calibrated.sequences.digest,
        "--self-text or --seed": job.calibrated and (job.calibrated.recipe.self_text, job.calibrated.recipe.seed or 0),
        "kind of device": memory.device.type,
    }
    first, *others = ranks.all_gather(own)
    for rank, other in enumerate(others, 1):
        if different := [what for what in first if first[what] != other.get(what)]:
            raise InputError(f"Ranks 0 and {rank} differ in their {different[0]}. Give every machine the same job.")


def _clean_up(job: Conversion, ranks: Ranks) -> None:
    ranks.barrier()
    if job.calibrated:
        job.calibrated.clean_up()


def _lead(
    conversion: Conversion, folder: Path, pipeline: Pipeline, overwrite: bool, progress: Progress, ranks: Ranks
) -> tuple[Written, dict[str, str], int]:
    """Rank 0's part. It gives what was written, the files left out, and the shards' size."""
    source, calibrated = conversion.source.location.folder, conversion.calibrated
    copied, left_out = side_files(source, conversion.source.shards)
    if left_out:
        log.warning("Not copied, as no part of the model: %s", ", ".join(left_out))
    shards = [name for stage in conversion.stages for name in stage.shards]
    files = output_files(shards, copied, conversion.configs)
    manifest = Manifest(conversion.command, conversion.recipe, SourceIdentity.of(conversion.source), files)
    manifest.mix = list(conversion.mix)
    manifest.kept_experts = {str(layer): list(kept) for layer, kept in conversion.source.kept_experts.items()}
    manifest.sensitivity = conversion.sensitivity
    if calibrated:
        manifest.files.append(EXPERT_LOAD)
        manifest.calibration = calibrated.record
    copies_card = conversion.command == "dequantize" and CARD in copied
    job = _ConversionJob(
        manifest=manifest,
        source=source,
        stages={stage.name: stage for stage in conversion.stages},
        configs=conversion.configs,
        card=without_our_part(copied_card(source)) if copies_card else None,
        conversion=conversion,
        pipeline=pipeline,
        ranks=ranks,
    )
    written = write_output(job, folder, overwrite, progress)
    return written, left_out, sum((folder / name).stat().st_size for name in shards)


def _follow(job: Conversion, folder: Path, pipeline: Pipeline, progress: Progress, ranks: Ranks) -> None:
    """Another rank's part: its share of the stages that rank 0 names."""
    require_shared(folder, ranks)
    while order := ranks.broadcast():
        names, manifest, is_staging, needed_bytes = order
        todo = [stage for stage in job.stages if stage.name in names]
        output = OutputFolder(folder / STAGING if is_staging else folder, manifest)
        with _stage_writer(job, todo, output, needed_bytes, ranks) as write:
            deque(write(todo, pipeline, output.folder, progress), maxlen=0)
    _clean_up(job, ranks)


@dataclass(kw_only=True)
class _ConversionJob(Job):
    stages: Mapping[str, Stage]
    conversion: Conversion
    pipeline: Pipeline
    ranks: Ranks
    _write_stages: StageWriter = field(init=False)

    def changed_stage(self, earlier: Manifest) -> str | None:
        digests = earlier.source_digests | {name: stage.source_digest for name, stage in earlier.stages.items()}
        # Calibration runs the whole model, so a layer depends on more than the weights that it holds.
        all_count = self.conversion.calibrated and earlier.stages
        for name, stage in self.stages.items():
            if (all_count or name in earlier.stages) and digests.get(name) != self.pipeline.source_digest(stage):
                return name
        return None

    def output_bytes(self, output: OutputFolder) -> int:
        tensors = sum(len(step.writes) for stage in self.stages.values() for step in stage.steps)
        return sum(stage.written_bytes for stage in self.stages.values()) + _HEADER_BYTES_PER_TENSOR * tensors

    @contextmanager
    def running(self, folder: Path) -> Iterator[None]:
        require_shared(folder, self.ranks)
        yield
        self.ranks.broadcast(None)  # no more orders for the other ranks
        _clean_up(self.conversion, self.ranks)

    @contextmanager
    def writing(self, todo: list[str], output: OutputFolder, needed_bytes: int) -> Iterator[None]:
        job, manifest = self.conversion, output.manifest
        if todo:
            self.ranks.broadcast((todo, manifest, output.is_staging, needed_bytes))
        stages = [self.stages[name] for name in todo]
        with _stage_writer(job, stages, output, needed_bytes, self.ranks) as self._write_stages:
            if todo:
                manifest.libraries = {name: version(name) for name in ("torch", "transformers")}
            yield

    def write(self, todo: list[str], output: OutputFolder, progress: Progress) -> None:
        stages, was_empty = [self.stages[name] for name in todo], not output.manifest.stages
        # A calibrated stage depends on all weights, so the first one is recorded with the digests of all.
        job = self.conversion
        digested = job.stages if job.calibrated and was_empty and not job.source.location.commit else []
        self.pipeline.start_digests(digested)
        try:
            for stage, finished in self._write_stages(stages, self.pipeline, output.folder, progress):
                if digested and not output.manifest.stages:
                    output.manifest.source_digests = {x.name: self.pipeline.source_digest(x) for x in digested}
                output.commit(stage.name, finished)
        except InputError:
            if was_empty:  # the source needs mending, and a mended source would not resume this folder
                self.pipeline.close()
                output.discard()
            raise

    def finish(self, output: OutputFolder) -> None:
        configs = dict(self.configs)
        if self.conversion.calibrated:
            configs[EXPERT_LOAD] = _expert_load(self.conversion, output.manifest)
        output.write_small_files(self.source, configs)


@contextmanager
def _stage_writer(
    job: Conversion, todo: list[Stage], output: OutputFolder, needed_bytes: int, ranks: Ranks
) -> Iterator[StageWriter]:
    """Refuse what will not fit, and give the function that writes stages, with calibration or without."""
    if job.calibrated and todo:
        with job.calibrated.prepared(output.manifest, output.folder, needed_bytes) as write:
            yield write
    else:
        require_room_to_stream(job.source, ranks, output.folder, needed_bytes)
        expect(job.source, [stage.layer for stage in todo], ranks)
        yield partial(_write_without_data, job.source.location)


def _write_without_data(
    source: Location, todo: Sequence[Stage], pipeline: Pipeline, folder: Path, progress: Progress
) -> Iterator[tuple[Stage, FinishedStage]]:
    progress.start(f"Writing {folder}", sum(stage.read_bytes for stage in todo))
    if not todo:
        return
    batches = [[stage] for stage in todo] if isinstance(source, StreamedLocation) else [list(todo)]
    for batch in batches:
        source.prefetch(batch[0].layer)
        for stage, finished in pipeline.write(batch, folder):
            yield stage, finished
            progress.advance(stage.read_bytes, stage.name)


def _expert_load(job: Conversion, manifest: Manifest) -> dict[str, Any]:
    """In the form of SGLang's --init-expert-location, which has a row of zeros for each dense layer."""
    architecture = job.source.architecture
    counts = {stage.layer: manifest.stages[stage.name].expert_tokens for stage in job.stages}
    rows = [counts[layer] or [0] * architecture.experts for layer in range(architecture.layers)]
    return {"version": EXPERT_LOAD_VERSION, "logical_count": rows}
