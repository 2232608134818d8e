"""The `split` and `merge` commands."""

from typing import Any

import click

import mlaquant
from mlaquant.cli import common, summaries
from mlaquant.cli.console import reporting


@click.command(short_help="Write a folder for each expert-parallel rank.")
@click.argument("checkpoint")
@click.argument("output")
@common.count("--ranks", "The expert-parallel size.", required=True)
@common.split_layout
@common.setting("engine", "Refuse a split that this engine would not reproduce. Repeatable.", multiple=True)
@common.count("--tp", "The ranks that share attention, in the launch commands. [default: as many as can]")
@common.count("--ep", "If given, it must equal --ranks.")
@click.option("--eplb", is_flag=True, default=None, help="The split must load under EPLB.")
@common.overwrite
@common.json_output
def split(as_json: bool, **options: Any) -> None:
    """Write a folder for each expert-parallel rank, with its own experts and every expert's scales."""
    with reporting() as progress:
        result = mlaquant.split(**common.given(options), progress=progress)
    common.print_result(result, summaries.split_summary(result), as_json)


@click.command()
@click.argument("split")
@click.argument("output")
@common.overwrite
@common.json_output
def merge(as_json: bool, **options: Any) -> None:
    """Turn a split back into one checkpoint, bit for bit."""
    with reporting() as progress:
        result = mlaquant.merge(**options, progress=progress)
    done = f"Nothing to do: {result.output} is up to date." if result.nothing_to_do else f"Wrote {result.output}."
    common.print_result(result, [done, f"  Tensors     {result.tensors:,}; the split's checksums hold"], as_json)
