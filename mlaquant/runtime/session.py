"""Opening a session from a checkpoint and the user's options, with its draft and its workers."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import Checkpoint, open_checkpoint, read_config
from mlaquant.checkpoint.split_reader import open_rank
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.config.generation import RuntimeConfig
from mlaquant.models import layer_prefix, split_layer, text_config
from mlaquant.runtime import worker
from mlaquant.runtime.batching import Session as Session
from mlaquant.runtime.drafts import DraftModelProposer
from mlaquant.runtime.model import Model
from mlaquant.runtime.model_config import Limits, ModelConfig, runs_natively
from mlaquant.runtime.native_runner import Q_TILE, NativeRunner
from mlaquant.runtime.weights import Weights
from mlaquant.utils.devices import release_host_memory
from mlaquant.utils.distributed import ALONE, Ranks, started
from mlaquant.utils.errors import InputError
from mlaquant.utils.progress import Progress

MOST_DRAFT_TOKENS = Q_TILE - 1


def check_options(checkpoint: Checkpoint, options: RuntimeConfig, launched: Ranks = ALONE) -> None:
    """Refuse what would fail, before any weight is read. `launched` are torchrun's ranks."""
    limits, name, title = Limits.of(checkpoint), checkpoint.location.name, checkpoint.architecture.family.title
    if runs_natively(checkpoint.config, checkpoint.architecture):
        ModelConfig.of(checkpoint)
    elif options.draft or options.context_parallel > 1:
        flag, cannot = ("--draft", "take back a token") if options.draft else ("--context-parallel", "be sharded")
        raise InputError(f"{name}: {title} attends in transformers' layers, whose cache cannot {cannot}. Drop {flag}.")
    if options.context_parallel not in (1, size := _size(checkpoint, options)):
        raise InputError(f"{name} is split for {size} ranks, so --context-parallel must be {size}, or be left out.")
    if launched.size > 1 and size not in (1, launched.size):
        raise InputError(
            f"torchrun started {launched.size} ranks, but {name} would run on {size}. "
            "Their number must be --context-parallel, or the ranks of a split."
        )
    if options.draft_tokens is not None and not (options.draft and 1 <= options.draft_tokens <= MOST_DRAFT_TOKENS):
        raise InputError(f"--draft-tokens needs --draft, and must be from 1 to {MOST_DRAFT_TOKENS}.")
    if options.drafts_by_mtp:
        _check_draft_layer(checkpoint)
    elif options.draft:
        _check_draft(options.draft, name, limits.vocab_size)


def _check_draft_layer(checkpoint: Checkpoint) -> None:
    architecture, name = checkpoint.architecture, checkpoint.location.name
    if (needed := f"{layer_prefix(architecture.layers)}eh_proj.weight") in checkpoint.weights:
        return
    trees = {architecture.mtp_prefix(x) for x in checkpoint.weights if split_layer(x)[0] is None} - {None}
    cause = f"has no MTP layer: {architecture.family.naming.on_disk(needed)} is missing"
    if trees:
        cause = f"has its MTP layers under {trees.pop()}*, in a form that the runtime does not run"
    raise InputError(f"{name} {cause}. Drop --draft, or give a draft checkpoint.")


def _check_draft(draft: str, name: str, vocab_size: int) -> None:
    config, architecture = read_config(locate(draft))
    architecture.family.require_runnable()
    if not runs_natively(config, architecture):
        raise InputError(
            f"{draft} cannot be a draft: {architecture.family.title} attends in transformers' layers, whose cache "
            "cannot take back a token."
        )
    if (draft_size := text_config(config).get("vocab_size")) != vocab_size:
        raise InputError(
            f"The draft {draft} has a 'vocab_size' of {draft_size}, and {name} of {vocab_size}. "
            "A draft needs the model's own tokenizer."
        )


@contextmanager
def open_session(
    checkpoint: Checkpoint,
    device: torch.device,
    options: RuntimeConfig,
    progress: Progress | None = None,
    *,
    as_reference: bool = False,
    launched: Ranks = ALONE,
) -> Iterator[Session]:
    """Load a model, and free it on leaving. With `as_reference`, an FP8 release stands for its decoded weights.

    A model that needs several ranks runs on those of `launched`, or else starts its own workers.
    """
    check_options(checkpoint, options, launched)
    with ExitStack() as stack:
        stack.callback(free_memory)
        ranks, size = ALONE, _size(checkpoint, options)
        if size > 1 and launched.size > 1:
            ranks = launched
        elif size > 1:
            ranks = stack.enter_context(started(size, device, worker.__name__))
            ranks = stack.enter_context(worker.leading(ranks))
        session = load_session(checkpoint, device, options, ranks, progress, as_reference=as_reference)
        stack.callback(session.close)
        yield session
        ranks.broadcast(("close",))


def load_session(
    checkpoint: Checkpoint,
    device: torch.device,
    options: RuntimeConfig,
    ranks: Ranks,
    progress: Progress | None = None,
    *,
    as_reference: bool = False,
) -> Session:
    """Load a model, as rank 0 of ranks that are running already."""
    settings = options.gpu_experts, not checkpoint.split or options.context_parallel > 1, as_reference
    ranks.broadcast(("open", checkpoint.location, bool(checkpoint.split), *settings))
    if progress:
        progress.start(f"Loading {checkpoint.location.name}", checkpoint.architecture.layers)
    with worker.loading_together(ranks):
        own = open_rank(checkpoint.location.folder.parent, 0) if checkpoint.split else checkpoint
        runner, draft = worker.load_runner(own, device, ranks, *settings, progress), None
    if options.drafts_by_mtp:
        assert isinstance(runner, NativeRunner)
        draft = runner.model.mtp_model()
    elif options.draft:
        draft = Model(Weights(open_checkpoint(locate(options.draft)), TensorIO(device)), options.gpu_experts)
    proposer = DraftModelProposer(NativeRunner(draft)) if draft else None  # on rank 0 alone, with a whole cache
    count = options.draft_tokens or (1 if options.drafts_by_mtp else 3)
    return Session(runner, options.batch_size, proposer, count)


def _size(checkpoint: Checkpoint, options: RuntimeConfig) -> int:
    return checkpoint.split.ranks if checkpoint.split else options.context_parallel


def free_memory() -> None:
    gc.collect()
    release_host_memory()
    torch.cuda.empty_cache()
