"""The teacher-forced comparison of a checkpoint with its reference, and the warnings that go with it."""

from dataclasses import fields, replace
from typing import Literal

import torch

from mlaquant.checkpoint.manifest import Manifest, SourceIdentity
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.data.overlap import MAX_OVERLAP, distinct_tokens, shared_share
from mlaquant.data.sequences import Sequences
from mlaquant.eval.equivalence.configs import config_fault
from mlaquant.eval.equivalence.pruning import pruned_alike
from mlaquant.eval.equivalence.tokenizer import tokenizer_fault
from mlaquant.eval.equivalence.weights import WeightComparison, unequal_global_scales
from mlaquant.eval.inputs import EvalInputs
from mlaquant.eval.replies import pack
from mlaquant.eval.results import BuiltInFigures, Fault, Replies, Validation
from mlaquant.eval.teacher_forced import sinks
from mlaquant.eval.teacher_forced.accumulator import MetricsAccumulator
from mlaquant.eval.teacher_forced.details import DetailsCollector
from mlaquant.eval.teacher_forced.layers import SideBySide
from mlaquant.formats.layouts import Packed
from mlaquant.layerwise.model import StreamedModel
from mlaquant.utils.errors import InputError, explained
from mlaquant.utils.progress import Progress, log

ENOUGH_TOKENS, ENOUGH_SAMPLED = 100, 1000
"""A text with fewer distinct tokens is only a smoke test. Nobody has read the replies, so they need more."""


def teacher_forced(inputs: EvalInputs, checkpoint: Checkpoint, progress: Progress) -> Validation:
    """Measure both models on the same sequences, and compare their configs, tokenizers and weights."""
    reference, sequences, device, tokenizer = inputs.reference, inputs.sequences, inputs.device, inputs.tokenizer
    alike = pruned_alike(reference, checkpoint)
    kept = {layer: torch.tensor(experts, device=device) for layer, experts in alike.kept_experts.items()}
    in_config = config_fault(checkpoint, alike)
    in_tokenizer = tokenizer_fault(checkpoint, reference, sequences.ids, inputs.config.trust_remote_code)
    original = StreamedModel(reference, device, as_reference=reference.location.folder != checkpoint.location.folder)
    model = StreamedModel(checkpoint, device)
    manifest = Manifest.load(checkpoint.location.folder)
    calibration = manifest.calibration if manifest else None
    overlap = shared_share(calibration["sketch"], sequences.counted) if calibration else 0.0
    warnings = inputs.warnings + _warned(model.activation_quantizer.caveats + _caveats(alike, overlap))
    details = None if tokenizer is None else DetailsCollector(original, model, sequences.ids, tokenizer, kept)
    with explained("comparing the embeddings"):
        weights = WeightComparison(checkpoint, alike, device)
    metrics = MetricsAccumulator(sequences.scored)
    both = SideBySide(original, model, weights, details, progress, metrics, kept)
    both.run(sequences, inputs.cache_folder)
    warnings += _warned(weights.warnings)
    if metrics.sink_layer is not None and metrics.lost_sinks:
        warnings += _warned([sinks.advice(metrics.lost_sinks, metrics.sink_layer)])
    relation = _relation(checkpoint, manifest, reference) if weights.is_copy and not kept else "source"
    result = metrics.result(is_smoke_test(sequences) or relation == "rewritten", warnings)
    faults: dict[Fault, str | None] = {
        "weights": weights.fault or unequal_global_scales(checkpoint),
        "config": in_config,
        "tokenizer": in_tokenizer,
    }
    return replace(
        result,
        simulated=model.activation_quantizer.simulated,
        text_digest=sequences.digest,
        faults={name: fault for name, fault in faults.items() if fault},
        distinct_tokens=distinct_tokens(sequences.counted),
        replies=_replies(inputs, both),
        calibration_overlap=overlap,
        own_reference=relation == "copy",
        details=details.result(metrics.token_kl(), sequences.scored, sequences.may_be_quoted) if details else None,
    )


def is_smoke_test(sequences: Sequences) -> bool:
    enough = ENOUGH_TOKENS if sequences.sampled is None else ENOUGH_SAMPLED
    return sequences.smoke_test or distinct_tokens(sequences.counted) < enough


def _replies(inputs: EvalInputs, both: SideBySide) -> Replies | None:
    """Describe the replies, and measure the built-in text as well: a model's own text is the easiest for it."""
    if not inputs.built_in:
        return None
    metrics = MetricsAccumulator(inputs.built_in.scored)
    replace(both, details=None, metrics=metrics).run(inputs.built_in, inputs.cache_folder)
    result = metrics.result(smoke_test=True, warnings=[])
    return Replies(
        reference=SourceIdentity.of(inputs.reference).fingerprint,
        seed=inputs.config.seed,
        sampled_tokens=inputs.sequences.counted.numel(),
        tokens=pack(inputs.sequences),
        built_in=BuiltInFigures(**{x.name: getattr(result, x.name) for x in fields(BuiltInFigures)}),
    )


def require_same_model(checkpoint: Checkpoint, reference: Checkpoint) -> None:
    def sizes(model: Checkpoint) -> dict[str, object]:
        numbers = {key: getattr(model.architecture, key) for key in ("layers", "hidden", "heads", "experts")}
        return numbers | {"vocab_size": model.text_config.get("vocab_size")}

    for key, expected in sizes(reference).items():
        got = sizes(checkpoint)[key]
        if got != expected and (key != "experts" or checkpoint.architecture.experts > reference.architecture.experts):
            raise InputError(
                f"{checkpoint.location.name} was not made from {reference.location.name}: their configs differ "
                f"in '{key}' ({got} and {expected}). Give its source as --reference."
            )
    pruned_alike(reference, checkpoint)


def _relation(
    checkpoint: Checkpoint, manifest: Manifest | None, reference: Checkpoint
) -> Literal["source", "copy", "rewritten"]:
    """What a reference with the checkpoint's very values is to it. A source released in 4 bits has them too."""
    own, other = (SourceIdentity.of(model).fingerprint for model in (checkpoint, reference))
    if manifest and manifest.command == "quantize":
        is_source = manifest.source.fingerprint == other and reference.location.folder != checkpoint.location.folder
        return "source" if is_source else "copy"
    if own == other:
        return "copy"
    return "rewritten" if Manifest.load(reference.location.folder) else "source"


def _caveats(reference: Checkpoint, overlap: float) -> list[str]:
    """Ways in which the loss on new text, against the original model, will differ from the one measured here."""
    caveats = []
    if overlap >= MAX_OVERLAP:
        caveats.append(
            f"About {overlap:.0%} of this text was in the calibration data, so the loss looks smaller than it is. "
            "Validate on other text"
        )
    if any(isinstance(weight, Packed) for weight in reference.weights.values()):
        caveats.append("The reference is quantized too, so this is not the loss against an unquantized model")
    if reference.parent:
        caveats.append(
            f"The checkpoint is pruned, to {reference.architecture.experts} of {reference.parent.architecture.experts} "
            "experts. It may have lost far more on other kinds of text, and on tasks that need rare knowledge"
        )
    return caveats


def _warned(warnings: list[str]) -> list[str]:
    for warning in warnings:
        log.warning("%s", warning)
    return warnings
