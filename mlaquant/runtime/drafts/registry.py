"""Opening what `--draft` names, and checking that it suits the model. No draft's own code is ever run."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mlaquant.checkpoint.files import CONFIG, read_json
from mlaquant.checkpoint.index import read_tensors
from mlaquant.checkpoint.location import Location, locate
from mlaquant.checkpoint.reader import Checkpoint, open_checkpoint, read_config
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.config.generation import RuntimeConfig
from mlaquant.models import text_config
from mlaquant.runtime.drafts.dflash import DFlash
from mlaquant.runtime.drafts.drafter import SpeculatorProposer
from mlaquant.runtime.drafts.dspark import DSpark
from mlaquant.runtime.drafts.dspark_v4 import V4DSpark, V4DSparkConfig
from mlaquant.runtime.drafts.eagle3 import Eagle3
from mlaquant.runtime.drafts.layers import DraftWeights
from mlaquant.runtime.drafts.mtp import MtpModel, with_mtp_layer
from mlaquant.runtime.drafts.proposer import DraftModelProposer, Proposer
from mlaquant.runtime.drafts.speculator import Speculator
from mlaquant.runtime.model import Model
from mlaquant.runtime.model_config import Limits, ModelConfig, runs_natively
from mlaquant.runtime.native_runner import Q_TILE, NativeRunner
from mlaquant.runtime.weights import Weights
from mlaquant.utils.errors import InputError, explained, first_of
from mlaquant.utils.records import parse_record

SPECULATORS: dict[str, type[Speculator[Any]]] = {
    "eagle3": Eagle3,
    "dflash": DFlash,
    "dspark": DSpark,
}
"""By their `speculators_model_type`."""
MOST_DRAFT_TOKENS = Q_TILE - 1


class Draft(NamedTuple):
    """A draft that has been checked, and not loaded."""

    checkpoint: Checkpoint | None
    """Its files, unless they are the model's. One in the `speculators` format has the model's `architecture`."""
    tokens: int
    """How many it proposes at a time."""
    load: Callable[[NativeRunner], Proposer]
    """Takes the model's runner, before its first step."""


def open_draft(model: Checkpoint, options: RuntimeConfig) -> Draft | None:
    """A draft on the Hub is downloaded once its config has passed."""
    if options.draft_tokens is not None and not (options.draft and 1 <= options.draft_tokens <= MOST_DRAFT_TOKENS):
        raise InputError(f"--draft-tokens needs --draft, and must be from 1 to {MOST_DRAFT_TOKENS}.")
    if not options.draft:
        return None
    if options.drafts_by_mtp:
        return _open_mtp(model, options)
    if re.fullmatch(r"eagle[-_]?\d?|dflash|dspark|nextn", options.draft.lower()) and not Path(options.draft).exists():
        raise InputError(
            f"--draft takes a draft's folder or Hub id, not a method such as '{options.draft}'. "
            "For the one in the checkpoint itself, give --draft mtp."
        )
    location = locate(options.draft)
    with explained(f"reading {location.name}"):
        config = read_json(location.folder / CONFIG)
        if "speculators_model_type" in config:
            return _open_speculator(location, config, model, options)
    if re.search("eagle|dflash|dspark", str(config.get("architectures")), re.IGNORECASE):
        raise InputError(
            f"The draft {location.name} is not in the speculators format: its config has no "
            "'speculators_model_type'. Convert it with 'speculators convert'."
        )
    return _open_model(location, model, options)


def _open_mtp(model: Checkpoint, options: RuntimeConfig) -> Draft:
    if model.text_config.get("dspark_block_size") and ModelConfig.of(model).compresses:
        config = V4DSparkConfig.of(model)
        tokens = _within_block(model.location.name, config.dspark_block_size, config.dspark_block_size, options)
        return Draft(None, tokens, lambda runner: SpeculatorProposer(V4DSpark(config, runner.model), runner))
    with_mtp_layer(model)
    return Draft(None, options.draft_tokens or 1, lambda x: DraftModelProposer(NativeRunner(MtpModel(x.model))))


def _within_block(name: str, usual: int, block: int | None, options: RuntimeConfig) -> int:
    """How many tokens to propose."""
    most = min(block or MOST_DRAFT_TOKENS, MOST_DRAFT_TOKENS)
    if (tokens := options.draft_tokens or min(usual, most)) > most:
        raise InputError(f"The draft {name} has a 'block_size' that holds {most} tokens. Lower --draft-tokens.")
    return tokens


def _open_model(location: Location, model: Checkpoint, options: RuntimeConfig) -> Draft:
    (config, architecture), name, vocab_size = read_config(location), location.name, Limits.of(model).vocab_size
    architecture.family.require_runnable()
    if not runs_natively(config, architecture):
        raise InputError(
            f"{name} cannot be a draft: {architecture.family.title} attends in transformers' layers, whose cache "
            "cannot take back a token."
        )
    if (draft_size := text_config(config).get("vocab_size")) != vocab_size:
        raise InputError(
            f"The draft {name} has a 'vocab_size' of {draft_size}, and {model.location.name} of {vocab_size}. "
            "A draft needs the model's own tokenizer."
        )
    checkpoint = open_checkpoint(location)

    def load(runner: NativeRunner) -> Proposer:
        weights = Weights(checkpoint, TensorIO(runner.model.device))
        return DraftModelProposer(NativeRunner(Model(weights, options.gpu_experts)))

    return Draft(checkpoint, options.draft_tokens or 3, load)


def _open_speculator(location: Location, fields: Mapping[str, Any], model: Checkpoint, options: RuntimeConfig) -> Draft:
    name, kind_name = location.name, fields["speculators_model_type"]
    if not (kind := SPECULATORS.get(str(kind_name))):
        raise InputError(
            f"The draft {name} has the 'speculators_model_type' {kind_name!r:.60}. The runtime runs "
            f"{', '.join(SPECULATORS)}."
        )
    if fields.get("quantization_config"):
        raise InputError(f"The draft {name} is quantized, and the runtime runs this kind only unquantized.")
    advice = "Or it describes a draft that the runtime does not run."
    config = parse_record(kind.config_class, fields, location.folder / CONFIG, advice, ignore_unknown=True)
    config.require_suits(name, model)
    usual = config.speculators_config.proposal_methods[0].speculative_tokens
    tokens = _within_block(name, usual, config.most_tokens, options)

    location.fetch()
    shards, tensors = read_tensors(location)
    checkpoint = Checkpoint(location, dict(fields), model.architecture, shards, dict(tensors), [])

    def build(device: torch.device) -> Speculator[Any]:
        weights = DraftWeights(checkpoint, device, config.transformer_layer_config.rms_norm_eps)
        speculator = kind(config, weights, sorted(config.layer_ids(model.architecture.layers)))
        if unread := sorted(x for x in weights.unread if not x.startswith(kind.unused)):
            raise InputError(f"The draft {name} has {first_of(unread)}, for which its config has no place.")
        return speculator

    build(torch.device("meta"))
    return Draft(checkpoint, tokens, lambda runner: SpeculatorProposer(build(runner.model.device), runner))
