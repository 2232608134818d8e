"""The `quantize` command."""

import sys
from typing import Any

import click

import mlaquant
from mlaquant.cli import common, summaries
from mlaquant.cli.console import reporting
from mlaquant.errors import MlaquantError
from mlaquant.recipe import recipe_names
from mlaquant.stopping import Terminated


@click.command()
@click.argument("source")
@click.argument("output")
@click.option("--recipe", metavar="NAME|FILE", help=f"A YAML file, or one of: {', '.join(recipe_names())}.")
@common.setting(
    "format",
    "nvfp4 also rounds activations, and needs --calibration. A 4-bit source needs this flag. [default: nvfp4a16]",
)
@common.setting("group-size", "Weights to a scale, in INT4. [default: 32]")
@common.setting("layout", "[default: modelopt for NVFP4; compressed-tensors for INT4, and with --rest fp8]")
@common.setting("scope", "Routed experts; also shared and dense MLPs; also attention. [default: experts]")
@click.option("--include", multiple=True, metavar="GLOB", help="Also quantize these modules. Repeatable.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave these modules alone. Repeatable.")
@common.setting(
    "rest",
    "The type of attention, shared and dense linears outside the scope. [default: unchanged, or bf16 if quantized]",
)
@common.setting("kv-cache", "Write scales for a KV cache of this type. Needs --calibration.")
@click.option("--quantize-mtp", is_flag=True, default=None, help="Treat MTP layers like the other layers.")
@common.setting("method", "gptq and guided need --calibration. [default: guided with it, search without]")
@click.option("--calibration", multiple=True, metavar="DATA", help=common.DATA)
@click.option("--column", metavar="NAME", help=common.COLUMN)
@common.count("--samples", "Windows of the calibration data to use. [default: up to 256]")
@common.count("--seq-len", common.SEQ_LEN, least=2)
@common.seed
@click.option(
    "--work-dir", metavar="FOLDER", help="For saved activations and streamed shards. [default: beside the output]"
)
@click.option("--stream-source", is_flag=True, help="Download a Hub source a few shards at a time, and keep none.")
@click.option("--max-memory", metavar="SIZE", help="The most host memory, and GPU memory, to use: such as 24GiB.")
@common.setting("engine", "Refuse what this engine would not load. Repeatable.", multiple=True)
@common.count("--tp", "Refuse what would not load at this tensor-parallel size.")
@common.count("--ep", "The expert-parallel size that the result must load at.")
@click.option("--eplb", is_flag=True, default=None, help="The result must load under EPLB.")
@click.option("--validate", is_flag=True, help="Measure the loss afterwards.")
@click.option("--eval-text", multiple=True, metavar="DATA", help=common.TEXT)
@click.option("--eval-column", metavar="NAME", help=common.COLUMN)
@common.count("--eval-samples", common.SAMPLES)
@common.count("--eval-seq-len", common.SEQ_LEN, least=2)
@common.max_kl
@click.option("--rename-to", metavar="FAMILY", help="Write the output as this model_type, as 'rename' would.")
@common.count("--ranks", "Afterwards, split the output for this many ranks, into OUTPUT-split.")
@common.split_layout
@common.trust
@common.device
@common.overwrite
@common.json_output
def quantize(as_json: bool, **options: Any) -> None:
    """Write a 4-bit checkpoint that engines load unchanged.

    Flags override the recipe. The same command again goes on where it stopped.
    Under torchrun, the ranks share the work.
    """
    from mlaquant.ranks import launched_rank

    rank = launched_rank()
    try:
        with reporting(quiet=rank > 0) as progress:
            result = mlaquant.quantize(**common.given(options), distributed=True, progress=progress)
    except (MlaquantError, Terminated) as error:
        if rank == 0:
            raise
        click.echo(f"Error on rank {rank}: {error}", err=True)  # standard output is rank 0's alone
        sys.exit(error.exit_code)
    if rank > 0:
        return
    common.print_result(result, summaries.quantize_summary(result), as_json)
    common.apply_gate(result.validation)
