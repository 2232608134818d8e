"""Splitting a checkpoint's experts among the ranks of an expert-parallel deployment."""

import gc
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mlaquant.checkpoint import files
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.output.folder import check_destination
from mlaquant.checkpoint.output.writer import write_output
from mlaquant.checkpoint.reader import Checkpoint, open_checkpoint, read_config
from mlaquant.checkpoint.side_files.card import copied_card
from mlaquant.checkpoint.split_manifest import Shard, SplitManifest, node_folder, rank_folder
from mlaquant.checkpoint.split_reader import expert_places
from mlaquant.config.options import File, keywords_from
from mlaquant.config.split import SplitConfig
from mlaquant.config.target import TargetConfig
from mlaquant.engines import Verdict
from mlaquant.engines.check.checker import split_verdicts
from mlaquant.engines.eplb import Loads, rank_loads
from mlaquant.engines.placement import SplitLayout
from mlaquant.engines.split_rules import SplitDeployment
from mlaquant.formats.tensors import TensorRef
from mlaquant.models import layer_prefix
from mlaquant.transforms.copy_job import CopyStep, identity_of, provenance_of
from mlaquant.transforms.sharding import sort_tensors
from mlaquant.transforms.split.folders import SplitJob, split_files
from mlaquant.transforms.split.loads import read_loads
from mlaquant.utils.errors import InputError, first_of
from mlaquant.utils.progress import Progress, log


@dataclass(frozen=True, kw_only=True)
class SplitResult:
    output: str
    ranks: int
    placement: str
    slots_per_rank: list[int]
    folders: list[str]
    source_bytes: int
    rank_bytes: list[int]
    """What each rank needs, in its own and in shared files."""
    stored_bytes: int
    """Of shards on the disk, with linked ones counted once."""
    imbalance: float | None
    """The busiest rank's load over the mean, averaged over layers; None where no load is known."""
    engines: dict[str, Verdict]
    nothing_to_do: bool


@keywords_from(SplitConfig)
def split(checkpoint: File, output: File, *, progress: Progress | None = None, **options: Any) -> SplitResult:
    """Write a folder for each rank: the shared tensors, its own experts' weights, and every expert's scales."""
    asked = SplitConfig.of(options)
    folder, location = Path(output).expanduser(), locate(checkpoint)
    check_destination(folder, location.folder)
    _, architecture = read_config(location)
    deployment = SplitDeployment.of(asked.part(SplitLayout), architecture, asked.part(TargetConfig))
    layout = deployment.layout
    if layout.nodes == 1:
        deployment = replace(deployment, folder=str(folder.absolute() / node_folder(0)))
    with nullcontext() if location.repo else _collector_paused():  # a download takes long, and leaves cycles
        source = open_checkpoint(location)
        loads = _find_loads(source, layout)
        places = expert_places(tensors := source.tensors(), architecture)
        launches = split_verdicts(source, tensors, places, replace(deployment, has_loads=loads is not None))
        deployment.require_target(launches)
        if source.uncut and (whole := [x for x in tensors if x.endswith(tuple(architecture.family.stacks))]):
            log.warning("%s is transposed or interleaved, so every rank gets all of its experts", first_of(whole))

        first = f"{architecture.family.experts}.0.down_proj.weight"
        sparse = {layer for layer in range(architecture.layers) if layer_prefix(layer) + first in source.weights}
        placed = layout.place(architecture.experts, architecture.layers, sparse, architecture.router_groups, loads)
        manifest = _plan(source, tensors, layout, placed)
        shards, steps = {}, {}
        for name, holders, contents in sort_tensors(source, tensors, manifest, places):
            shards[name] = Shard("", holders)
            path = f"{rank_folder(holders[0])}/{name}"
            steps[path] = CopyStep(path, contents)
        manifest = replace(manifest, shards=shards)

        identity = identity_of(source)
        names = split_files(manifest, list(identity.side_files), loads)
        settings = asdict(layout) | {"load": None if loads is None else files.digest_of(loads.tolist())}
        job = SplitJob(
            manifest=Manifest("split", settings, identity, names, **provenance_of(location.folder)),
            source=location.folder,
            stages=steps,
            card=copied_card(location.folder),
            split=manifest,
            loads=loads,
        )
    written = write_output(job, folder, asked.overwrite, progress or Progress())

    stats = [(folder / name).stat() for name in names if name.endswith(".safetensors")]
    imbalance = None
    if loads is not None and (loaded := [rank_loads(loads[x], manifest.by_rank(x)) for x in sparse if loads[x].any()]):
        imbalance = statistics.fmean(max(x) / statistics.fmean(x) for x in loaded)
    return SplitResult(
        output=str(folder),
        ranks=layout.ranks,
        placement=layout.placement,
        slots_per_rank=manifest.slots_per_rank,
        folders=list(manifest.folders()),
        source_bytes=source.nbytes,
        rank_bytes=[
            sum(job.shards[name].nbytes for name, shard in shards.items() if rank in shard.ranks)
            for rank in range(layout.ranks)
        ],
        stored_bytes=sum({stat.st_ino: stat.st_size for stat in stats}.values()),
        imbalance=imbalance,
        engines=launches,
        nothing_to_do=written.nothing_to_do,
    )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector. A plan's many objects form no cycle, and collecting took a third of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _find_loads(source: Checkpoint, layout: SplitLayout) -> Loads | None:
    path = source.location.folder / files.EXPERT_LOAD if layout.load is None else Path(layout.load).expanduser()
    if layout.load is not None or path.is_file():
        return read_loads(path, source.architecture.layers, source.architecture.experts)
    if layout.placement == "balanced":
        raise InputError(
            f"--placement balanced needs measured load, and {source.location.name} was not calibrated. "
            "Give --load FILE, such as a dump of SGLang's expert distribution recorder."
        )
    return None


def _plan(
    source: Checkpoint, tensors: dict[str, TensorRef], layout: SplitLayout, placed: list[list[int]]
) -> SplitManifest:
    """The split's manifest, without its shards."""
    stacks = defaultdict[str, list[str]](list)
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        if tensor.name != name:
            stacks[tensor.name].append(name)
    count = source.architecture.experts
    shapes = {
        name: [count, len(x) // count * tensors[x[0]].shape[0], tensors[x[0]].shape[1]] for name, x in stacks.items()
    }
    return SplitManifest(
        placement=layout.placement,
        experts=count,
        slots_per_rank=layout.slots_per_rank(count),
        physical_to_logical=placed,
        ranks_per_node=layout.ranks_per_node,
        all_experts=layout.all_experts,
        shards={},
        stacks=dict(stacks),
        stack_shapes=shapes,
    )
