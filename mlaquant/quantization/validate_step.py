"""The job's validation. Each of its parts is checked as soon as what it needs is at hand."""

from contextlib import suppress
from pathlib import Path

from mlaquant.checkpoint.location import Location, locate
from mlaquant.checkpoint.reader import Checkpoint, open_checkpoint
from mlaquant.config.evaluation import EvalConfig
from mlaquant.config.recipe import Recipe
from mlaquant.data.overlap import distinct_tokens, shared_share, sketch
from mlaquant.data.sequences import Sequences
from mlaquant.data.sources import find_source
from mlaquant.eval.comparison import Comparison
from mlaquant.eval.inputs import EvalInputs
from mlaquant.eval.judging import unfit_text
from mlaquant.eval.reference_cache import CacheFolder
from mlaquant.eval.replies import NoReplies, require_room
from mlaquant.eval.report.files import ReportFiles
from mlaquant.eval.results import Validation
from mlaquant.eval.store.baseline import Baselines
from mlaquant.eval.tasks.scoring import find_tasks
from mlaquant.eval.teacher_forced.compare import ENOUGH_SAMPLED, ENOUGH_TOKENS, is_smoke_test
from mlaquant.eval.validator import Validator
from mlaquant.models import Architecture
from mlaquant.utils.devices import Memory
from mlaquant.utils.errors import InputError, ResourceError
from mlaquant.utils.progress import Progress


class ValidateStep:
    """Validates the output. Making one checks the settings and the files' names, and needs no model."""

    def __init__(self, recipe: Recipe, output: Path, memory: Memory, trust_remote_code: bool) -> None:
        machine = {"device": str(memory.device), "trust_remote_code": trust_remote_code}
        self._memory = memory
        self._config = config = EvalConfig.of(recipe.eval_options() | machine)
        self._output, self._name, self._pushes = output, output.resolve().name, bool(recipe.push)
        for text in recipe.eval_text:
            find_source(text)
        find_tasks(config.tasks)
        CacheFolder.of(config.cache)
        self._reports = ReportFiles(config).paths
        for flag, path in self._reports.items():
            if output.resolve().is_relative_to(path.resolve()):
                raise InputError(f"--{flag} needs the name of a file, and '{path}' will be a folder.")
        self._baselines = Baselines.of(config.gates)
        if self._baselines and self._baselines.path.resolve().is_relative_to(output.resolve()):
            raise InputError(f"The baseline lies in the output {output}, which would be its own. Copy it elsewhere.")

    def require_source(self, location: Location, architecture: Architecture, streamed: bool) -> None:
        architecture.family.require_runnable()
        for flag, path in self._reports.items():
            if path.resolve().is_relative_to(location.folder.resolve()):
                raise InputError(f"--{flag} {path} lies in the source, and would change it. Choose another place.")
        if streamed and location.repo and self._config.uses_runtime:
            raise InputError("Decoding, long answers and tasks load the whole source. Drop them, or --stream-source.")
        if self._pushes and location.repo and self._config.text is None and not self._baselines:
            try:
                with suppress(InputError, ResourceError):  # offline, the cache's copy is judged later
                    sizes = location.listing()
                    require_room(sum(x for name, x in sizes.items() if name.endswith(".safetensors")), self._memory)
            except NoReplies as reason:
                raise _needs_text(str(reason)) from None

    def prepare(self, source: Checkpoint, progress: Progress) -> None:
        """Tokenize or write the text, read the tasks, and match the baseline. The source stands in for the output."""
        self._inputs = EvalInputs(self._config, source, self._baselines, progress, max_memory=self._memory.limit)
        Validator(self._inputs, self._name, source, self._baselines)
        if self._pushes and self._inputs.no_replies:
            raise _needs_text(self._inputs.no_replies)
        if self._pushes and is_smoke_test(self._inputs.sequences):
            enough = ENOUGH_SAMPLED if self._inputs.built_in else ENOUGH_TOKENS
            raise InputError(
                f"--push publishes only what passed its gates on at least {enough} distinct tokens. "
                "Give a longer --eval-text, or raise --eval-samples or --eval-seq-len."
            )
        self.require_fit_text()

    def require_fit_text(self, calibration: Sequences | None = None) -> None:
        """Refuse a text on which the gates could not pass."""
        ids = self._inputs.sequences.counted
        overlap = shared_share(sketch(calibration.ids), ids) if calibration else 0
        if self._config.gates.needs_text and (reason := unfit_text(distinct_tokens(ids), overlap)):
            raise InputError(f"No gate can pass on this --eval-text: {reason}.")

    def run(self, progress: Progress) -> Validation:
        """Measure what is not recorded for these files already, judge it, and write the reports."""
        reports = ReportFiles(self._config)
        validator = Validator(self._inputs, self._name, open_checkpoint(locate(self._output)), self._baselines)
        candidate = validator.run(progress, reuse=True)
        reports.write(Comparison.of(self._inputs.reference, [candidate]))
        return candidate.require_validation()


def _needs_text(reason: str) -> InputError:
    return InputError(f"--push needs --eval-text here, since the built-in text is only a smoke test, and {reason}.")
