"""Quantize MLA and MoE checkpoints to NVFP4 or INT4, and measure what was lost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mlaquant.errors import CheckFailed, InputError, MlaquantError, ResourceError
from mlaquant.gates import Gates
from mlaquant.progress import Progress
from mlaquant.recipe import Recipe, load_recipe
from mlaquant.version import VERSION as __version__

if TYPE_CHECKING:
    from mlaquant.convert.dequantize import DequantizeResult, dequantize
    from mlaquant.deploy.check.findings import CheckResult
    from mlaquant.deploy.check.run import check
    from mlaquant.deploy.merge import MergeResult, merge
    from mlaquant.deploy.push.run import PushResult, check_push, push
    from mlaquant.deploy.rename.configs import RewriteReport
    from mlaquant.deploy.rename.run import RenameResult, rename
    from mlaquant.deploy.split.run import SplitResult, split
    from mlaquant.evaluate.comparison import Comparison
    from mlaquant.evaluate.metrics import Validation
    from mlaquant.evaluate.validate import validate, validate_all
    from mlaquant.forecast.result import PlanResult
    from mlaquant.forecast.run import plan
    from mlaquant.job import quantize
    from mlaquant.runtime.generate import Generation, generate
    from mlaquant.summary import QuantizeResult

__all__ = [
    "CheckFailed",
    "CheckResult",
    "Comparison",
    "DequantizeResult",
    "Gates",
    "Generation",
    "InputError",
    "MergeResult",
    "MlaquantError",
    "PlanResult",
    "Progress",
    "PushResult",
    "QuantizeResult",
    "Recipe",
    "RenameResult",
    "ResourceError",
    "RewriteReport",
    "SplitResult",
    "Validation",
    "__version__",
    "check",
    "check_push",
    "dequantize",
    "generate",
    "load_recipe",
    "merge",
    "plan",
    "push",
    "quantize",
    "rename",
    "split",
    "validate",
    "validate_all",
]

# These bring in torch, so they are imported on first use.
_HOMES = {
    "CheckResult": "deploy.check.findings",
    "Comparison": "evaluate.comparison",
    "DequantizeResult": "convert.dequantize",
    "Generation": "runtime.generate",
    "MergeResult": "deploy.merge",
    "PlanResult": "forecast.result",
    "PushResult": "deploy.push.run",
    "QuantizeResult": "summary",
    "RenameResult": "deploy.rename.run",
    "RewriteReport": "deploy.rename.configs",
    "SplitResult": "deploy.split.run",
    "Validation": "evaluate.metrics",
    "check": "deploy.check.run",
    "check_push": "deploy.push.run",
    "dequantize": "convert.dequantize",
    "generate": "runtime.generate",
    "merge": "deploy.merge",
    "plan": "forecast.run",
    "push": "deploy.push.run",
    "quantize": "job",
    "rename": "deploy.rename.run",
    "split": "deploy.split.run",
    "validate": "evaluate.validate",
    "validate_all": "evaluate.validate",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mlaquant' has no attribute {name!r}")
    return getattr(import_module(f"mlaquant.{_HOMES[name]}"), name)
