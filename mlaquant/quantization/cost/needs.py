"""The memory, disk and time of a job. docs/benchmarks.md says where each constant was measured."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import psutil
import torch

from mlaquant.calibrate.budget import Footprint, work_bytes
from mlaquant.checkpoint.tensor_io import CHUNK_BYTES
from mlaquant.formats.base import Format
from mlaquant.formats.nvfp4 import NVFP4
from mlaquant.quantization.cost.work import Work
from mlaquant.quantization.pipeline import GPU_WORKERS, MAX_CPU_WORKERS, WORKER_BYTES
from mlaquant.quantization.scratch import estimate_streaming
from mlaquant.utils.devices import CONTEXT_BYTES, Memory, resolve_device

MIB, GIB = 2**20, 2**30
ASSUMED_GPU_BYTES = 80 * GIB
DISK_BYTES_PER_SECOND = 2e9
"""An assumption: a local NVMe drive."""
_PROCESS_BYTES = {"cpu": (360 * MIB, 410 * MIB), "cuda": (1200 * MIB, 2300 * MIB)}
"""On the host before any tensor is read: without calibration, and with transformers loaded for it."""
_BYTES_PER_TENSOR = 700
"""Python's objects for a tensor of the source or the output."""


@dataclass(frozen=True)
class Needs:
    """What a job takes on one device, in one process."""

    device: str
    description: str
    host_memory_bytes: int
    gpu_memory_bytes: int
    """Without the freed blocks that torch keeps while the GPU has room."""
    least_memory_bytes: int
    """About the smallest --max-memory that it runs under."""
    work_bytes: int
    """Of saved activations."""
    disk_bytes: int
    """The most at once: the output, the work folder, and the source or the shards held of it."""
    disk_traffic_bytes: int
    estimated_seconds: float
    """Without downloading."""


@dataclass(frozen=True)
class Streaming:
    shard_bytes: int
    held_bytes: int
    downloaded_bytes: int


@dataclass(frozen=True)
class Rates:
    """In a second: weights, or floating-point operations. On a CPU, for each thread."""

    rtn: float
    search: float
    searches: Mapping[Format, float]
    """For the formats whose search runs at another rate."""
    decoded: float
    converted: float
    token_operations: float
    solver_operations: float


RATES = {
    "cpu": Rates(1.7e8, 1.4e8, {NVFP4: 8.6e7}, 7e7, 4e8, 8e10, 2e10),
    "cuda": Rates(1.4e9, 1.4e9, {}, 5e9, 5e9, 1e14, 2.5e13),
}


@dataclass(frozen=True)
class Machine:
    memory: Memory
    gpu_bytes: int = 0
    description: str = ""

    @classmethod
    def of(cls, device: str, max_memory: str | int | None) -> "Machine":
        """A GPU that this machine lacks is taken for an H100, so that a job can be planned anywhere."""
        if re.fullmatch(r"cuda(:\d+)?", device.lower()) and not torch.cuda.is_available():
            return cls(Memory.parse(torch.device("cuda"), max_memory), ASSUMED_GPU_BYTES, "an H100")
        memory = Memory.parse(resolve_device(device), max_memory)
        if memory.device.type == "cpu":
            threads = torch.get_num_threads()
            return cls(memory, description=f"this CPU, {threads} thread{'s' if threads > 1 else ''}")
        gpu = torch.cuda.get_device_properties(memory.device)
        return cls(memory, gpu.total_memory, gpu.name)


def streaming(work: Work) -> Streaming:
    sizes = work.layer_bytes
    layers = [sizes[layer] for layer in sorted(x for x in sizes if x is not None)]
    return Streaming(
        work.sample.shard_bytes, *estimate_streaming(layers, sizes[None], work.sample.shard_bytes, work.guided)
    )


def needs(work: Work, machine: Machine, streamed: Streaming | None) -> Needs:
    kind, limit = machine.memory.device.type, machine.memory.limit
    on_gpu, calibrated = kind == "cuda", bool(work.samples)
    parts = (
        part.name if work.sample.from_headers else name
        for name, x in work.sample.source.weights.items()
        for part in x.parts
    )
    plain, with_transformers = _PROCESS_BYTES[kind]
    process = with_transformers if calibrated else plain
    process += _BYTES_PER_TENSOR * work.sample.count([*parts, *work.written])
    beside = CONTEXT_BYTES if on_gpu else process
    unlimited = int(0.8 * machine.gpu_bytes) if on_gpu else psutil.virtual_memory().total // 2
    room = limit - beside if limit else unlimited

    workers = GPU_WORKERS if on_gpu else MAX_CPU_WORKERS
    if not on_gpu or torch.cuda.is_available():
        workers = min(workers, torch.get_num_threads() + 1)
    if limit:
        workers = max(1, min(workers, room // WORKER_BYTES - 1))
    held, least, saved = sum(work.step_bytes[:workers]), 2 * WORKER_BYTES, 0
    traffic = work.source_bytes + work.output_bytes
    if calibrated:
        footprint = Footprint(work.sizes, work.tokens, work.length, work.guided, kind)
        budget = footprint.budget(max(room, footprint.least))
        held, least = max(held, footprint.taken(budget)), max(least, footprint.least)
        saved = work_bytes(work.sizes, work.tokens, work.guided, budget.on_device)
        if work.guided:
            traffic += work.source_bytes + 2 * saved
    if streamed:
        traffic += streamed.downloaded_bytes

    return Needs(
        device=kind,
        description=machine.description,
        host_memory_bytes=process + (workers * CHUNK_BYTES if on_gpu else held),
        gpu_memory_bytes=CONTEXT_BYTES + held if on_gpu else 0,
        least_memory_bytes=max(beside + least, process + CONTEXT_BYTES if on_gpu else 0),
        work_bytes=saved,
        disk_bytes=work.output_bytes + saved + (streamed.held_bytes if streamed else work.source_bytes),
        disk_traffic_bytes=traffic,
        estimated_seconds=max(_computing_seconds(work, kind), traffic / DISK_BYTES_PER_SECOND),
    )


def _computing_seconds(work: Work, kind: str) -> float:
    rates, recipe = RATES[kind], work.plan.recipe
    search = rates.searches.get(recipe.scheme.format, rates.search)
    seconds = work.rounded_weights / (rates.rtn if recipe.chosen_method == "rtn" else search)
    passes = 2 if work.guided else 1
    seconds += passes * work.decoded_weights / rates.decoded + work.converted_weights / rates.converted
    if work.samples:
        seconds += work.token_operations / rates.token_operations + work.solver_operations / rates.solver_operations
    return seconds / (torch.get_num_threads() if kind == "cpu" else 1)
