"""Measuring what checkpoints lost, from the files on disk."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import Checkpoint, open_checkpoint, read_config
from mlaquant.checkpoint.split_reader import is_split_root, open_model
from mlaquant.devices import resolve_device
from mlaquant.errors import CheckFailed, InputError
from mlaquant.evaluate.baseline import Baselines
from mlaquant.evaluate.cache import Cache
from mlaquant.evaluate.comparison import Candidate, Comparison, names_of, recipe_of
from mlaquant.evaluate.judging import judge, require_tasks
from mlaquant.evaluate.logits_file import SavedLogits, check_destination
from mlaquant.evaluate.metrics import Validation
from mlaquant.evaluate.one_pass import one_pass, require_same_model
from mlaquant.evaluate.record import Record
from mlaquant.evaluate.report.files import Outputs
from mlaquant.evaluate.reports import GateResult
from mlaquant.evaluate.request import PROBLEMS, RUNTIME, STEPS, File, Request
from mlaquant.families import FAMILY_KEY
from mlaquant.gates import Gates
from mlaquant.progress import Progress
from mlaquant.stream.text import Source, Windows, load_windows
from mlaquant.stream.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from mlaquant.evaluate.server import Server
    from mlaquant.evaluate.trials import Trials


def validate(
    checkpoint: File | None = None,
    reference: File | None = None,
    *,
    text: Source | Sequence[Source] | None = None,
    column: str | None = None,
    seed: int = 0,
    samples: int | None = None,
    seq_len: int | None = None,
    max_kl: float | None = None,
    gates: Gates | Mapping[str, Any] | None = None,
    decode: bool = False,
    decode_samples: int | None = None,
    decode_tokens: int | None = None,
    tasks: bool | Source | Sequence[Source] = False,
    task_samples: int | None = None,
    task_max_tokens: int | None = None,
    save_logits: File | None = None,
    load_logits: File | None = None,
    endpoint: str | None = None,
    endpoint_model: str | None = None,
    max_distance: float | None = None,
    draft: File | None = None,
    draft_tokens: int | None = None,
    context_parallel: int | None = None,
    gpu_experts: int | None = None,
    batch_size: int | None = None,
    report: File | None = None,
    junit: File | None = None,
    summary: File | None = None,
    cache: bool | File = True,
    device: str = "auto",
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> Validation:
    """Compare a checkpoint with the model that it was made from. A failed gate sets `passed` to False.

    `tasks=True` means the built-in tasks. `load_logits` takes the place of both models, for an `endpoint`.
    `cache` is a folder for the reference's results, True for the usual one, or False.
    """
    options = {name: value for name, value in locals().items() if name not in ("checkpoint", "reference")}
    (only,) = validate_all([] if checkpoint is None else [checkpoint], reference, **options).checkpoints
    if not only.validation:
        raise CheckFailed(only.error)
    return only.validation


def validate_all(
    checkpoints: Sequence[File], reference: File | None, *, progress: Progress | None = None, **options: Any
) -> Comparison:
    """`validate` for several checkpoints, with its options. One that gives NaN fails, and the others go on."""
    request, progress = Request.of(**options), progress or Progress()
    if request.load_logits is not None:
        if checkpoints or reference is not None:
            raise InputError("--load-logits takes the place of CHECKPOINT and --reference. Leave them out.")
        request.check_without_models()
    elif isinstance(checkpoints, str) or not checkpoints or reference is None:
        raise InputError("Give CHECKPOINT and --reference SOURCE, the model that it was made from.")
    if len(checkpoints) > 1:
        request.refuse(("endpoint", "save_logits"), "takes one checkpoint at a time")
    outputs = Outputs.of(request)
    baselines = Baselines.load(Path(request.gates.baseline).expanduser()) if request.gates.baseline else None
    if reference is None:
        comparison = _compare_saved(request, baselines, progress)
    else:
        comparison = _Run(request, checkpoints, reference, baselines).measure(progress)
    outputs.write(comparison)
    return comparison


@dataclass(frozen=True)
class _Subject:
    name: str
    checkpoint: Checkpoint
    baseline: Validation | None
    trials: Trials | None


class _Run:
    """Making one checks every checkpoint, file and gate, and runs no model."""

    def __init__(self, request: Request, names: Sequence[File], reference: File, baselines: Baselines | None) -> None:
        self._request, self._cache, self._device = request, Cache.of(request.cache), resolve_device(request.device)
        self._logits = None if request.save_logits is None else Path(request.save_logits).expanduser()
        if self._logits:
            check_destination(self._logits)
        self._server = None if request.endpoint is None else _server(request)
        checkpoints, self._reference = _open(names, reference)
        text = request.text, request.samples, request.seq_len, request.trust_remote_code
        self._windows = load_windows(self._reference, *text, column=request.column, seed=request.seed)
        self._tokenizer = load_tokenizer(self._reference, request.trust_remote_code) if request.report else None
        self._subjects, (count, length) = [], self._windows.ids.shape
        for name, checkpoint in zip(names_of(checkpoints), checkpoints, strict=True):
            require_same_model(checkpoint, self._reference)
            baseline = baselines.choose(name, self._windows.digest, (count, length)) if baselines else None
            trials = self._trials(checkpoint) if request.decode or request.tasks else None
            self._subjects.append(_Subject(name, checkpoint, baseline, trials))

    def measure(self, progress: Progress) -> Comparison:
        return Comparison.of(self._reference, [self._candidate(subject, progress) for subject in self._subjects])

    def _trials(self, checkpoint: Checkpoint) -> Trials:
        from mlaquant.evaluate.trials import Trials, Wanted  # these bring in the runtime's kernels
        from mlaquant.runtime.session import Options

        request = self._request
        wanted = Wanted(
            decode=request.decode, tasks=request.tasks, seed=request.seed, **request.given(*STEPS, *PROBLEMS)
        )
        options, trust = Options(**request.given(*RUNTIME)), request.trust_remote_code
        trials = Trials(checkpoint, self._reference, self._windows, wanted, options, self._device, trust)
        require_tasks(request.gates, trials.task_names)
        if self._server and trials.prompts:
            self._server.require_context(max(map(len, trials.prompts.ids)) + trials.prompts.steps)
        return trials

    def _candidate(self, subject: _Subject, progress: Progress) -> Candidate:
        checkpoint, reference, windows = subject.checkpoint, self._reference, self._windows
        candidate = Candidate(name=subject.name, bytes=checkpoint.nbytes, recipe=recipe_of(checkpoint))
        record = Record(checkpoint, reference, windows)
        try:
            result = one_pass(checkpoint, reference, windows, self._device, progress, self._cache, self._tokenizer)
            saved = subject.trials.run(result, progress, self._cache) if subject.trials else SavedLogits(result, [], {})
        except CheckFailed as error:
            record.save_verdict([GateResult.not_finite(str(error))])
            return replace(candidate, error=str(error))
        saved = replace(saved, validation=judge(saved.validation, self._request.gates, subject.baseline))
        record.save(saved.validation)
        if self._logits:
            saved.save(self._logits)
        result = _with_server(saved, self._server, self._request, progress) if self._server else saved.validation
        return replace(candidate, validation=result)


def _open(names: Sequence[File], reference: File) -> tuple[list[Checkpoint], Checkpoint]:
    """A mistake in one must not wait for another's download."""
    for name in names:
        if not is_split_root(name):
            read_config(locate(name))[1].family.require_runnable()
    location = None if is_split_root(reference) else locate(reference)
    checkpoints = [open_model(name) for name in names]
    described = checkpoints[0].config.get(FAMILY_KEY)
    return checkpoints, open_checkpoint(location, described) if location else open_model(reference)


def check_gate(max_kl: float | None) -> None:
    Gates(max_kl=max_kl)


def measure(
    checkpoint: Checkpoint,
    reference: Checkpoint,
    windows: Windows,
    max_kl: float | None,
    device: torch.device,
    progress: Progress,
    *,
    reuse: bool = False,
) -> Validation:
    """Validate on given windows. With `reuse`, a result recorded for the same files and tokens will do."""
    record = Record(checkpoint, reference, windows)
    recorded = record.find() if reuse else None
    try:
        result = recorded or one_pass(checkpoint, reference, windows, device, progress, Cache.of())
    except CheckFailed as error:
        record.save_verdict([GateResult.not_finite(str(error))])
        raise
    result = judge(result, Gates(max_kl=max_kl))
    if result == recorded:
        record.save_verdict(result.gates)
    else:
        record.save(result)
    return result


def _compare_saved(request: Request, baselines: Baselines | None, progress: Progress) -> Comparison:
    saved, server = SavedLogits.load(Path(request.load_logits or "").expanduser()), _server(request)
    server.require_context(max(len(x.prompt) + len(x.reference.tokens) for x in saved.passages))
    result = saved.validation
    baseline = (
        baselines.choose(server.model, result.text_digest, (result.samples, result.seq_len)) if baselines else None
    )
    result = _with_server(replace(saved, validation=judge(result, request.gates, baseline)), server, request, progress)
    return Comparison.of(None, [Candidate(name=server.model, validation=result)])


def _server(request: Request) -> Server:
    from mlaquant.evaluate.server import Server

    return Server(request.endpoint or "", request.endpoint_model)


def _with_server(saved: SavedLogits, server: Server, request: Request, progress: Progress) -> Validation:
    from mlaquant.evaluate.endpoint import compare_server

    return compare_server(saved, server, request.max_distance, progress)
