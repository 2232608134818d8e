"""How many sequences calibration takes, and how long they are, where the recipe does not say."""

from pathlib import Path

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.config.evaluation import SEQ_LEN
from mlaquant.config.quantization import CALIBRATION_SAMPLES, SELF_SAMPLES, SELF_SEQ_LEN
from mlaquant.config.recipe import Recipe
from mlaquant.models import Architecture
from mlaquant.utils.errors import InputError

TOKENS_PER_CHANNEL = 4
MAX_TOKENS = 2**21
"""The most that a model's size asks for."""


def wanted_tokens(architecture: Architecture) -> int:
    """So many give the average expert `TOKENS_PER_CHANNEL` for each input of its widest matrix."""
    channels = max(architecture.hidden, architecture.expert_width)
    return min(MAX_TOKENS, -(-TOKENS_PER_CHANNEL * channels * architecture.experts // architecture.experts_per_token))


def tokens_per_channel(architecture: Architecture, tokens: int) -> float:
    channels = max(architecture.hidden, architecture.expert_width)
    return tokens * architecture.experts_per_token / (architecture.experts * channels)


def amount(source: Checkpoint, recipe: Recipe, device: str, ranks: int = 1) -> tuple[int, int]:
    """The sequences and their length. Data that is too short gives fewer. `device` is `cpu` or `cuda`."""
    wanted, fewest, longest = wanted_tokens(source.architecture), CALIBRATION_SAMPLES, SEQ_LEN
    if recipe.self_calibrates:
        fewest, longest = SELF_SAMPLES[device], SELF_SEQ_LEN
        if device == "cuda" and wanted > fewest * longest:  # a large model gets room for long reasoning
            fewest, longest = 1, SEQ_LEN
    context = source.text_config.get("max_position_embeddings")
    context = context if type(context) is int and context > 0 else recipe.seq_len or longest
    if recipe.seq_len and recipe.seq_len > context:
        raise InputError(f"--seq-len {recipe.seq_len} is past the model's 'max_position_embeddings', {context}.")
    length = recipe.seq_len or min(longest, context)
    return recipe.samples or max(fewest, ranks, -(-wanted // length)), length


def within_data(recipe: Recipe, samples: int, length: int) -> int:
    """As many of the sequences as the data may hold, without reading it. Plain text has at most a token in a byte."""
    paths = [Path(str(name)).expanduser() for name in recipe.calibration]
    if recipe.samples or not all(path.suffix == ".txt" and path.is_file() for path in paths):
        return samples
    return min(samples, max(1, sum(path.stat().st_size for path in paths) // length))
