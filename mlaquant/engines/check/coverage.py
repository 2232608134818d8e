"""Whether a split's folders hold all that their ranks will look for. Engines do not ask."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from mlaquant.checkpoint.files import CONFIG, SGLANG_MAP, read_json
from mlaquant.checkpoint.index import read_tensors
from mlaquant.checkpoint.location import Location
from mlaquant.checkpoint.manifest import checksums_of
from mlaquant.checkpoint.reader import read_config
from mlaquant.checkpoint.split_manifest import SplitManifest
from mlaquant.checkpoint.split_reader import CODES, around_expert, expert_of
from mlaquant.utils.errors import InputError, first_of
from mlaquant.utils.faults import Fault


def _fault(subject: str, effect: str, fix: str = "Copy the folder again, or run the same split again.") -> Fault:
    return Fault("split-coverage", subject, effect, fix)


def coverage_faults(folder: Path) -> Iterator[Fault]:
    """For a split's root, or one rank's or node's folder. Every shard is read, for its checksum."""
    manifest = SplitManifest.load(folder)
    for layer, row in enumerate(manifest.physical_to_logical):
        if lost := sorted(set(range(manifest.experts)) - set(row)):
            yield _fault(
                f"layer {layer}, expert {first_of(map(str, lost))}", "No rank runs it.", "Split the checkpoint again."
            )
    folders = {".": manifest.serves} if manifest.serves else manifest.folders()
    for name, ranks in folders.items():
        try:
            yield from _folder_faults(folder / name, replace(manifest, serves=ranks))
        except (InputError, OSError) as error:
            yield _fault(name, f"It does not load: {error}")
    paths = [folder / name / shard for name, ranks in folders.items() for shard in manifest.shards_for(ranks)]
    for path in damaged_shards(filter(Path.is_file, paths), manifest):
        yield _fault(
            str(path.relative_to(folder)), "It does not match its checksum, so its ranks would compute wrongly."
        )


def damaged_shards(paths: Iterable[Path], manifest: SplitManifest) -> list[Path]:
    found = checksums_of(Path(), map(str, paths))
    return [Path(path) for path, digest in found.items() if digest != manifest.shards[Path(path).name].checksum]


def _folder_faults(folder: Path, manifest: SplitManifest) -> Iterator[Fault]:
    ranks, where = manifest.serves or [], folder.resolve().name
    if not (folder / CONFIG).is_file() or SplitManifest.load(folder) != manifest:
        yield _fault(where, "It is missing, unfinished, or from another rank or split.")
        return
    if read_json(folder / SGLANG_MAP) != {"physical_to_logical_map": manifest.physical_to_logical}:
        yield _fault(f"{where}/{SGLANG_MAP}", "SGLang would look for experts on ranks that lack them.")
    location = Location(where, folder)
    _, architecture = read_config(location)
    shards, tensors = read_tensors(location)
    if len(manifest.physical_to_logical) != architecture.layers:
        raise InputError(f"its split's manifest does not have the model's {architecture.layers} layers")
    if unlisted := [name for name in manifest.shards_for(ranks) if name not in shards]:
        yield _fault(f"{where}/{first_of(unlisted)}", "The index does not list it, so engines would not read it.")

    held = defaultdict[tuple[int, str, str], set[int]](set)
    for name in tensors:
        if place := expert_of(name, architecture):
            held[place[0], *around_expert(name)].add(place[1])
    for (layer, experts, part), present in held.items():
        own = part.rpartition(".")[2] in CODES and not manifest.all_experts
        wanted = {x for rank in ranks for x in manifest.by_rank(layer)[rank]} if own else set(range(manifest.experts))
        if lost := [f"{where}: {experts}.{expert}.{part}" for expert in sorted(wanted - present)]:
            yield _fault(first_of(lost), "Engines would leave it uninitialised, without a word.")
