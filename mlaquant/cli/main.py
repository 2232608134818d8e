"""The commands. Each is a thin shell over the function of the same name in `mlaquant`."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, NoReturn

import click

import mlaquant
from mlaquant.cli import summaries
from mlaquant.cli.console import reporting
from mlaquant.errors import CheckFailed, MlaquantError, explained
from mlaquant.recipe import CHOICES, recipe_names

INTERRUPTED = 130


def _setting(name: str, text: str, **more: Any) -> Callable[[Any], Any]:
    choice = click.Choice(CHOICES[name.replace("-", "_")], case_sensitive=False)
    return click.option(f"--{name}", type=choice, help=text, **more)


def _count(flag: str, text: str, least: int = 1) -> Callable[[Any], Any]:
    return click.option(flag, type=click.IntRange(least), metavar="N", help=text)


_DATA = "A text, JSON Lines, JSON, CSV or Parquet file, or a Hub data set org/name[:subset][#split]. Repeatable."
_TEXT = f"{_DATA} [default: a short built-in text, as a smoke test]"
_COLUMN = "The field of the records that holds the text or the chat."
_SAMPLES, _SEQ_LEN = "Windows of the text to use. [default: up to 32]", "Tokens in a window. [default: 2048]"
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object on standard output.")
_device = click.option("--device", default="auto", metavar="auto|cpu|cuda[:N]", help="[default: auto]")
_overwrite = click.option("--overwrite", is_flag=True, help="Replace an earlier output of mlaquant's.")
_trust = click.option("--trust-remote-code", is_flag=True, help="Run the checkpoint's own tokenizer code.")
_seed = _count("--seed", "Shuffles the records, and seeds the calibrated methods. [default: 0]", least=0)
_max_kl = click.option("--max-kl", type=float, metavar="X", help="Exit 1 if the mean KL is above this.")
_draft_tokens = _count("--draft-tokens", "Tokens that the draft proposes at a time. [default: 1 for mtp, else 3]")
_context_parallel = _count("--context-parallel", "Ranks to shard the cache over. [default: 1]")
_gpu_experts = _count("--gpu-experts", "Experts of a layer to keep on the GPU; the rest run on the CPU.", least=0)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(mlaquant.__version__, prog_name="mlaquant")
def cli() -> None:
    """Quantize MLA and MoE checkpoints to NVFP4 or INT4, and measure what was lost.

    A checkpoint is a folder, or a Hub id written org/name[@revision].

    Exit codes: 0 done; 1 a gate failed; 2 bad usage or input; 3 out of disk or memory, or the network failed.
    """


@cli.command()
@click.argument("source")
@click.argument("output")
@click.option("--recipe", metavar="NAME|FILE", help=f"A YAML file, or one of: {', '.join(recipe_names())}.")
@_setting("format", "nvfp4 also rounds activations, and needs --calibration. [default: nvfp4a16]")
@_setting("group-size", "Weights to a scale, in INT4. [default: 32]")
@_setting("layout", "[default: modelopt for NVFP4; compressed-tensors for INT4, and with --rest fp8]")
@_setting("scope", "Routed experts; also shared and dense MLPs; also attention. [default: experts]")
@click.option("--include", multiple=True, metavar="GLOB", help="Also quantize these modules. Repeatable.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave these modules alone. Repeatable.")
@_setting("rest", "The type of attention, shared and dense linears outside the scope. [default: unchanged]")
@_setting("kv-cache", "Write scales for a KV cache of this type. Needs --calibration.")
@click.option("--quantize-mtp", is_flag=True, default=None, help="Treat MTP layers like the other layers.")
@_setting("method", "gptq and guided need --calibration. [default: guided with it, search without]")
@click.option("--calibration", multiple=True, metavar="DATA", help=_DATA)
@click.option("--column", metavar="NAME", help=_COLUMN)
@_count("--samples", "Windows of the calibration data to use. [default: up to 256]")
@_count("--seq-len", _SEQ_LEN, least=2)
@_seed
@click.option("--work-dir", metavar="FOLDER", help="For saved activations. [default: beside the output]")
@click.option("--max-memory", metavar="SIZE", help="The most host memory, and GPU memory, to use: such as 24GiB.")
@_setting("engine", "Refuse what this engine would not load. Repeatable.", multiple=True)
@_count("--tp", "Refuse what would not load at this tensor-parallel size.")
@_count("--ep", "The expert-parallel size that the result must load at.")
@click.option("--eplb", is_flag=True, default=None, help="The result must load under EPLB.")
@click.option("--validate", is_flag=True, help="Measure the loss afterwards.")
@click.option("--eval-text", multiple=True, metavar="DATA", help=_TEXT)
@click.option("--eval-column", metavar="NAME", help=_COLUMN)
@_count("--eval-samples", _SAMPLES)
@_count("--eval-seq-len", _SEQ_LEN, least=2)
@_max_kl
@_trust
@_device
@_overwrite
@_json
def quantize(as_json: bool, **options: Any) -> None:
    """Write a 4-bit checkpoint that engines load unchanged.

    Flags override the recipe. The same command again goes on where it stopped.
    """
    with reporting() as progress:
        result = mlaquant.quantize(**_given(options), progress=progress)
    _print(result, summaries.quantize_summary(result), as_json)
    _apply_gate(result.validation)


@cli.command()
@click.argument("checkpoint", required=False)
@click.option("--reference", metavar="SOURCE", help="The model that it was made from.")
@click.option("--text", multiple=True, metavar="DATA", help=_TEXT)
@click.option("--column", metavar="NAME", help=_COLUMN)
@_count("--seed", "Shuffles the records, and chooses the tasks' problems. [default: 0]", least=0)
@_count("--samples", _SAMPLES)
@_count("--seq-len", _SEQ_LEN, least=2)
@_max_kl
@click.option("--decode", is_flag=True, help="Also measure KL step by step, through the cache.")
@_count("--decode-samples", "Prompts to cut from the windows. [default: 16]")
@_count("--decode-tokens", "Steps to decode from each. [default: 32]")
@click.option(
    "--tasks",
    multiple=True,
    is_flag=False,
    flag_value="arithmetic,json",
    metavar="[NAME|FILE]",
    help="Score both models on arithmetic, json, or a JSON Lines, JSON, CSV or Parquet file. Repeatable. "
    "With no value: arithmetic and json.",
)
@_count("--task-samples", "The most problems of each task. [default: 200 generated; all of a file]")
@_count("--task-max-tokens", "The longest reply. [default: 12 to 512, by the kind of problem]")
@click.option("--save-logits", metavar="FILE", help="Store both models' answers, for --load-logits. Implies --decode.")
@click.option("--load-logits", metavar="FILE", help="Stored answers for --endpoint, in place of both models.")
@click.option(
    "--endpoint",
    metavar="URL",
    help="Compare an OpenAI-compatible server that runs the checkpoint. A key is read from MLAQUANT_API_KEY. "
    "Implies --decode.",
)
@click.option("--endpoint-model", metavar="NAME", help="The model to ask for, if the server has several.")
@click.option("--max-distance", type=float, metavar="X", help="How far the server may be from us. [default: 0.1]")
@click.option("--draft", metavar="mtp|CHECKPOINT", help="Report this draft's acceptance rate. Implies --decode.")
@_draft_tokens
@_context_parallel
@_gpu_experts
@_count("--batch-size", "Prompts to decode together. [default: 32]")
@_trust
@_device
@_json
def validate(as_json: bool, **options: Any) -> None:
    """Measure what a checkpoint lost, from the files on disk.

    CHECKPOINT and --reference are required, unless --load-logits takes their place.
    """
    with reporting() as progress:
        result = mlaquant.validate(**_given(options), progress=progress)
    _print(result, summaries.validation_summary(result), as_json)
    _apply_gate(result)


@cli.command()
@click.argument("checkpoint")
@click.option("--prompt", required=True, metavar="TEXT", help="The text to go on from.")
@_count("--max-tokens", "The longest answer. [default: 256]")
@click.option("--chat", is_flag=True, help="Put the prompt into the model's chat template, as the user's message.")
@click.option("--system", metavar="TEXT", help="A system message, with --chat.")
@click.option("--temperature", type=float, metavar="X", help="Sample at this temperature. [default: 0, greedy]")
@click.option("--top-p", type=float, metavar="X", help="Sample from the likeliest tokens that hold this share.")
@_count("--top-k", "Sample from this many of the likeliest tokens.")
@_count("--seed", "The same seed samples the same answer. [default: 0]", least=0)
@click.option("--draft", metavar="mtp|CHECKPOINT", help="Verify the tokens that the MTP layer or this model proposes.")
@_draft_tokens
@_context_parallel
@_gpu_experts
@_trust
@_device
@_json
def generate(as_json: bool, **options: Any) -> None:
    """Decode from the packed checkpoint, with the built-in runtime."""
    on_text = None if as_json else partial(click.echo, file=sys.stdout, nl=False)
    with reporting() as progress:
        result = mlaquant.generate(**_given(options), on_text=on_text, progress=progress)
    click.echo(json.dumps(asdict(result)) if as_json else "")
    click.echo("\n".join(summaries.generation_summary(result)), err=True)


@cli.command()
@click.argument("checkpoint")
@click.argument("output")
@_device
@_overwrite
@_json
def dequantize(as_json: bool, **options: Any) -> None:
    """Turn a quantized checkpoint back into BF16, for transformers."""
    with reporting() as progress:
        result = mlaquant.dequantize(**options, progress=progress)
    _print(result, summaries.dequantize_summary(result), as_json)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if value not in ((), None)}


def _print(result: Any, summary: Iterable[str], as_json: bool) -> None:
    click.echo("\n".join(summary), err=as_json)
    if as_json:
        click.echo(json.dumps(asdict(result)))


def _apply_gate(result: "mlaquant.Validation | None") -> None:
    if result and not result.passed:
        for failure in summaries.failures(result):
            click.echo(f"Error: {failure}", err=True)
        sys.exit(CheckFailed.exit_code)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with explained("running mlaquant"):
            sys.exit(cli.main(arguments, prog_name="mlaquant", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show()
        message, code = error.format_message(), error.exit_code
    except MlaquantError as error:
        message, code = str(error), error.exit_code
        click.echo(f"Error: {message}", err=True)
    except click.Abort:
        message, code = (
            "Interrupted. The same command again goes on from the last finished layer.",
            INTERRUPTED,
        )
        click.echo(message, err=True)
    if "--json" in arguments:
        click.echo(json.dumps({"error": message, "exit_code": code}))
    sys.exit(code)
