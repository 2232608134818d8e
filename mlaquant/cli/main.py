"""The program. Each command has a file here, and is a thin shell over the function of the same name in `mlaquant`."""

import io
import json
import sys
from collections.abc import Sequence
from functools import partial
from typing import NoReturn, TextIO

import click

import mlaquant
from mlaquant.cli import check, dequantize, generate, plan, push, quantize, rename, split, validate
from mlaquant.cli.usage import Program
from mlaquant.utils.errors import MlaquantError, explained
from mlaquant.utils.quoting import printable_lines
from mlaquant.utils.signals import Failure, Terminated, stopping_on_sigterm
from mlaquant.utils.torchrun import launched_rank

INTERRUPTED = 130
_SHARED_BY_RANKS = {"quantize", "generate", "validate"}
"""Under torchrun, their standard output is rank 0's alone."""


@click.group(cls=Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(mlaquant.__version__, prog_name="mlaquant")
def cli() -> None:
    """Quantize MLA and MoE checkpoints to NVFP4 or INT4, and measure what was lost.

    A checkpoint is a folder, or a Hub id written org/name[@revision]. 'mlaquant COMMAND --help' lists the flags.

    Exit codes: 0 done; 1 a gate or a check failed; 2 bad usage or input; 3 out of disk or memory, or the network
    failed; 130 interrupted; 143 stopped by SIGTERM.
    """


for _command in (
    plan.plan,
    quantize.quantize,
    check.check,
    validate.validate,
    generate.generate,
    split.split,
    split.merge,
    rename.rename,
    dequantize.dequantize,
    push.push,
):
    cli.add_command(_command)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer or a path may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    rank = launched_rank() if _SHARED_BY_RANKS.intersection(arguments[:1]) else 0
    json_to = sys.stdout if "--json" in arguments and rank == 0 else None  # a running command redirects it
    report = partial(_report, rank=rank, json_to=json_to)
    try:
        with stopping_on_sigterm(report), explained("running mlaquant"):
            sys.exit(cli.main(arguments, prog_name="mlaquant", standalone_mode=False) or 0)
    except (click.ClickException, click.Abort, MlaquantError, Terminated) as error:
        sys.exit(report(error))


def _report(error: click.ClickException | click.Abort | Failure, rank: int, json_to: TextIO | None) -> int:
    """Print an error, and return its exit code."""
    if isinstance(error, click.ClickException):
        error.show()
        message, code = error.format_message(), error.exit_code
    elif isinstance(error, click.Abort):
        message, code = "Interrupted. The same command again goes on from where it stopped.", INTERRUPTED
        click.echo(message, err=True)
    else:
        message, code = str(error), error.exit_code
        label = "Error: " if isinstance(error, MlaquantError) else ""
        click.echo((f"Error on rank {rank}: " if rank else label) + printable_lines(message), err=True)
    if json_to:
        click.echo(json.dumps({"error": message, "exit_code": code}), json_to)
    return code
