"""Measuring one checkpoint, judging it, and storing the result."""

from dataclasses import replace
from pathlib import Path

import torch

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.data.sequences import Sequences
from mlaquant.eval.comparison import Candidate, mix_of, recipe_of
from mlaquant.eval.endpoint import compare_server
from mlaquant.eval.inputs import EvalInputs
from mlaquant.eval.judging import judge, require_tasks
from mlaquant.eval.metrics import standard_error
from mlaquant.eval.results import GateResult, TextFigures, Validation
from mlaquant.eval.server import Server
from mlaquant.eval.store.baseline import Baselines
from mlaquant.eval.store.result_store import ResultStore
from mlaquant.eval.teacher_forced.compare import require_same_model, teacher_forced
from mlaquant.utils.errors import CheckFailed
from mlaquant.utils.progress import Progress, log


class Validator:
    """One checkpoint's validation. Making it checks the checkpoint, the tasks and the gates, and runs no model."""

    def __init__(
        self,
        inputs: EvalInputs,
        name: str,
        checkpoint: Checkpoint,
        baselines: Baselines | None,
        server: Server | None = None,
    ) -> None:
        self._inputs, self._name, self._checkpoint, self._server = inputs, name, checkpoint, server
        require_same_model(checkpoint, inputs.reference)
        count, length = inputs.sequences.ids.shape
        self._baseline = baselines.choose(name, inputs.sequences.digest, (count, length)) if baselines else None
        self._generative = None
        if inputs.config.uses_runtime:
            from mlaquant.eval.generative import GenerativeEval  # it brings in the runtime's kernels

            self._generative = generative = GenerativeEval(inputs, checkpoint)
            require_tasks(inputs.config.gates, list(generative.task_digests))
            if server and generative.prompts:
                server.require_context(max(map(len, generative.prompts.ids)) + generative.prompts.steps)

    def run(self, progress: Progress, *, reuse: bool = False) -> Candidate:
        """Measure and judge. With `reuse`, what was measured on the same files in the same way is only judged."""
        checkpoint, config, generative = self._checkpoint, self._inputs.config, self._generative
        candidate = Candidate(
            name=self._name, bytes=checkpoint.nbytes, recipe=recipe_of(checkpoint), mix=mix_of(checkpoint)
        )
        decoding, tasks = (generative.decoding_digest, generative.task_digests) if generative else (None, {})
        long_answers = generative.long_answers.digest if generative and generative.long_answers else None
        store = ResultStore(checkpoint, self._inputs.reference, self._inputs.sequences, decoding, tasks, long_answers)
        try:
            result = self._load_or_measure(store, progress) if reuse else self._measure(None, progress)
        except CheckFailed as error:
            store.save_failure(GateResult.not_finite(str(error)))
            return replace(candidate, error=str(error))
        result = judge(result, config.gates, self._baseline)
        store.save(result, figures=not (reuse and result.for_storing() == store.load()))
        if generative and config.save_logits is not None:
            generative.logits(result).save(Path(config.save_logits).expanduser())
        if generative and self._server:
            result = compare_server(generative.logits(result), self._server, config.max_distance, progress)
        return replace(candidate, validation=replace(result, texts=_by_text(result, self._inputs.sequences)))

    def _measure(self, earlier: Validation | None, progress: Progress) -> Validation:
        """Run the teacher-forced comparison, unless `earlier` is its result, then any decoding and tasks."""
        result = earlier or teacher_forced(self._inputs, self._checkpoint, progress)
        return self._generative.run(result, progress) if self._generative else result

    def _load_or_measure(self, store: ResultStore, progress: Progress) -> Validation:
        report = self._inputs.config.report
        if report:
            earlier, is_whole = store.load_details(Path(report).expanduser()), True
        elif self._generative or self._baseline:  # a gate must not judge a task that this run did not ask for
            earlier, is_whole = store.load_requested()
        else:
            earlier, is_whole = store.load(), True
        if earlier and is_whole:
            log.info("These files were measured already")
            return earlier
        result = self._measure(earlier, progress)
        if report:
            store.save_details(Path(report).expanduser(), result)
        return result


def _by_text(result: Validation, sequences: Sequences) -> list[TextFigures]:
    """Texts of one name are told apart by their place among those given."""
    names, origins = [source.name or "records" for source in sequences.sources], torch.tensor(sequences.origins)
    if len(names) < 2 or len(origins) != len(result.kl_by_window):
        return []
    texts = []
    for index, name in enumerate(names):
        if len(kl := torch.tensor(result.kl_by_window, dtype=torch.float64)[origins == index]):
            shown = name if names.count(name) == 1 else f"{name} ({index + 1})"
            mean, error = float(kl.mean()), standard_error(kl)
            texts.append(TextFigures(name=shown, samples=len(kl), kl=mean, kl_standard_error=error))
    return texts
