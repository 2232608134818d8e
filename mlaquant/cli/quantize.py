"""The `quantize` command."""

import sys
from collections.abc import Iterator
from typing import Any

import click

import mlaquant
from mlaquant.cli import common, summaries
from mlaquant.cli.check import check_summary
from mlaquant.cli.console import reporting
from mlaquant.cli.push import push_summary
from mlaquant.cli.usage import JSON_FLAG, Command, Flag, flags
from mlaquant.config.gates import Gates
from mlaquant.config.job import JobConfig
from mlaquant.config.options import Section
from mlaquant.config.recipe import Recipe
from mlaquant.config.recipe_file import recipe_names
from mlaquant.utils.errors import CheckFailed
from mlaquant.utils.torchrun import launched_rank

RECIPE_FLAG = Flag(
    "--recipe",
    section=Section.OUTPUT,
    metavar="NAME|FILE",
    help=f"A YAML file, an output's mlaquant.json, or one of: {', '.join(recipe_names())}.",
)
_NO_PUSH = Flag("--no-push", section=Section.PUSH, is_flag=True, help="Do all that the recipe says but its push.")
_MOST_USED = (
    *("format", "scope", "calibration", "recipe"),
    *("engine", "tp"),
    *("eval_text", "max_kl", "report", "push"),
    *("max_memory", "overwrite"),
)


@click.command(
    cls=Command,
    short_help="Write a 4-bit checkpoint that engines load unchanged.",
    params=[RECIPE_FLAG, *flags(Recipe, Gates, JobConfig), _NO_PUSH, JSON_FLAG],
    most_used=_MOST_USED,
)
@click.argument("source")
@click.argument("output")
def quantize(no_push: bool, as_json: bool, **options: Any) -> None:
    """Write a 4-bit checkpoint that engines load unchanged, check it and, on request, validate and publish it.

    SOURCE is a folder or a Hub id, and OUTPUT a new folder. Flags override the recipe. With no data, a GPU calibrates
    on text that the model writes itself. The same command again goes on where it stopped. Under torchrun, the ranks
    share the work.
    """
    if no_push and options["push"] is not None:
        raise click.UsageError("Give --push or --no-push, not both.")
    if no_push:
        options["push"] = False
    rank = launched_rank()
    with reporting(quiet=rank > 0) as progress:
        result = mlaquant.quantize(**common.given(options), distributed=True, progress=progress)
    if rank > 0:
        return
    common.print_result(result, _summary(result), as_json, passed=result.passed)
    if result.check and not result.check.passed:
        click.echo(f"Error: {result.output} is written, but fails 'mlaquant check'.", err=True)
    common.apply_gate(result.validation)
    if not result.passed:
        sys.exit(CheckFailed.exit_code)


def _summary(result: "mlaquant.QuantizeResult") -> Iterator[str]:
    yield from summaries.quantize_summary(result)
    if result.check and not result.check.passed:
        yield from check_summary(result.check)
    if result.push:
        yield from push_summary(result.push)
