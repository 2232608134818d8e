"""Measuring what a checkpoint lost, from the files on disk."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from mlaquant.checkpoint.layouts import Packed
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.reader import Checkpoint, open_checkpoint
from mlaquant.checkpoint.transfer import Lane
from mlaquant.checkpoint.weights import module_of
from mlaquant.devices import resolve_device
from mlaquant.errors import InputError, first_of
from mlaquant.evaluate import sinks
from mlaquant.evaluate.compare import compare
from mlaquant.evaluate.metrics import Validation
from mlaquant.evaluate.record import Record
from mlaquant.progress import Progress, log
from mlaquant.stream.model import StreamedModel
from mlaquant.stream.overlap import OVERLAP_WARNING, shared_share
from mlaquant.stream.text import Source, Windows, load_windows


def validate(
    checkpoint: str | os.PathLike[str],
    reference: str | os.PathLike[str],
    *,
    text: Source | Sequence[Source] | None = None,
    column: str | None = None,
    seed: int = 0,
    samples: int | None = None,
    seq_len: int | None = None,
    max_kl: float | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> Validation:
    """Compare a checkpoint with the model that it was made from. A failed gate sets `passed` to False."""
    check_gate(max_kl)
    where, locations = resolve_device(device), (locate(checkpoint), locate(reference))
    quantized, original = map(open_checkpoint, locations)
    windows = load_windows(original, text, samples, seq_len, trust_remote_code, column=column, seed=seed)
    return measure(quantized, original, windows, max_kl, where, progress or Progress())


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
    recorded = result = record.find() if reuse else None
    if result is None:
        _require_same_model(checkpoint, reference)
        original, model = StreamedModel(reference, device), StreamedModel(checkpoint, device)
        warnings = model.rounding.caveats + _caveats(checkpoint, reference, windows)
        for warning in warnings:
            log.warning("%s", warning)
        tally = compare(original, model, windows.ids, progress)
        if tally.sink_layer is not None and tally.lost_sinks and tally.lost_sinks > sinks.TOLERATED:
            warnings.append(sinks.advice(tally.lost_sinks, tally.sink_layer))
            log.warning("%s", warnings[-1])
        result = tally.result(windows.ids.shape[1], windows.smoke_test, warnings)
        result = replace(result, simulated=model.rounding.simulated)
    result = replace(result, max_kl=max_kl, passed=max_kl is None or result.kl <= max_kl)
    if result != recorded:
        record.save(result)
    return result


def _require_same_model(checkpoint: Checkpoint, reference: Checkpoint) -> None:
    def sizes(model: Checkpoint) -> dict[str, object]:
        numbers = {key: getattr(model.architecture, key) for key in ("layers", "hidden", "heads", "experts")}
        return numbers | {"vocab_size": model.config.get("vocab_size")}

    for key, expected in sizes(reference).items():
        if (got := sizes(checkpoint)[key]) != expected:
            raise InputError(
                f"{checkpoint.location.name} was not made from {reference.location.name}: their configs differ "
                f"in '{key}' ({got} and {expected}). Give its source as --reference."
            )


def _caveats(checkpoint: Checkpoint, reference: Checkpoint, windows: Windows) -> list[str]:
    """Ways in which an engine's answers, on new text, will differ from those measured here."""
    caveats, manifest = [], Manifest.load(checkpoint.location.folder)
    share = shared_share(manifest.calibration["sketch"], windows.ids) if manifest and manifest.calibration else 0
    if share >= OVERLAP_WARNING:
        caveats.append(
            f"About {share:.0%} of this text was in the calibration data, so the loss looks smaller than it is. "
            "Validate on other text"
        )
    if any(isinstance(weight, Packed) for weight in reference.weights.values()):
        caveats.append("The reference is quantized too, so this is not the loss against an unquantized model")
    if unequal := _unequal_global_scales(checkpoint):
        caveats.append(
            f"The matrices of {first_of(unequal)} have unequal global scales. Engines keep one for each fused "
            "group, so they will lose more than is measured here"
        )
    return caveats


def _unequal_global_scales(checkpoint: Checkpoint) -> list[str]:
    lane, groups = Lane(torch.device("cpu")), defaultdict(set)
    for name, weight in checkpoint.weights.items():
        if isinstance(weight, Packed) and weight.format == "nvfp4":
            (scale,) = weight.others.values()
            groups[checkpoint.architecture.fused_group(module_of(name))].add(float(lane.load(scale)))
    return [group for group, scales in groups.items() if len(scales) > 1]
