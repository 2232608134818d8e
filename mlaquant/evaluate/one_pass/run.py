"""The one-pass comparison of a checkpoint with its reference, and the warnings that go with it."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from mlaquant.checkpoint.layouts import Packed
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.transfer import Lane
from mlaquant.checkpoint.weights import module_of
from mlaquant.errors import InputError, first_of
from mlaquant.evaluate.cache import Cache
from mlaquant.evaluate.metrics import Validation
from mlaquant.evaluate.one_pass import sinks
from mlaquant.evaluate.one_pass.details import Inspector
from mlaquant.evaluate.one_pass.layers import compare
from mlaquant.progress import Progress, log
from mlaquant.stream.model import StreamedModel
from mlaquant.stream.overlap import OVERLAP_WARNING, shared_share
from mlaquant.stream.text import Windows


def one_pass(
    checkpoint: Checkpoint,
    reference: Checkpoint,
    windows: Windows,
    device: torch.device,
    progress: Progress,
    cache: Cache,
    tokenizer: Any = None,
) -> Validation:
    """With a tokenizer to spell the passages, it measures a report's `details` too."""
    require_same_model(checkpoint, reference)
    original = StreamedModel(reference, device, as_reference=reference.location.folder != checkpoint.location.folder)
    model = StreamedModel(checkpoint, device)
    warnings = model.rounding.caveats + _caveats(checkpoint, reference, windows)
    for warning in warnings:
        log.warning("%s", warning)
    inspector = None if tokenizer is None else Inspector(original, model, windows.ids, tokenizer)
    tally = compare(original, model, windows, progress, cache, inspector)
    if tally.sink_layer is not None and tally.lost_sinks:
        warnings.append(sinks.advice(tally.lost_sinks, tally.sink_layer))
        log.warning("%s", warnings[-1])
    result = tally.result(windows.ids.shape[1], windows.smoke_test, warnings)
    details = inspector.result(tally.token_kl(result.seq_len)) if inspector else None
    return replace(result, simulated=model.rounding.simulated, text_digest=windows.digest, details=details)


def require_same_model(checkpoint: Checkpoint, reference: Checkpoint) -> None:
    def sizes(model: Checkpoint) -> dict[str, object]:
        numbers = {key: getattr(model.architecture, key) for key in ("layers", "hidden", "heads", "experts")}
        return numbers | {"vocab_size": model.text_config.get("vocab_size")}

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
