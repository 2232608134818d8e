"""What each engine needs in order to load a checkpoint. `plan`, `quantize` and `check` all ask here."""

from mlaquant.engines.deployment import ENGINES, KTRANSFORMERS, SERVERS, SGLANG, TRANSFORMERS, VLLM, Deployment
from mlaquant.engines.judging import Verdict, require_target, verdicts
from mlaquant.engines.rules import RULES, findings

__all__ = [
    "ENGINES",
    "KTRANSFORMERS",
    "RULES",
    "SERVERS",
    "SGLANG",
    "TRANSFORMERS",
    "VLLM",
    "Deployment",
    "Verdict",
    "findings",
    "require_target",
    "verdicts",
]
