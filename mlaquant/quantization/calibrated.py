"""The calibrated conversion: stages in the order that calibration reaches them, fed with what it finds."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Self, TypeVar

import torch

from mlaquant.algorithms.calibrated import own_text_damping
from mlaquant.calibrate.activation_buffer import WorkFolder
from mlaquant.calibrate.budget import Budget, Sizes, make_budget, work_bytes
from mlaquant.calibrate.expert_parallel import ExpertParallelGroup
from mlaquant.calibrate.passes import Calibration
from mlaquant.calibrate.statistics import LayerStatistics
from mlaquant.calibrate.tokens import Tokens
from mlaquant.checkpoint.files import digest_of, require_room
from mlaquant.checkpoint.manifest import DataRecord, DataSource, FinishedStage, Manifest, SourceIdentity
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.streaming import StreamedLocation
from mlaquant.config.data import SELF
from mlaquant.config.quantization import SOLVERS
from mlaquant.config.recipe import Recipe
from mlaquant.data.overlap import sketch
from mlaquant.data.sequences import UNWRITTEN, Sequences, load_sequences, sequence_length
from mlaquant.formats.packing import Quantized
from mlaquant.layerwise.config import build_config
from mlaquant.layerwise.model import StreamedModel
from mlaquant.layerwise.patches import STATE_TOKENS
from mlaquant.models import EMBEDDING, HEAD, Role
from mlaquant.quantization.amount import tokens_per_channel
from mlaquant.quantization.pipeline import OpenStage, Pipeline, StageWriter
from mlaquant.quantization.scratch import Route, expect, require_room_to_stream
from mlaquant.quantization.stages import Stage
from mlaquant.quantization.steps import Quantize, Scales
from mlaquant.utils.devices import Memory
from mlaquant.utils.distributed import ALONE, Ranks
from mlaquant.utils.errors import InputError, explained
from mlaquant.utils.progress import Progress
from mlaquant.utils.torchrun import local_ranks

C = TypeVar("C", bound=Calibration)
_FEWEST_TOKENS = 256
_OVERLAPPING = ("cuda",)
"""The devices that compute a layer while the last is flushed and hashed. On a CPU that time does not count."""
BACKWARD_COST = 3.5
"""A layer's backward pass and solving, in forward passes. It weighs the first estimates of the time left."""
_OUTER_COST = 0.25
"""The same for a stage outside the decoder's layers."""


def load_calibration(source: Checkpoint, recipe: Recipe, most: int, trust_remote_code: bool) -> Sequences:
    """`most` is the number of sequences where the recipe has none."""
    if recipe.self_calibrates:
        return _beside_own_text(source, recipe, recipe.samples or most, trust_remote_code)
    sequences = load_sequences(
        source,
        recipe.calibration,
        recipe.samples,
        recipe.seq_len,
        trust_remote_code,
        column=recipe.column,
        seed=recipe.seed or 0,
        default_samples=most,
    )
    if (count := sequences.ids.numel()) < _FEWEST_TOKENS and recipe.seq_len is None and recipe.samples is None:
        raise InputError(
            f"The calibration data has {count} tokens, too few to stand for the model's inputs. "
            f"Give {_FEWEST_TOKENS} or more, or ask for so few with --seq-len {count}."
        )
    return sequences


def _beside_own_text(source: Checkpoint, recipe: Recipe, samples: int, trust_remote_code: bool) -> Sequences:
    """The other sources' share of the sequences, as far as they reach. The rest is left for the model to write."""
    length = sequence_length(build_config(source).max_position_embeddings, recipe.seq_len)
    data = Sequences(torch.empty(0, length, dtype=torch.int64), False)
    if others := [name for name in recipe.calibration if name != SELF]:
        options: dict[str, Any] = {"column": recipe.column, "seed": recipe.seed or 0, "pad": True}
        share = samples - samples // len(recipe.calibration)
        data = load_sequences(source, others, None, length, trust_remote_code, default_samples=share, **options)
    elif recipe.column:
        raise InputError("--column needs a file or a data set to read. The model's own text has no columns.")
    own = torch.full((samples - len(data.ids), length), UNWRITTEN)
    return replace(data, ids=torch.cat([data.ids, own]), sources=(*data.sources, DataSource("self", SELF, len(own))))


@dataclass(frozen=True)
class Calibrated:
    """Runs the stages of a job that has calibration data."""

    source: Checkpoint
    stages: Sequence[Stage]
    recipe: Recipe
    sequences: Sequences
    memory: Memory
    work: Path
    ranks: Ranks = ALONE
    trust_remote_code: bool = False
    progress: Progress = field(default_factory=Progress)
    author: Checkpoint | None = None
    """The model that writes the text, if that is not `source` before its pruning."""

    def __post_init__(self) -> None:
        if len(self.sequences.ids) < self.ranks.size:
            raise InputError(
                f"{self.ranks.size} ranks cannot share {len(self.sequences.ids)} calibration sequences. "
                "Give more --samples, or start fewer ranks."
            )

    @cached_property
    def record(self) -> dict[str, Any]:
        """What the manifest keeps of the data."""
        samples, seq_len = self.sequences.ids.shape
        options = {"column": self.recipe.column, "seed": self.recipe.seed, "device": self.memory.device.type}
        asked = DataRecord(list(self.sequences.sources), {key: x for key, x in options.items() if x})
        record = asdict(asked) | {
            "digest": self.sequences.digest,
            "samples": samples,
            "seq_len": seq_len,
            "sketch": sketch(self.sequences.ids[self.sequences.ids != UNWRITTEN]),
        }
        if self._unwritten.any():
            request = digest_of([self.sequences.digest, self.recipe.seed or 0])
            record |= {"request": request, "self_text": self.recipe.self_text}
        return record

    @property
    def _unwritten(self) -> torch.Tensor:
        return self.sequences.ids == UNWRITTEN

    @property
    def _guided(self) -> bool:
        return self.recipe.chosen_method == "guided"

    @property
    def _length(self) -> int:
        return self.sequences.ids.shape[1]

    @cached_property
    def _drafts(self) -> int:
        """How many MTP layers are run."""
        calibrated = {stage.layer for stage in self.stages if _needs_calibration(stage)}
        return sum(layer is not None and layer >= self.source.architecture.layers for layer in calibrated)

    @property
    def _expert_damping(self) -> float:
        per_channel = tokens_per_channel(self.source.architecture, self.sequences.ids.numel())
        return own_text_damping(per_channel) if self.recipe.self_calibrates else 0

    @cached_property
    def _tokens(self) -> Tokens:
        return self._tokens_of(self.sequences.ids)

    def _tokens_of(self, ids: torch.Tensor) -> Tokens:
        vocabulary = self.source.weights[f"{EMBEDDING}.weight"].shape[0]
        least = STATE_TOKENS if self.source.architecture.recurrent_layers else 1
        return Tokens(ids, vocabulary, self.recipe.seed or 0, self.recipe.chosen_method in SOLVERS, least)

    def prepared(self, manifest: Manifest, folder: Path, output_bytes: int) -> AbstractContextManager[StageWriter]:
        """Refuse what will not fit, before any work. The work folder stays only if the job can go on from it."""
        assert manifest.calibration
        return self._with_text(manifest.calibration, folder, output_bytes)._prepared(manifest, folder, output_bytes)

    def _with_text(self, record: dict[str, Any], folder: Path, output_bytes: int) -> Self:
        """This job with the model's own text that is stored, or else written now. `record` is then of that text."""
        if not self._unwritten.any():
            return self
        with explained(f"making {self.work}; --work-dir chooses another place"):
            self.work.mkdir(parents=True, exist_ok=True)
        with self._tidy_on_failure():
            return self._with_own_text(record, folder, output_bytes)

    def _with_own_text(self, record: dict[str, Any], folder: Path, output_bytes: int) -> Self:
        from mlaquant.quantization.own_text import OwnText  # it brings in the runtime

        ids, rows, author = self.sequences.ids.clone(), self._unwritten.any(1), self.author or self.source.unpruned
        source, forced = SourceIdentity.of(author), self.recipe.self_text
        job = digest_of([source.fingerprint, source.modified, source.side_files, record["request"]])
        settings = int(rows.sum()), self._length, self.recipe.seed or 0, self.trust_remote_code
        own = OwnText(author, *settings, self.memory, self.work, job, self.ranks, self.progress)
        if not (text := own.stored()) or forced not in (None, text.way):
            saved = sum(path.stat().st_size for path in self.work.rglob("*") if path.is_file())
            self._require_disk(self._budget(), saved // min(self.ranks.size, local_ranks()), folder, output_bytes)
            self.ranks.barrier()
            text = own.write(record["self_text"], bool(forced), self._sizes)
        ids[rows] = torch.where(self._unwritten[rows], text.ids, ids[rows])
        whole = replace(self, sequences=replace(self.sequences, ids=ids))
        record |= whole.record | {"self_text": text.way}
        record["options"]["self_text"] = text.way
        return whole

    @contextmanager
    def _prepared(self, manifest: Manifest, folder: Path, output_bytes: int) -> Iterator[StageWriter]:
        job = [vars(manifest.source), manifest.recipe, manifest.kept_experts, manifest.mlaquant]
        with self._opened(Calibration, job, folder, output_bytes) as calibration:
            yield partial(self._write, calibration)

    @contextmanager
    def _opened(self, kind: type[C], identity: object, folder: Path, output_bytes: int) -> Iterator[C]:
        """The passes over the tokens. They go on from the activations that a run of the same `identity` saved."""
        architecture, device = self.source.architecture, self.memory.device
        model = StreamedModel(self.source, device, calibrating=True, mtp_layers=self._drafts, length=self._length)
        ep = ExpertParallelGroup(self.ranks, self._tokens, architecture.hidden)
        budget = self._budget()
        job = digest_of([identity, self.sequences.digest, device.type])
        if self.ranks.size > 1:
            job += f"-{self.ranks.size}/{self.ranks.rank}"
        shape = (len(ep.tokens), model.row_layout.width)
        work = WorkFolder(self.work, job, shape, budget.on_device, device)
        with explained(f"making {self.work}; --work-dir chooses another place"):
            saved = work.open()
        with self._tidy_on_failure(lambda: bool(work.open())):
            self._require_disk(budget, saved, folder, output_bytes)
            with self.memory.enforced(), closing(work):
                yield kind(model, ep, work, budget, self._guided, self.recipe.seed or 0)

    @contextmanager
    def _tidy_on_failure(self, has_saved: Callable[[], bool] | None = None) -> Iterator[None]:
        """Remove the work folder, unless it holds what the same command would go on from."""
        try:
            yield
        except InputError:
            self.clean_up()
            raise
        except BaseException:
            with suppress(OSError):
                saved = has_saved() if has_saved else any(path.is_file() for path in self.work.rglob("*"))
                if not saved and not any(path.is_file() for path in self.work.glob("*")):
                    self.clean_up()
            raise

    def _budget(self) -> Budget:
        return make_budget(self._sizes, len(self._tokens), self._length, self._guided, self.memory, self.ranks.size)

    def clean_up(self) -> None:
        shutil.rmtree(self.work, ignore_errors=True)

    @cached_property
    def _sizes(self) -> Sizes:
        role, solved = self.source.architecture.role, []
        for stage in self.stages:
            groups = [group for group in solved_groups(stage).values() if role(next(iter(group))) is not Role.EXPERT]
            shapes = [[matrix.shape for matrix in group.values()] for group in groups if HEAD not in group]
            solved.append([(sum(rows for rows, _ in of_group), of_group[0][1]) for of_group in shapes])
        return Sizes.of(self.source, solved, self._length)

    def _require_disk(self, budget: Budget, saved: int, folder: Path, output_bytes: int) -> None:
        tokens, device = len(self._tokens), self.memory.device.type
        needed = work_bytes(self._sizes, tokens, self._guided, budget.on_device, self.ranks.size, device) - saved
        needed *= min(self.ranks.size, local_ranks())
        needed += require_room_to_stream(self.source, self.ranks, folder, output_bytes)
        if self.work.stat().st_dev == folder.stat().st_dev:
            needed += output_bytes
        way_out = "--work-dir moves the saved activations, and fewer --samples shrink them."
        if self._guided:
            way_out += " --method gptq saves three layers' inputs, where guided saves every layer's."
        require_room(self.work, needed, way_out)

    def _write(
        self, calibration: Calibration, todo: Sequence[Stage], pipeline: Pipeline, folder: Path, progress: Progress
    ) -> Iterator[tuple[Stage, FinishedStage]]:
        """Yield each stage once it is whole and on the disk, and report it once the caller has recorded it."""
        layers = self.source.architecture.layers
        inner = {stage.layer: stage for stage in todo if stage.layer is not None and stage.layer < layers}
        outer = [stage for stage in todo if stage.layer not in inner]
        forward, backward = calibration.passes(list(inner), to_end=any(map(_needs_calibration, outer)))
        order = [*outer, *reversed(inner.values())] if self._guided else [*inner.values(), *outer]
        expect(self.source, _route(order, outer, forward, backward), self.ranks)

        # Without `guided`, a layer's forward pass is the one that solves it.
        forward_cost = 1 if self._guided or not inner else 0
        calibration.on_forward = lambda layer: progress.advance(forward_cost, f"layer {layer} forward pass")
        total = forward_cost * len(forward) + BACKWARD_COST * len(inner) + _OUTER_COST * len(outer)
        progress.start(f"Calibrating and writing {folder}", total)

        def finish(
            stage: Stage, wait: Callable[[], FinishedStage], stats: LayerStatistics
        ) -> Iterator[tuple[Stage, FinishedStage]]:
            with explained(f"writing {stage.name}"):
                finished = wait()
            fallbacks = Counter(finished.fallbacks) + stats.fallbacks
            yield stage, replace(finished, fallbacks=dict(fallbacks), expert_tokens=stats.expert_tokens)
            progress.advance(BACKWARD_COST if stage.layer in inner else _OUTER_COST, stage.name)

        overlaps = self.memory.device.type in _OVERLAPPING and not isinstance(self.source.location, StreamedLocation)
        sealing: list[tuple[Stage, Callable[[], FinishedStage], LayerStatistics]] = []
        for stage in order:
            calibrates, saved_at = stage.layer in inner or _needs_calibration(stage), calibration.saved_at
            with explained(f"writing {stage.name}"):
                opened, stats = self._compute_stage(calibration if calibrates else None, stage, pipeline, folder)
            if sealing:
                yield from finish(*sealing.pop())
            sealing.append((stage, opened.seal(), stats))
            # Saved activations may be only one layer ahead of the finished shards, or a kill would lose more.
            if not overlaps or stage is order[-1] or calibration.saved_at != saved_at:
                yield from finish(*sealing.pop())

    def _compute_stage(
        self, calibration: Calibration | None, stage: Stage, pipeline: Pipeline, folder: Path
    ) -> tuple[OpenStage, LayerStatistics]:
        places = {
            next(iter(group)): (step, index)
            for step in stage.steps
            if isinstance(step, Quantize)
            for index, group in enumerate(step.groups)
        }
        schemes = {name: step.scheme for name, (step, _) in places.items()}

        def deliver(names: Sequence[str], result: Quantized) -> None:
            stats.fallbacks.update(schemes[names[0]].format.fallbacks(result))
            done = 0
            while done < len(names):
                step, first = places[names[done]]
                count = min(len(step.groups) - first, len(names) - done)
                for specs, tensor in step.pieces(first, Quantized(*(x[done : done + count] for x in result))):
                    opened.feed(specs, tensor)
                done += count

        if calibration is not None:  # first, or the stage's weights would be read long before they are solved
            calibration.approach(stage.layer)
        self.source.location.prefetch(stage.layer)
        opened = pipeline.open(stage, folder)
        stats = LayerStatistics(schemes, solved_groups(stage), deliver, self._expert_damping)
        if calibration is not None:
            calibration.solve(stage.layer, stats)
        stats.all_reduce(self.ranks)
        for step in stage.steps:
            if isinstance(step, Scales) and self.ranks.rank == 0:
                opened.feed(step.writes, step.values(stats.amax))
        return opened, stats


def _route(order: Sequence[Stage], outer: Sequence[Stage], forward: range, backward: range) -> Route:
    """List the layers that will be read. Stages that need no calibration come before the passes if they are first."""
    early = list(takewhile(lambda stage: stage in outer and not _needs_calibration(stage), order))
    route: list[int | None] = [None] if forward.start == 0 else []  # the embeddings
    route += [*(stage.layer for stage in early), *forward, *(stage.layer for stage in outer[len(early) :])]
    if backward:
        route += [None, *backward]  # it starts at the head
    return route


def solved_groups(stage: Stage) -> dict[str, Any]:
    steps = (step for step in stage.steps if isinstance(step, Quantize) and step.needs_calibration)
    return {next(iter(group)): group for step in steps for group in step.groups}


def _needs_calibration(stage: Stage) -> bool:
    return any(step.needs_calibration for step in stage.steps)
