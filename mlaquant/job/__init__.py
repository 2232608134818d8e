"""The quantization job, the only place that chains commands: write, check, validate, split and push."""

from mlaquant.job.run import quantize

__all__ = ["quantize"]
