"""The `dequantize` command."""

from typing import Any

import click

import mlaquant
from mlaquant.cli import common, summaries
from mlaquant.cli.console import reporting


@click.command()
@click.argument("checkpoint")
@click.argument("output")
@common.device
@common.overwrite
@common.json_output
def dequantize(as_json: bool, **options: Any) -> None:
    """Turn a quantized checkpoint back into BF16, for transformers."""
    with reporting() as progress:
        result = mlaquant.dequantize(**options, progress=progress)
    common.print_result(result, summaries.dequantize_summary(result), as_json)
