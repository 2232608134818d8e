"""The closing summaries, for people. --json prints the same results for programs."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean, median_low
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from mlaquant.eval.examples import placed

if TYPE_CHECKING:
    from mlaquant import DequantizeResult, Generation, QuantizeResult, RewriteReport, SplitResult, Validation
    from mlaquant.engines import Verdict
    from mlaquant.eval.comparison import Comparison
    from mlaquant.eval.results import DecodeReport, EndpointReport, TaskReport
    from mlaquant.formats.mix import MixRow
    from mlaquant.quantization.fit import Fit


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def outcome(output: str, nothing_to_do: bool, kept: int = 0, parts: str = "layers") -> str:
    """The first line of a command that writes a folder. `kept` parts were finished by an earlier run."""
    if nothing_to_do:
        return f"Nothing to do: {output} is up to date."
    return f"Wrote {output}, keeping {kept} finished {parts}." if kept else f"Wrote {output}."


def recipe_line(recipe: Mapping[str, Any]) -> str:
    pruned = f", {recipe['prune']} of the experts pruned" if recipe.get("prune") else ""
    mixed = ", with other formats by layer" * bool(recipe.get("layer_format"))
    return (
        "  Recipe      {format}, group {group_size}, {layout} layout, scope {scope}".format(**recipe) + mixed + pruned
    )


def fit_line(fit: Fit, recipe: Mapping[str, Any]) -> str:
    line = f"{fit.flags}: {decimal(fit.output_bytes, precision=2)}"
    if fit.predicted_kl is not None:
        line += f", a predicted KL of {fit.predicted_kl:.2g}" + " on top of the pruning's" * bool(recipe.get("prune"))
    if fit.weight_bytes_per_card is None:
        return line
    return f"{line}, {fit.weight_bytes_per_card / 2**30:.1f} GiB on each GPU, room for {fit.kv_tokens:,} tokens"


def mix_lines(rows: Sequence[MixRow]) -> Iterator[str]:
    width, last = max((len(row.part) for row in rows), default=0), None
    for row in rows:
        yield f"  {row.part * (row.part != last):{width}}  {row.label:10} {row.layers}".rstrip()
        last = row.part


def engine_line(engine: str, verdict: Verdict) -> str:
    said = "; ".join(["loads" if verdict.loads else "unknown", *verdict.other_notes()])
    return f"  {engine:15}" + ("no: " + "; ".join(verdict.problems) if verdict.problems else said)


def engine_lines(engines: Mapping[str, Verdict]) -> Iterator[str]:
    commands = "".join(verdict.command or "" for verdict in engines.values())
    if "$MODEL" in commands:
        yield "Engines, with the checkpoint's folder in MODEL"
    else:
        yield "Engines, with each node's folder mounted at /model" if " /model" in commands else "Engines"
    if "$MODEL" in commands and "$NODE" in commands:
        yield "  Run one on each node, with its number in NODE and the first one's address in HEAD."
    for engine, verdict in engines.items():
        yield engine_line(engine, verdict)
        if verdict.command:
            yield f"    {verdict.command}"


def _sizes(result: QuantizeResult | DequantizeResult) -> Iterator[str]:
    yield outcome(result.output, result.nothing_to_do, result.resumed_layers)
    before, after = (decimal(size, precision=2) for size in (result.source_bytes, result.output_bytes))
    yield f"  Size        {before} -> {after} ({result.output_bytes / result.source_bytes:.0%})"
    for name, reason in result.files_left_out.items():
        yield f"  Not copied  {name}: {reason}"


def quantize_summary(result: QuantizeResult) -> Iterator[str]:
    yield from _sizes(result)
    yield (
        f"  Bits        {result.bits_per_weight:.2f} bits per weight; "
        f"{result.bits_per_quantized_weight:.2f} in the {result.quantized_matrices} quantized matrices"
    )
    yield f"{recipe_line(result.recipe)}, method {result.recipe['method']}"
    if result.fit:
        yield f"  Fits        {fit_line(result.fit, result.recipe)}"
    if result.rest_matrices:
        yield f"  Rest        {result.rest_matrices} more matrices in {result.recipe['rest'].upper()}"
    if result.carried_matrices:
        yield f"  Carried     {result.carried_matrices:,} matrices keep the source's codes"
    if result.decoded_matrices:
        yield f"  Decoded     {result.decoded_matrices:,} quantized matrices outside the scope are now BF16"
    if data := result.calibration:
        yield (
            f"  Data        {data.samples} x {data.seq_len} tokens; an expert saw {data.median_expert_tokens:,} at the "
            f"median and {data.fewest_expert_tokens:,} at least ({data.expert_load_file})"
        )
    yield f"  Time        {result.seconds:.1f} s on {result.device}"
    if checked := result.check:
        listed = f", with {counted(checked.warnings, 'warning')} that 'mlaquant check' lists"
        yield f"  Check       {'passed' if checked.passed else 'failed'}{listed if checked.warnings else ''}"
    if result.mix:
        yield f"Formats, which --recipe {shlex.quote(f'{result.output}/mlaquant.json')} gives again"
        yield from mix_lines(result.mix)
    yield "Left alone"
    for kind in result.left_alone:
        yield f"  {kind.what:16}{decimal(kind.bytes):>11}  {kind.why}"
    yield "Fallbacks" if result.fallbacks else "Fallbacks: none"
    for fallback, count in result.fallbacks.items():
        yield f"  {count:,} {fallback}"
    yield from engine_lines(result.engines)
    if result.renamed:
        yield from rewrite_summary(result.renamed)
    if result.validation:
        yield from validation_summary(result.validation)
    if result.split:
        yield from split_summary(result.split)


def validation_summary(result: Validation) -> Iterator[str]:
    yield "Layer  Relative error  Router agreement"
    for layer in result.layers:
        routers = "dense" if layer.router_agreement is None else f"{layer.router_agreement:.2%}"
        yield f"{layer.layer:5}  {layer.relative_error:14.2%}  {routers:>16}"
    tokens = f"{result.samples} x {result.seq_len} tokens"
    if result.replies:
        tokens += f" of the reference's own replies ({result.replies.sampled_tokens:,} without the prompts)"
    if result.smoke_test:
        yield f"Smoke test on {tokens}. For a figure to quote, give the source and enough text of your own."
    else:
        yield f"Measured on {tokens}."
    error = "" if result.kl_standard_error is None else f" (standard error {result.kl_standard_error:.5f})"
    yield f"  KL          {result.kl:.5f} nats per token{error}"
    yield (
        f"              median sequence {result.kl_median_window:.5f}, worst {result.kl_worst_window:.5f} "
        f"(sequence {result.worst_window}), 99th percentile token {result.kl_p99_token:.4f}"
    )
    for text in result.texts:
        error = "" if text.kl_standard_error is None else f" (standard error {text.kl_standard_error:.5f})"
        yield f"              {text.kl:.5f}{error} on {counted(text.samples, 'sequence')} of {text.name}"
    yield f"  For scale   {placed(result.kl)}"
    yield f"  Top-1       {result.top1_agreement:.2%} agreement"
    yield f"  Perplexity  {result.reference_perplexity:.3f} -> {result.perplexity:.3f}"
    if result.replies:
        x = result.replies.built_in
        yield f"  Built-in    KL {x.kl:.5f} on that text, perplexity {x.reference_perplexity:.3f} -> {x.perplexity:.3f}"
    if result.simulated:
        yield f"  Simulated   rounding of {' and '.join(result.simulated).replace('kv_cache', 'the KV cache')}"
    if result.lost_sinks is not None:
        yield f"  Sinks       lost for {result.lost_sinks:.1%} of first tokens (they form in layer {result.sink_layer})"
    if result.decode:
        yield from _decode_summary(result.decode)
    if result.tasks:
        yield from _tasks_summary(result.tasks)
    if answers := result.long_answers:
        yield f"{answers.summary}."
        interval = f"{100 * answers.increase_low:+.1f} to {100 * answers.increase_high:+.1f}"
        yield f"  Unfinished  {100 * answers.increase:+.1f} points (95% interval {interval})"
        yield f"  Length      {answers.reference_mean_tokens:,.0f} -> {answers.mean_tokens:,.0f} tokens (mean)"
    if result.endpoint:
        yield from _endpoint_summary(result.endpoint)
    if result.gates:
        yield "Gates"
        yield from (f"  {'passed' if gate.passed else 'FAILED'}      {gate.sentence()}" for gate in result.gates)
    if result.passed and any(gate.smoke_test for gate in result.gates):
        yield "  A gate passed in a smoke test does not count towards a push."


def comparison_summary(result: Comparison) -> Iterator[str]:
    for candidate in result.checkpoints:
        yield f"== {candidate.name}"
        yield from validation_summary(candidate.validation) if candidate.validation else [str(candidate.error)]
        yield ""
    rows = [["", "Checkpoint", "Size", "KL", "Above the one before (95% interval)", "Top-1", "Gates", "Engines"]]
    for _, x in result.ranked:
        kl, top1 = (f"{x.validation.kl:.5f}", f"{x.validation.top1_agreement:.2%}") if x.validation else ("", "")
        size, gap = decimal(x.bytes, precision=2) if x.bytes else "", x.behind.shown if x.behind else ""
        verdict = "FAILED" if not x.passed else "passed" if x.gates else "none"
        rows.append([str(x.rank or ""), x.name, size, kl, gap, top1, verdict, x.loads_in])
    yield from _aligned(rows)
    if result.texts:
        results = {x.name: x.validation for _, x in result.ranked if x.validation}
        rows = [[name, *(f"{text.kl:.5f}" for text in x.texts)] for name, x in results.items()]
        yield from ("", *_aligned([["KL on", *result.texts], *rows]))


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _decode_summary(report: DecodeReport) -> Iterator[str]:
    lengths, steps = report.prompt_lengths, len(report.kl_by_step)
    yield f"Decoded {steps} steps from {len(lengths)} prompts of {min(lengths)} to {max(lengths)} tokens."
    error = "" if report.kl_standard_error is None else f" (standard error {report.kl_standard_error:.5f})"
    yield f"  KL          {report.kl:.5f} nats per token{error}"
    starts = [0, *(4**power for power in range(steps.bit_length()) if 4**power < steps)]
    yield "  By step     " + ", ".join(
        f"{start}{f'-{end - 1}' if end - start > 1 else ''}: {fmean(report.kl_by_step[start:end]):.5f}"
        for start, end in zip(starts, [*starts[1:], steps], strict=True)
    )
    yield "  By prompt   " + ", ".join(
        f"up to {lengths[end - 1]} tokens: {fmean(report.kl_by_prompt[start:end]):.5f}"
        for start, end in pairwise(sorted({len(lengths) * quarter // 4 for quarter in range(5)}))
    )
    yield f"  Top-1       {report.top1_agreement:.2%} agreement"
    parted = [step for step in report.first_differences if step is not None]
    where = (
        f"; the others first differ at step {median_low(parted)} (median), {min(parted)} at the earliest"
        if parted
        else ""
    )
    yield f"  Greedy      {len(lengths) - len(parted)} of {len(lengths)} answers are the same{where}"
    if report.draft_acceptance is not None and report.reference_draft_acceptance is not None:
        yield f"  Draft       acceptance {report.reference_draft_acceptance:.1%} -> {report.draft_acceptance:.1%}"


def _tasks_summary(reports: list[TaskReport]) -> Iterator[str]:
    width = max(len("Task"), *(len(report.name) for report in reports))
    yield f"{'Task':{width}}  Problems  Reference  Checkpoint  Difference      95% interval  Lost  Gained"
    for x in reports:
        interval = f"{100 * x.difference_low:+.1f} to {100 * x.difference_high:+.1f}"
        yield (
            f"{x.name:{width}}  {x.samples:8}  {x.reference_score:9.1%}  {x.score:10.1%}  {100 * x.difference:+10.1f}  "
            f"{interval:>16}  {x.lost:4}  {x.gained:6}" + ("  worse" if x.difference_high < 0 else "")
        )


def _endpoint_summary(report: EndpointReport) -> Iterator[str]:
    yield f"Compared {report.steps} steps of {report.model} at {report.url}, at a limit of {report.max_distance:.4f}."
    yield f"  {'':24}Distance  Prefill  Decode  Worst prompt   Top-1"
    for name, x in (
        ("Runtime to reference", report.runtime_to_reference),
        ("Server to runtime", report.server_to_runtime),
        ("Server to reference", report.server_to_reference),
    ):
        decode = "none" if x.decode_distance is None else f"{x.decode_distance:.4f}"
        yield (
            f"  {name:24}{x.distance:8.4f}  {x.prefill_distance:7.4f}  {decode:>6}  "
            f"{x.worst_prompt_distance:12.4f}  {x.top1_agreement:6.1%}"
        )
    yield f"  {report.verdict}"


def generation_summary(result: Generation) -> Iterator[str]:
    end = {"end_token": "the end token", "max_tokens": "--max-tokens", "context": "the end of the model's context"}
    rate = f", then {result.tokens_per_second:.1f} tokens/s" if result.tokens_per_second else ""
    yield f"{len(result.token_ids)} tokens after a prompt of {result.prompt_tokens}, up to {end[result.stopped_by]}."
    yield f"  Time        {result.first_token_seconds:.2f} s to the first token{rate}, on {result.device}"
    if result.draft_acceptance is not None:
        yield f"  Draft       {result.draft_acceptance:.1%} of its tokens were accepted"
    if len(result.cached_tokens_per_rank) > 1:
        yield f"  Cache       {', '.join(map(str, result.cached_tokens_per_rank))} tokens on the ranks"


def dequantize_summary(result: DequantizeResult) -> Iterator[str]:
    yield from _sizes(result)
    yield f"  Decoded     {result.decoded_matrices} matrices, to BF16"
    if result.dropped_scales:
        yield f"  Dropped     {result.dropped_scales} input and KV cache scales"


def split_summary(result: SplitResult) -> Iterator[str]:
    yield outcome(result.output, result.nothing_to_do)
    slots, nodes = sorted(set(result.slots_per_rank)), len(result.folders) - result.ranks
    experts = "1 expert" if slots == [1] else f"{' or '.join(map(str, slots))} experts"
    folders = f"; folders for {counted(nodes, 'node')}"
    yield f"  Ranks       {result.ranks}, {result.placement}, with {experts} a layer each{folders}"
    yield (
        f"  Size        up to {decimal(max(result.rank_bytes))} a rank, of {decimal(result.source_bytes)}; "
        f"{decimal(result.stored_bytes)} on this disk"
    )
    if result.imbalance is not None:
        yield f"  Load        the busiest rank has {result.imbalance:.3f} times the mean"
    yield from engine_lines(result.engines)


def rewrite_summary(report: RewriteReport) -> Iterator[str]:
    yield f"Renamed {report.source_family} to {report.family}"
    yield from (f"  {change}" for change in report.changes)
    yield "Attention"
    for engine, found in report.engines.items():
        yield f"  {engine:15}MLA by {found.mla}; " + (f"sparse by {found.sparse}" if found.sparse else "not sparse")
    if report.notes:
        yield "Notes"
        yield from (f"  {note}" for note in report.notes)
