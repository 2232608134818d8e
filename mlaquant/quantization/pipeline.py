"""The layer loop. Worker threads each read, compute and write one step at a time, so the three overlap."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from itertools import zip_longest
from pathlib import Path

import torch
from torch import Tensor

from mlaquant.checkpoint import files
from mlaquant.checkpoint.manifest import FinishedStage
from mlaquant.checkpoint.output.shard_writer import ShardWriter
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.formats.tensors import TensorSpec
from mlaquant.models import Architecture
from mlaquant.quantization.sharing import Part, own_parts
from mlaquant.quantization.stages import PARALLEL_SHARDS, Stage
from mlaquant.quantization.steps import Step
from mlaquant.utils.devices import Memory, release_host_memory, wait_for_stream
from mlaquant.utils.distributed import ALONE, Ranks
from mlaquant.utils.errors import explained
from mlaquant.utils.progress import Progress

GPU_WORKERS = 12
MAX_CPU_WORKERS = 32
WORKER_BYTES = 160 * 2**20
"""What a worker holds for a batch of 32M weights."""
STAGES_IN_FLIGHT = 4
"""Later layers are computed while earlier ones reach the disk."""
_FLUSH_BYTES = 2**28
"""Calibration's results go to the disk once so many have gathered, while later ones are computed."""

Work = Callable[[TensorIO], Counter[str] | None]
Outcome = tuple[int, Counter[str]]
"""The digest of what a step read, and its fallbacks."""
StageWriter = Callable[[Sequence[Stage], "Pipeline", Path, Progress], Iterator[tuple[Stage, FinishedStage]]]


def _digest(outcomes: Sequence[Outcome]) -> str:
    return f"{sum(digest for digest, _ in outcomes) % 2**64:016x}"


class Pipeline:
    def __init__(self, memory: Memory, architecture: Architecture, ranks: Ranks = ALONE) -> None:
        # torch's count follows the cores and OMP_NUM_THREADS. One more covers waits for the disk.
        count = min(torch.get_num_threads() + 1, GPU_WORKERS if memory.device.type == "cuda" else MAX_CPU_WORKERS)
        if memory.limit:
            count = min(count, memory.room(2 * WORKER_BYTES, "to convert") // WORKER_BYTES - 1)
        self._device, self._architecture, self._ranks = memory.device, architecture, ranks
        self.experts = 0
        """How many routed experts this rank has taken on."""
        self._local = threading.local()
        self._workers = ThreadPoolExecutor(count)
        self._sealers = ThreadPoolExecutor(STAGES_IN_FLIGHT * PARALLEL_SHARDS)
        self._digesters = ThreadPoolExecutor(max(1, count // 2))
        self._digests: dict[int, Future[Outcome]] = {}
        """By the `id` of their step."""

    def close(self) -> None:
        self._digesters.shutdown(cancel_futures=True)
        self._workers.shutdown(cancel_futures=True)
        self._sealers.shutdown(cancel_futures=True)

    def write(self, stages: Sequence[Stage], folder: Path) -> Iterator[tuple[Stage, FinishedStage]]:
        """Yield each stage, in order, once its partial files are whole and on the disk."""
        in_flight: deque[tuple[Stage, Callable[[], FinishedStage]]] = deque()
        for stage in stages:
            with explained(f"writing {stage.name}"):
                in_flight.append((stage, self.open(stage, folder).seal()))
            while in_flight and (len(in_flight) == STAGES_IN_FLIGHT or stage is stages[-1]):
                oldest, wait = in_flight.popleft()
                with explained(f"writing {oldest.name}"):
                    finished = wait()
                yield oldest, finished

    def open(self, stage: Stage, folder: Path) -> "OpenStage":
        parts, experts = own_parts(stage, self._architecture, self._ranks)
        self.experts += experts
        return OpenStage(stage, parts, folder, self._start, self._submit, self._sealers, self._ranks)

    def start_digests(self, stages: Sequence[Stage]) -> None:
        """Read these stages for their digests in the background, beside the work on any of them."""
        for step in (step for stage in stages for step in stage.steps):
            self._digests[id(step)] = self._digesters.submit(self._on_thread, partial(_read_through, step))

    def source_digest(self, stage: Stage) -> str:
        """The digest that writing a stage would record, from reading alone."""
        reading = [self._digests.get(id(step)) or self._submit(partial(_read_through, step)) for step in stage.steps]
        return _digest([future.result() for future in reading])

    def _start(self, part: Part, shard: ShardWriter) -> Future[Outcome]:
        if part.step.needs_calibration and id(part.step) in self._digests:
            return self._digests[id(part.step)]
        return self._submit(partial(_run, part, shard))

    def _submit(self, work: Work) -> Future[Outcome]:
        return self._workers.submit(self._on_thread, work)

    def _on_thread(self, work: Work) -> Outcome:
        if not hasattr(self._local, "io"):
            self._local.io = TensorIO(self._device)
        io: TensorIO = self._local.io
        io.digest = 0
        with io.stream():
            fallbacks = work(io)
        return io.digest, fallbacks or Counter()


class OpenStage:
    """A stage whose steps are running. A step that awaits calibration only reads; `feed` writes its results.

    Rank 0 creates the shards and hashes them. Each rank writes and flushes its own parts.
    """

    def __init__(
        self,
        stage: Stage,
        parts: Mapping[str, Sequence[Part]],
        folder: Path,
        start: Callable[[Part, ShardWriter], Future[Outcome]],
        submit: Callable[[Work], Future[Outcome]],
        sealers: Executor,
        ranks: Ranks,
    ) -> None:
        self._submit, self._sealers, self._ranks = submit, sealers, ranks
        self._running: dict[ShardWriter, list[Future[Outcome]]] = {}
        self._awaited: dict[TensorSpec, ShardWriter] = {}
        self._unflushed, self._flushes = Counter[ShardWriter](), list[Future[None]]()
        self._fed: deque[tuple[Future[Outcome], int]] = deque()
        self._backlog = 2 * _FLUSH_BYTES
        """The most bytes that may wait on the device for a slow disk: about what a chunk of experts gives."""
        for name, steps in stage.shards.items():
            shard = ShardWriter(folder / name, (spec for step in steps for spec in step.writes))
            if ranks.rank == 0:
                shard.create()
            self._running[shard] = []
            self._awaited |= {spec: shard for step in steps if step.needs_calibration for spec in step.writes}
        ranks.barrier()
        for turn in zip_longest(*(parts[name] for name in stage.shards)):
            for (shard, running), part in zip(self._running.items(), turn, strict=True):
                if part:
                    running.append(start(part, shard))

    def feed(self, specs: Sequence[TensorSpec], tensor: Tensor) -> None:
        """Write calibration's result for these tensors, in the background."""
        (shard,) = {self._awaited.pop(spec) for spec in specs}
        wait_for_stream(tensor.device)
        self._running[shard].append(self._submit(partial(shard.put, specs, [tensor])))
        self._fed.append((self._running[shard][-1], tensor.nbytes))
        self._backlog = max(self._backlog, 2 * tensor.untyped_storage().nbytes())
        while self._fed and (self._fed[0][0].done() or sum(size for _, size in self._fed) > self._backlog):
            self._fed.popleft()[0].result()
        self._unflushed[shard] += tensor.nbytes
        if self._unflushed[shard] >= _FLUSH_BYTES:
            del self._unflushed[shard]
            self._flushes.append(self._sealers.submit(_flush, shard.path, self._running[shard][-1]))

    def seal(self) -> Callable[[], FinishedStage]:
        """Start to flush and hash the shards. The function that it gives waits for that."""
        alone = self._ranks.size == 1
        sealing = [self._sealers.submit(_seal, x.path, steps, alone) for x, steps in self._running.items()]
        return lambda: self._finished([future.result() for future in sealing])

    def _finished(self, sealed: list[tuple[str, list[Outcome]]]) -> FinishedStage:
        for flush in self._flushes:  # the system reports a failed write to one flush only
            flush.result()
        release_host_memory()
        checksums, paths = [checksum for checksum, _ in sealed], [shard.path for shard in self._running]
        reports = self._ranks.all_gather(
            ([x for _, of_shard in sealed for x in of_shard], {x.name for x in self._awaited})
        )
        unfed = set.intersection(*(names for _, names in reports))
        assert not unfed, f"calibration left out {min(unfed)}"
        if self._ranks.size > 1 and self._ranks.rank == 0:
            checksums = list(self._sealers.map(files.checksum, map(files.partial_of, paths)))
        outcomes = [outcome for of_rank, _ in reports for outcome in of_rank]
        fallbacks = sum((counts for _, counts in outcomes), Counter[str]())
        shards = {path.name: checksum for path, checksum in zip(paths, checksums, strict=True)}
        return FinishedStage(shards, _digest(outcomes), dict(fallbacks))


def _run(part: Part, shard: ShardWriter, io: TensorIO) -> Counter[str] | None:
    deque(io.chunks(part.repeated), maxlen=0)
    io.digest = -io.digest  # the step's own reading of them cancels this
    if not part.step.needs_calibration:
        return part.step.run(io, shard)
    _read_through(part.step, io)
    return None


def _read_through(step: Step, io: TensorIO) -> None:
    deque(io.chunks(step.reads), maxlen=0)


def _flush(path: Path, written: Future[Outcome]) -> None:
    written.result()
    files.flush(files.partial_of(path))


def _seal(path: Path, steps: list[Future[Outcome]], hashed: bool) -> tuple[str, list[Outcome]]:
    outcomes = [step.result() for step in steps]
    with ThreadPoolExecutor(1) as flusher:
        flushing = flusher.submit(files.flush, files.partial_of(path))
        checksum = files.checksum(files.partial_of(path)) if hashed else ""
        flushing.result()
    return checksum, outcomes
