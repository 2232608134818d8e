"""The ids of all rules, and `check`'s report: faults that are alike become one finding, with a severity."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from mlaquant.utils.engine_names import ENGINES, SERVERS
from mlaquant.utils.faults import Fault

if TYPE_CHECKING:
    from mlaquant.engines.judge import Verdict

LIMITS = (
    "split-placement",
    "tensor-parallel",
    "expert-parallel",
    "eplb",
    "moe-kernel",
    "shared-experts",
    "absorbed-attention",
    "fp8-blocks",
    "kv-cache",
    "mtp-quantized",
    "family-class",
    *(engine for engine in ENGINES if engine not in SERVERS),
)
"""The rules about what an engine can do with a sound checkpoint. Their findings make up the engines' verdicts."""
RULES = (
    "config-invalid",
    "index-invalid",
    "index-mismatch",
    "file-changed",
    "file-encoding",
    "tokenizer-missing",
    "shard-missing",
    "shard-damaged",
    "shard-unlisted",
    "tensor-duplicate",
    "adapter-unmerged",
    "tensor-names",
    "config-stale",
    "split-coverage",
    "family-unknown",
    "format-unknown",
    "config-architectures",
    "config-layer-freq",
    "config-routing",
    "config-pad-token",
    "config-rope",
    "config-sparse-attention",
    "quant-config",
    "modelopt-configs",
    "layer-kind",
    "tensor-missing",
    "expert-missing",
    "tensor-unexpected",
    "tensor-shape",
    "tensor-dtype",
    "matrix-malformed",
    "mtp-missing",
    "mtp-undeclared",
    "fused-format",
    "never-quantized",
    "ignore-list",
    "mtp-ignore",
    "format-mismatch",
    "input-scale",
    "kv-scale",
    "scale-finite",
    "scale-range",
    "scale-subnormal",
    "fused-scale",
    "weight-finite",
    "head-tied",
    "weight-zero",
    *LIMITS,
)
"""Every id, in the order of the report. Scripts depend on them: add, but do not rename."""
_EXAMPLES = 5


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Literal["error", "warning"]
    subject: str
    """The tensor, module, key or file of the first case."""
    detail: str
    """What was seen there."""
    engines: list[str]
    effect: str
    fix: str
    count: int
    examples: list[str]
    """The first few subjects."""


@dataclass(frozen=True)
class CheckResult:
    checkpoint: str
    passed: bool
    errors: int
    warnings: int
    findings: list[Finding]
    engines: dict[str, bool]
    """For each engine asked about, whether no rule stands against it."""
    verdicts: "dict[str, Verdict]"
    """For every engine, with its reasons and its command."""
    tensors: int
    decoded: int
    """How many matrices had their 4-bit codes read."""
    bytes_read: int
    """Of headers and tensors."""
    not_checked: list[str]


def fold(faults: Iterable[Fault], targets: Sequence[str]) -> list[Finding]:
    """Errors first. With no target, a fault is an error only if it stops both vLLM and SGLang.

    Their limits count together. With no target, limits that stop neither are left to the verdicts.
    """
    alike: dict[tuple[object, ...], list[Fault]] = defaultdict(list)
    limited: set[str] = set()
    for fault in faults:
        if fault.rule in LIMITS and not targets:
            if not fault.blocks or set(SERVERS).isdisjoint(fault.engines):
                continue
            limited.update(fault.engines)
        alike[fault.rule, fault.effect, fault.fix, fault.engines, fault.blocks].append(fault)
    findings = []
    for cases in alike.values():
        first, subjects = cases[0], list(dict.fromkeys(case.subject for case in cases))
        if affected := [engine for engine in targets or ENGINES if engine in first.engines]:
            stopped = limited if first.rule in LIMITS else set(affected)
            fatal = first.stops(targets) and (bool(targets) or set(SERVERS) <= stopped)
            findings.append(
                Finding(
                    first.rule,
                    "error" if fatal else "warning",
                    first.subject,
                    first.detail,
                    affected,
                    first.effect,
                    first.fix,
                    len(subjects),
                    subjects[:_EXAMPLES],
                )
            )
    return sorted(findings, key=lambda finding: (finding.severity, RULES.index(finding.rule)))
