"""Opening whatever was named, and running every rule that applies to it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlaquant.checkpoint.files import CONFIG, SPLIT_MANIFEST, read_json
from mlaquant.checkpoint.location import Location, locate
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.remote import RemoteLocation
from mlaquant.checkpoint.split_manifest import SplitManifest, is_split
from mlaquant.checkpoint.split_reader import Places, read_split
from mlaquant.config.options import File, keywords_from
from mlaquant.config.target import CheckConfig, TargetConfig
from mlaquant.engines.check.coverage import coverage_faults
from mlaquant.engines.check.inspection import Inspection
from mlaquant.engines.check.shards import Contents, read_contents
from mlaquant.engines.check.side_files import encoding_faults, manifest_faults, tokenizer_faults
from mlaquant.engines.check.values import Values
from mlaquant.engines.findings import CheckResult, fold
from mlaquant.engines.judge import Verdict
from mlaquant.engines.split_rules import SplitDeployment
from mlaquant.formats.tensors import TensorRef
from mlaquant.utils.engine_names import ENGINES
from mlaquant.utils.errors import InputError, explained
from mlaquant.utils.faults import Fault


@keywords_from(CheckConfig)
def check(checkpoint: File, **options: Any) -> CheckResult:
    """Find what would break an engine in a folder, a split or a Hub id, without running the model.

    A broken checkpoint gives a result whose `passed` is false; only what is no checkpoint raises InputError.
    `sample` is the number of matrices whose 4-bit codes are read. `thorough` reads every scale and
    unquantized weight of a folder, however large, and verifies the files that its manifest records.
    """
    config = CheckConfig.of(options)
    target, sample, thorough = config.part(TargetConfig), config.sample, config.thorough
    name = os.fspath(checkpoint)
    with explained(f"reading {name}"):
        source, contents = _open(name)
        if thorough and source.repo:
            raise InputError(f"--thorough reads the weights, so it needs a folder. Download {name}, or drop the flag.")
        inspection, decoded = _inspection(source, contents, target), 0
        faults = [*contents.faults, *encoding_faults(source, bool(target.engine)), *inspection.faults()]
        if quantization := inspection.quantization:
            kv_cache = any(declared.kv_cache for declared in quantization.by_engine.values())
            values = Values(inspection.model, source, thorough, inspection.not_checked)
            faults += inspection.in_disk_names(values.faults(kv_cache))
            chosen = values.sample_codes(sample)
            faults += inspection.in_disk_names(values.holes(chosen))
            decoded = len(chosen)
        faults += tokenizer_faults(source) if contents.tensors else ()
        faults += manifest_faults(Path(name).expanduser()) if thorough else ()
        verdicts = inspection.verdicts(faults, source)
    findings = fold(faults, target.engine)
    errors = sum(finding.severity == "error" for finding in findings)
    stopped = {engine for fault in faults if fault.stops(target.engine) for engine in fault.engines}
    return CheckResult(
        checkpoint=name,
        passed=not errors,
        errors=errors,
        warnings=len(findings) - errors,
        findings=findings,
        engines={engine: engine not in stopped for engine in target.engine or ENGINES},
        verdicts=verdicts,
        tensors=len(contents.tensors),
        decoded=decoded,
        bytes_read=source.bytes_read,
        not_checked=inspection.not_checked,
    )


def checkpoint_verdicts(checkpoint: str, target: TargetConfig) -> dict[str, Verdict]:
    """Which engines would load it, from its configs and headers alone."""
    with explained(f"reading {checkpoint}"):
        source, contents = _open(checkpoint)
        inspection = _inspection(source, contents, target)
        return inspection.verdicts(inspection.faults(), source)


def split_verdicts(
    source: Checkpoint, tensors: Mapping[str, TensorRef], places: Places, split: SplitDeployment
) -> dict[str, Verdict]:
    """The same for a split of an open checkpoint, where the reader has found every expert."""
    location = Location(str(folder := source.location.folder), folder)
    with explained(f"reading {folder}"):
        opened = _open(str(folder)) if is_split(folder) else (location, Contents.sample(tensors, places))
        inspection = _inspection(*opened, split.target)
        inspection.split = split
        return inspection.verdicts(inspection.faults(), opened[0])


def _open(name: str) -> tuple[Location, Contents]:
    folder = Path(name).expanduser()
    source = Location(name, folder)
    if not is_split(folder):
        if not source.shard_names():
            source = locate(name)
        if source.repo:
            source = RemoteLocation.of(source)
        return source, read_contents(source)
    faults: list[Fault] = []
    try:
        faults += coverage_faults(folder)
        if source.size(CONFIG) is not None or source.shard_names():  # a rank's or a node's folder
            contents = read_contents(source)
        else:
            home, tensors = read_split(folder)
            source, contents = Location(name, home), Contents(tensors, all_ranks=True)
        contents.split = SplitManifest.load(folder)
    except InputError as error:
        effect, fix = "the split cannot be read", "run the same split again"
        contents = Contents(faults=[] if faults else [Fault("split-coverage", name, effect, fix, detail=str(error))])
    contents.faults += faults
    return source, contents


def _inspection(source: Location, contents: Contents, target: TargetConfig) -> Inspection:
    def read(name: str) -> dict[str, Any] | None:
        return None if source.size(name) is None else read_json(source.local_file(name))

    partial = source.size(SPLIT_MANIFEST) is not None and not contents.all_ranks
    inspection = Inspection(read, contents, target, partial)
    if partial and source.repo and contents.tensors:
        inspection.not_checked.append("Whether this folder of a split has its experts: check a downloaded copy")
    return inspection
