"""Decoding, tasks and long answers, in the decode runtime: all the reference's work, then all the checkpoint's."""

import json
import tempfile
from dataclasses import asdict, replace
from functools import cached_property
from typing import Literal, NamedTuple

from mlaquant.checkpoint.files import digest_of
from mlaquant.checkpoint.manifest import SourceIdentity
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.config.generation import RuntimeConfig
from mlaquant.eval import decode, long_answers
from mlaquant.eval.inputs import EvalInputs
from mlaquant.eval.results import Validation
from mlaquant.eval.store.logits_file import Passage, SavedLogits
from mlaquant.eval.tasks import scoring
from mlaquant.eval.tasks.prompting import Prompter
from mlaquant.layerwise.config import build_config
from mlaquant.runtime.drafts.registry import open_draft
from mlaquant.runtime.session import check_options, open_session
from mlaquant.utils.errors import explained
from mlaquant.utils.progress import Progress, log


class _Answers(NamedTuple):
    by_task: list[list[scoring.Reply]]
    long: list[tuple[long_answers.Outcome, int]]


class GenerativeEval:
    """One checkpoint's decoding and tasks. Making it checks every setting, file and prompt, and loads no model."""

    def __init__(self, inputs: EvalInputs, checkpoint: Checkpoint) -> None:
        config, reference = inputs.config, inputs.reference
        self._inputs, self._checkpoint = inputs, checkpoint
        self._options = config.part(RuntimeConfig)
        self._as_reference = reference.location.folder != checkpoint.location.folder
        for model in (checkpoint, reference):
            check_options(model, self._options, inputs.launched)
        configs = [build_config(model) for model in (checkpoint, reference)]
        context = min(x.max_position_embeddings for x in configs)
        self._prompter = Prompter(reference, config.trust_remote_code)
        self._tasks = scoring.load_tasks(
            config.tasks, self._prompter, context, config.task_samples, config.task_max_tokens, config.seed
        )
        self.long_answers = (
            long_answers.LongAnswers.of(config, self._prompter, context) if config.long_answers else None
        )
        self._passages: list[Passage] = []
        self.prompts: decode.Prompts | None = None
        if config.decode:
            self.prompts = decode.cut_prompts(inputs.sequences.ids, context, config)
            decode.require_spill_room(self.prompts, configs[0].vocab_size)

    @property
    def task_digests(self) -> dict[str, str]:
        return {task.name: task.digest for task in self._tasks}

    @cached_property
    def decoding_digest(self) -> str | None:
        """A hash of what decides the figures of decoding, beside the two models. None if it is not asked for."""
        if not self.prompts:
            return None
        options, draft = self._options, self._draft()
        drafter = vars(SourceIdentity.of(draft)) if draft else options.drafts_by_mtp
        return digest_of([vars(self.prompts), drafter, options.draft_tokens])

    def run(self, result: Validation, progress: Progress) -> Validation:
        """Add decoding and tasks to a teacher-forced result."""
        with explained("keeping the reference's logits"), tempfile.TemporaryFile() as spill:
            decoding = decode.Decoding(self.prompts, spill) if self.prompts else None
            expected = self._run_reference(decoding, progress)
            got = self._run_model("checkpoint", decoding, progress)
        report, warnings = None, list[str]()
        if decoding:
            report, self._passages = decoding.report(), decoding.passages()
            warnings += decode.caveats(report)
        scores = [scoring.score(*parts) for parts in zip(self._tasks, expected.by_task, got.by_task, strict=True)]
        warnings += [warning for task in scores for warning in scoring.caveats(task)]
        if self.long_answers:
            result = replace(result, long_answers=(answers := self.long_answers.report(expected.long, got.long)))
            warnings += long_answers.caveats(answers)
        for warning in warnings:
            log.warning("%s", warning)
        return replace(result, decode=report, tasks=scores, warnings=list(dict.fromkeys(result.warnings + warnings)))

    def logits(self, result: Validation) -> SavedLogits:
        """Both models' answers and top log-probabilities from `run`, with the judged result."""
        answers = [answer for passage in self._passages for answer in (passage.reference, passage.checkpoint)]
        tokens = {token for answer in answers for token in answer.tokens}
        tokens |= {token for answer in answers for top in answer.top for token in top.tokens}
        return SavedLogits(result, self._passages, {x: self._prompter.token_text(x) for x in sorted(tokens)})

    def _draft(self) -> Checkpoint | None:
        draft = open_draft(self._checkpoint, self._options)
        return draft.checkpoint if draft else None

    def _run_reference(self, decoding: decode.Decoding | None, progress: Progress) -> _Answers:
        """Run the reference, or read its results from the cache."""
        inputs, draft = self._inputs, self._draft()
        models = [inputs.reference, draft] if draft else [inputs.reference]
        tasks = [[x.prompts, x.limits, [(p.kind.cue, p.kind.max_tokens) for p in x.problems]] for x in self._tasks]
        key = ["generative", self._as_reference, asdict(self._options), self.prompts and vars(self.prompts), tasks]
        key.append(self.long_answers and self.long_answers.digest)
        with inputs.cache_folder.open(models, inputs.device, key) as cache:
            if cache.is_hit:
                if decoding:
                    decoding.load_reference(cache)
                return _Answers(*json.loads(cache.read()))
            replies = self._run_model("reference", decoding, progress)
            if decoding:
                decoding.save_reference(cache)
            cache.write(json.dumps(replies).encode())
            return replies

    def _run_model(
        self, role: Literal["reference", "checkpoint"], decoding: decode.Decoding | None, progress: Progress
    ) -> _Answers:
        inputs, is_reference = self._inputs, role == "reference"
        model = inputs.reference if is_reference else self._checkpoint
        as_reference = is_reference and self._as_reference
        prompts = len(self.prompts.ids) if self.prompts else 0
        with (
            explained(f"decoding with the {role}"),
            open_session(
                model, inputs.device, self._options, progress, as_reference=as_reference, launched=inputs.launched
            ) as session,
        ):
            others = sum(len(x.prompts) for x in (*self._tasks, self.long_answers) if x)
            progress.start(f"Decoding with the {role}", prompts + others)
            if decoding:  # first, so that the draft's acceptance is on these prompts alone
                run = decoding.run_reference if is_reference else decoding.run_checkpoint
                run(session)
                progress.advance(prompts, f"{prompts} prompts")
            by_task = [scoring.answer(task, session, self._prompter, progress) for task in self._tasks]
            return _Answers(by_task, self.long_answers.run(session, progress) if self.long_answers else [])
