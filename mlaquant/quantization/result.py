"""What a quantization job did."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median_low
from typing import TYPE_CHECKING, Any

from mlaquant.checkpoint.files import EXPERT_LOAD
from mlaquant.checkpoint.manifest import Manifest
from mlaquant.engines import Verdict
from mlaquant.engines.findings import CheckResult
from mlaquant.eval.results import Validation
from mlaquant.formats.mix import MixRow
from mlaquant.formats.registry import FORMATS
from mlaquant.quantization.conversion import Converted
from mlaquant.quantization.fit import Fit
from mlaquant.quantization.plan import Plan
from mlaquant.transforms.rename.configs import RewriteReport
from mlaquant.transforms.split.split import SplitResult

if TYPE_CHECKING:  # it brings in the Hub's client
    from mlaquant.hub.push import PushResult


@dataclass(frozen=True)
class LeftAlone:
    """Tensors of one kind that were copied bit for bit."""

    what: str
    why: str
    tensors: int
    bytes: int
    example: str


@dataclass(frozen=True)
class CalibrationSummary:
    samples: int
    seq_len: int
    fewest_expert_tokens: int
    median_expert_tokens: int
    expert_load_file: str
    """It has the tokens of every expert."""


@dataclass(frozen=True, kw_only=True)
class QuantizeResult:
    output: str
    recipe: dict[str, Any]
    method_reason: str = ""
    """Why the job has this method and amount of text. It is empty where the settings say it all."""
    source_bytes: int
    output_bytes: int
    bits_per_weight: float
    """Over the whole model."""
    bits_per_quantized_weight: float
    """Over the quantized matrices, scales included."""
    quantized_matrices: int
    rest_matrices: int
    """Those that --rest turned into FP8 or BF16."""
    calibration: CalibrationSummary | None
    left_alone: list[LeftAlone]
    files_left_out: dict[str, str]
    fallbacks: dict[str, int]
    engines: dict[str, Verdict]
    warnings: list[str]
    resumed_layers: int
    experts_per_rank: list[int]
    """How many routed experts each process quantized in this run."""
    nothing_to_do: bool
    device: str
    seconds: float
    """Spent writing; downloading and validating are not counted."""
    validation: Validation | None = None
    renamed: RewriteReport | None = None
    split: SplitResult | None = None
    """None too where a gate failed."""
    carried_matrices: int = 0
    """Of the quantized matrices, those that keep the source's 4-bit codes."""
    decoded_matrices: int = 0
    """Quantized matrices of the source that became BF16."""
    mix: list[MixRow] = field(default_factory=list)
    """The formats by part and layer, if the recipe has a `layer_format`."""
    fit: Fit | None = None
    """What --fit or --max-size chose."""
    check: CheckResult | None = None
    """Of the written files; None on torchrun's other ranks."""
    push: "PushResult | None" = None
    """None too where the check or a gate failed."""

    @property
    def passed(self) -> bool:
        return all(step.passed for step in (self.check, self.validation) if step)


def _calibration(manifest: Manifest, folder: Path) -> CalibrationSummary | None:
    if not (data := manifest.calibration):
        return None
    counts = sorted(count for stage in manifest.stages.values() for count in stage.expert_tokens or ()) or [0]
    return CalibrationSummary(
        data["samples"], data["seq_len"], counts[0], median_low(counts), str(folder / EXPERT_LOAD)
    )


def summarize(plan: Plan, done: Converted, folder: Path, device: str, seconds: float) -> QuantizeResult:
    source, stages = plan.conversion.source, plan.conversion.stages
    kinds, on_disk = defaultdict(list), source.architecture.family.naming.on_disk
    for name, (role, reason) in plan.kept.items():
        kinds[str(role), reason].append(name)
    left_alone = [
        LeftAlone(what, why, len(names), sum(source.weights[name].nbytes for name in names), on_disk(names[0]))
        for (what, why), names in kinds.items()
    ]
    matrices = [matrix for step in plan.quantized for matrix in step.matrices.values()]
    packed_bytes = sum(spec.nbytes for step in plan.quantized for spec in step.writes)
    written = {spec.name for stage in done.written for step in stage.steps for spec in step.writes}
    experts = {
        module.rpartition(".")[0]
        for step in plan.quantized
        if on_disk(step.writes[0].name) in written
        for module in step.matrices
        if source.architecture.family.experts + "." in module
    }
    parameters = sum(weight.numel for weight in source.weights.values())
    fallbacks = sum((Counter(stage.fallbacks) for stage in done.manifest.stages.values()), Counter[str]())
    kinds_again = [format.rounded_again for format in FORMATS]
    again = [f"Double rounding: {fallbacks[kind]:,} {kind}" for kind in sorted(kinds_again) if fallbacks[kind]]
    return QuantizeResult(
        output=str(folder),
        recipe=plan.conversion.recipe,
        source_bytes=source.nbytes,
        output_bytes=done.output_bytes,
        bits_per_weight=8 * sum(stage.written_bytes for stage in stages) / parameters,
        bits_per_quantized_weight=8 * packed_bytes / sum(matrix.numel for matrix in matrices),
        quantized_matrices=len(matrices),
        rest_matrices=plan.rest_matrices,
        calibration=_calibration(done.manifest, folder),
        left_alone=sorted(left_alone, key=lambda kind: -kind.bytes),
        files_left_out=done.left_out,
        fallbacks=dict(fallbacks),
        engines=plan.engines,
        warnings=plan.warnings + again,
        resumed_layers=done.resumed_layers,
        experts_per_rank=[len(experts)],
        nothing_to_do=done.nothing_to_do,
        device=device,
        seconds=seconds,
        carried_matrices=plan.carried_matrices,
        mix=list(plan.conversion.mix),
        decoded_matrices=plan.decoded_matrices,
    )
