"""Quantize MLA and MoE checkpoints to NVFP4 or INT4, and measure what was lost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mlaquant.errors import CheckFailed, InputError, MlaquantError, ResourceError
from mlaquant.progress import Progress
from mlaquant.recipe import Recipe, load_recipe
from mlaquant.version import VERSION as __version__

if TYPE_CHECKING:
    from mlaquant.convert.dequantize import DequantizeResult, dequantize
    from mlaquant.convert.summary import QuantizeResult
    from mlaquant.deploy.rename.configs import RewriteReport
    from mlaquant.deploy.rename.run import RenameResult, rename
    from mlaquant.evaluate.metrics import Validation
    from mlaquant.evaluate.validate import validate
    from mlaquant.job import quantize
    from mlaquant.runtime.generate import Generation, generate

__all__ = [
    "CheckFailed",
    "DequantizeResult",
    "Generation",
    "InputError",
    "MlaquantError",
    "Progress",
    "QuantizeResult",
    "Recipe",
    "RenameResult",
    "ResourceError",
    "RewriteReport",
    "Validation",
    "__version__",
    "dequantize",
    "generate",
    "load_recipe",
    "quantize",
    "rename",
    "validate",
]

# These bring in torch, so they are imported on first use.
_HOMES = {
    "DequantizeResult": "convert.dequantize",
    "Generation": "runtime.generate",
    "QuantizeResult": "convert.summary",
    "RenameResult": "deploy.rename.run",
    "RewriteReport": "deploy.rename.configs",
    "Validation": "evaluate.metrics",
    "dequantize": "convert.dequantize",
    "generate": "runtime.generate",
    "quantize": "job",
    "rename": "deploy.rename.run",
    "validate": "evaluate.validate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mlaquant' has no attribute {name!r}")
    return getattr(import_module(f"mlaquant.{_HOMES[name]}"), name)
