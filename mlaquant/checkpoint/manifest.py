"""mlaquant.json: what an output folder was made from, how far the job got, and what was measured on it."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from mlaquant.checkpoint.files import (
    EXPERT_LOAD,
    MANIFEST,
    MODELOPT_CONFIG,
    checksum,
    digest_of,
    json_bytes,
    leaves_folder,
    read_json,
    write_json,
)
from mlaquant.checkpoint.pruned import routed_layers
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.sensitivity import Sensitivity
from mlaquant.checkpoint.side_files.card import CARD
from mlaquant.checkpoint.side_files.copies import side_checksum
from mlaquant.checkpoint.side_files.model_files import side_files
from mlaquant.config.quantization import QuantizationConfig
from mlaquant.formats.mix import MixRow
from mlaquant.utils.errors import InputError
from mlaquant.utils.records import parse_record, require_version
from mlaquant.version import VERSION

FORMAT_VERSION = 1
WEIGHT_METADATA = (MODELOPT_CONFIG, EXPERT_LOAD)
"""They describe the weights, so only a job that keeps the weights copies them."""
_ADVICE = "Remove the folder, or choose another."


@dataclass(frozen=True)
class SourceIdentity:
    """What tells one source from another without reading its weights. It holds no local path."""

    repo: str | None
    commit: str | None
    fingerprint: str
    """A hash of the config and of every tensor's name, type, shape and place."""
    side_files: dict[str, str]
    modified: str
    """A hash of the shards' modification times, or the commit."""
    touched: str
    """The same for the change times, which no tool can set back. While it holds, no weight has changed."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "SourceIdentity":
        """A pruned view has that of its parent."""
        location = (checkpoint := checkpoint.unpruned).location
        stats = [] if location.commit else [(location.folder / shard).stat() for shard in checkpoint.shards]
        layout = {
            name: [(part.dtype, part.shape, part.offset) for part in weight.parts]
            for name, weight in checkpoint.weights.items()
        }
        copied, _ = side_files(location.folder, checkpoint.shards)
        return cls(
            repo=location.repo,
            commit=location.commit,
            fingerprint=digest_of([checkpoint.saved_config or checkpoint.config, layout]),
            side_files={name: side_checksum(location.folder, name) for name in copied},
            modified=location.commit or digest_of([stat.st_mtime_ns for stat in stats]),
            touched=location.commit or digest_of([stat.st_ctime_ns for stat in stats]),
        )


@dataclass(frozen=True)
class FinishedStage:
    """A layer, or the tensors outside the layers, once it is safe on disk."""

    shards: dict[str, str]
    """File name to checksum."""
    source_digest: str
    """A hash of the source bytes that it was made from."""
    fallbacks: dict[str, int]
    expert_tokens: list[int] | None = None
    """How many calibration tokens chose each routed expert."""


@dataclass(frozen=True)
class DataSource:
    kind: Literal["file", "hub", "memory", "self"]
    name: str
    """Of a file, without its folder."""
    sequences: int


@dataclass(frozen=True)
class DataRecord:
    """How the calibration data was asked for. It is for the card: only the tokens tell one job from another."""

    sources: list[DataSource] = field(default_factory=list)
    options: dict[str, str | int] = field(default_factory=dict)
    """Those of `quantize`, beside the recipe and the sequences' shape, that decide the output's bytes."""

    @classmethod
    def of(cls, manifest: "Manifest") -> "DataRecord":
        return parse_record(cls, manifest.calibration or {}, MANIFEST, _ADVICE, ignore_unknown=True)


def checksums_of(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """The files' checksums. A file with several hard links is read once."""
    stats = {name: (folder / name).stat() for name in names}
    inodes = {name: (stat.st_dev, stat.st_ino) for name, stat in stats.items()}
    distinct = {inode: folder / name for name, inode in inodes.items()}
    with ThreadPoolExecutor(8) as readers:
        found = dict(zip(distinct, readers.map(checksum, distinct.values()), strict=True))
    return {name: found[inode] for name, inode in inodes.items()}


@dataclass
class Manifest:
    command: str
    recipe: dict[str, Any]
    source: SourceIdentity
    files: list[str]
    """Every file that the job writes. No other is ever replaced or removed."""
    calibration: dict[str, Any] | None = None
    """Hashes of the calibration tokens, their shape, and the fields of `DataRecord`.

    Where the model writes text, `self_text` is the way, and `request` a hash of what the job knew before that.
    """
    stages: dict[str, FinishedStage] = field(default_factory=dict)
    complete: bool = False
    validations: list[dict[str, Any]] = field(default_factory=list)
    mlaquant: str = VERSION
    gates: list[dict[str, Any]] = field(default_factory=list)
    """The last gates on real text, then any later ones on the smoke-test text, each with a hash of the files."""
    checksums: dict[str, str] = field(default_factory=dict)
    """Of the files that are neither shards nor cards, as they were written."""
    card: str | None = None
    """A hash of each line of the card as it was written, which tells the user's edits from our text."""
    libraries: dict[str, str] = field(default_factory=dict)
    """The versions that made the weights."""
    source_digests: dict[str, str] = field(default_factory=dict)
    """Of every stage, while a calibrated job is unfinished: a finished layer depends on those that are not."""
    unverified: list[str] = field(default_factory=list)
    """Small files that no longer matched the source's own checksums, through an edit or through damage."""
    kept_experts: dict[str, list[int]] = field(default_factory=dict)
    """After --prune, for each layer's number: the source's number of each expert. MTP layers are further layers."""
    mix: list[MixRow] = field(default_factory=list)
    """What the recipe's `layer_format` came to."""
    sensitivity: Sensitivity | None = None
    """The losses by which a budget's formats were chosen."""

    @property
    def shards(self) -> list[str]:
        return [name for name in self.files if name.endswith(".safetensors")]

    @property
    def cards(self) -> list[str]:
        return [name for name in self.files if Path(name).name == CARD]

    def recorded(self) -> dict[str, str]:
        """The checksums that are known. Where `checksums` is empty, side files were copied byte for byte."""
        shards = {Path(name).name: x for stage in self.stages.values() for name, x in stage.shards.items()}
        copied = {} if self.checksums or not self.complete else self.source.side_files
        by_name = shards | {name: x for name, x in copied.items() if name != CARD}
        inner = {name: name.partition("/")[2] if self.command == "split" else name for name in self.files}
        return {name: by_name[x] for name, x in inner.items() if x in by_name} | self.checksums

    def kept_of(self, whole: Checkpoint, count: int) -> dict[int, list[int]] | None:
        """`kept_experts`, if it is a choice of so many distinct experts in each layer of the unpruned model."""
        kept = {layer: self.kept_experts.get(str(layer), []) for layer in routed_layers(whole)}
        known, counts = set(range(whole.architecture.experts)), {len(experts) for experts in kept.values()}
        counts |= {len(known.intersection(experts)) for experts in kept.values()}
        return kept if counts == {count} else None

    def changed_files(self, folder: Path) -> list[str]:
        """The files that are there, with other bytes than recorded."""
        recorded = self.recorded()
        found = checksums_of(folder, (x for x in self.files if x in recorded and (folder / x).is_file()))
        return [name for name, digest in found.items() if digest != recorded[name]]

    def difference(self, fresh: "Manifest") -> str | None:
        """Why a job would write other shards than the one recorded here, as far as that shows without reading any."""
        if self.command != fresh.command:
            return f"'mlaquant {self.command}' wrote it"
        mixes = [x.recipe.get("layer_format") for x in (self, fresh)]
        if json_bytes(mixes[0]) != json_bytes(mixes[1]):  # the order counts, and there may be hundreds of entries
            return "its recipe has another layer_format"
        for key in fresh.recipe | self.recipe:
            if self.recipe.get(key) != (value := fresh.recipe.get(key)):
                return f"its recipe has {key} {self.recipe.get(key)!r}, not {value!r}"
        was_data, data = self.calibration or {}, fresh.calibration or {}
        identity = "request" if "request" in data else "digest"
        if any(was_data.get(key) != data.get(key) for key in (identity, "samples", "seq_len")):
            return "it had other calibration data, or another --samples, --seq-len, --column or --seed"
        if data.get("self_text") not in (None, was_data.get("self_text")):
            return f"the model's own text was {was_data.get('self_text')}, not {data['self_text']}"
        was, now = self.source, fresh.source
        if was.fingerprint != now.fingerprint:
            return "its source had another config or other tensors"
        if self.kept_experts != fresh.kept_experts:
            return "it kept other experts"
        if self.shards != fresh.shards:
            return f"mlaquant {self.mlaquant} laid it out in other files"
        if not self.complete and was.modified != now.modified:
            return "the source's weights were modified after that job began"
        return None

    def changed_side_files(self, fresh: "Manifest", source: Path) -> list[str]:
        """The source's side files that differ from those recorded. One that is no longer copied does not count."""
        was, now = self.source.side_files, fresh.source.side_files
        changed = {name for name in now.keys() & was.keys() if now[name] != was[name]}
        changed |= now.keys() - was.keys() - set(WEIGHT_METADATA)
        changed |= {name for name in was.keys() - now.keys() if not (source / name).exists()}
        return sorted(changed)

    def _problem(self) -> str | None:
        """What is wrong with the untyped fields that the card and validation read."""
        types: dict[str, type] = {"sketch": str}
        if self.command == "quantize":
            types |= {"digest": str, "samples": int, "seq_len": int}
            declared = QuantizationConfig.options()
            if any(self.recipe.get(key) not in declared[key].option.choices for key in ("format", "layout")):
                return "its recipe has an unknown 'format' or 'layout'"
            mix = self.recipe.get("layer_format", {})
            if not isinstance(mix, dict) or not all(isinstance(label, str) for label in mix.values()):
                return "its recipe's 'layer_format' is no mapping of globs to labels"
        for key, wanted in types.items():
            if self.calibration and type(self.calibration.get(key)) is not wanted:
                return f"'calibration.{key}' is missing or has the wrong type"
        return None

    def save(self, folder: Path) -> None:
        write_json(folder / MANIFEST, {"version": FORMAT_VERSION} | asdict(self))

    @classmethod
    def load(cls, folder: Path) -> "Manifest | None":
        path = folder / MANIFEST
        if not path.is_file():
            return None
        data = read_json(path)
        require_version(path, data.pop("version", None), FORMAT_VERSION)
        manifest = parse_record(cls, data, path, _ADVICE)
        if problem := manifest._problem():
            raise InputError(f"{path} is damaged ({problem}). {_ADVICE}")
        if any(map(leaves_folder, manifest.files)):
            raise InputError(f"{path} lists files outside its folder. {_ADVICE}")
        return manifest
