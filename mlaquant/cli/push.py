"""The `push` command, and its summary."""

from collections.abc import Iterator
from typing import Any

import click
from rich.filesize import decimal

import mlaquant
from mlaquant.cli import common
from mlaquant.cli.console import reporting
from mlaquant.cli.summaries import counted
from mlaquant.cli.usage import JSON_FLAG, Command, flags
from mlaquant.config.push import PushConfig
from mlaquant.utils.errors import first_of

_GATES = {
    "passed": "passed on these files",
    "failed": "failed",
    "smoke_test": "passed only in a smoke test",
    "stale": "run on other files",
    "none": "none recorded",
}


@click.command(
    cls=Command,
    short_help="Upload a checkpoint that passed to the Hugging Face Hub.",
    params=[*flags(PushConfig), JSON_FLAG],
)
@click.argument("checkpoint")
@click.argument("repo")
def push(as_json: bool, **options: Any) -> None:
    """Upload the model's files to the Hugging Face Hub, as org/name[@branch], all at once.

    If check or the last recorded gates did not pass, it exits 1 and sends nothing. The token comes from HF_TOKEN or
    'hf auth login'. The same command again goes on where it stopped.
    """
    with reporting() as progress:
        result = mlaquant.push(**common.given(options), progress=progress)
    common.print_result(result, push_summary(result), as_json)


def push_summary(result: "mlaquant.PushResult") -> Iterator[str]:
    where = result.pull_request or result.url
    size = f"{counted(len(result.uploaded), 'file')} ({decimal(result.uploaded_bytes)})"
    if result.nothing_to_do:
        yield f"Nothing to do: {where} holds these files."
    elif result.dry_run:
        yield f"Dry run: {size} would go to {where}."
        yield from (f"  Send         {name}" for name in result.uploaded)
        yield from (f"  Delete       {name}" for name in result.deleted)
    else:
        yield f"{'Proposed' if result.pull_request else 'Published'} {size}: {where}"
        if result.deleted:
            yield f"  Deleted      {first_of(result.deleted)}"
    if result.commit:
        yield f"  Commit       {result.commit}"
    warnings = f", with {counted(result.check.warnings, 'warning')}" if result.check.warnings else ""
    yield f"  Check        {'passed' if result.check.passed else 'failed'}{warnings}"
    yield f"  Gates        {_GATES[result.gates]}"
    yield from (f"  Left out     {name}: {reason}" for name, reason in result.files_left_out.items())
