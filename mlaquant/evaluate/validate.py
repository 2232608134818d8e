"""Measuring what a checkpoint lost, from the files on disk."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.split_reader import is_split_root, open_model
from mlaquant.devices import resolve_device
from mlaquant.errors import InputError
from mlaquant.evaluate.logits_file import SavedLogits, check_destination
from mlaquant.evaluate.metrics import Validation
from mlaquant.evaluate.one_pass import one_pass
from mlaquant.evaluate.record import Record
from mlaquant.progress import Progress
from mlaquant.stream.text import Source, Windows, load_windows


def validate(
    checkpoint: str | os.PathLike[str] | None = None,
    reference: str | os.PathLike[str] | None = None,
    *,
    text: Source | Sequence[Source] | None = None,
    column: str | None = None,
    seed: int = 0,
    samples: int | None = None,
    seq_len: int | None = None,
    max_kl: float | None = None,
    decode: bool = False,
    decode_samples: int | None = None,
    decode_tokens: int | None = None,
    tasks: bool | Source | Sequence[Source] = False,
    task_samples: int | None = None,
    task_max_tokens: int | None = None,
    save_logits: str | os.PathLike[str] | None = None,
    load_logits: str | os.PathLike[str] | None = None,
    endpoint: str | None = None,
    endpoint_model: str | None = None,
    max_distance: float | None = None,
    draft: str | os.PathLike[str] | None = None,
    draft_tokens: int | None = None,
    context_parallel: int | None = None,
    gpu_experts: int | None = None,
    batch_size: int | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> Validation:
    """Compare a checkpoint with the model that it was made from. A failed gate sets `passed` to False.

    `tasks=True` means the built-in tasks. `load_logits` takes the place of both models, for an `endpoint`.
    """
    progress = progress or Progress()
    decode = decode or any(x is not None for x in (draft, save_logits, endpoint))
    steps = _given(decode_samples=decode_samples, decode_tokens=decode_tokens)
    problems = _given(task_samples=task_samples, task_max_tokens=task_max_tokens)
    sizes = _given(draft_tokens=draft_tokens, context_parallel=context_parallel, batch_size=batch_size)
    options = sizes | _given(draft=None if draft is None else os.fspath(draft), gpu_experts=gpu_experts)
    _check_numbers(steps | problems | sizes, max_kl, max_distance)
    _refuse(steps, not decode, "needs --decode")
    _refuse(problems, not tasks, "needs --tasks")
    _refuse(options, not decode and not tasks, "needs --decode or --tasks")
    serving = _given(load_logits=load_logits, endpoint_model=endpoint_model, max_distance=max_distance)
    _refuse(serving, endpoint is None, "needs --endpoint")

    if load_logits is not None and endpoint is not None:
        if checkpoint is not None or reference is not None:
            raise InputError("--load-logits takes the place of CHECKPOINT and --reference. Leave them out.")
        unused = _given(text=text, column=column, samples=samples, seq_len=seq_len, save_logits=save_logits)
        unused |= steps | options | _given(tasks=tasks or None, seed=seed or None)
        _refuse(unused, True, "has no effect with --load-logits, which loads no model")
        return _compare_saved(Path(load_logits).expanduser(), endpoint, endpoint_model, max_kl, max_distance, progress)
    if checkpoint is None or reference is None:
        raise InputError("Give CHECKPOINT and --reference SOURCE, the model that it was made from.")

    if destination := None if save_logits is None else Path(save_logits).expanduser():
        check_destination(destination)
    server = None
    if endpoint is not None:
        from mlaquant.evaluate.endpoint import compare_server
        from mlaquant.evaluate.server import Server

        server = Server(endpoint, endpoint_model)
    where = resolve_device(device)
    for name in (checkpoint, reference):  # a mistake in either must not wait for the other's download
        if not is_split_root(name):
            locate(name)
    quantized, original = open_model(checkpoint), open_model(reference)
    windows = load_windows(original, text, samples, seq_len, trust_remote_code, column=column, seed=seed)
    if not decode and not tasks:
        return measure(quantized, original, windows, max_kl, where, progress)

    from mlaquant.evaluate.trials import Trials, Wanted  # these bring in the runtime's kernels
    from mlaquant.runtime.session import Options

    wanted = Wanted(decode=decode, tasks=tasks, seed=seed, **steps, **problems)
    trials = Trials(quantized, original, windows, wanted, Options(**options), where, trust_remote_code)
    if server and trials.prompts:
        server.require_context(max(map(len, trials.prompts.ids)) + trials.prompts.steps)
    record = Record(quantized, original, windows)
    saved = trials.run(one_pass(quantized, original, windows, where, progress).gated(max_kl), progress)
    record.save(saved.validation)
    if destination:
        saved.save(destination)
    return compare_server(saved, server, max_kl, max_distance, progress) if server else saved.validation


def check_gate(max_kl: float | None) -> None:
    if max_kl is not None and not 0 <= max_kl < float("inf"):
        raise InputError(f"--max-kl must be a finite number, 0 or more, not {max_kl}.")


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
    result = (recorded or one_pass(checkpoint, reference, windows, device, progress)).gated(max_kl)
    record.save(result)
    return result


def _compare_saved(
    path: Path, url: str, model: str | None, max_kl: float | None, max_distance: float | None, progress: Progress
) -> Validation:
    from mlaquant.evaluate.endpoint import compare_server
    from mlaquant.evaluate.server import Server

    saved, server = SavedLogits.load(path), Server(url, model)
    server.require_context(max(len(x.prompt) + len(x.reference.tokens) for x in saved.passages))
    return compare_server(saved, server, max_kl, max_distance, progress)


def _given(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def _check_numbers(counts: dict[str, int], max_kl: float | None, max_distance: float | None) -> None:
    check_gate(max_kl)
    _refuse({name: count for name, count in counts.items() if count < 1}, True, "must be at least 1")
    if max_distance is not None and not 0 <= max_distance <= 1:
        raise InputError(f"--max-distance must be from 0 to 1, not {max_distance}.")


def _refuse(settings: dict[str, Any], condition: bool, reason: str) -> None:
    if settings and condition:
        raise InputError(f"--{next(iter(settings)).replace('_', '-')} {reason}.")
