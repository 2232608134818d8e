"""Results and verdicts in mlaquant.json, each tied to the files that it was measured on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from mlaquant.checkpoint.files import CONFIG, MANIFEST, checksum, digest_of
from mlaquant.checkpoint.manifest import Manifest, SourceIdentity
from mlaquant.checkpoint.output import locked
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.errors import InputError, explained
from mlaquant.evaluate.card_figures import update_card
from mlaquant.evaluate.metrics import Validation
from mlaquant.evaluate.results import GateResult, readable_results
from mlaquant.progress import log

if TYPE_CHECKING:
    from mlaquant.stream.text import Windows

Status = Literal["passed", "failed", "smoke_test", "stale", "none"]


@dataclass(frozen=True)
class Evidence:
    """What is recorded about a checkpoint's files as they are now."""

    status: Status
    """Of the last gates. `smoke_test`: passed, but on the built-in text. `stale`: run on other files."""
    gates: list[GateResult]
    """Those behind `status`; empty if it is `stale` or `none`."""
    validations: list[Validation]
    """Measured on these very files and not on the smoke-test text, the newest last."""
    files: str = ""
    """The hash of the config and shards; empty if nothing is recorded."""

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def reason(self) -> str:
        failures = " ".join(gate.sentence() for gate in self.gates if not gate.passed)
        return {
            "passed": "The last recorded gates passed on these files.",
            "failed": f"The last recorded gates failed. {failures}",
            "smoke_test": "The gates passed only on the smoke-test text. Validate with --text.",
            "stale": "The files have changed since the gates were run. Validate again.",
            "none": "No gates are recorded.",
        }[self.status]


def recorded_evidence(checkpoint: Checkpoint) -> Evidence:
    """It reads every shard once, if anything is recorded."""
    folder = checkpoint.location.folder
    with explained(f"reading {folder}"):
        manifest = Manifest.load(folder)
        if not manifest or not (manifest.validations or manifest.gates):
            return Evidence("none", [], [])
        files = files_digest(checkpoint)
    with readable_results(folder / MANIFEST):
        results = [
            Validation.from_dict(x["result"]) for x in manifest.validations if x["measured_on"]["files"] == files
        ]
        verdicts = _verdicts(manifest)
        runs = [[GateResult(**gate) for gate in x["gates"]] for x in verdicts if x["files"] == files]
    status, gates = _standing(runs) if runs or not verdicts else ("stale", [])
    return Evidence(status, gates, [result for result in results if not result.smoke_test], files)


def _standing(runs: list[list[GateResult]]) -> tuple[Status, list[GateResult]]:
    for gates in reversed(runs):
        if not all(gate.passed for gate in gates):
            return "failed", gates
        if not any(gate.smoke_test for gate in gates):
            return "passed", gates
    return ("smoke_test", runs[-1]) if runs else ("none", [])


def files_digest(checkpoint: Checkpoint) -> str:
    return digest_of({name: checksum(checkpoint.location.folder / name) for name in [CONFIG, *checkpoint.shards]})


def _verdicts(manifest: Manifest) -> list[dict[str, Any]]:
    """A manifest without `gates` keeps its one kind of gate, `max_kl`, in the results."""
    if manifest.gates:
        return manifest.gates
    results = [(x["measured_on"]["files"], Validation.from_dict(x["result"])) for x in manifest.validations]
    return [_verdict(files, result.gates) for files, result in results if result.gates]


def _verdict(files: str, gates: list[GateResult]) -> dict[str, Any]:
    return {"files": files, "smoke_test": any(x.smoke_test for x in gates), "gates": [asdict(x) for x in gates]}


class Record:
    """One measurement's entry in the manifest of a local folder of ours. For any other, it does nothing.

    Nor does it for a checkpoint that is its own reference, which would pass any gate.
    `decoding` is a hash of the prompts and the draft, if this measurement decodes.
    """

    def __init__(
        self, checkpoint: Checkpoint, reference: Checkpoint, windows: Windows, decoding: str | None = None
    ) -> None:
        self._folder, self._decoding = checkpoint.location.folder, decoding
        self._key: dict[str, Any] = {}
        itself = self._folder.resolve() == reference.location.folder.resolve()
        if not checkpoint.location.repo and not itself and Manifest.load(self._folder):
            with explained(f"reading {self._folder}"):
                source = SourceIdentity.of(reference)
                self._fingerprint = source.fingerprint
                self._key = {
                    "files": files_digest(checkpoint),
                    "reference": digest_of([source.fingerprint, source.touched]),
                    "tokens": windows.digest,
                    "windows": list(windows.ids.shape),
                }

    @property
    def digest(self) -> str:
        return digest_of(self._key)

    def find(self) -> Validation | None:
        with readable_results(self._folder / MANIFEST):
            return Validation.from_dict(entry["result"]) if (entry := self._entry()) else None

    def recall(self, tasks: Mapping[str, str]) -> tuple[Validation | None, Validation | None]:
        """The recorded first pass, and the same with this decoding and just these tasks, by name and digest."""
        if not (found := self.find()):
            return None, None
        scores, first_pass = {(x.name, x.digest): x for x in found.tasks}, replace(found, decode=None, tasks=[])
        if tasks.items() - scores.keys() or self._decoding not in (None, self._entry().get("decoding")):
            return first_pass, None
        decode = found.decode if self._decoding else None
        return first_pass, replace(found, decode=decode, tasks=[scores[task] for task in tasks.items()])

    def _entry(self) -> dict[str, Any]:
        manifest = Manifest.load(self._folder) if self._key else None
        return next((x for x in manifest.validations if x["measured_on"] == self._key), {}) if manifest else {}

    def save(self, result: Validation) -> None:
        """Add the result, and drop those that were measured on other files. Earlier decoding and tasks are kept."""
        self._update(result, result.gates)

    def save_verdict(self, gates: list[GateResult]) -> None:
        """For a result that is recorded already, or a checkpoint that could not be measured to the end."""
        self._update(None, gates)

    def _update(self, result: Validation | None, gates: list[GateResult]) -> None:
        if not self._key:
            return
        try:
            with locked(self._folder), readable_results(self._folder / MANIFEST):
                if not (manifest := Manifest.load(self._folder)):
                    return
                before = asdict(manifest)
                manifest.gates = self._with_verdict(_verdicts(manifest), gates)
                if result:
                    manifest.validations = self._with_result(manifest.validations, result)
                if asdict(manifest) != before:
                    manifest.save(self._folder)
                update_card(self._folder, manifest, self._key["files"])
        except (OSError, InputError) as error:
            log.warning("The result is not recorded in %s: %s", self._folder, error)

    def _with_verdict(self, verdicts: list[dict[str, Any]], gates: list[GateResult]) -> list[dict[str, Any]]:
        """Neither a run without gates nor a smoke test takes the place of a verdict on real text."""
        if not gates:
            return verdicts
        new = _verdict(self._key["files"], gates)
        real = [x for x in verdicts if x["files"] == new["files"] and not x["smoke_test"]]
        return [*real[-1:], new] if new["smoke_test"] else [new]

    def _with_result(self, entries: list[dict[str, Any]], result: Validation) -> list[dict[str, Any]]:
        if earlier := self.find():
            tasks = {task.name: task for task in earlier.tasks + result.tasks}
            result = replace(result, decode=result.decode or earlier.decode, tasks=list(tasks.values()))
        kept = [x for x in entries if x["measured_on"]["files"] == self._key["files"] and x["measured_on"] != self._key]
        entry = {"measured_on": self._key, "reference_fingerprint": self._fingerprint}
        if decoding := self._decoding or self._entry().get("decoding"):
            entry["decoding"] = decoding
        return [*kept, entry | {"result": asdict(result.for_storing())}]
