"""Validation results in mlaquant.json, each tied to the files and tokens that it was measured on."""

from dataclasses import asdict, replace
from typing import Any

from mlaquant.checkpoint.files import CONFIG, checksum, digest_of
from mlaquant.checkpoint.manifest import Manifest, SourceIdentity
from mlaquant.checkpoint.output import locked
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.errors import InputError, explained
from mlaquant.evaluate.metrics import Validation
from mlaquant.progress import log
from mlaquant.stream.text import Windows


class Record:
    """One measurement's entry in the manifest of a local folder of ours. For any other, it does nothing."""

    def __init__(self, checkpoint: Checkpoint, reference: Checkpoint, windows: Windows) -> None:
        self._folder = folder = checkpoint.location.folder
        self._key: dict[str, Any] | None = None
        if not checkpoint.location.repo and Manifest.load(folder):
            with explained(f"reading {folder}"):
                source = SourceIdentity.of(reference)
                self._key = {
                    "files": digest_of({name: checksum(folder / name) for name in [CONFIG, *checkpoint.shards]}),
                    "reference": digest_of([source.fingerprint, source.touched]),
                    "tokens": windows.digest,
                    "windows": list(windows.ids.shape),
                }

    def find(self) -> Validation | None:
        manifest = Manifest.load(self._folder) if self._key else None
        entries = manifest.validations if manifest else []
        return next((Validation.from_dict(e["result"]) for e in entries if e["measured_on"] == self._key), None)

    def save(self, result: Validation) -> None:
        """Add the result, and drop those that were measured on other files. Earlier decoding and tasks are kept."""
        if not self._key:
            return
        try:
            with locked(self._folder):
                if earlier := self.find():
                    tasks = {task.name: task for task in earlier.tasks + result.tasks}
                    result = replace(result, decode=result.decode or earlier.decode, tasks=list(tasks.values()))
                if manifest := Manifest.load(self._folder):
                    manifest.validations = [
                        entry
                        for entry in manifest.validations
                        if entry["measured_on"]["files"] == self._key["files"] and entry["measured_on"] != self._key
                    ] + [{"measured_on": self._key, "result": asdict(result.for_storing())}]
                    manifest.save(self._folder)
        except (OSError, InputError) as error:
            log.warning("The result is not recorded in %s: %s", self._folder, error)
