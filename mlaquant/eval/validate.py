"""Measuring what checkpoints lost, from the files on disk."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlaquant.config.evaluation import EvalConfig
from mlaquant.config.gates import Gates
from mlaquant.config.generation import RuntimeConfig
from mlaquant.config.options import File, keywords_from
from mlaquant.eval.candidates import Candidates
from mlaquant.eval.comparison import Candidate, Comparison
from mlaquant.eval.endpoint import compare_server
from mlaquant.eval.inputs import EvalInputs
from mlaquant.eval.judging import judge
from mlaquant.eval.report.files import ReportFiles
from mlaquant.eval.results import Validation
from mlaquant.eval.server import Server
from mlaquant.eval.store.baseline import Baselines
from mlaquant.eval.store.logits_file import SavedLogits, check_destination
from mlaquant.eval.teacher_forced.compare import require_same_model
from mlaquant.eval.validator import Validator
from mlaquant.utils.devices import resolve_device
from mlaquant.utils.distributed import ALONE
from mlaquant.utils.errors import InputError
from mlaquant.utils.progress import Progress, log
from mlaquant.utils.quoting import printable


@keywords_from(EvalConfig, Gates)
def validate(
    checkpoint: File | None = None, reference: File | None = None, *, progress: Progress | None = None, **options: Any
) -> Validation:
    """Compare a checkpoint with the model that it was made from. A failed gate sets `passed` to False.

    `tasks=True` means the built-in tasks. `load_logits` takes the place of both models, for an `endpoint`.
    `cache` is a folder for the reference's results, True for the usual one, or False.
    """
    checkpoints = [] if checkpoint is None else [checkpoint]
    return validate_all(checkpoints, reference, progress=progress, **options).checkpoints[0].require_validation()


@keywords_from(EvalConfig, Gates)
def validate_all(
    checkpoints: Sequence[File], reference: File | None, *, progress: Progress | None = None, **options: Any
) -> Comparison:
    """`validate` for several checkpoints, which it ranks. One that is unreadable or gives NaN fails alone."""
    config, progress = EvalConfig.of(options), progress or Progress()
    if config.load_logits is not None:
        if checkpoints or reference is not None:
            raise InputError("--load-logits takes the place of CHECKPOINT and --reference. Leave them out.")
    elif isinstance(checkpoints, str) or not checkpoints or reference is None:
        raise InputError("Give CHECKPOINT and --reference SOURCE, the model that it was made from.")
    if len(checkpoints) > 1 and (config.endpoint is not None or config.save_logits is not None):
        flag = "--save-logits" if config.endpoint is None else "--endpoint"
        raise InputError(f"{flag} takes one checkpoint at a time.")
    reports = ReportFiles(config)
    baselines = Baselines.of(config.gates)
    if reference is None:
        comparison = _compare_saved(config, baselines, progress)
    else:
        comparison = _compare(config, checkpoints, reference, baselines, progress)
    reports.write(comparison)
    return comparison


def _compare(
    config: EvalConfig, names: Sequence[File], reference: File, baselines: Baselines | None, progress: Progress
) -> Comparison:
    device = resolve_device(config.device)  # before any download
    if config.save_logits is not None:
        check_destination(Path(config.save_logits).expanduser())
    server = None if config.endpoint is None else Server(config.endpoint, config.endpoint_model)
    candidates = Candidates(names, reference)
    with ExitStack() as stack:
        launched = ALONE
        if config.uses_runtime:
            from mlaquant.runtime.session import check_options  # they bring in the runtime's kernels
            from mlaquant.runtime.worker import join_torchrun

            launched = stack.enter_context(join_torchrun(device))
        for index, checkpoint in candidates.readable.items():  # before the reference spends minutes on its replies
            with candidates.attempt(index):
                require_same_model(checkpoint, candidates.reference)
                if config.uses_runtime:  # a pruned release may have dropped the MTP layer that --draft asks for
                    check_options(checkpoint, config.part(RuntimeConfig), launched)
        inputs = EvalInputs(config, candidates.reference, baselines, progress, launched)
        validators = {
            index: Validator(inputs, candidates.names[index], checkpoint, baselines, server)
            for index, checkpoint in candidates.readable.items()
        }
        measured = {}
        for index, validator in validators.items():
            if len(names) > 1:  # the warnings that follow name no checkpoint
                log.info("Measuring %s", printable(str(candidates.names[index])))
            with candidates.attempt(index):
                measured[index] = replace(validator.run(progress), engines=candidates.engines(index))
        return Comparison.of(candidates.reference, [measured.get(i) or candidates.failed(i) for i in range(len(names))])


def _compare_saved(config: EvalConfig, baselines: Baselines | None, progress: Progress) -> Comparison:
    """Compare a server with the answers in a logits file."""
    assert config.load_logits is not None and config.endpoint is not None
    saved = SavedLogits.load(Path(config.load_logits).expanduser())
    server = Server(config.endpoint, config.endpoint_model)
    server.require_context(max(len(x.prompt) + len(x.reference.tokens) for x in saved.passages))
    result, shape = saved.validation, (saved.validation.samples, saved.validation.seq_len)
    baseline = baselines.choose(server.model, result.text_digest, shape) if baselines else None
    saved = replace(saved, validation=judge(result, config.gates, baseline))
    result = compare_server(saved, server, config.max_distance, progress)
    return Comparison.of(None, [Candidate(name=server.model, validation=result)])
