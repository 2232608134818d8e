"""From a checkpoint and the user's options to a session, with its draft and its other ranks."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache

import torch

from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import Checkpoint, open_checkpoint, read_config
from mlaquant.checkpoint.split_reader import open_rank
from mlaquant.checkpoint.transfer import Lane
from mlaquant.devices import release_host_memory
from mlaquant.errors import InputError
from mlaquant.families import layer_prefix
from mlaquant.progress import Progress
from mlaquant.ranks import ALONE, Ranks, join_launched, launched_ranks, started
from mlaquant.runtime import follower
from mlaquant.runtime.batching import Session as Session
from mlaquant.runtime.blueprint import Blueprint
from mlaquant.runtime.decoder import RUN, Decoder
from mlaquant.runtime.drafts import Drafter
from mlaquant.runtime.model import Model
from mlaquant.runtime.weights import Weights

MOST_DRAFT_TOKENS, MOST_RANKS = RUN - 1, 64


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is the flag of the same name."""

    draft: str | None = None
    draft_tokens: int | None = None
    context_parallel: int = 1
    gpu_experts: int | None = None
    batch_size: int = 32

    @property
    def drafts_by_mtp(self) -> bool:
        return str(self.draft).lower() == "mtp"


def check_options(checkpoint: Checkpoint, device: torch.device, options: Options) -> None:
    """Refuse what would fail, before any weight is read.

    Under torchrun only rank 0 returns. The others follow its steps from here on, and exit when it does.
    """
    plan, name = Blueprint.of(checkpoint), checkpoint.location.name
    if options.batch_size < 1 or (options.gpu_experts or 0) < 0:
        raise InputError("--batch-size must be at least 1, and --gpu-experts at least 0.")
    if not 1 <= options.context_parallel <= MOST_RANKS:
        raise InputError(f"--context-parallel must be from 1 to {MOST_RANKS}.")
    if options.context_parallel not in (1, size := _size(checkpoint, options)):
        raise InputError(f"{name} is split for {size} ranks, so --context-parallel must be {size}, or be left out.")
    if launched_ranks() > 1 and size not in (1, launched_ranks()):
        raise InputError(
            f"torchrun started {launched_ranks()} ranks, but {name} would run on {size}. "
            "Their number must be --context-parallel, or the ranks of a split."
        )
    if launched_ranks() > 1:
        _lead_launched(device)
    if options.draft_tokens is not None and not (options.draft and 1 <= options.draft_tokens <= MOST_DRAFT_TOKENS):
        raise InputError(f"--draft-tokens needs --draft, and must be from 1 to {MOST_DRAFT_TOKENS}.")
    if options.drafts_by_mtp:
        if (needed := f"{layer_prefix(checkpoint.architecture.layers)}eh_proj.weight") not in checkpoint.weights:
            raise InputError(f"{name} has no MTP layer: {needed} is missing. Drop --draft, or give a draft checkpoint.")
    elif options.draft and (words := read_config(locate(options.draft))[0].get("vocab_size")) != plan.vocabulary:
        raise InputError(
            f"The draft {options.draft} has a 'vocab_size' of {words}, and {name} of {plan.vocabulary}. "
            "A draft needs the model's own tokenizer."
        )


@contextmanager
def open_session(
    checkpoint: Checkpoint, device: torch.device, options: Options, progress: Progress | None = None
) -> Iterator[Session]:
    """The model is freed on leaving."""
    check_options(checkpoint, device, options)
    with ExitStack() as stack:
        stack.callback(_free_memory)
        ranks, size = ALONE, _size(checkpoint, options)
        if size > 1 and launched_ranks() > 1:
            ranks, device = _lead_launched(device)
        elif size > 1:
            ranks = stack.enter_context(started(size, device, follower.__name__))
        session = load_session(checkpoint, device, options, ranks, progress)
        stack.callback(session.close)
        yield session
        ranks.announce(("close",))


def load_session(
    checkpoint: Checkpoint, device: torch.device, options: Options, ranks: Ranks, progress: Progress | None = None
) -> Session:
    """As rank 0 of ranks that are running already."""
    sharded = not checkpoint.split or options.context_parallel > 1
    ranks.announce(("open", checkpoint.location, bool(checkpoint.split), options.gpu_experts, sharded))
    if progress:
        progress.start(f"Loading {checkpoint.location.name}", checkpoint.architecture.layers)
    own = open_rank(checkpoint.location.folder.parent, 0) if checkpoint.split else checkpoint
    model, draft = Model(Weights(own, Lane(device), ranks=ranks), options.gpu_experts, progress), None
    if options.drafts_by_mtp:
        draft = model.draft_layer()
    elif options.draft:
        draft = Model(Weights(open_checkpoint(locate(options.draft)), Lane(device)), options.gpu_experts)
    proposer = Drafter(Decoder(draft)) if draft else None  # on rank 0 alone, with a whole cache
    count = options.draft_tokens or (1 if options.drafts_by_mtp else 3)
    return Session(Decoder(model, ranks, sharded=sharded), options.batch_size, proposer, count)


def _size(checkpoint: Checkpoint, options: Options) -> int:
    return checkpoint.split.ranks if checkpoint.split else options.context_parallel


@cache
def _lead_launched(device: torch.device) -> tuple[Ranks, torch.device]:
    ranks, device = join_launched(device)
    if ranks.rank:
        follower.serve(ranks, device)
        raise SystemExit(0)
    return ranks, device


def _free_memory() -> None:
    gc.collect()
    release_host_memory()
    torch.cuda.empty_cache()
