"""The `generate` command."""

import json
import sys
from dataclasses import asdict
from functools import partial
from typing import Any

import click

import mlaquant
from mlaquant.cli import common, summaries
from mlaquant.cli.console import reporting


@click.command()
@click.argument("checkpoint")
@click.option("--prompt", required=True, metavar="TEXT", help="The text to go on from.")
@common.count("--max-tokens", "The longest answer. [default: 256]")
@click.option("--chat", is_flag=True, help="Put the prompt into the model's chat template, as the user's message.")
@click.option("--system", metavar="TEXT", help="A system message, with --chat.")
@click.option("--temperature", type=float, metavar="X", help="Sample at this temperature. [default: 0, greedy]")
@click.option("--top-p", type=float, metavar="X", help="Sample from the likeliest tokens that hold this share.")
@common.count("--top-k", "Sample from this many of the likeliest tokens.")
@common.count("--seed", "The same seed samples the same answer. [default: 0]", least=0)
@click.option("--draft", metavar="mtp|CHECKPOINT", help="Verify the tokens that the MTP layer or this model proposes.")
@common.draft_tokens
@common.context_parallel
@common.gpu_experts
@common.trust
@common.device
@common.json_output
def generate(as_json: bool, **options: Any) -> None:
    """Decode from the packed checkpoint, with the built-in runtime."""
    on_text = None if as_json else partial(click.echo, file=sys.stdout, nl=False)
    with reporting() as progress:
        result = mlaquant.generate(**common.given(options), on_text=on_text, progress=progress)
    click.echo(json.dumps(asdict(result)) if as_json else "")
    click.echo("\n".join(summaries.generation_summary(result)), err=True)
