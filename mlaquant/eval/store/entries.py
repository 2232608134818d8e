"""The results and verdicts in mlaquant.json, as dataclasses. Each names the files that it was measured on."""

from dataclasses import asdict, dataclass, field
from typing import Any

from mlaquant.checkpoint.files import MANIFEST
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.eval.results import GateResult, Validation
from mlaquant.utils.records import parse_record

_ADVICE = "If a newer mlaquant wrote it, upgrade. Otherwise remove its 'validations' and 'gates', and validate again."
_OMITTED_IF_NONE = ("side_files", "reference_fingerprint", "decoding", "long_answers")


@dataclass(frozen=True, kw_only=True)
class MeasuredOn:
    """Hashes of all that decides the teacher-forced figures."""

    files: str
    """The config and the shards."""
    side_files: str | None = None
    """The tokenizer, the templates, the code and the other configs. Older manifests lack it."""
    reference: str
    tokens: str
    windows: list[int]
    """The number of sequences, and their length."""


@dataclass(frozen=True, kw_only=True)
class Measurement:
    measured_on: MeasuredOn
    reference_fingerprint: str | None = None
    decoding: str | None = None
    """A hash of the prompts and the draft behind `result.decode`."""
    result: Validation


@dataclass(frozen=True, kw_only=True)
class GateRun:
    """The gates of one run of `validate`."""

    files: str
    side_files: str | None = None
    smoke_test: bool
    gates: list[GateResult]


@dataclass(frozen=True)
class Entries:
    """The fields of the same names in the manifest, which keeps them as plain JSON."""

    validations: list[Measurement] = field(default_factory=list)
    gates: list[GateRun] = field(default_factory=list)

    @classmethod
    def read(cls, manifest: Manifest | None, origin: object = MANIFEST) -> "Entries":
        if not manifest:
            return cls()
        return parse_record(cls, {"validations": manifest.validations, "gates": manifest.gates}, origin, _ADVICE)

    def write(self, manifest: Manifest) -> None:
        data = asdict(self, dict_factory=_without_absent)
        manifest.validations, manifest.gates = data["validations"], data["gates"]

    def on_files(self, files: str) -> list[Measurement]:
        return [x for x in self.validations if x.measured_on.files == files]


def _without_absent(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if value is not None or name not in _OMITTED_IF_NONE}
