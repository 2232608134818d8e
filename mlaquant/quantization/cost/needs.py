"""The memory, disk and time of a job. docs/benchmarks.md says where each constant was measured."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from mlaquant.calibrate.budget import Footprint, work_bytes
from mlaquant.checkpoint.tensor_io import CHUNK_BYTES
from mlaquant.checkpoint.weights import module_of
from mlaquant.formats.base import Format
from mlaquant.formats.nvfp4 import NVFP4
from mlaquant.quantization.cost.work import Work
from mlaquant.quantization.pipeline import GPU_WORKERS, MAX_CPU_WORKERS, WORKER_BYTES
from mlaquant.quantization.scratch import estimate_streaming
from mlaquant.synthetic.sizes import batch_rows, copy_bytes, needs_packing, row_bytes, row_count, row_length
from mlaquant.utils.devices import CONTEXT_BYTES, Memory, host_memory, resolve_device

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
    method: str
    """The job's on this device. Where the recipe leaves it open, a GPU and a CPU differ in it."""
    samples: int | None
    seq_len: int | None
    self_text: str | None
    """How the model writes its own text, if it does: `sampled` or `streamed`."""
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
    self_text_seconds: float
    """The part of that in which the text is written."""

    @property
    def method_line(self) -> str:
        if not self.samples:
            return self.method
        tokens = f"{self.samples} x {self.seq_len} tokens"
        data = f"{tokens} with the model's own text" if self.self_text else f"up to {tokens}"
        return f"{self.method}, on {data}"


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
    decode_bytes: float
    """Of the 4-bit copy, which each decode step reads."""
    decode_layers: float
    """What a step takes however small the model is."""


RATES = {
    "cpu": Rates(1.7e8, 1.4e8, {NVFP4: 8.6e7}, 7e7, 4e8, 8e10, 2e10, 1e9, 1e3),
    "cuda": Rates(1.4e9, 1.4e9, {}, 2e10, 5e9, 1.4e14, 1.5e14, 3e12, 5e4),
}


@dataclass(frozen=True)
class Machine:
    memory: Memory
    gpu_bytes: int = 0
    description: str = ""
    ranks: int = 1

    @classmethod
    def of(cls, device: str, max_memory: str | int | None) -> "Machine":
        """A GPU that this machine lacks is taken for an H100, so that a job can be planned anywhere."""
        if re.fullmatch(r"cuda(:\d+)?", device.lower()) and not torch.cuda.is_available():
            return cls(Memory.parse(torch.device("cuda"), max_memory), ASSUMED_GPU_BYTES, "an H100")
        return cls.here(Memory.parse(resolve_device(device), max_memory))

    @classmethod
    def here(cls, memory: Memory, ranks: int = 1) -> "Machine":
        if memory.device.type == "cpu":
            threads = torch.get_num_threads()
            return cls(memory, 0, f"this CPU, {threads} thread{'s' if threads > 1 else ''}", ranks)
        gpu = torch.cuda.get_device_properties(memory.device)
        return cls(memory, gpu.total_memory, gpu.name, ranks)

    @property
    def kind(self) -> str:
        return self.memory.device.type

    @property
    def capacity(self) -> int:
        """The most memory that a rank can have on its device."""
        whole = (self.gpu_bytes or host_memory()) // self.memory.ranks_per_device
        return min(whole, self.memory.limit or whole)


_MEASURING = 0.8
"""The time of the measuring pass, over that of `guided`."""


@dataclass(frozen=True)
class _SelfText:
    """What writing the model's own text takes."""

    way: str | None = None
    seconds: float = 0
    """On a CPU, of one thread."""
    held_bytes: int = 0


def streaming(work: Work) -> Streaming:
    sizes = work.layer_bytes
    layers = [sizes[layer] for layer in sorted(x for x in sizes if x is not None)]
    held, downloaded = estimate_streaming(layers, sizes[None], work.sample.shard_bytes, work.guided)
    downloaded *= 1 + work.measures
    return Streaming(work.sample.shard_bytes, held, downloaded + work.source_bytes * (work.writes_text + work.prunes))


def needs(work: Work, machine: Machine, is_streamed: bool) -> Needs:
    """Of one rank. Only the time and the work folder follow the number of ranks."""
    kind, limit = machine.kind, machine.memory.limit
    on_gpu, calibrated, streamed = kind == "cuda", bool(work.samples), streaming(work) if is_streamed else None
    parts = (
        part.name if work.sample.from_headers else name
        for name, x in work.sample.source.weights.items()
        for part in x.parts
    )
    plain, with_transformers = _PROCESS_BYTES[kind]
    process = with_transformers if calibrated else plain
    process += _BYTES_PER_TENSOR * work.sample.count([*parts, *work.written])
    beside = CONTEXT_BYTES if on_gpu else process
    room = limit - beside if limit else int((0.8 if on_gpu else 0.5) * machine.capacity)

    workers = GPU_WORKERS if on_gpu else MAX_CPU_WORKERS
    if not on_gpu or torch.cuda.is_available():
        workers = min(workers, torch.get_num_threads() + 1)
    if limit:
        workers = max(1, min(workers, room // WORKER_BYTES - 1))
    text = _self_text(work, kind, room) if work.writes_text else _SelfText()
    held, least, saved = max(sum(work.step_bytes[:workers]), text.held_bytes), 2 * WORKER_BYTES, 0
    text_traffic = work.source_bytes if text.way else 0
    traffic = work.source_bytes * (1 + work.prunes) + work.output_bytes + text_traffic
    if calibrated:
        footprint = Footprint(work.sizes, work.tokens, work.length, work.guided, kind, machine.ranks)
        budget = footprint.budget(max(room, footprint.least))
        held, least = max(held, footprint.taken(budget)), max(least, footprint.least)
        saved = work_bytes(work.sizes, work.tokens, work.guided, budget.on_device, machine.ranks, kind)
        if work.guided:
            traffic += (work.source_bytes + 2 * saved * machine.ranks) * (1 + work.measures)
            traffic += work.source_bytes * work.measures
    if streamed:
        traffic += streamed.downloaded_bytes

    threads = machine.ranks * (1 if on_gpu else torch.get_num_threads())
    text_seconds = max(text.seconds / threads, text_traffic / DISK_BYTES_PER_SECOND)
    rest_seconds = max(_computing_seconds(work, kind) / threads, (traffic - text_traffic) / DISK_BYTES_PER_SECOND)
    return Needs(
        device=kind,
        description=machine.description,
        method=work.plan.recipe.chosen_method,
        samples=work.samples or None,
        seq_len=work.length or None,
        self_text=text.way,
        host_memory_bytes=process + (workers * CHUNK_BYTES if on_gpu else held),
        gpu_memory_bytes=CONTEXT_BYTES + held if on_gpu else 0,
        least_memory_bytes=max(beside + least, process + CONTEXT_BYTES if on_gpu else 0),
        work_bytes=saved,
        disk_bytes=work.output_bytes + saved + (streamed.held_bytes if streamed else work.source_bytes),
        disk_traffic_bytes=traffic,
        estimated_seconds=text_seconds + rest_seconds,
        self_text_seconds=text_seconds,
    )


def _self_text(work: Work, kind: str, room: int) -> _SelfText:
    source, rates = work.sample.source, RATES[kind]
    architecture, copy = source.architecture, copy_bytes(source, work.sample.source_copies)
    batch = batch_rows(architecture, copy, work.samples, work.length, kind, room)
    reading = work.decoded_weights / rates.decoded
    if not batch or work.plan.recipe.self_text == "streamed":
        return _SelfText("streamed", reading + work.forward_operations / rates.token_operations)
    length = row_length(work.samples, work.length)
    steps = -(-row_count(work.samples, work.length) // batch) * length
    packing = work.sample.numel(x for x in source.weights.items() if needs_packing(architecture, module_of(x[0]), x[1]))
    decoding = steps * (copy / rates.decode_bytes + architecture.layers / rates.decode_layers)
    seconds = reading + packing / rates.rtn + decoding + work.forward_operations / rates.token_operations
    return _SelfText("sampled", seconds, copy + batch * row_bytes(architecture, length, kind))


def _computing_seconds(work: Work, kind: str) -> float:
    """On a CPU, of one thread."""
    rates, recipe = RATES[kind], work.plan.recipe
    search = rates.searches.get(recipe.scheme.format, rates.search)
    seconds = work.rounded_weights / (rates.rtn if recipe.chosen_method == "rtn" else search)
    passes = 1 + work.guided + work.prunes + 2 * work.measures
    if work.prunes:  # a job without data has no tokens to trace a derived family with
        seconds += work.forward_operations / rates.token_operations
    seconds += passes * work.decoded_weights / rates.decoded + work.converted_weights / rates.converted
    if work.samples:
        solving = work.token_operations / rates.token_operations + work.solver_operations / rates.solver_operations
        seconds += solving * (1 + _MEASURING * work.measures)
    return seconds
