"""The layer loop. Worker threads each read, compute and write one step at a time, so the three overlap."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import zip_longest
from pathlib import Path

import torch

from mlaquant.checkpoint import files
from mlaquant.checkpoint.manifest import FinishedStage
from mlaquant.checkpoint.transfer import Lane
from mlaquant.checkpoint.writer import ShardWriter
from mlaquant.convert.stages import PARALLEL_SHARDS, Stage
from mlaquant.convert.steps import Step
from mlaquant.devices import release_host_memory
from mlaquant.errors import explained

GPU_WORKERS = 12
MAX_CPU_WORKERS = 32
STAGES_IN_FLIGHT = 4
"""Later layers are computed while earlier ones reach the disk."""

Outcome = tuple[int, Counter[str]]
"""The digest of what a step read, and its fallbacks."""
Sealed = tuple[str, list[Outcome]]
"""A shard's checksum, and the outcomes of its steps."""


def _digest(outcomes: Sequence[Outcome]) -> str:
    return f"{sum(digest for digest, _ in outcomes) % 2**64:016x}"


class Pipeline:
    def __init__(self, device: torch.device) -> None:
        # torch's count follows the cores and OMP_NUM_THREADS. One more covers waits for the disk.
        count = min(torch.get_num_threads() + 1, GPU_WORKERS if device.type == "cuda" else MAX_CPU_WORKERS)
        self._device = device
        self._lanes = threading.local()
        self._workers = ThreadPoolExecutor(count)
        self._sealers = ThreadPoolExecutor(STAGES_IN_FLIGHT * PARALLEL_SHARDS)

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
        self._sealers.shutdown(cancel_futures=True)

    def write(self, stages: Sequence[Stage], folder: Path) -> Iterator[tuple[Stage, FinishedStage]]:
        """Yield each stage, in order, once its partial files are whole and on the disk."""
        flying: deque[tuple[Stage, dict[str, Future[Sealed]]]] = deque()
        for stage in stages:
            with explained(f"writing {stage.name}"):
                flying.append((stage, self._start(stage, folder)))
            while flying and (len(flying) == STAGES_IN_FLIGHT or stage is stages[-1]):
                oldest, shards = flying.popleft()
                with explained(f"writing {oldest.name}"):
                    finished = _finished({name: shard.result() for name, shard in shards.items()})
                release_host_memory()
                yield oldest, finished

    def source_digest(self, stage: Stage) -> str:
        """The digest that writing a stage would record, from reading alone."""

        def read(step: Step) -> Outcome:
            return self._on_lane(lambda lane: _read_through(step, lane))

        return _digest(list(self._workers.map(read, stage.steps)))

    def _start(self, stage: Stage, folder: Path) -> dict[str, Future[Sealed]]:
        def run(step: Step, shard: ShardWriter) -> Outcome:
            return self._on_lane(lambda lane: step.run(lane, shard))

        shards = [
            ShardWriter(folder / name, (x for step in steps for x in step.writes))
            for name, steps in stage.shards.items()
        ]
        running: dict[ShardWriter, list[Future[Outcome]]] = {shard: [] for shard in shards}
        for shard in shards:
            shard.create()
        for turn in zip_longest(*stage.shards.values()):
            for shard, step in zip(shards, turn, strict=True):
                if step:
                    running[shard].append(self._workers.submit(run, step, shard))
        return {shard.path.name: self._sealers.submit(_seal, shard.path, steps) for shard, steps in running.items()}

    def _on_lane(self, work: Callable[[Lane], Counter[str]]) -> Outcome:
        if not hasattr(self._lanes, "own"):
            self._lanes.own = Lane(self._device)
        lane: Lane = self._lanes.own
        lane.digest = 0
        with lane.stream():
            fallbacks = work(lane)
        return lane.digest, fallbacks


def _read_through(step: Step, lane: Lane) -> Counter[str]:
    deque(lane.chunks(step.reads), maxlen=0)
    return Counter()


def _seal(path: Path, steps: list[Future[Outcome]]) -> Sealed:
    outcomes = [step.result() for step in steps]
    files.flush(files.partial_of(path))
    return files.checksum(files.partial_of(path)), outcomes


def _finished(shards: dict[str, Sealed]) -> FinishedStage:
    outcomes = [outcome for _, of_shard in shards.values() for outcome in of_shard]
    fallbacks = sum((counts for _, counts in outcomes), Counter[str]())
    checksums = {name: checksum for name, (checksum, _) in shards.items()}
    return FinishedStage(checksums, _digest(outcomes), dict(fallbacks))
