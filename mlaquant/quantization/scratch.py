"""The folders that a job keeps beside its output, and the way of a streamed source through one of them."""

import shutil
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from mlaquant.checkpoint.files import digest_of, require_room
from mlaquant.checkpoint.location import Location
from mlaquant.checkpoint.output import locked
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.shard_store import Traffic, traffic
from mlaquant.checkpoint.streaming import StreamedLocation, streamed
from mlaquant.checkpoint.weights import module_of
from mlaquant.models import split_layer
from mlaquant.quantization.sharing import expert_number
from mlaquant.utils.distributed import Ranks
from mlaquant.utils.errors import InputError, explained
from mlaquant.utils.progress import log
from mlaquant.utils.torchrun import local_ranks

Route = Sequence[int | None]
"""The layers in the order that a job reads them. None stands for the tensors outside the layers."""


def work_folder(output: Path, named: str | None, source: Path) -> Path:
    """A folder of our own, beside the output or inside the one that the user named."""
    output = output.resolve()
    if named is None:
        return output.with_name(f"{output.name}.mlaquant-work")
    with explained(f"looking at {named}"):
        work_dir = Path(named).expanduser()
    if work_dir.resolve().is_relative_to(source.resolve()) or work_dir.resolve().is_relative_to(output):
        raise InputError(
            f"--work-dir {work_dir} lies inside the source or the output. Choose a folder apart from both."
        )
    if work_dir.exists() and not work_dir.is_dir():
        raise InputError(f"--work-dir {work_dir} is a file. Give a folder.")
    return work_dir / f"mlaquant-work-{digest_of(str(output))[:12]}"


@contextmanager
def streaming(location: Location, work: Path, ranks: Ranks) -> Iterator[Location]:
    """The same source, with its shards passing through a folder beside `work`. Each rank has its own part of that."""
    if not location.repo:
        log.warning("--stream-source does nothing: %s is a folder", location.name)
        yield location
        return
    root = work.with_name(f"{work.name}-shards")
    own, resumable = root / str(ranks.rank), False
    with explained(f"streaming {location.name} into {root}"), locked(own):
        for other in root.iterdir() if ranks.rank == 0 else ():
            if other.name.isdigit() and int(other.name) >= ranks.size:
                shutil.rmtree(other, ignore_errors=True)
        try:
            with streamed(location, own) as source:
                yield source
        except BaseException as error:
            resumable = not isinstance(error, InputError) and any(own.rglob("*.safetensors"))
            raise
        finally:
            if not resumable:
                shutil.rmtree(own, ignore_errors=True)
                with suppress(OSError):  # another rank is not done with it
                    root.rmdir()


def expect(source: Checkpoint, route: Route, ranks: Ranks) -> None:
    """Tell a streamed source the order in which its layers will be read."""
    if isinstance(source.location, StreamedLocation):
        source.location.store.expect(route, _shards_by_layer(source, ranks))


def require_room_to_stream(source: Checkpoint, ranks: Ranks, output: Path, output_bytes: int) -> int:
    """Refuse a disk too small for the streamed shards. It gives the bytes that this machine's ranks will add there."""
    if not isinstance(location := source.location, StreamedLocation):
        return 0
    sizes, shards = location.store.sizes, _shards_by_layer(source, ranks)
    route = [None, *sorted(layer for layer in shards if isinstance(layer, int)), None]
    peak = traffic([shards[layer] & sizes.keys() for layer in route], sizes).disk_bytes
    present = sum(size for path, size in sizes.items() if path.exists())
    needed = max(0, peak - present) * min(ranks.size, local_ranks())
    beside = output_bytes if location.scratch.stat().st_dev == output.stat().st_dev else 0
    require_room(location.scratch, needed + beside, "--work-dir moves the streamed shards.")
    return needed


def estimate_streaming(layer_bytes: Sequence[int], outside_bytes: int, shard_bytes: int, guided: bool) -> Traffic:
    """The traffic of a source in equal shards, in the order of its layers, with half of the rest at each end."""
    runs, start = [], 0
    for size in (outside_bytes // 2, *layer_bytes, outside_bytes - outside_bytes // 2):
        runs.append(set(range(start // shard_bytes, -(-(start + size) // shard_bytes))))
        start += size
    outside, layers = runs[0] | runs[-1], runs[1:-1]
    sizes = {i: min(shard_bytes, start - i * shard_bytes) for i in range(-(-start // shard_bytes))}
    return traffic([outside, *layers, *([outside, *layers[::-1]] if guided else [])], sizes)


def _shards_by_layer(source: Checkpoint, ranks: Ranks) -> dict[Hashable, set[Path]]:
    """The shards that each layer reads, without those that hold only other ranks' experts."""
    shards: dict[Hashable, set[Path]] = defaultdict(set)
    mine = ranks.share(source.architecture.experts)
    for name, weight in source.weights.items():
        expert = expert_number(module_of(name), source.architecture) if ranks.size > 1 else None
        if expert is None or expert in mine:
            shards[split_layer(name)[0]].update(part.path for part in weight.parts)
    return shards
