"""Saving a checkpoint's results, and finding them again so that a job measures nothing twice."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

from mlaquant.checkpoint.files import MANIFEST, digest_of, read_json, write_json
from mlaquant.checkpoint.manifest import Manifest, SourceIdentity
from mlaquant.checkpoint.output import locked
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.data.sequences import Sequences
from mlaquant.eval.report.card import update_card
from mlaquant.eval.results import MANDATORY_GATES, GateResult, Validation
from mlaquant.eval.store.entries import Entries, GateRun, MeasuredOn, Measurement
from mlaquant.eval.store.evidence import file_digests
from mlaquant.eval.store.failure_mark import FailureMark
from mlaquant.utils.errors import InputError, explained
from mlaquant.utils.progress import log
from mlaquant.utils.records import parse_record

DETAILS_VERSION = 1


@dataclass(frozen=True)
class _DetailsFile:
    """A result with its quotations, kept beside a report. mlaquant.json is published, and so cannot hold it."""

    version: int
    key: str
    result: Validation


class ResultStore:
    """The results of one checkpoint against one reference, on one text.

    Only a local folder of ours has a manifest to hold them. Of another tool's folder, only a failure is kept.
    `decoding` is a hash of the prompts and the draft, if the run decodes. `tasks` holds its tasks' digests by name,
    and `long_answers` is the digest of those.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        reference: Checkpoint,
        sequences: Sequences,
        decoding: str | None,
        tasks: Mapping[str, str],
        long_answers: str | None,
    ) -> None:
        self._checkpoint, self._folder = checkpoint, checkpoint.location.folder
        self._decoding, self._tasks, self._quotes = decoding, tasks, sequences.may_be_quoted
        self._long_answers = long_answers
        self._key: MeasuredOn | None = None
        if not checkpoint.location.repo and Manifest.load(self._folder):
            with explained(f"reading {self._folder}"):
                source = SourceIdentity.of(reference)
                files, side_files = self._digests
            self._fingerprint = source.fingerprint
            self._key = MeasuredOn(
                files=files,
                side_files=side_files,
                reference=digest_of([source.fingerprint, source.touched]),
                tokens=sequences.digest,
                windows=list(sequences.ids.shape),
            )

    def load(self) -> Validation | None:
        """The stored result, with the decoding and the tasks of all earlier runs."""
        return found.result if (found := self._stored()) else None

    def load_requested(self) -> tuple[Validation | None, bool]:
        """The stored result with only this run's decoding and tasks, and whether it has them. If not, it has none."""
        if not (found := self._stored()):
            return None, False
        scores = {(x.name, x.digest): x for x in found.result.tasks}
        answers = found.result.long_answers if self._long_answers else None
        has_answers = self._long_answers == (answers and answers.digest)
        if self._tasks.items() - scores.keys() or self._decoding not in (None, found.decoding) or not has_answers:
            return replace(found.result, decode=None, tasks=[], long_answers=None), False
        decode, tasks = found.result.decode if self._decoding else None, [scores[task] for task in self._tasks.items()]
        return replace(found.result, decode=decode, tasks=tasks, long_answers=answers), True

    def load_details(self, report: Path) -> Validation | None:
        """The result that `save_details` kept. If its file is lost or damaged, that costs only time."""
        path = _details_path(report)
        try:
            found = parse_record(_DetailsFile, read_json(path), path, "")
        except (OSError, InputError):
            return None
        return found.result if (found.version, found.key) == (DETAILS_VERSION, self._details_key) else None

    def save_details(self, report: Path, result: Validation) -> None:
        """Keep a whole result, so that a job can write its report again without measuring."""
        try:
            report.parent.mkdir(parents=True, exist_ok=True)
            write_json(_details_path(report), asdict(_DetailsFile(DETAILS_VERSION, self._details_key, result)))
        except OSError as error:
            log.warning("The next run will measure again for its report: %s", error)

    def save(self, result: Validation, figures: bool = True) -> None:
        """Add the gates and the figures, and drop those of other files. Earlier decoding and tasks are kept.

        Against a copy of itself, nothing shows whether a checkpoint is sound, so only a failure is recorded.
        """
        if not result.own_reference:
            self._save(result if figures else None, result.gates, result.smoke_test)
        elif not result.passed:
            self._save(None, result.gates, result.smoke_test)

    def save_failure(self, gate: GateResult) -> None:
        """Record that the checkpoint could not be measured to the end."""
        self._save(None, [gate], smoke_test=False)

    @cached_property
    def _digests(self) -> tuple[str, str]:
        return file_digests(self._checkpoint)

    @property
    def _details_key(self) -> str:
        generated = [self._decoding, self._tasks] if self._decoding or self._tasks else None
        optional = filter(None, [not self._quotes and "unquoted", self._long_answers])
        return digest_of([digest_of(asdict(self._key) if self._key else {}), generated, *optional])

    def _stored(self) -> Measurement | None:
        entries = Entries.read(Manifest.load(self._folder) if self._key else None, self._folder / MANIFEST)
        return next((x for x in entries.validations if x.measured_on == self._key), None)

    def _save(self, result: Validation | None, gates: list[GateResult], smoke_test: bool) -> None:
        if self._checkpoint.location.repo:
            return
        recorded, mark = False, FailureMark(self._folder)
        try:
            if self._key:
                with locked(self._folder):
                    if manifest := Manifest.load(self._folder):
                        old = Entries.read(manifest, self._folder / MANIFEST)
                        validations = self._with_result(old, result, self._key) if result else old.validations
                        new = Entries(validations, self._with_gates(old.gates, gates, smoke_test))
                        if new != old:
                            new.write(manifest)
                            manifest.save(self._folder)
                        recorded = True
                        update_card(self._folder, manifest, self._key.files)
        except (OSError, InputError) as error:
            log.warning("The result is not recorded in %s: %s", self._folder, error)
        if not all(gate.passed for gate in gates) and not recorded:
            mark.put(*self._digests, inside=bool(self._key))
        elif gates and not any(gate.smoke_test for gate in gates) and (recorded or not self._key):
            mark.remove()

    def _with_gates(self, runs: list[GateRun], gates: list[GateResult], smoke_test: bool) -> list[GateRun]:
        """Add a run's gates. Neither a run without gates nor a smoke test takes the place of gates on real text.

        But a checkpoint that was found broken with no gate given needs none to be found sound.
        """
        if not gates:
            return [x for x in runs if _has_user_gates(x) or (smoke_test and not x.smoke_test)]
        files, side_files = self._digests
        new = GateRun(files=files, side_files=side_files, smoke_test=any(x.smoke_test for x in gates), gates=gates)
        on_real_text = [x for x in runs if x.files == files and not x.smoke_test]
        return [*on_real_text[-1:], new] if new.smoke_test else [new]

    def _with_result(self, entries: Entries, result: Validation, key: MeasuredOn) -> list[Measurement]:
        decoding = self._decoding
        if earlier := self._stored():
            tasks = {task.name: task for task in earlier.result.tasks + result.tasks}
            result = replace(result, decode=result.decode or earlier.result.decode, tasks=list(tasks.values()))
            result = replace(result, long_answers=result.long_answers or earlier.result.long_answers)
            decoding = decoding or earlier.decoding
        others = [x for x in entries.on_files(key.files) if replace(x.measured_on, side_files=key.side_files) != key]
        new = Measurement(
            measured_on=key, reference_fingerprint=self._fingerprint, decoding=decoding, result=result.for_storing()
        )
        return [*others, new]


def _has_user_gates(run: GateRun) -> bool:
    return any(gate.gate not in MANDATORY_GATES for gate in run.gates)


def _details_path(report: Path) -> Path:
    return report.with_name(f".mlaquant-{report.name}.json")
