"""The `plan` command."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click
from rich.filesize import decimal

import mlaquant
from mlaquant.cli import common, summaries
from mlaquant.cli.quantize import RECIPE_FLAG
from mlaquant.cli.usage import JSON_FLAG, Command, flags
from mlaquant.config.job import MachineConfig
from mlaquant.config.quantization import QuantizationConfig
from mlaquant.utils.progress import duration

if TYPE_CHECKING:
    from mlaquant.estimate.result import Part, PlanResult
    from mlaquant.quantization.cost.needs import Needs


@click.command(
    cls=Command,
    short_help="Say what 'quantize' would do and need.",
    params=[RECIPE_FLAG, *flags(QuantizationConfig, MachineConfig), JSON_FLAG],
)
@click.argument("source")
def plan(as_json: bool, **options: Any) -> None:
    """Say what 'quantize' would do and need, without reading a weight.

    SOURCE is a config file of any name, a folder or a Hub id. The flags are those of 'quantize', except those for
    validating, publishing, renaming and splitting. --device cuda needs no GPU here.
    """
    result = mlaquant.plan(**common.given(options))
    common.print_result(result, _summary(result), as_json)


def _summary(result: PlanResult) -> Iterator[str]:
    yield f"{result.source}: {result.family}, from its {'headers' if result.from_headers else 'config'}"
    drafts = f"; {_count(result.mtp_parameters)} more in MTP layers" if result.mtp_parameters else ""
    yield f"  Parameters  {_count(result.parameters)}, {_count(result.active_parameters)} active{drafts}"
    yield (
        f"  Size        {decimal(result.source_bytes)} -> {decimal(result.output_bytes)} "
        f"({result.output_bytes / result.source_bytes:.0%}), {result.bits_per_weight:.2f} bits per weight"
    )
    carried = result.carried_matrices == result.quantized_matrices
    method = "the source's codes carried over" if carried else f"method {result.recipe['method']}"
    yield f"{summaries.recipe_line(result.recipe)}, {method}"
    if result.method_reason and result.method_reason not in result.warnings:
        yield f"  Why         {result.method_reason}"
    if streamed := result.streaming:
        yield (
            f"  Streaming   {decimal(streamed.downloaded_bytes)} to download; up to {decimal(streamed.held_bytes)} "
            f"held, in shards of {decimal(streamed.shard_bytes)}"
        )
    yield "Quantized"
    yield from map(_part, result.quantized)
    yield "Not quantized"
    yield from map(_part, result.not_quantized)
    for needs in filter(None, (result.needs, result.needs_on_gpu)):
        yield from _needs(needs, result)
    yield "GPUs to serve it" if result.cards else "GPUs to serve it: no count of them suits vLLM or SGLang"
    for cards in result.cards:
        layout = " ".join(f"--{flag} {size}" for flag, size in (("tp", cards.tp), ("ep", cards.ep)) if size > 1)
        yield (
            f"  {cards.count:3} x {cards.card:13}{cards.memory_gib:4} GiB  {layout:17}"
            f"{_gib(cards.weight_bytes_per_card):>10} of weights each  {', '.join(cards.engines)}"
        )
    if result.fits is not None:
        yield result.shortfall or "Choices that fit, the least loss first"
        yield from (f"  {summaries.fit_line(fit, result.recipe)}" for fit in result.choices)
        if result.pruned and not result.shortfall:
            yield from ("With fewer experts, and so less knowledge", f"  {summaries.fit_line(result.pruned, {})}")
    if result.command:
        yield from ("To write the first", f"    {result.command}")
    yield from summaries.engine_lines(result.engines)
    yield from (f"Warning: {warning}" for warning in result.warnings)


def _part(part: Part) -> str:
    formats = part.source_format
    if part.output_format != part.source_format:
        formats += f" -> {part.output_format}"
    reason = f"  ({part.why})" if part.why else ""
    return f"  {_count(part.parameters):>7}{decimal(part.output_bytes):>11}  {part.what}, {formats}{reason}"


def _needs(needs: Needs, result: PlanResult) -> Iterator[str]:
    yield f"On {needs.description}"
    yield f"  Method      {needs.method_line}"
    if needs.self_text:
        yield f"  Own text    {needs.self_text}, in {duration(needs.self_text_seconds)}"
    gpu = f" and {_gib(needs.gpu_memory_bytes)} on the GPU" if needs.gpu_memory_bytes else ""
    yield (
        f"  Memory      {_gib(needs.host_memory_bytes)} on the host{gpu}; "
        f"the least --max-memory is {_gib(needs.least_memory_bytes)}"
    )
    source = {"shards": result.streaming.held_bytes} if result.streaming else {"source": result.source_bytes}
    shares = source | {"output": result.output_bytes, "work folder": needs.work_bytes}
    yield f"  Disk        {decimal(needs.disk_bytes)}: " + ", ".join(
        f"{x} {decimal(n)}" for x, n in shares.items() if n
    )
    yield (
        f"  Time        an estimate: {duration(needs.estimated_seconds)}, "
        f"with {decimal(needs.disk_traffic_bytes)} of disk traffic and without downloading"
    )


def _count(number: int) -> str:
    for unit, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if number >= unit:
            return f"{number / unit:.4g}{letter}"
    return str(number)


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
