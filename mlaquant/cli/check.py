"""The `check` command, and its summary."""

import sys
from collections.abc import Iterator
from typing import Any

import click
from rich.filesize import decimal

import mlaquant
from mlaquant.cli import common
from mlaquant.cli.console import reporting
from mlaquant.cli.summaries import counted, engine_lines
from mlaquant.cli.usage import JSON_FLAG, Command, flags
from mlaquant.config.target import CheckConfig


@click.command(cls=Command, params=[*flags(CheckConfig), JSON_FLAG])
@click.argument("checkpoint")
def check(as_json: bool, **options: Any) -> None:
    """Find what would break an engine, without running the model.

    CHECKPOINT may be anyone's, or a split. Of a Hub id, only headers and scales are read. Errors exit 1. Without
    --engine, what only vLLM or SGLang rejects is a warning; with it, no other engine is reported on.
    """
    with reporting():
        result = mlaquant.check(**common.given(options))
    common.print_result(result, check_summary(result), as_json)
    if not result.passed:
        sys.exit(mlaquant.CheckFailed.exit_code)


def check_summary(result: "mlaquant.CheckResult") -> Iterator[str]:
    for finding in result.findings:
        more = f" (and {finding.count - 1:,} more)" if finding.count > 1 else ""
        yield f"{finding.severity.capitalize()} [{finding.rule}] {finding.subject}{more}"
        rows = {"Found": finding.detail, "Engines": ", ".join(finding.engines), "Effect": finding.effect}
        yield from (f"  {label:9}{text}" for label, text in (rows | {"Fix": finding.fix}).items() if text)
    verdict = "passed" if result.passed else "failed"
    yield f"{result.checkpoint} {verdict}: {counted(result.errors, 'error')}, {counted(result.warnings, 'warning')}."
    decoded = f", with the codes of {result.decoded} matrices" if result.decoded else ""
    yield f"  Read         {decimal(result.bytes_read)}, of {result.tensors:,} tensors{decoded}"
    for what in result.not_checked:
        yield f"  Not checked  {what}"
    if result.passed:
        yield from engine_lines({engine: result.verdicts[engine] for engine in result.engines})
